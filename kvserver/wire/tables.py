"""What workers and servers agree on about tables: where an id belongs, settings, and the form of rows."""

import struct
from typing import Any, NamedTuple

import numpy as np

from kvserver.errors import ProtocolError
from kvserver.limits import HASH_BUCKETS
from kvserver.wire.dtypes import Array, Buffer, from_bytes

ID = np.dtype(np.int64)
SEED = struct.Struct("<Qd")
"""A seed, and the standard deviation of the normal values to draw from it."""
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


def pack_rows(ids: Array, rows: Array, counts: Array | None = None) -> memoryview:
    """Pack row ids and their rows. `ids` increase, and count from the first row that the server holds.

    A push to a hashed table also has `counts`: a byte for each id, which says how often it was looked up.
    """
    parts = (ids.astype(ID, copy=False), rows, *(() if counts is None else (counts,)))
    return np.concatenate([part.ravel().view(np.uint8) for part in parts]).data


def unpack_rows(
    data: Buffer, dtype: np.dtype[Any], width: int, height: int | None, counted: bool = False
) -> tuple[Array, Array, Array]:
    """The ids, rows and counts. The `height` of a hashed table is None."""
    count = len(data) // (ID.itemsize + width * dtype.itemsize + counted)
    view, middle, end = memoryview(data), count * ID.itemsize, len(data) - count * counted
    rows = from_bytes(view[middle:end], dtype, count * width).reshape(count, width)
    return unpack_ids(view[:middle], height), rows, np.frombuffer(view[end:], np.uint8)


def unpack_ids(data: Buffer, height: int | None) -> Array:
    ids = from_bytes(data, ID, len(data) // ID.itemsize)
    if not (ids[1:] > ids[:-1]).all() or (
        ids.size and height is not None and not 0 <= ids[0] <= ids[-1] < height
    ):
        raise ProtocolError(f"row ids must rise, and lie below {height}")
    return ids
