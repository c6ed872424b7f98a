"""Who is in the job: admission, ranks, and signs of life."""

from dataclasses import dataclass
from typing import Generic, TypeVar

from kvserver.core.names import ranks_text
from kvserver.errors import KVStoreError, Mismatch, ServerLost, WorkerLost
from kvserver.limits import HEARTBEAT_TIMEOUT_S
from kvserver.wire.control import JoinServer, JoinWorker, Report, Route
from kvserver.wire.tickets import key_material, ticket

Peer = bytes
"""The transport's name for a connection."""

_SHARED_SETTINGS = {
    "deterministic": "deterministic",
    "asynchronous": "dist_async",
    "max_staleness": "max_staleness",
}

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
        if isinstance(self.hello, JoinServer) and self.hello.relays:
            return f"the relay that sums a host's pushes ({self.hello.label})"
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
        self.relays: list[Member[JoinServer]] = []
        self.relayed: dict[str, tuple[int, ...]] = {}
        """The ranks on each host that is to have a relay."""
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
            for setting, text in _SHARED_SETTINGS.items():
                if (mine := getattr(hello, setting)) != (theirs := getattr(other.hello, setting)):
                    raise Mismatch(f"this worker has {text}={mine}, but {other} has {text}={theirs}")
        self.workers.append(Member(peer, hello, hello.rank))
        self.present[peer] = self.workers[-1]

    def admit_server(self, peer: Peer, hello: JoinServer) -> None:
        # One place is kept for the coordinator's own server.
        joined = sum(not server.hello.coordinates for server in self.servers)
        if len(self.servers) == self.servers_wanted or (
            not hello.coordinates and joined == self.servers_wanted - 1
        ):
            raise KVStoreError(f"the job is full: it was started with --servers {self.servers_wanted}")
        for other in self.servers:
            if other.hello.updater != hello.updater:
                raise Mismatch(
                    f"this server has --updater {hello.updater!r}, but {other} has {other.hello.updater!r}"
                )
        self.servers.append(Member(peer, hello))
        self.present[peer] = self.servers[-1]

    def admit_relay(self, peer: Peer, hello: JoinServer) -> None:
        if hello.host not in self.relayed.keys() - {relay.hello.host for relay in self.relays}:
            raise KVStoreError("the job has no use for a relay on this host")
        self.relays.append(Member(peer, hello, len(self.servers) + len(self.relays)))
        self.present[peer] = self.relays[-1]

    def relay_of(self, worker: AnyMember) -> Member[JoinServer] | None:
        return next((relay for relay in self.relays if relay.hello.host == worker.hello.host), None)

    def close_roll(self) -> None:
        """Put `workers` in order of rank and `servers` of index, and choose the hosts that get a relay."""
        free = iter(sorted(set(range(self.workers_wanted)) - {worker.number for worker in self.workers}))
        for worker in self.workers:
            worker.number = next(free) if worker.number is None else worker.number
        self.workers.sort(key=lambda worker: worker.number or 0)
        self.servers.sort(key=lambda server: not server.hello.coordinates)
        for number, server in enumerate(self.servers):
            server.number = number
        # Summing on a host changes the order of addition, makes workers wait for each other, and cuts keys.
        job = self.workers[0].hello
        possible = not (job.deterministic or job.asynchronous or self.servers[0].hello.updater)
        if possible and all(worker.hello.sums_on_host for worker in self.workers):
            hosts: dict[str, tuple[int, ...]] = {}
            for rank, worker in enumerate(self.workers):
                hosts[worker.hello.host] = (*hosts.get(worker.hello.host, ()), rank)
            serving = {server.hello.host for server in self.servers}
            self.relayed = {
                host: ranks for host, ranks in hosts.items() if len(ranks) > 1 and serving != {host}
            }

    def routes(self, client: AnyMember, sender: int) -> tuple[Route, ...]:
        """The ways to every server and, for a worker with a relay, to that."""
        relay = self.relay_of(client) if isinstance(client.hello, JoinWorker) else None
        return tuple(
            Route(
                "its host's relay" if server is relay else f"server {server.number}",
                server.hello.address,
                ticket(server.hello.secret, sender),
                server.hello.host == client.hello.host,
                server.hello.mailbox,
                key_material(server.hello.secret),
            )
            for server in [*self.servers, *([relay] if relay else [])]
        )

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
