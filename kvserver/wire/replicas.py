"""The control messages by which segments get replicas and move, and a store outlives its coordinator.

peer                            coordinator
                          <-    LogEntries, to the shards, before anything that depends on them is sent
                          <-    Placement, to the shards and, once all have it, to whoever sends to them
CanResend                 <-    Placement with `resends`
ReplicaComplete, Frozen   ->    from a segment's primary
NoRoom                    ->    from a shard that was to hold a replica
Leave                     ->    from a server: Placement until it holds nothing, and then Stop
Unreachable               ->    nothing if that shard is lost anyway, and otherwise Fail
Rejoin                    ->    first, to a coordinator that has been restarted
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
    """Unique in the store. A new one begins a new stream of changes."""
    complete: bool
    """It has all that the primary has shown to anyone, so it can take over."""


class ReplicaSet(NamedTuple):
    """Where a segment is. One that has none has no replicas, and is where its `Piece` says."""

    segment: int
    primary: int
    term: int = 0
    """When it rises, the open rounds are forgotten, and senders repeat what has not been answered."""
    replicas: tuple[Replica, ...] = ()
    frozen: bool = False
    """The primary is to finish what it has begun, so that a replica can take over."""

    @property
    def shards(self) -> tuple[int, ...]:
        return self.primary, *(replica.shard for replica in self.replicas)


class Placement(NamedTuple):
    replica_sets: tuple[ReplicaSet, ...] = ()
    freed: tuple[int, ...] = ()
    """Segments that had a replica set."""
    routes: tuple[Route, ...] = ()
    """To all shards, if any has come or gone."""
    resends: bool = False
    """Segments may move from now on, so hold each push until it is answered."""
    whole: bool = False
    """Any other segment that had a replica set has been freed."""

    def freed_among(self, known: Iterable[int]) -> set[int]:
        unlisted = set(known if self.whole else ()).difference(one.segment for one in self.replica_sets)
        return unlisted.union(self.freed)


class CanResend(NamedTuple):
    """All of the sender's open requests can be sent again."""


class ReplicaComplete(NamedTuple):
    segment: int
    serial: int


class Frozen(NamedTuple):
    segment: int
    term: int


class NoRoom(NamedTuple):
    """A new replica of a hashed table, whose size the coordinator does not know, has not fitted."""

    segment: int
    serial: int


class Unreachable(NamedTuple):
    shard: int
    text: str


class LogEntry(NamedTuple):
    """One record of the coordinator's log. Only a coordinator reads it. An empty value removes it."""

    name: bytes
    value: bytes


class LogEntries(NamedTuple):
    serial: int
    entries: tuple[LogEntry, ...] = ()
    whole: bool = False


class ShardsGone(NamedTuple):
    """For a worker: all shards that have left the store. Their copies of the log are out of date."""

    numbers: tuple[int, ...]


class Rejoin(NamedTuple):
    length: int
    """How many messages follow as part of it: the sender's log, its last answers and its open requests."""
    entered: bool = False
    """It is a worker that takes part in rounds."""
    job: int | None = None
    """From a shard: the job of its last `Serve`."""


ReplicaMessage = (
    Placement | CanResend | ReplicaComplete | Frozen | NoRoom | Unreachable | LogEntries | ShardsGone | Rejoin
)
