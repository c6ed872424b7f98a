"""The control messages by which segments get copies and move, and by which a job outlives its coordinator.

peer                      coordinator
Booked              <-    Books: to the servers before anything that depends on them is sent to anyone
                    <-    Placement: to the servers and, once they all have it, to whoever sends to them
CanResend             <-    Placement with `keep`
ReplicaComplete, Frozen      ->    from a segment's primary
NoRoom              ->    from a shard that was to hold a copy
Leave               ->    from a server: Placement until it holds nothing, and then Stop
Unreachable         ->    nothing if that shard is lost anyway, and otherwise Fail
Rejoin              ->    first, to a coordinator that has been started again
"""

from collections.abc import Iterable
from typing import NamedTuple


class Route(NamedTuple):
    name: str
    address: str
    near: bool
    """The server is on the same host."""
    mailbox: str
    secret: bytes = b""
    ring_bytes: int = 0
    number: int = 0
    """The shard's `Serve.number`."""


class Replica(NamedTuple):
    shard: int
    serial: int
    """Unique in the job. A new one begins a new stream of changes."""
    complete: bool
    """It has all that the primary has shown to anyone, so it can take over."""


class ReplicaSet(NamedTuple):
    """Where a segment is. One that has none has no copies, and is where its `Piece` says."""

    segment: int
    primary: int
    term: int = 0
    """When it rises, the open rounds are forgotten, and senders repeat what has not been answered."""
    replicas: tuple[Replica, ...] = ()
    frozen: bool = False
    """The primary is to finish what it has begun, so that a copy can take over."""

    @property
    def holders(self) -> tuple[int, ...]:
        return self.primary, *(copy.shard for copy in self.replicas)


class Placement(NamedTuple):
    replica_sets: tuple[ReplicaSet, ...] = ()
    freed: tuple[int, ...] = ()
    """Segments that had a home."""
    routes: tuple[Route, ...] = ()
    """To all shards, if any has come or gone."""
    resends: bool = False
    """Segments may move from now on, so keep each push until it is answered."""
    whole: bool = False
    """Any other segment that had a home has been freed."""

    def freed_among(self, known: Iterable[int]) -> set[int]:
        unlisted = set(known if self.whole else ()).difference(home.segment for home in self.replica_sets)
        return unlisted.union(self.freed)


class CanResend(NamedTuple):
    """All of the sender's open requests can be repeated."""


class ReplicaComplete(NamedTuple):
    segment: int
    serial: int


class Frozen(NamedTuple):
    segment: int
    term: int


class NoRoom(NamedTuple):
    """A new copy of a hashed table, whose size the coordinator does not know, has not fitted."""

    segment: int
    serial: int


class Unreachable(NamedTuple):
    shard: int
    text: str


class Line(NamedTuple):
    """One record of the books. Only a coordinator reads it. An empty value removes it."""

    name: bytes
    value: bytes


class Books(NamedTuple):
    serial: int
    lines: tuple[Line, ...] = ()
    whole: bool = False
    gone: tuple[int, ...] = ()
    """For a worker: all shards that have left the job. Their books are out of date."""


class Booked(NamedTuple):
    serial: int


class Rejoin(NamedTuple):
    length: int
    """How many messages follow as part of it: the sender's books, its last answers and its open requests."""
    entered: bool = False
    """It is a worker that takes part in rounds, or a shard that has had its `Serve`."""


ReplicaMessage = (
    Placement | CanResend | ReplicaComplete | Frozen | NoRoom | Unreachable | Books | Booked | Rejoin
)
