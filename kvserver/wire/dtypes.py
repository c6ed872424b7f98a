"""The element types of values, under the names that torch and NumPy share."""

from typing import Any

import ml_dtypes
import numpy as np

from kvserver.errors import ProtocolError

Array = np.ndarray[Any, np.dtype[Any]]
Buffer = bytes | memoryview

_HALVES = (np.dtype(np.float16), np.dtype(ml_dtypes.bfloat16))
_OTHERS = ("float64", "float32", "complex128", "complex64", "int64", "int32", "int16", "int8", "uint8")

DTYPES: dict[str, np.dtype[Any]] = {dtype.name: dtype for dtype in (*map(np.dtype, _OTHERS), *_HALVES)}


def dtype_named(name: str) -> np.dtype[Any]:
    if name not in DTYPES:
        raise ProtocolError(f"unknown dtype {name!r}")
    return DTYPES[name]


def accumulator(dtype: np.dtype[Any]) -> np.dtype[Any]:
    """The type in which values of `dtype` are added up."""
    return np.dtype(np.float32) if dtype in _HALVES else dtype


def to_bytes(values: Array) -> memoryview:
    """The memory of a flat, contiguous array. The detour is for bfloat16, which exports no buffer."""
    return values.view(np.uint8).data


def from_bytes(data: Buffer, dtype: np.dtype[Any], count: int) -> Array:
    if len(data) != count * dtype.itemsize:
        raise ProtocolError(f"expected {count} values of {dtype.name}, got {len(data)} bytes")
    return np.frombuffer(data, dtype)
