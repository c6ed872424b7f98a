"""What a shard is for each segment: its primary, a replica, or neither.

Without replicas, a segment has no `ReplicaSet` until it moves, and its primary is the shard that gets its
requests. With replicas that would be unsafe: a frozen shard may get requests before it hears of the replica.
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
        self.replica_sets: dict[int, ReplicaSet] = {}
        self.primary = Primary(segments, report)
        self.follower = Follower(segments, report)
        self.gone: set[int] = set()
        """The shards that have left the job."""
        self._shards: set[int] = set()
        self._segments = segments
        self._senders: dict[int, set[int]] = {}
        """For each segment whose primary this shard has become: the senders that have opened it since."""

    def links(self) -> Iterator[Link]:
        yield from self.primary.links.values()
        yield from self.follower.links.values()

    def leads(self, number: int) -> bool:
        if (replica_set := self.replica_sets.get(number)) is None:
            return not self._segments.job.replicated or self._segments.is_freed(number)
        return replica_set.primary == self._segments.job.number and not replica_set.frozen

    def is_primary(self, number: int) -> bool:
        return (
            number not in self.replica_sets or self.replica_sets[number].primary == self._segments.job.number
        )

    def end_job(self) -> None:
        """The next job's workers have the same numbers, and must open the segments themselves."""
        self.primary.holds_fills = True
        for senders in self._senders.values():
            senders.difference_update([sender for sender in senders if sender < FIRST_CLIENT])

    def accepts(self, sender: int, number: int) -> bool:
        """Whether to take a request. If not, its sender will hear of the move, and repeat it."""
        if not self.replica_sets and not self._segments.job.replicated:
            return True
        return self.leads(number) and (number not in self._senders or sender in self._senders[number])

    def open(self, sender: int, spec: Open) -> None:
        number = spec.segment
        if self.leads(number) and (
            number not in self.replica_sets or spec.term == self.replica_sets[number].term
        ):
            self._segments.open(spec)
            self.primary.attach(number)
            self._senders.get(number, set()).add(sender)

    def place(self, placement: Placement) -> None:
        if placement.routes:
            self._note_shards({route.number for route in placement.routes})
        freed = placement.freed_among(self.replica_sets)
        for number in freed:
            self.replica_sets.pop(number, None)
            self._senders.pop(number, None)
            self.primary.forget(number)
            self.follower.stop(number)
        self._segments.free(freed)
        for replica_set in placement.replica_sets:
            self._take(replica_set)

    def _note_shards(self, shards: set[int]) -> None:
        for number in self._shards - shards:
            self.gone.add(number)
            for links in (self.primary.links, self.follower.links):
                if link := links.pop(number, None):
                    link.discard()
        self._shards = shards

    def _take(self, replica_set: ReplicaSet) -> None:
        number, own = replica_set.segment, self._segments.job.number
        old, self.replica_sets[number] = self.replica_sets.get(number), replica_set
        if replica_set.term != (old.term if old else -1 if self._segments.job.replicated else 0):
            self.primary.resign(number)
            self._senders.pop(number, None)
            if replica_set.primary == own:
                self._senders[number] = set()
                if segment := self._segments.get(number):
                    segment.drop_open()
        replica = next((replica for replica in replica_set.replicas if replica.shard == own), None)
        if replica is not None:
            self.follower.follow(number, replica_set.primary, replica)
            return
        self.follower.stop(number)
        if replica_set.primary == own:
            self.primary.lead(replica_set)
        else:
            self._segments.discard(number)
