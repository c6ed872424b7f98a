"""What workers and servers agree on about tables: where an id belongs, and the pages of a scan."""

import math
import struct
from collections.abc import Mapping
from enum import IntEnum
from typing import Any, NamedTuple

import msgpack
import numpy as np

from kvserver.errors import ProtocolError
from kvserver.limits import HASH_BUCKETS
from kvserver.wire.dtypes import Array, Buffer, dtype_named, from_bytes, to_bytes

MIN_COUNT_MAX = 255
BUCKET_COUNTERS = 2**14
"""How many counters each bucket has for its ids that have no row yet. Checkpoints depend on it."""
_HASHING = struct.Struct("<QdBQQ")
_SCAN = struct.Struct("<BQQ?")
_BUCKET_SHIFT = np.uint64(65 - HASH_BUCKETS.bit_length())


def mixed(words: Array) -> Array:
    """A one-to-one hash of 64-bit words: the last step of SplitMix64. Checkpoints depend on it."""
    bits = words.view(np.uint64)
    bits = (bits ^ bits >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
    bits ^= bits >> np.uint64(27)
    bits *= np.uint64(0x94D049BB133111EB)
    bits ^= bits >> np.uint64(31)
    return bits


def buckets_of(ids: Array) -> Array:
    return (mixed(ids) >> _BUCKET_SHIFT).view(np.int64)


class Hashing(NamedTuple):
    """The settings of a hashed table. A limit of 0 is none."""

    seed: int
    std: float
    min_count: int = 1
    max_rows: int = 0
    expire_after_steps: int = 0

    def pack(self) -> bytes:
        return _HASHING.pack(*self)

    @classmethod
    def unpack(cls, data: Buffer) -> "Hashing":
        if len(data) != _HASHING.size:
            raise ProtocolError("malformed settings of a hashed table")
        return cls(*_HASHING.unpack(data))


class ScanStep(IntEnum):
    OPEN = 0
    NEXT = 1
    CLOSE = 2


class Scan(NamedTuple):
    """One step of reading a table as it was at the `OPEN`."""

    step: ScanStep
    number: int
    """Chosen by the reader. That of an export is what a later one gives as `since`."""
    since: int = 0
    with_state: bool = False
    """All that a checkpoint needs, and not an export."""

    def pack(self) -> bytes:
        return _SCAN.pack(*self)

    @classmethod
    def unpack(cls, data: Buffer) -> "Scan":
        if len(data) != _SCAN.size or data[0] > ScanStep.CLOSE:
            raise ProtocolError("a malformed scan")
        return cls(ScanStep(data[0]), *_SCAN.unpack(data)[1:])


class Page(NamedTuple):
    """Part of a table. An empty one ends a scan.

    `arrays` has either "id", "value" and, with state, "age" and the optimizer's arrays; or "dropped"; or
    "bucket" and "counters". The `facts` of a scan's first page are the table's own, or a "problem".
    """

    arrays: Mapping[str, Array] = {}
    facts: Mapping[str, Any] = {}

    def pack(self) -> bytes:
        arrays = {
            name: (one.dtype.name, one.shape, to_bytes(one.ravel())) for name, one in self.arrays.items()
        }
        packed: bytes = msgpack.packb((arrays, self.facts))
        return packed

    @classmethod
    def unpack(cls, data: Buffer) -> "Page":
        try:
            plain, facts = msgpack.unpackb(data)
            arrays = {
                name: from_bytes(raw, dtype_named(dtype), math.prod(shape)).reshape(shape)
                for name, (dtype, shape, raw) in plain.items()
            }
            return cls(arrays, dict(facts))
        except (AttributeError, TypeError, ValueError, msgpack.UnpackException) as error:
            raise ProtocolError(f"a malformed page of a table: {error}") from None
