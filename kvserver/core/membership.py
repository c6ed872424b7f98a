"""Who is in the job: admission, ranks, and signs of life."""

from dataclasses import dataclass
from typing import Generic, TypeVar

from kvserver.core.names import ranks_text
from kvserver.errors import KVStoreError, Mismatch, ServerLost, WorkerLost
from kvserver.limits import HEARTBEAT_TIMEOUT_S
from kvserver.wire.control import JoinServer, JoinWorker, Report

Peer = bytes
"""The transport's name for a connection."""

Hello = TypeVar("Hello", JoinWorker, JoinServer)


@dataclass(eq=False)
class Member(Generic[Hello]):
    peer: Peer
    hello: Hello
    number: int | None = None
    """The rank of a worker or the index of a server. Those not asked for are given out at the start."""
    present: bool = True
    silent_s: float = 0.0
    report: Report | None = None

    def __str__(self) -> str:
        if isinstance(self.hello, JoinServer):
            name = "a server" if self.number is None else f"server {self.number}"
            return f"{name} at {self.hello.address} ({self.hello.label})"
        name = "a worker" if self.number is None else f"rank {self.number}"
        return f"{name} ({self.hello.label})"

    def lost(self, how: str) -> KVStoreError:
        return (ServerLost if isinstance(self.hello, JoinServer) else WorkerLost)(f"{self} {how}")


AnyMember = Member[JoinWorker] | Member[JoinServer]


class Membership:
    def __init__(self, workers: int, servers: int) -> None:
        self.workers_wanted = workers
        self.servers_wanted = servers
        self.workers: list[Member[JoinWorker]] = []
        self.servers: list[Member[JoinServer]] = []
        self.present: dict[Peer, AnyMember] = {}

    @property
    def complete(self) -> bool:
        return len(self.workers) == self.workers_wanted and len(self.servers) == self.servers_wanted

    def admit_worker(self, peer: Peer, hello: JoinWorker) -> None:
        wanted = self.workers_wanted
        if hello.expected_workers not in (None, wanted):
            raise Mismatch(
                f"the launcher started {hello.expected_workers} workers, but the servers expect {wanted}"
            )
        if hello.rank is not None and not 0 <= hello.rank < wanted:
            raise Mismatch(f"rank {hello.rank} is out of range: the job has ranks 0 to {wanted - 1}")
        if len(self.workers) == wanted:
            raise KVStoreError(f"the job is full: all of its {wanted} workers have already joined")
        for other in self.workers:
            if hello.rank is not None and other.number == hello.rank:
                raise Mismatch(f"rank {hello.rank} is already taken by {other.hello.label}")
            if other.hello.deterministic != hello.deterministic:
                raise Mismatch(
                    f"this worker passed deterministic={hello.deterministic}, but {other} passed the opposite"
                )
        self.workers.append(Member(peer, hello, hello.rank))
        self.present[peer] = self.workers[-1]

    def admit_server(self, peer: Peer, hello: JoinServer) -> None:
        # One place is kept for the coordinator's own server.
        joined = sum(not server.hello.coordinates for server in self.servers)
        if len(self.servers) == self.servers_wanted or (
            not hello.coordinates and joined == self.servers_wanted - 1
        ):
            raise KVStoreError(f"the job is full: it was started with --servers {self.servers_wanted}")
        self.servers.append(Member(peer, hello))
        self.present[peer] = self.servers[-1]

    def assign_numbers(self) -> None:
        """Afterwards `workers` is in order of rank, and `servers` of index."""
        free = iter(sorted(set(range(self.workers_wanted)) - {worker.number for worker in self.workers}))
        for worker in self.workers:
            worker.number = next(free) if worker.number is None else worker.number
        self.workers.sort(key=lambda worker: worker.number or 0)
        self.servers.sort(key=lambda server: not server.hello.coordinates)
        for number, server in enumerate(self.servers):
            server.number = number

    def remove(self, member: AnyMember, free_place: bool) -> None:
        member.present = False
        del self.present[member.peer]
        if free_place:
            self.workers = [worker for worker in self.workers if worker is not member]
            self.servers = [server for server in self.servers if server is not member]

    def patience_s(self, member: AnyMember) -> float:
        """How long a member may be silent. A server gets what the least patient worker asked for."""
        if isinstance(member.hello, JoinWorker):
            return member.hello.heartbeat_timeout_s
        return min((worker.hello.heartbeat_timeout_s for worker in self.workers), default=HEARTBEAT_TIMEOUT_S)

    def absent_text(self) -> str:
        absent = []
        if workers := self.workers_wanted - len(self.workers):
            ranks = set(range(self.workers_wanted)) - {worker.number for worker in self.workers}
            which = f" ({ranks_text(ranks)})" if len(ranks) == workers else ""
            absent.append(f"{workers} of {self.workers_wanted} workers{which}")
        if servers := self.servers_wanted - len(self.servers):
            absent.append(f"{servers} of {self.servers_wanted} servers")
        return " and ".join(absent) + " to join"
