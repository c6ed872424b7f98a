"""What a shard is for each segment: its primary, the holder of a copy, or neither.

In a job without replicas, a segment has no `ReplicaSet` until it moves, and is led by the shard that gets its
requests. With replicas that would be unsafe: a frozen shard may get requests before it hears of the copy.
"""

from collections.abc import Callable, Iterator

from kvserver.core.link.flow_control import Link
from kvserver.core.shard.replicas.follower import Follower
from kvserver.core.shard.replicas.primary import Primary
from kvserver.core.shard.segments import Segments
from kvserver.limits import FIRST_CLIENT
from kvserver.wire.control import Control
from kvserver.wire.data import Open
from kvserver.wire.replicas import Placement, ReplicaSet


class Roles:
    def __init__(self, segments: Segments, report: Callable[[Control], None]) -> None:
        self.homes: dict[int, ReplicaSet] = {}
        self.primary = Primary(segments, report)
        self.follower = Follower(segments, report)
        self.gone: set[int] = set()
        """The shards that have left the job."""
        self._shards: set[int] = set()
        self._segments = segments
        self._senders: dict[int, set[int]] = {}
        """For each segment that has got its home here, those who have opened it since."""

    def links(self) -> Iterator[Link]:
        yield from self.primary.links.values()
        yield from self.follower.links.values()

    def leads(self, number: int) -> bool:
        if (home := self.homes.get(number)) is None:
            return not self._segments.job.replicated or self._segments.is_freed(number)
        return home.primary == self._segments.job.number and not home.frozen

    def is_primary(self, number: int) -> bool:
        return number not in self.homes or self.homes[number].primary == self._segments.job.number

    def end_job(self) -> None:
        """The next job's workers have the same numbers, and must open the segments themselves."""
        self.primary.holds_fills = True
        for senders in self._senders.values():
            senders.difference_update([sender for sender in senders if sender < FIRST_CLIENT])

    def accepts(self, sender: int, number: int) -> bool:
        """Whether to take a request. If not, its sender will hear of the move, and repeat it."""
        if not self.homes and not self._segments.job.replicated:
            return True
        return self.leads(number) and (number not in self._senders or sender in self._senders[number])

    def open(self, sender: int, spec: Open) -> None:
        number = spec.segment
        if self.leads(number) and (number not in self.homes or spec.term == self.homes[number].term):
            self._segments.open(spec)
            self.primary.attach(number)
            self._senders.get(number, set()).add(sender)

    def place(self, placement: Placement) -> None:
        if placement.routes:
            self._note_shards({route.number for route in placement.routes})
        freed = placement.freed_among(self.homes)
        for number in freed:
            self.homes.pop(number, None)
            self._senders.pop(number, None)
            self.primary.forget(number)
            self.follower.stop(number)
        self._segments.free(freed)
        for home in placement.replica_sets:
            self._take(home)

    def _note_shards(self, shards: set[int]) -> None:
        for number in self._shards - shards:
            self.gone.add(number)
            for links in (self.primary.links, self.follower.links):
                if link := links.pop(number, None):
                    link.discard()
        self._shards = shards

    def _take(self, home: ReplicaSet) -> None:
        number, own = home.segment, self._segments.job.number
        old, self.homes[number] = self.homes.get(number), home
        if home.term != (old.term if old else -1 if self._segments.job.replicated else 0):
            self.primary.resign(number)
            self._senders.pop(number, None)
            if home.primary == own:
                self._senders[number] = set()
                if segment := self._segments.get(number):
                    segment.forget_open()
        copy = next((copy for copy in home.replicas if copy.shard == own), None)
        if copy is not None:
            self.follower.follow(number, home.primary, copy)
            return
        self.follower.stop(number)
        if home.primary == own:
            self.primary.lead(home)
        else:
            self._segments.discard(number)
