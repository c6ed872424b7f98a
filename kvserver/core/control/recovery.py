"""Gathers the members of a job whose coordinator has been started again, and what they give back."""

from dataclasses import dataclass, field
from typing import TypeVar

from kvserver.core.control.membership import Peer
from kvserver.limits import HEARTBEAT_TIMEOUT_S, REDIAL_S
from kvserver.wire.books import Record, ShardRecord, WorkerRecord, unpack_record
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
    def __init__(self) -> None:
        self.returned: dict[Peer, Returned] = {}
        self.lost: dict[Peer, str] = {}
        self.serial = -1
        self.gone_shards: set[int] = set()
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
        return [peer for peer in self._patience_s if peer not in self.lost and not self._is_back(peer)]

    @property
    def is_over(self) -> bool:
        return not self.awaited if self.has_books else self._elapsed_s > HEARTBEAT_TIMEOUT_S

    def records(self, kind: type[R]) -> list[R]:
        return [record for record in self._records if isinstance(record, kind)]

    def receive(self, peer: Peer, message: Control) -> None:
        self._silent_s.pop(peer, None)
        if isinstance(message, Rejoin):
            self.returned[peer] = Returned(message)
        elif peer in self.returned:
            self.returned[peer].messages.append(message)
            if isinstance(message, Books):
                self._take_books(message)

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

    def _is_back(self, peer: Peer) -> bool:
        return peer in self.returned and len(self.returned[peer].messages) >= self.returned[peer].hello.length

    def _take_books(self, books: Books) -> None:
        self.gone_shards.update(books.gone)
        if books.lines and books.serial > self.serial:
            self.serial, self._records = books.serial, [unpack_record(line.value) for line in books.lines]
        workers = [one for one in self.records(WorkerRecord) if one.present]
        self._patience_s = {one.peer: one.hello.heartbeat_timeout_s for one in workers}
        shortest_s = min(self._patience_s.values(), default=HEARTBEAT_TIMEOUT_S)
        hosts = {shard.hello.host for shard in self.records(ShardRecord) if shard.hello.coordinates}
        self._neighbours = {one.peer for one in workers if one.hello.host in hosts}
        self._book_keepers = set()
        for shard in self.records(ShardRecord):
            if not (shard.hello.coordinates or shard.number in self.gone_shards):
                self._patience_s[shard.peer] = shortest_s
                if not shard.hello.relays:
                    self._book_keepers.add(shard.peer)
