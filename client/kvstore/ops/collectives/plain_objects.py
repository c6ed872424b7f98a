"""Serializes plain Python data to bytes and back, exactly and without pickle."""

from typing import Any

import msgpack
import numpy as np

from kvserver.errors import Mismatch
from kvserver.limits import OBJECT_BYTES_MAX

# msgpack extension codes for what it would otherwise change or refuse.
_COLLECTIONS = {1: tuple, 2: set, 3: frozenset}
_LARGE_INT = 4
_COMPLEX = 5
_BASES: dict[type, Any] = {dict: dict, list: list, float: float, str: str.__str__}


def dumps(value: object) -> bytes:
    try:
        data = _pack(value)
    except (TypeError, ValueError, RecursionError) as error:
        raise Mismatch(f"cannot send this object: {error}") from None
    if len(data) > OBJECT_BYTES_MAX:
        raise Mismatch(
            f"an object of {len(data):,} bytes is over the limit of {OBJECT_BYTES_MAX:,}: use a key"
        )
    return data


def loads(data: bytes) -> Any:
    return msgpack.unpackb(data, ext_hook=_restore, strict_map_key=False, unicode_errors="surrogatepass")


def _pack(value: object) -> bytes:
    data: bytes = msgpack.packb(value, default=_convert, strict_types=True, unicode_errors="surrogatepass")
    return data


def _convert(value: Any) -> Any:
    """A subclass, such as `torch.Size` or `Counter`, arrives as its plain base."""
    for code, kind in _COLLECTIONS.items():
        if isinstance(value, kind):
            return msgpack.ExtType(code, _pack(list(value)))
    if isinstance(value, np.number | np.bool_):
        return _convert(item) if isinstance(item := value.item(), complex) else item
    if isinstance(value, int):
        return msgpack.ExtType(_LARGE_INT, hex(value).encode())
    if isinstance(value, complex):
        return msgpack.ExtType(_COMPLEX, _pack([value.real, value.imag]))
    for base, convert in _BASES.items():
        if isinstance(value, base):
            return convert(value)
    raise ValueError(
        f"{type(value).__name__} is not plain data. Use None, numbers, text, bytes, and lists, tuples, sets "
        "and dicts of them; a tensor goes through `.tolist()` or a key."
    )


def _restore(code: int, data: bytes) -> Any:
    if code == _LARGE_INT:
        return int(data, 16)
    return complex(*loads(data)) if code == _COMPLEX else _COLLECTIONS[code](loads(data))
