"""Encodes the payloads that cannot be split by range: a table's rows, a seed, and a range's stored state."""

import struct
from typing import Any, NamedTuple

import msgpack
import numpy as np

from kvserver.errors import ProtocolError
from kvserver.wire.dtypes import Array, Buffer, dtype_named, from_bytes, to_bytes

ID = np.dtype(np.int64)
SEED = struct.Struct("<Qd")
"""A seed, and the standard deviation of the normal values to draw from it."""
RESIDUAL = "residual"
"""The one array of a `StoredState` that carries what the compression of a range's results has left over."""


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


class StoredState(NamedTuple):
    """All that a server holds for a range of a key."""

    optimizer: str
    """The last optimizer that was applied, or empty."""
    steps: int
    arrays: dict[str, Array]
    """Flat arrays: "value", "master" (a float32 copy, for half precision), and state under torch's names."""

    def pack(self) -> bytes:
        arrays = {name: (array.dtype.name, to_bytes(array.ravel())) for name, array in self.arrays.items()}
        packed: bytes = msgpack.packb((self.optimizer, self.steps, arrays))
        return packed

    @classmethod
    def unpack(cls, data: Buffer, size: int) -> "StoredState":
        try:
            optimizer, steps, plain = msgpack.unpackb(data)
            arrays = {name: from_bytes(raw, dtype_named(dtype), size) for name, (dtype, raw) in plain.items()}
            return cls(str(optimizer), int(steps), arrays)
        except (AttributeError, TypeError, ValueError, msgpack.UnpackException) as error:
            raise ProtocolError(f"malformed state: {error}") from None
