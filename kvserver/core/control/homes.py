"""Brings each segment from where it is to where it ought to be, one safe step at a time.

1. Add the copies that are lacking, and wait until they are complete.
2. If another shard is to lead, freeze the primary, and then promote that one.
3. Drop the copies that are left over.

The same steps repair a loss, fill a new server, and empty one that is leaving.
"""

from collections.abc import Collection

from kvserver.core.control.ledger import Ledger
from kvserver.core.holders import Holders
from kvserver.wire.replicas import Frozen, Placement, Replica, ReplicaComplete, ReplicaSet


class Homes:
    def __init__(self, holders: Holders, ledger: Ledger) -> None:
        self.of: dict[int, ReplicaSet] = {}
        """Without replicas, only the segments that have ever had to move."""
        self.unsettled: set[int] = set()
        self._holders = holders
        self._ledger = ledger
        self._due: dict[int, None] = {}
        self._changed: dict[int, None] = {}
        self._freed: list[int] = []

    def add(self, segment: int) -> None:
        """A new segment is empty, so its copies are complete."""
        primary, *others = self._holders.of[segment]
        self.set(ReplicaSet(segment, primary, 0, tuple(self._copy(shard, True) for shard in others)))

    def set(self, home: ReplicaSet) -> None:
        if self.of.get(home.segment) != home:
            self.of[home.segment] = home
            self._due[home.segment] = self._changed[home.segment] = None
            self._ledger.put(("home", home.segment), home)

    def free(self, segments: Collection[int]) -> None:
        for segment in segments:
            if self.of.pop(segment, None):
                self._freed.append(segment)
                self._ledger.put(("home", segment), None)
                self.unsettled.discard(segment)

    def at(self, segment: int) -> ReplicaSet:
        return self.of.get(segment) or ReplicaSet(segment, self._holders.of[segment][0])

    def review(self, before: dict[int, ReplicaSet]) -> None:
        """Call it when the holders have changed, with the homes as they were."""
        for segment, home in before.items():
            if home.holders != self._holders.of[segment] or segment in self.unsettled:
                self.set(home)
                self._due[segment] = None

    def lost_with(self, shards: Collection[int]) -> list[int]:
        """The segments that have no complete copy elsewhere."""
        homes = map(self.at, self._holders.of)
        return [home.segment for home in homes if home.primary in shards and not _heirs(home, shards)]

    def remove(self, shards: Collection[int]) -> int:
        """Go on without these, which must lose no segment. Return how many got another primary."""
        promoted = 0
        for home in list(self.of.values()):
            if home.primary in shards:
                # The other copies may be a change ahead of the heir, or behind it.
                self.set(ReplicaSet(home.segment, _heirs(home, shards)[0], home.term + 1))
                promoted += 1
            else:
                self.set(
                    home._replace(replicas=tuple(one for one in home.replicas if one.shard not in shards))
                )
        return promoted

    def note(self, report: ReplicaComplete | Frozen) -> None:
        if (home := self.of.get(report.segment)) is None:
            return
        if isinstance(report, ReplicaComplete):
            copies = (
                one._replace(complete=one.complete or one.serial == report.serial) for one in home.replicas
            )
            self.set(home._replace(replicas=tuple(copies)))
        elif home.frozen and home.term == report.term:
            equal, wanted = (home.primary, *_heirs(home, ())), self._holders.of[home.segment][0]
            primary = wanted if wanted in equal else home.primary
            others = tuple(self._copy(shard, True) for shard in equal if shard != primary)
            self.set(ReplicaSet(home.segment, primary, home.term + 1, others))

    def drop_copy(self, segment: int, serial: int) -> int | None:
        """Return the shard that had it, unless it has been dropped before."""
        home = self.of.get(segment)
        copy = next((one for one in home.replicas if one.serial == serial), None) if home else None
        if home and copy:
            self.set(home._replace(replicas=tuple(one for one in home.replicas if one is not copy)))
        return copy.shard if copy else None

    def advance(self, may_freeze: bool) -> None:
        while self._due:
            if (home := self.of.get(self._due.popitem()[0])) is not None:
                self._advance(home, may_freeze)

    def retry(self) -> None:
        self._due |= dict.fromkeys(sorted(self.unsettled))

    def take_changes(self, *, whole: bool) -> tuple[Placement, Placement]:
        """For the servers, and for those who send to them."""
        changed = tuple(self.of[one] for one in self._changed if one in self.of)
        homes, freed = tuple(self.of.values()) if whole else changed, tuple(self._freed)
        self._changed, self._freed = {}, []
        return Placement(homes, freed, whole=whole), Placement(_moved(homes), freed, whole=whole)

    def all(self) -> tuple[Placement, Placement]:
        homes = tuple(self.of.values())
        return Placement(homes, whole=True), Placement(_moved(homes), whole=True)

    def _advance(self, home: ReplicaSet, may_freeze: bool) -> None:
        wanted = self._holders.of[home.segment]
        self.unsettled.add(home.segment)
        if home.frozen:
            return
        copies = [one for one in home.replicas if one.complete or one.shard in wanted]
        copies += [self._copy(shard, False) for shard in wanted if shard not in home.holders]
        if not all(one.complete for one in copies):
            self.set(home._replace(replicas=tuple(copies)))
        elif home.primary != wanted[0]:
            self.set(home._replace(replicas=tuple(copies), frozen=may_freeze))
        else:
            self.set(home._replace(replicas=tuple(one for one in copies if one.shard in wanted)))
            self.unsettled.remove(home.segment)

    def _copy(self, shard: int, complete: bool) -> Replica:
        return Replica(shard, self._ledger.take_number("copies"), complete)


def _heirs(home: ReplicaSet, lost: Collection[int]) -> list[int]:
    return [copy.shard for copy in home.replicas if copy.complete and copy.shard not in lost]


def _moved(homes: tuple[ReplicaSet, ...]) -> tuple[ReplicaSet, ...]:
    return tuple(ReplicaSet(*home[:3]) for home in homes if home.term)
