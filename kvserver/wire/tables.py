"""What workers and servers agree on about tables: where an id belongs, and their settings."""

import struct
from typing import NamedTuple

import numpy as np

from kvserver.errors import ProtocolError
from kvserver.limits import HASH_BUCKETS
from kvserver.wire.dtypes import Array, Buffer

MIN_COUNT_MAX = 255
BUCKET_COUNTERS = 2**14
"""How many counters each bucket has for its ids that have no row yet. Checkpoints depend on it."""
_HASHING = struct.Struct("<QdBQQ")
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
