"""Caches a round's compressed result. It is encoded once, so that every worker gets the same bytes."""

from dataclasses import dataclass

import numpy as np

from kvserver.core.error_feedback import Encoder
from kvserver.core.ranges import RangeMap
from kvserver.wire.codecs import CODECS, Coding
from kvserver.wire.compression import Compression
from kvserver.wire.dtypes import Array


@dataclass(eq=False, frozen=True, slots=True)
class EncodedRange:
    """The bytes that decode to the stored values of `lo:hi`. They never change."""

    lo: int
    hi: int
    coding: Coding
    data: memoryview

    def can_cut(self, position: int) -> bool:
        return position == self.hi or not (position - self.lo) % CODECS[self.coding].block_values

    def part(self, lo: int, hi: int) -> memoryview:
        size_bytes = CODECS[self.coding].size_bytes
        return self.data[size_bytes(lo - self.lo) : size_bytes(hi - self.lo)]


class CodecCache:
    """The cache of one segment. It takes no memory until a result is compressed."""

    def __init__(self, stored: Array) -> None:
        self._stored = stored
        self._coded: RangeMap[EncodedRange | None] | None = None
        self._residual: Array | None = None

    def store(self, lo: int, hi: int, total: Array, compression: Compression, weight: float) -> None:
        """Encode `total`, and store what a worker will decode."""
        if self._coded is None or self._residual is None:
            self._coded, self._residual = (
                RangeMap(self._stored.size, None),
                np.zeros(self._stored.size, np.float32),
            )
        encoder = Encoder.of_sum(compression, weight, self._residual)
        self._coded.assign(
            lo, hi, EncodedRange(lo, hi, encoder.coding, encoder.encode(total, lo, self._stored[lo:hi]))
        )

    def forget(self, lo: int, hi: int) -> None:
        """Drop the cached bytes. Call it when the stored values change other than through `store`."""
        if self._coded is not None:
            self._coded.assign(lo, hi, None)

    def drop_residual(self, lo: int, hi: int) -> None:
        if self._residual is not None:
            self._residual[lo:hi] = 0

    def forms(self, lo: int, hi: int) -> list[tuple[int, int, EncodedRange | None]]:
        """The parts of `lo:hi`, each with its compressed form if it has one."""
        if self._coded is None:
            return [(lo, hi, None)]
        return [
            (start, end, coded if coded and coded.can_cut(start) and coded.can_cut(end) else None)
            for start, end, coded in self._coded.ranges(lo, hi)
        ]
