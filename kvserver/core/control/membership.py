"""Who is in the job: admission, ranks and heartbeat timeouts."""

from collections import Counter
from dataclasses import dataclass
from typing import Generic, NamedTuple, TypeVar

from kvserver.core.control.ledger import Ledger
from kvserver.core.names import ranks_text
from kvserver.errors import KVStoreError, Mismatch, ServerLost, WorkerLost
from kvserver.limits import (
    HEARTBEAT_TIMEOUT_S,
    JOINS_MAX,
    MIB,
    RING_BYTES_MAX,
    RING_BYTES_MIN,
    SERVERS_MAX,
    START_WAIT_S,
)
from kvserver.wire.books import ShardRecord, WorkerRecord
from kvserver.wire.control import JoinServer, JoinWorker, Report

Peer = bytes
"""The transport's name for a connection."""

_SHARED_SETTINGS = {
    "deterministic": "deterministic",
    "asynchronous": "dist_async",
    "max_staleness": "max_staleness",
}

Hello = TypeVar("Hello", JoinWorker, JoinServer)


class Elasticity(NamedTuple):
    workers_min: int
    start_wait_s: float = START_WAIT_S
    """How long to wait for more workers once `workers_min` have joined."""
    anchored: bool = False
    """The job needs its anchor, the worker that asks for rank 0: it waits for it, and fails if it is lost."""


@dataclass(eq=False)
class Member(Generic[Hello]):
    peer: Peer
    hello: Hello
    number: int | None = None
    """A worker's rank, or a shard's `Serve.number`. Assigned at the start, unless a worker asked for one."""
    rank: int | None = None
    """In an elastic job, a worker's rank since the last step boundary. Its `number` never changes."""
    server: int | None = None
    """The index of a shard's server."""
    present: bool = True
    silent_s: float = 0.0
    report: Report | None = None
    late: bool = False
    """It is a shard that has joined the running job."""
    leaving: bool = False

    def __str__(self) -> str:
        if isinstance(self.hello, JoinServer) and self.hello.relays:
            return f"the relay that sums a host's pushes ({self.hello.label})"
        if isinstance(self.hello, JoinServer):
            return f"{self.name} at {self.hello.address} ({self.hello.label})"
        return f"{self.name} ({self.hello.label})"

    @property
    def name(self) -> str:
        if isinstance(self.hello, JoinWorker):
            return "a worker" if self.rank is None else f"rank {self.rank}"
        server = "a server" if self.server is None else f"server {self.server}"
        return f"shard {self.hello.shard} of {server}" if self.hello.shard else server

    def lost(self, how: str) -> KVStoreError:
        return (ServerLost if isinstance(self.hello, JoinServer) else WorkerLost)(f"{self} {how}")


AnyMember = Member[JoinWorker] | Member[JoinServer]


class Membership:
    def __init__(self, workers: int, servers: int, elasticity: Elasticity | None = None) -> None:
        self.ledger = Ledger()
        self.elasticity = elasticity
        self.workers_wanted = workers
        self.workers_min = elasticity.workers_min if elasticity else workers
        self.servers_wanted = servers
        self.workers: list[Member[JoinWorker]] = []
        self.servers: list[Member[JoinServer]] = []
        """One for each shard. That of a server which is joining the running job has no number yet."""
        self.gone_shards: list[int] = []
        """The numbers of those that the job has gone on without."""
        self.relays: list[Member[JoinServer]] = []
        self.relayed: dict[str, tuple[int, ...]] = {}
        """The ranks on each host that is to have a relay."""
        self.present: dict[Peer, AnyMember] = {}
        self.on_host = Counter[str]()
        """How many workers are present on each host."""
        self.active: set[int] = set()
        """The numbers of the workers that rounds and collective calls need."""

    @property
    def complete(self) -> bool:
        return len(self.workers) == self.workers_wanted and not self.servers_absent

    @property
    def shards(self) -> list[list[Member[JoinServer]]]:
        """The shards, grouped by server."""
        groups: dict[Peer | str, list[Member[JoinServer]]] = {}
        for shard in self.servers:
            groups.setdefault(shard.hello.group or shard.peer, []).append(shard)
        return list(groups.values())

    @property
    def servers_absent(self) -> int:
        return self.servers_wanted - sum(len(shards) == shards[0].hello.shards for shards in self.shards)

    @property
    def sufficient(self) -> bool:
        """Whether enough workers and servers have joined for the job to start."""
        anchored = self.elasticity and self.elasticity.anchored
        return (
            len(self.workers) >= self.workers_min
            and not self.servers_absent
            and (not anchored or any(worker.hello.rank == 0 for worker in self.workers))
        )

    @property
    def present_workers(self) -> list[Member[JoinWorker]]:
        return [worker for worker in self.workers if worker.present]

    def at_work(self) -> list[Peer]:
        return [peer for peer, member in self.present.items() if member.number is not None]

    def is_taken(self, hello: JoinWorker) -> bool:
        """Whether a worker that is present holds the place that this one asks for."""
        others = self.present_workers
        asked = not self.elasticity and hello.rank is not None
        return len(others) >= self.workers_wanted or (
            asked and any(one.number == hello.rank for one in others)
        )

    def admit_worker(self, peer: Peer, hello: JoinWorker) -> None:
        others = self.present_workers
        (self._check_elastic if self.elasticity else self._check_fixed)(hello, others)
        for other in others[:1]:
            for setting, text in _SHARED_SETTINGS.items():
                if (mine := getattr(hello, setting)) != (theirs := getattr(other.hello, setting)):
                    raise Mismatch(f"this worker has {text}={mine}, but {other} has {text}={theirs}")
        rank = None if self.elasticity else hello.rank
        self.present[peer] = worker = Member(peer, hello, rank, rank)
        self.workers.append(worker)
        self.on_host[hello.host] += 1

    def _check_elastic(self, hello: JoinWorker, others: list[Member[JoinWorker]]) -> None:
        """Check a worker for an elastic job. A requested rank only sets the order of the initial workers."""
        if hello.asynchronous:
            raise Mismatch("an elastic job needs synchronous steps, and dist_async has none. Use dist_sync.")
        # Until the anchor has come, one place is kept for it.
        kept = self.elasticity and self.elasticity.anchored and not self.active and hello.rank != 0
        if len(others) + bool(kept and all(other.hello.rank != 0 for other in others)) >= self.workers_wanted:
            raise KVStoreError(f"the job is full: it takes at most {self.workers_wanted} workers")
        if len(self.workers) >= JOINS_MAX:
            raise KVStoreError(
                f"the job has reached its limit of {JOINS_MAX:,} joins. Restart it from a checkpoint."
            )

    def _check_fixed(self, hello: JoinWorker, others: list[Member[JoinWorker]]) -> None:
        wanted = self.workers_wanted
        if hello.expected_workers not in (None, wanted):
            raise Mismatch(
                f"the launcher started {hello.expected_workers} workers, but the servers expect {wanted}"
            )
        if hello.rank is not None and not 0 <= hello.rank < wanted:
            raise Mismatch(f"rank {hello.rank} is out of range: the job has ranks 0 to {wanted - 1}")
        if len(self.workers) == wanted:
            raise KVStoreError(f"the job is full: all of its {wanted} workers have already joined")
        for other in others:
            if hello.rank is not None and other.number == hello.rank:
                raise Mismatch(f"rank {hello.rank} is already taken by {other.hello.label}")

    def admit_server(self, peer: Peer, hello: JoinServer) -> None:
        # One place is kept for the coordinator's own server.
        firsts = [shards[0].hello for shards in self.shards]
        joined = sum(not first.coordinates for first in firsts)
        expected = hello.group and any(first.group == hello.group for first in firsts)
        if not self.servers_absent or (
            not expected
            and (
                len(firsts) == self.servers_wanted
                or (not hello.coordinates and joined == self.servers_wanted - 1)
            )
        ):
            raise KVStoreError(
                f"the job is full: it was started with --servers {self.servers_wanted}. More can join once "
                "it runs, unless its servers are persistent or have an updater."
            )
        self._add_shard(peer, hello)

    def admit_late(self, peer: Peer, hello: JoinServer) -> list[Member[JoinServer]]:
        """Add a shard to the running job. Return all of its server's, once they are here."""
        if len(self.shards) >= SERVERS_MAX or len(self.gone_shards) >= JOINS_MAX:
            raise KVStoreError(
                f"the job is full: it takes {SERVERS_MAX:,} servers at a time, and {JOINS_MAX:,} in all"
            )
        shards = self.siblings(self._add_shard(peer, hello))
        return shards if len(shards) == hello.shards else []

    def number_late(self, shards: list[Member[JoinServer]]) -> None:
        """A server takes the lowest free index, and 0 is the coordinator's. Shards get new numbers."""
        taken = {shard.server for shard in self.servers} | (set() if shards[0].hello.coordinates else {0})
        index = min(set(range(len(taken) + 1)) - taken)
        numbers = [one.number or 0 for one in self.servers + self.relays]
        for number, shard in enumerate(shards, max(*numbers, *self.gone_shards) + 1):
            shard.number, shard.server, shard.late = number, index, True
            self.book(shard)

    def siblings(self, shard: Member[JoinServer]) -> list[Member[JoinServer]]:
        return sorted(
            next(shards for shards in self.shards if shard in shards), key=lambda one: one.hello.shard
        )

    def retire(self, shard: Member[JoinServer]) -> None:
        self.present.pop(shard.peer, None)
        shard.present = False
        self.servers.remove(shard)
        if shard.number is not None:
            self.gone_shards.append(shard.number)
            self.ledger.put(("shard", shard.number), None)
            self.ledger.set_tally("shards", max(self.ledger.tallies.get("shards", 0), shard.number + 1))

    def book(self, member: AnyMember) -> None:
        if (number := member.number) is None:
            return
        if isinstance(member.hello, JoinWorker):
            self.ledger.put(
                ("worker", number), WorkerRecord(number, member.peer, member.hello, member.present)
            )
        else:
            record = ShardRecord(
                number, member.peer, member.hello, member.server, member.leaving, member.late
            )
            self.ledger.put(("shard", number), record)

    def _add_shard(self, peer: Peer, hello: JoinServer) -> Member[JoinServer]:
        for other in self.servers:
            if other.hello.updater != hello.updater:
                raise Mismatch(
                    f"this server has --updater {hello.updater!r}, but {other} has {other.hello.updater!r}"
                )
        self.servers.append(Member(peer, hello))
        self.present[peer] = self.servers[-1]
        return self.servers[-1]

    def admit_relay(self, peer: Peer, hello: JoinServer) -> None:
        if hello.host not in self.relayed.keys() - {relay.hello.host for relay in self.relays}:
            raise KVStoreError("the job does not expect a relay on this host")
        self.relays.append(Member(peer, hello, len(self.servers) + len(self.relays)))
        self.present[peer] = self.relays[-1]

    def relay_of(self, worker: AnyMember) -> Member[JoinServer] | None:
        return next((relay for relay in self.relays if relay.hello.host == worker.hello.host), None)

    def finalize(self) -> None:
        """Fix the initial members: sort workers by rank, number the shards, and pick the hosts for relays."""
        free = iter(sorted(set(range(self.workers_wanted)) - {worker.number for worker in self.workers}))
        for worker in sorted(self.workers, key=lambda one: (one.hello.rank is None, one.hello.rank)):
            worker.rank = worker.number = next(free) if worker.number is None else worker.number
        self.active.update(range(len(self.workers)))
        self.workers.sort(key=lambda worker: worker.number or 0)
        self.number_servers()
        # A relay changes the order of addition, makes workers wait for each other, and cuts keys into slices.
        # An elastic job could not survive the loss of one.
        job = self.workers[0].hello
        possible = not (
            job.deterministic or job.asynchronous or self.servers[0].hello.updater or self.elasticity
        )
        if possible and all(worker.hello.sums_on_host for worker in self.workers):
            hosts: dict[str, tuple[int, ...]] = {}
            for rank, worker in enumerate(self.workers):
                hosts[worker.hello.host] = (*hosts.get(worker.hello.host, ()), rank)
            serving = {server.hello.host for server in self.servers}
            self.relayed = {
                host: ranks for host, ranks in hosts.items() if len(ranks) > 1 and serving != {host}
            }

    def number_servers(self) -> None:
        for index, shards in enumerate(
            sorted(self.shards, key=lambda shards: not shards[0].hello.coordinates)
        ):
            for shard in shards:
                shard.server = index
        self.servers.sort(key=lambda shard: (shard.hello.shard, shard.server))
        for number, server in enumerate(self.servers):
            server.number = number

    def for_next_job(self) -> "Membership":
        """The same servers, and no workers yet."""
        members = Membership(self.workers_wanted, self.servers_wanted, self.elasticity)
        members.servers = self.servers
        members.present = {server.peer: server for server in self.servers}
        return members

    def ring_bytes(self, server: Member[JoinServer]) -> int:
        """The shared memory, each way, between a server and each of the workers on its host."""
        neighbours = self.on_host[server.hello.host] * max(server.hello.shards, 1)
        share_bytes = 2 * RING_BYTES_MAX // MIB // max(neighbours, 2) * MIB
        return max(share_bytes, RING_BYTES_MIN) if server.hello.mailbox else 0

    def remove(self, member: AnyMember, free_place: bool) -> None:
        member.present = False
        del self.present[member.peer]
        self.on_host[member.hello.host] -= isinstance(member.hello, JoinWorker)
        self.book(member)
        if free_place:
            self.workers = [worker for worker in self.workers if worker is not member]
            self.servers = [server for server in self.servers if server is not member]

    def patience_s(self, member: AnyMember) -> float:
        """How long a member may be silent. A server gets the shortest timeout that any worker asked for."""
        if isinstance(member.hello, JoinWorker):
            return member.hello.heartbeat_timeout_s
        asked = [
            one.hello.heartbeat_timeout_s
            for one in self.present.values()
            if isinstance(one.hello, JoinWorker)
        ]
        return min(asked, default=HEARTBEAT_TIMEOUT_S)

    def absent_text(self) -> str:
        absent = []
        if len(self.workers) < self.workers_min < self.workers_wanted:
            absent.append(f"{self.workers_min - len(self.workers)} of at least {self.workers_min} workers")
        elif workers := self.workers_wanted - len(self.workers):
            ranks = set(range(self.workers_wanted)) - {worker.number for worker in self.workers}
            which = f" ({ranks_text(ranks)})" if len(ranks) == workers else ""
            absent.append(f"{workers} of {self.workers_wanted} workers{which}")
        if servers := self.servers_absent:
            absent.append(f"{servers} of {self.servers_wanted} servers")
        return " and ".join(absent) + " to join"
