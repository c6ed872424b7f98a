"""The processes that the coordinator has admitted: workers, the shards of servers, and clients."""

from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from kvserver.errors import KVStoreError, ServerLost, WorkerLost
from kvserver.wire.control import JoinServer, JoinWorker, Report, Role

Peer = bytes
"""The transport's name for a connection."""

Hello = TypeVar("Hello", JoinWorker, JoinServer)


@dataclass(eq=False)
class Member(Generic[Hello]):
    peer: Peer
    hello: Hello
    number: int | None = None
    """What the others know it by. In a job of fixed size, a worker's number is its rank."""
    rank: int | None = None
    """In an elastic job, a worker's rank since the last step boundary. Its `number` never changes."""
    server: int | None = None
    """The index of a shard's server."""
    job: int | None = None
    """The number of the job in the last `Serve` or `Start` that it was sent."""
    present: bool = True
    silent_s: float = 0.0
    report: Report | None = None
    late: bool = False
    """It is a shard that joined after the store had opened."""
    leaving: bool = False

    def __str__(self) -> str:
        if isinstance(self.hello, JoinWorker):
            return f"{self.name} ({self.hello.label})"
        return f"{self.name} at {self.hello.address} ({self.hello.label})"

    @property
    def name(self) -> str:
        if isinstance(self.hello, JoinWorker):
            return "a worker" if self.rank is None else f"rank {self.rank}"
        server = "a server" if self.server is None else f"server {self.server}"
        return f"shard {self.hello.shard} of {server}" if self.hello.shard else server

    @property
    def is_shard(self) -> bool:
        return isinstance(self.hello, JoinServer)

    @property
    def is_worker(self) -> bool:
        return isinstance(self.hello, JoinWorker) and self.hello.role is Role.WORKER

    @property
    def is_client(self) -> bool:
        return isinstance(self.hello, JoinWorker) and self.hello.role is not Role.WORKER

    def lost(self, how: str) -> KVStoreError:
        return (ServerLost if isinstance(self.hello, JoinServer) else WorkerLost)(f"{self} {how}")


AnyMember = Member[Any]
WorkerMember = Member[JoinWorker]
ShardMember = Member[JoinServer]


class PresentMembers(dict[Peer, AnyMember]):
    """The members that are present."""

    changes = 0
    """How many times one has come or gone."""

    def add(self, peer: Peer, hello: Hello) -> Member[Hello]:
        self.changes += 1
        member = self[peer] = Member(peer, hello)
        return member

    def remove(self, member: AnyMember) -> None:
        if member.present:
            self.changes += 1
            member.present = False
            del self[member.peer]
