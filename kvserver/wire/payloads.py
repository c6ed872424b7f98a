"""Encodes the payloads that cannot be split by range: a table's rows, and a seed."""

import struct
from typing import Any

import numpy as np

from kvserver.errors import ProtocolError
from kvserver.wire.dtypes import Array, Buffer, from_bytes

ID = np.dtype(np.int64)
SEED = struct.Struct("<Qd")
"""A seed, and the standard deviation of the normal values to draw from it."""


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
