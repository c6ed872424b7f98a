"""Gathers the members that connect to a restarted coordinator, and the copies of the log that they bring."""

from dataclasses import dataclass, field
from typing import TypeVar

from kvserver.core.control.members import Peer
from kvserver.limits import HEARTBEAT_TIMEOUT_S, REDIAL_S
from kvserver.wire.control import Control, Ping
from kvserver.wire.records import (
    Fence,
    JobRecord,
    Lineage,
    Record,
    ShardRecord,
    WorkerRecord,
    in_order,
    unpack_record,
)
from kvserver.wire.replicas import LogEntries, Rejoin, ShardsGone

# How long members have to connect, before one without a connection counts as dead. A dial takes up to 1.5 s.
CONNECT_S = 2.0

R = TypeVar("R", bound=Record)


@dataclass
class Returned:
    hello: Rejoin
    messages: list[Control] = field(default_factory=list)
    """Those of its `Rejoin`, and any that it has sent since."""


class Rejoining:
    def __init__(self, fence: Fence | None) -> None:
        self.fence = fence
        """What the last coordinator on this machine has left there."""
        self.has_own_fence = False
        """Whether that is the fence of the coordinator that wrote the newest log."""
        self.returned: dict[Peer, Returned] = {}
        self.lost: dict[Peer, str] = {}
        self.log_serial = -1
        self.log: list[Record] = []
        """The newest copy, in the order in which to apply it."""
        self._gone_shards: set[int] = set()
        self._gone_heard: dict[Peer, set[int]] = {}
        self._patience_s: dict[Peer, float] = {}
        """For each member in the newest log that has not gone with the old coordinator."""
        self._usable_shards: set[Peer] = set()
        self._neighbours: set[Peer] = set()
        """The workers on the old coordinator's host. They have died with it, or dial at once."""
        self._silent_s: dict[Peer, float] = {}
        self._elapsed_s = 0.0

    @property
    def awaited(self) -> list[Peer]:
        return [peer for peer in self._patience_s if peer not in self.lost and not self.is_back(peer)]

    @property
    def is_over(self) -> bool:
        has_log = not self._usable_shards.isdisjoint(self.returned)
        return not self.awaited if has_log else self._elapsed_s > HEARTBEAT_TIMEOUT_S

    @property
    def all_could_connect(self) -> bool:
        """Until then, members with a newer log may be on their way."""
        return self._elapsed_s >= CONNECT_S

    @property
    def shards(self) -> list[ShardRecord]:
        return [one for one in self.records(ShardRecord) if one.present]

    @property
    def workers(self) -> list[WorkerRecord]:
        return [one for one in self.records(WorkerRecord) if one.present]

    def is_back(self, peer: Peer) -> bool:
        return peer in self.returned and len(self.returned[peer].messages) >= self.returned[peer].hello.length

    def is_usable(self, shard: ShardRecord) -> bool:
        """Whether it has neither gone with the old coordinator, nor been dropped by it."""
        return not shard.hello.coordinates and shard.number not in self._gone_shards

    def records(self, kind: type[R]) -> list[R]:
        return [record for record in self.log if isinstance(record, kind)]

    def receive(self, peer: Peer, message: Control) -> None:
        self._silent_s.pop(peer, None)
        if isinstance(message, Rejoin):
            self.returned[peer] = Returned(message)
        elif peer in self.returned and not isinstance(message, Ping):
            self.returned[peer].messages.append(message)
            if isinstance(message, ShardsGone):
                self._gone_heard[peer] = set(message.numbers)
                self._review()
            elif isinstance(message, LogEntries) and message.entries and message.serial > self.log_serial:
                self._take_log(message)

    def disconnected(self, peer: Peer) -> None:
        if peer in self.returned or self._elapsed_s >= (REDIAL_S if peer in self._neighbours else CONNECT_S):
            self.lost[peer] = "died or lost its connection"

    def tick(self, elapsed_s: float) -> list[Peer]:
        """Return whom to ping."""
        self._elapsed_s += elapsed_s
        for peer in self.awaited:
            self._silent_s[peer] = self._silent_s.get(peer, 0) + elapsed_s
            if self._silent_s[peer] > (patience_s := max(self._patience_s[peer], CONNECT_S)):
                self.lost[peer] = f"was silent for {patience_s:g} s: it is frozen, or cut off"
        return [peer for peer in dict.fromkeys([*self.awaited, *self.returned]) if peer not in self.lost]

    def _take_log(self, log: LogEntries) -> None:
        self.log_serial, self.log = log.serial, in_order(unpack_record(one.value) for one in log.entries)
        # The workers of a job that had yet to run have had no `Start`, so they have ended.
        if not any(job.first_workers for job in self.records(JobRecord)):
            self.log = [one for one in self.log if not isinstance(one, WorkerRecord)]
        self._review()

    def _review(self) -> None:
        shards, workers = self.shards, self.workers
        # A worker that is not in the log may be another store's, whose numbers mean other shards.
        heard = (self._gone_heard.get(one.peer, ()) for one in self.records(WorkerRecord))
        self._gone_shards = set().union(*heard)
        self.has_own_fence = self.fence is not None and self.fence.lineage in self.records(Lineage)
        if self.fence and self.has_own_fence:
            self._gone_shards |= {one.number for one in shards if one.peer not in self.fence.shards}
        usable = [one.peer for one in shards if self.is_usable(one)]
        self._usable_shards = set(usable)
        self._patience_s = {one.peer: one.hello.heartbeat_timeout_s for one in workers}
        shortest_s = min(self._patience_s.values(), default=HEARTBEAT_TIMEOUT_S)
        self._patience_s |= dict.fromkeys(usable, shortest_s)
        hosts = {shard.hello.host for shard in shards if shard.hello.coordinates}
        self._neighbours = {one.peer for one in workers if one.hello.host in hosts}
