"""The records of the coordinator's log. With replicas, another coordinator can take over from them.

What changes at every step is not among them: the workers remember that.
"""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import msgpack

from kvserver.wire.control import ClosedRange, JoinServer, JoinWorker
from kvserver.wire.keys import Layout, MemoryNeeds, Scope, Version
from kvserver.wire.persistence import DeletedModel
from kvserver.wire.replicas import ReplicaSet
from kvserver.wire.schema import Schema


class CounterRecord(NamedTuple):
    counter: str
    value: int


class ShardRecord(NamedTuple):
    number: int
    peer: bytes
    hello: JoinServer
    server: int
    late: bool = False
    leaving: bool = False
    present: bool = True


class StoreRecord(NamedTuple):
    is_persistent: bool
    is_limited: bool
    """One of its first servers had a limit on its memory."""
    is_loaded: bool
    """It has loaded its data directory, or has none."""


class JobRecord(NamedTuple):
    """The time between two jobs counts as a job without workers."""

    number: int
    first_workers: int = 0
    workers_max: int = 0
    workers_min: int = 0
    """0 in a job of fixed size."""
    undo: tuple[ClosedRange, ...] = ()
    """As in `Serve`."""


class WorkerRecord(NamedTuple):
    number: int
    peer: bytes
    hello: JoinWorker
    present: bool = True


class KeyRecord(NamedTuple):
    scope: Scope
    layout: Layout
    rank: int
    in_use: bool
    """A worker of the running job knows the key."""


class NeedsRecord(NamedTuple):
    scope: Scope
    needs: MemoryNeeds


class ModelRecord(NamedTuple):
    scope: Scope
    layout: Layout
    serial: int
    versions: tuple[Version, ...]


class Witnesses(NamedTuple):
    """Groups of shards that held a segment which is now freed, while some shard may not have heard of that.

    If a whole group were dropped, its old log would prove to a restarted coordinator that the store could not
    have gone on without it. So the store never goes on without a whole group.
    """

    groups: tuple[tuple[int, ...], ...]


class Lineage(NamedTuple):
    """Which coordinators have run the store, by the times at which they started, in Unix nanoseconds."""

    first_ns: int
    machine_ns: int
    """The first of those that have followed one another on this machine, and so share a `Fence`."""


class Fence(NamedTuple):
    """A coordinator writes this to its own disk, and not to the log, which a dropped server has too."""

    lineage: Lineage
    shards: tuple[bytes, ...]
    """The store has gone on without every other shard."""
    has_ended: bool


# A record depends only on those of the kinds before its own.
Record = (
    CounterRecord
    | ShardRecord
    | StoreRecord
    | JobRecord
    | WorkerRecord
    | ReplicaSet
    | KeyRecord
    | NeedsRecord
    | ModelRecord
    | DeletedModel
    | Witnesses
    | Lineage
    | Fence
)

_SCHEMA = Schema(Record)
# What tells apart the records of one kind. The log has a single record of any other kind.
_IDENTITIES: dict[type, Callable[[Any], object]] = {
    **dict.fromkeys([CounterRecord, ShardRecord, WorkerRecord, ReplicaSet, NeedsRecord], lambda one: one[0]),
    **dict.fromkeys([KeyRecord, ModelRecord], lambda one: (one.scope, one.layout.spec.name)),
    DeletedModel: lambda one: (one.scope, one.name),
}


def record_name(record: Record) -> bytes:
    identify = _IDENTITIES.get(type(record))
    name: bytes = msgpack.packb((_SCHEMA.tags[type(record)], identify and identify(record)))
    return name


def in_order(records: Iterable[Record]) -> list[Record]:
    """Sort a copy of the log by kind. Records of one kind stay in the order in which they first came."""
    return sorted(records, key=lambda record: _SCHEMA.tags[type(record)])


def pack_record(record: Record) -> bytes:
    packed: bytes = msgpack.packb(_SCHEMA.dump(record))
    return packed


def unpack_record(data: bytes) -> Record:
    record: Record = _SCHEMA.load(msgpack.unpackb(data, use_list=False))
    return record
