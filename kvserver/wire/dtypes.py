"""The element types of values, under the names that torch and NumPy share."""

import functools
from typing import Any

import numpy as np

from kvserver.errors import ProtocolError

Array = np.ndarray[Any, np.dtype[Any]]
Buffer = bytes | memoryview

DTYPE_NAMES = (
    "float64", "float32", "float16", "bfloat16", "complex128", "complex64", "int64", "int32", "int16", "int8",
    "uint8",
)  # fmt: skip


class Sealed:
    """A payload that is still as it travelled. Opening it where it is needed saves a copy.

    It is no `ABC`, since those make `isinstance` slow.
    """

    __slots__ = ()

    def __len__(self) -> int:
        """Its size once it is open."""
        raise NotImplementedError

    def open(self, into: memoryview | None = None) -> memoryview:
        """Write it `into` memory of its size, or into new memory. A `ProtocolError` leaves garbage."""
        raise NotImplementedError


def opened(data: Buffer | Sealed) -> Buffer:
    return data.open() if isinstance(data, Sealed) else data


@functools.cache
def dtype_named(name: str) -> np.dtype[Any]:
    if name not in DTYPE_NAMES:
        raise ProtocolError(f"unknown dtype {name!r}")
    if name != "bfloat16":
        return np.dtype(name)
    # Imported late: some releases of ml_dtypes take over a second to load, and only bfloat16 needs it.
    import ml_dtypes

    bfloat16: np.dtype[Any] = np.dtype(ml_dtypes.bfloat16)
    return bfloat16


@functools.cache
def dtype_name(dtype: np.dtype[Any]) -> str:
    """NumPy works it out anew each time, which takes microseconds."""
    return dtype.name


@functools.cache
def accumulator(dtype: np.dtype[Any]) -> np.dtype[Any]:
    """The type in which values of `dtype` are added up."""
    return np.dtype(np.float32) if dtype.name in ("float16", "bfloat16") else dtype


def to_bytes(values: Array) -> memoryview:
    """The bytes of a flat, contiguous array, without a copy. It goes through uint8 for bfloat16's sake.

    A bfloat16 array does not export a buffer itself.
    """
    return values.view(np.uint8).data


def from_bytes(data: Buffer, dtype: np.dtype[Any], count: int) -> Array:
    if len(data) != count * dtype.itemsize:
        raise ProtocolError(f"expected {count} values of {dtype.name}, got {len(data)} bytes")
    return np.frombuffer(data, dtype)
