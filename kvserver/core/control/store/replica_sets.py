"""Records which shards hold each segment, and moves it to the balancer's targets one safe step at a time.

1. Add the replicas that are lacking, and wait until they are complete.
2. If another shard is to be the primary, freeze the present one, and then promote the other.
3. Drop the replicas that are left over.

The same steps repair a loss, fill a new server, and empty one that is leaving.
"""

from collections.abc import Collection, Iterable

from kvserver.core.balancer import Balancer
from kvserver.core.control.log import RecordLog
from kvserver.wire.records import Witnesses
from kvserver.wire.replicas import Frozen, Placement, Replica, ReplicaComplete, ReplicaSet


class ReplicaSets(dict[int, ReplicaSet]):
    """By segment."""

    def __init__(self, balancer: Balancer, log: RecordLog) -> None:
        super().__init__()
        self.moving: set[int] = set()
        self.promotions = 0
        self.witnesses = Witnesses(())
        """The shards that may not all be lost, until every shard has the newest log."""
        self.freed: list[int] = []
        """Whoever tells the shards empties it."""
        self._balancer = balancer
        self._log = log
        self._due: dict[int, None] = {}
        self._awaiting_promotion: dict[int, None] = {}
        self._announced: dict[int, None] = {}
        """Any other segment has no replica and has never moved, so its `Piece` says where it is."""
        self._changed: dict[int, None] = {}
        log.on(ReplicaSet, self._apply, self._apply_removal)
        log.on(Witnesses, self._apply_witnesses)

    @property
    def has_changes(self) -> bool:
        return bool(self._changed)

    def create(self, segment: int, primary: int) -> None:
        """A new segment is empty, so its replicas are complete."""
        others = self._balancer.shards_with(primary)[1:]
        self._log.append(ReplicaSet(segment, primary, 0, tuple(self._replica(one, True) for one in others)))

    def free(self, segments: Collection[int]) -> None:
        self.add_witnesses(self[segment].shards for segment in segments)
        for segment in segments:
            self._log.remove(self[segment])

    def add_witnesses(self, groups: Iterable[tuple[int, ...]]) -> None:
        if self._log.is_replicated and (new := set(groups).difference(self.witnesses.groups)):
            self._log.append(Witnesses(self.witnesses.groups + tuple(sorted(new))))

    def review(self) -> None:
        """Call it when the balancer has chosen new targets."""
        for segment, one in self.items():
            if one.shards != self._balancer.targets[segment] or segment in self.moving:
                self._due[segment] = None

    def lost_with(self, shards: Collection[int]) -> list[int]:
        """The segments that have no complete replica on any other shard."""
        return [one.segment for one in self.values() if one.primary in shards and not _complete(one, shards)]

    def fail_over(self, lost: Collection[int]) -> None:
        """Go on without these shards, which must not have the only copy of any segment."""
        for one in list(self.values()):
            if one.primary in lost:
                # Any other replica may be a change ahead of the new primary, or behind it.
                self._set(ReplicaSet(one.segment, _complete(one, lost)[0], one.term + 1))
            else:
                self._set_replicas(one, (replica for replica in one.replicas if replica.shard not in lost))

    def note(self, report: ReplicaComplete | Frozen) -> None:
        if (one := self.get(report.segment)) is None:
            return
        if isinstance(report, ReplicaComplete):
            done = report.serial
            self._set_replicas(
                one, (r._replace(complete=r.complete or r.serial == done) for r in one.replicas)
            )
        elif one.frozen and one.term == report.term:
            equal, target = (one.primary, *_complete(one, ())), self._balancer.targets[one.segment][0]
            primary = target if target in equal else one.primary
            others = tuple(self._replica(shard, True) for shard in equal if shard != primary)
            self._set(ReplicaSet(one.segment, primary, one.term + 1, others))

    def drop_replica(self, segment: int, serial: int) -> int | None:
        """Return the shard that had it, unless it has been dropped before."""
        replicas = self[segment].replicas if segment in self else ()
        if dropped := next((replica for replica in replicas if replica.serial == serial), None):
            self._set_replicas(self[segment], (replica for replica in replicas if replica is not dropped))
        return dropped.shard if dropped else None

    def advance(self, may_promote: bool) -> None:
        if may_promote and self._awaiting_promotion:
            self._due, self._awaiting_promotion = self._due | self._awaiting_promotion, {}
        while self._due:
            if (one := self.get(self._due.popitem()[0])) is not None:
                self._advance(one, may_promote)

    def take_changes(self) -> Placement:
        changed, self._changed = self._changed, {}
        freed = tuple(segment for segment in changed if segment not in self)
        return Placement(tuple(self[segment] for segment in changed if segment in self), freed)

    def whole(self) -> Placement:
        return Placement(tuple(self[segment] for segment in self._announced), whole=True)

    def _advance(self, one: ReplicaSet, may_promote: bool) -> None:
        targets = self._balancer.targets[one.segment]
        self.moving.add(one.segment)
        if one.frozen:
            return
        replicas = [replica for replica in one.replicas if replica.complete or replica.shard in targets]
        replicas += [self._replica(shard, False) for shard in targets if shard not in one.shards]
        if not all(replica.complete for replica in replicas):
            self._set_replicas(one, replicas)
        elif one.primary != targets[0]:
            self._set_replicas(one._replace(frozen=may_promote), replicas)
            self._awaiting_promotion[one.segment] = None
        else:
            self._set_replicas(one, (replica for replica in replicas if replica.shard in targets))
            self.moving.remove(one.segment)

    def _replica(self, shard: int, complete: bool) -> Replica:
        return Replica(shard, self._log.next_number("replicas"), complete)

    def _set_replicas(self, one: ReplicaSet, replicas: Iterable[Replica]) -> None:
        self._set(one._replace(replicas=tuple(replicas)))

    def _set(self, new: ReplicaSet) -> None:
        if self[new.segment] != new:
            self._log.append(new)

    def _apply(self, new: ReplicaSet) -> None:
        segment = new.segment
        old, self[segment] = self.get(segment), new
        if old is None:
            self._balancer.targets[segment] = new.shards
        else:
            self.promotions += new.term != old.term
        if old is not None or self._log.is_replicated:
            self._announced[segment] = self._changed[segment] = self._due[segment] = None

    def _apply_removal(self, old: ReplicaSet) -> None:
        segment = old.segment
        del self[segment]
        self._balancer.remove(segment)
        self.moving.discard(segment)
        self.freed.append(segment)
        if segment in self._announced:
            self._changed[segment] = self._announced.pop(segment)

    def _apply_witnesses(self, record: Witnesses) -> None:
        self.witnesses = record


def _complete(one: ReplicaSet, lost: Collection[int]) -> list[int]:
    return [replica.shard for replica in one.replicas if replica.complete and replica.shard not in lost]
