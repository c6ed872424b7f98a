"""The servers of a store: admitting their shards, and numbering them."""

from kvserver.core.control.log import RecordLog
from kvserver.core.control.members import Peer, PresentMembers, ShardMember
from kvserver.errors import KVStoreError, Mismatch
from kvserver.features import Feature, require_compatible
from kvserver.limits import JOINS_MAX, SERVERS_MAX
from kvserver.wire.control import JoinServer
from kvserver.wire.records import ShardRecord


class Servers:
    def __init__(self, wanted: int, members: PresentMembers, log: RecordLog) -> None:
        """The store opens once `wanted` servers have joined."""
        self.wanted = wanted
        self.shards: list[ShardMember] = []
        """A shard has no number until the store opens or, if it comes later, until it is given keys."""
        self.gone: list[int] = []
        """The numbers of the shards that the store has gone on without."""
        self.changes = 0
        """It rises whenever a shard comes late, begins to leave, or is gone."""
        self._members = members
        self._log = log
        log.on(ShardRecord, self._apply)

    @property
    def numbered(self) -> list[ShardMember]:
        return [shard for shard in self.shards if shard.number is not None]

    @property
    def by_server(self) -> list[list[ShardMember]]:
        groups: dict[Peer | str, list[ShardMember]] = {}
        for shard in self.shards:
            groups.setdefault(shard.hello.group or shard.peer, []).append(shard)
        return list(groups.values())

    @property
    def absent(self) -> int:
        """How many more must join before the store can open."""
        if self.gone or self.numbered:
            return 0
        return self.wanted - sum(len(shards) == shards[0].hello.shards for shards in self.by_server)

    @property
    def absent_text(self) -> str:
        return f"{absent} of {self.wanted} servers" if (absent := self.absent) else ""

    @property
    def have_updater(self) -> bool:
        return any(shard.hello.updater for shard in self.shards[:1])

    def siblings(self, shard: ShardMember) -> list[ShardMember]:
        """All shards of its server, in order."""
        shards = next(shards for shards in self.by_server if shard in shards)
        return sorted(shards, key=lambda one: one.hello.shard)

    def admit_first(self, peer: Peer, hello: JoinServer) -> None:
        firsts = [shards[0].hello for shards in self.by_server]
        # One place is reserved for the coordinator's own server.
        others = sum(not first.coordinates for first in firsts)
        is_full = len(firsts) == self.wanted or (not hello.coordinates and others == self.wanted - 1)
        is_expected = hello.group and any(first.group == hello.group for first in firsts)
        if not self.absent or (is_full and not is_expected):
            raise KVStoreError(
                f"the job is full: it was started with --servers {self.wanted}. More can join once it runs, "
                "unless its servers have an updater."
            )
        self._admit(peer, hello)

    def admit_late(self, peer: Peer, hello: JoinServer) -> list[ShardMember]:
        """Return all shards of its server, once the last of them has joined."""
        require_compatible(Feature.SERVER_CHANGES, Feature.UPDATER if self.have_updater else None)
        if len(self.by_server) >= SERVERS_MAX or len(self.gone) >= JOINS_MAX:
            raise KVStoreError(
                f"the job is full: it takes {SERVERS_MAX:,} servers at a time, and {JOINS_MAX:,} in all"
            )
        shards = self.siblings(self._admit(peer, hello))
        return shards if len(shards) == hello.shards else []

    def number_first(self) -> None:
        """Server 0 is the coordinator's. The first shard of each server has that server's index."""
        ordered = sorted(self.by_server, key=lambda shards: not shards[0].hello.coordinates)
        index = {shard: server for server, shards in enumerate(ordered) for shard in shards}
        self.shards.sort(key=lambda shard: (shard.hello.shard, index[shard]))
        for shard in self.shards:
            self._log.append(ShardRecord(self.next_number(), shard.peer, shard.hello, index[shard]))

    def number_late(self, shards: list[ShardMember]) -> None:
        """A server takes the lowest free index, and 0 is the coordinator's. Shards get new numbers."""
        taken = {shard.server for shard in self.shards} | (set() if shards[0].hello.coordinates else {0})
        index = min(set(range(len(taken) + 1)) - taken)
        for shard in shards:
            self._log.append(ShardRecord(self.next_number(), shard.peer, shard.hello, index, late=True))

    def next_number(self) -> int:
        return self._log.next_number("shards") - 1

    def set_leaving(self, shards: list[ShardMember], leaving: bool) -> None:
        for shard in shards:
            self._log.append(_record_of(shard)._replace(leaving=leaving))

    def remove(self, shard: ShardMember) -> None:
        if shard.number is None:
            self._discard(shard)
        else:
            self._log.append(_record_of(shard)._replace(present=False))

    def _admit(self, peer: Peer, hello: JoinServer) -> ShardMember:
        if self._log.is_replicated and hello.updater:
            require_compatible(Feature.REPLICAS, Feature.UPDATER)
        for other in self.shards[:1]:
            if other.hello.updater != hello.updater:
                raise Mismatch(
                    f"this server has --updater {hello.updater!r}, but {other} has {other.hello.updater!r}"
                )
        return self._add(peer, hello)

    def _add(self, peer: Peer, hello: JoinServer) -> ShardMember:
        self.shards.append(self._members.add(peer, hello))
        return self.shards[-1]

    def _discard(self, shard: ShardMember) -> None:
        self._members.remove(shard)
        self.shards.remove(shard)

    def _apply(self, record: ShardRecord) -> None:
        shard = self._members.get(record.peer) or self._add(record.peer, record.hello)
        shard.number, shard.server = record.number, record.server
        shard.late, shard.leaving = record.late, record.leaving
        self.changes += record.late or record.leaving or not record.present
        if not record.present:
            self.gone.append(record.number)
            self._discard(shard)


def _record_of(shard: ShardMember) -> ShardRecord:
    return ShardRecord(
        shard.number or 0, shard.peer, shard.hello, shard.server or 0, shard.late, shard.leaving
    )
