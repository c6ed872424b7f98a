"""The records that a coordinator leaves with its servers, from which another can take over the job.

What changes at every step is not among them: the workers remember that.
"""

from typing import NamedTuple

import msgpack

from kvserver.wire.control import JoinServer, JoinWorker
from kvserver.wire.keys import Layout, MemoryNeeds, Scope, Version
from kvserver.wire.replicas import ReplicaSet
from kvserver.wire.schema import Schema


class JobRecord(NamedTuple):
    workers_max: int
    workers_min: int
    """0 in a fixed job."""
    first_workers: int
    first_shards: int
    limited: bool


class Term(NamedTuple):
    """Both are the times at which coordinators were started, in Unix nanoseconds."""

    job: int
    """The job's first."""
    machine: int
    """The first of those that have kept one `Fence`, one after the other."""


class Fence(NamedTuple):
    """A coordinator keeps this on its own machine, and not in the books, which a dropped server has too."""

    term: Term
    servers: tuple[bytes, ...]
    """The job has gone on without every other shard."""
    has_failed: bool


class Witnesses(NamedTuple):
    """Groups of shards whose older books would convince a new coordinator. None may be lost as a whole."""

    groups: tuple[tuple[int, ...], ...]


class Tally(NamedTuple):
    """How many numbers of some kind have been used."""

    name: str
    used: int


class WorkerRecord(NamedTuple):
    number: int
    peer: bytes
    hello: JoinWorker
    present: bool


class ShardRecord(NamedTuple):
    """A relay's too. It is removed when the shard has gone."""

    number: int
    peer: bytes
    hello: JoinServer
    server: int | None
    leaving: bool
    late: bool


class KeyRecord(NamedTuple):
    scope: Scope
    layout: Layout
    rank: int


class NeedsRecord(NamedTuple):
    scope: Scope
    needs: MemoryNeeds


class ModelRecord(NamedTuple):
    scope: Scope
    layout: Layout
    serial: int
    versions: tuple[Version, ...]


Record = (
    JobRecord
    | Tally
    | WorkerRecord
    | ShardRecord
    | KeyRecord
    | NeedsRecord
    | ModelRecord
    | ReplicaSet
    | Term
    | Fence
    | Witnesses
)

_SCHEMA = Schema(Record)


def pack_record(record: Record) -> bytes:
    packed: bytes = msgpack.packb(_SCHEMA.dump(record))
    return packed


def unpack_record(data: bytes) -> Record:
    record: Record = _SCHEMA.load(msgpack.unpackb(data, use_list=False))
    return record
