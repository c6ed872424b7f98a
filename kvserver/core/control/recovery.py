"""Gathers the members of a job whose coordinator has been started again, and what they give back."""

from dataclasses import dataclass, field
from typing import TypeVar

from kvserver.core.control.membership import Peer
from kvserver.limits import HEARTBEAT_TIMEOUT_S, REDIAL_S
from kvserver.wire.books import Fence, Record, ShardRecord, Term, WorkerRecord, unpack_record
from kvserver.wire.control import Control
from kvserver.wire.replicas import Books, Rejoin

# How long members have to connect, before one without a connection counts as dead. A dial takes up to 1.5 s.
_CONNECT_S = 2.0

R = TypeVar("R", bound=Record)


@dataclass
class Returned:
    hello: Rejoin
    messages: list[Control] = field(default_factory=list)
    """Those of its `Rejoin`, and any that it has sent since."""


class Recovery:
    def __init__(self, fence: Fence | None) -> None:
        self.fence = fence
        """What the last coordinator on this machine has left there."""
        self.has_own_fence = False
        """Whether that is the fence of the coordinator that wrote the newest books."""
        self.returned: dict[Peer, Returned] = {}
        self.lost: dict[Peer, str] = {}
        self.serial = -1
        self._gone_shards: set[int] = set()
        self._gone_heard: dict[Peer, tuple[int, ...]] = {}
        self._records: list[Record] = []
        self._patience_s: dict[Peer, float] = {}
        """For each member in the newest books, and that has not gone with the old coordinator."""
        self._book_keepers: set[Peer] = set()
        self._neighbours: set[Peer] = set()
        """The workers on the old coordinator's host. They have died with it, or dial at once."""
        self._silent_s: dict[Peer, float] = {}
        self._elapsed_s = 0.0

    @property
    def has_books(self) -> bool:
        return not self._book_keepers.isdisjoint(self.returned)

    @property
    def awaited(self) -> list[Peer]:
        return [peer for peer in self._patience_s if peer not in self.lost and not self.is_back(peer)]

    @property
    def is_over(self) -> bool:
        return not self.awaited if self.has_books else self._elapsed_s > HEARTBEAT_TIMEOUT_S

    @property
    def all_could_connect(self) -> bool:
        """Until then, members with newer books may be on their way."""
        return self._elapsed_s >= _CONNECT_S

    def is_back(self, peer: Peer) -> bool:
        return peer in self.returned and len(self.returned[peer].messages) >= self.returned[peer].hello.length

    def is_usable(self, shard: ShardRecord) -> bool:
        """Whether it has neither gone with the old coordinator, nor been dropped by it."""
        return not shard.hello.coordinates and shard.number not in self._gone_shards

    def records(self, kind: type[R]) -> list[R]:
        return [record for record in self._records if isinstance(record, kind)]

    def receive(self, peer: Peer, message: Control) -> None:
        self._silent_s.pop(peer, None)
        if isinstance(message, Rejoin):
            self.returned[peer] = Returned(message)
        elif peer in self.returned:
            self.returned[peer].messages.append(message)
            if isinstance(message, Books):
                self._take_books(peer, message)

    def note_alive(self, peer: Peer) -> None:
        self._silent_s.pop(peer, None)

    def disconnected(self, peer: Peer) -> None:
        if peer in self.returned or self._elapsed_s >= (REDIAL_S if peer in self._neighbours else _CONNECT_S):
            self.lost[peer] = "died or lost its connection"

    def tick(self, elapsed_s: float) -> list[Peer]:
        """Return whom to ping."""
        self._elapsed_s += elapsed_s
        for peer in self.awaited:
            self._silent_s[peer] = self._silent_s.get(peer, 0) + elapsed_s
            if self._silent_s[peer] > (patience_s := max(self._patience_s[peer], _CONNECT_S)):
                self.lost[peer] = f"was silent for {patience_s:g} s: it is frozen, or cut off"
        return [peer for peer in dict.fromkeys([*self.awaited, *self.returned]) if peer not in self.lost]

    def _take_books(self, peer: Peer, books: Books) -> None:
        self._gone_heard[peer] = books.gone
        if books.lines and books.serial > self.serial:
            self.serial, self._records = books.serial, [unpack_record(line.value) for line in books.lines]
        self._find_gone_shards()
        workers = [one for one in self.records(WorkerRecord) if one.present]
        self._patience_s = {one.peer: one.hello.heartbeat_timeout_s for one in workers}
        shortest_s = min(self._patience_s.values(), default=HEARTBEAT_TIMEOUT_S)
        hosts = {shard.hello.host for shard in self.records(ShardRecord) if shard.hello.coordinates}
        self._neighbours = {one.peer for one in workers if one.hello.host in hosts}
        self._book_keepers = set()
        for shard in self.records(ShardRecord):
            if self.is_usable(shard):
                self._patience_s[shard.peer] = shortest_s
                if not shard.hello.relays:
                    self._book_keepers.add(shard.peer)

    def _find_gone_shards(self) -> None:
        """A worker that is not in the books may be another job's, whose numbers mean other shards."""
        heard = (self._gone_heard.get(one.peer, ()) for one in self.records(WorkerRecord))
        self._gone_shards = set().union(*heard)
        self.has_own_fence = self.fence is not None and self.fence.term in self.records(Term)
        if self.fence and self.has_own_fence:
            kept, shards = set(self.fence.servers), self.records(ShardRecord)
            self._gone_shards |= {one.number for one in shards if not (one.peer in kept or one.hello.relays)}
