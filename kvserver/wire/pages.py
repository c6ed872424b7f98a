"""The form in which a segment's contents are read out and written back, for any purpose.

A scan freezes a segment, and reads it a few pages at a time. An `Op.LOAD` writes such pages back.

page of               arrays (its columns)                                  facts
a range of values     "value", "master", optimizer state, "residual"        "start", "optimizer", "steps"
a hashed table        none, in its first page                               its settings and step counts
                      "id", "value", "master", optimizer state, "age"
                      "bucket", "counters"
a table's export      "id" and "value", or "dropped"
a table's changes     "row", "value", "master", optimizer state             "progress"
a hashed table's      "dropped", and then pages as above                    its settings and step counts
"""

import math
import struct
from collections.abc import Iterable, Mapping
from enum import IntEnum, IntFlag
from typing import Any, NamedTuple

import msgpack

from kvserver.errors import ProtocolError
from kvserver.wire.dtypes import Array, Buffer, dtype_named, from_bytes, to_bytes

RESIDUAL = "residual"
JOB_START = 2**63
"""As a scan's `since`: only a table's rows that the job has changed, to be loaded on top of the rest."""
_SCAN = struct.Struct("<BQBQ")


class Columns(IntFlag):
    VALUES = 1
    OPTIMIZER = 2
    """Its state under torch's names, and "master": a more exact copy of the values."""
    RESIDUALS = 4
    """What the compression of results has left over."""
    COUNTERS = 8
    """How often a hashed table has seen the ids that have no row yet."""
    SAVED = VALUES | OPTIMIZER | COUNTERS
    ALL = SAVED | RESIDUALS


class Page(NamedTuple):
    """An empty one ends a scan. One with the fact "problem" says why the scan has failed."""

    arrays: Mapping[str, Array] = {}
    facts: Mapping[str, Any] = {}

    @property
    def size(self) -> int:
        return max((array.size for array in self.arrays.values()), default=0)


def pack_pages(pages: Iterable[Page]) -> bytes:
    plain = [
        ({name: (one.dtype.name, one.shape, to_bytes(one.ravel())) for name, one in arrays.items()}, facts)
        for arrays, facts in pages
    ]
    packed: bytes = msgpack.packb(plain)
    return packed


def unpack_pages(data: Buffer) -> list[Page]:
    def array(dtype: str, shape: list[int], raw: bytes) -> Array:
        return from_bytes(raw, dtype_named(dtype), math.prod(shape)).reshape(shape)

    try:
        return [
            Page({name: array(*one) for name, one in arrays.items()}, dict(facts))
            for arrays, facts in msgpack.unpackb(data)
        ]
    except (AttributeError, TypeError, ValueError, msgpack.UnpackException) as error:
        raise ProtocolError(f"malformed pages: {error}") from None


class ScanStep(IntEnum):
    OPEN = 0
    NEXT = 1
    CLOSE = 2
    """Not needed once the last page has been read."""


class ScanRequest(NamedTuple):
    step: ScanStep
    number: int
    """Chosen by the reader. That of an export is what a later one gives as `since`."""
    columns: Columns = Columns.VALUES
    """A scan of a table's values alone is an export."""
    since: int = 0

    def pack(self) -> bytes:
        return _SCAN.pack(*self)

    @classmethod
    def unpack(cls, data: Buffer) -> "ScanRequest":
        if len(data) != _SCAN.size or data[0] > ScanStep.CLOSE:
            raise ProtocolError("a malformed scan")
        step, number, columns, since = _SCAN.unpack(data)
        return cls(ScanStep(step), number, Columns(columns & Columns.ALL), since)
