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
    """The bytes that decode to the stored values of `lo:hi`, or to their last change. They never change."""

    lo: int
    hi: int
    coding: Coding
    data: memoryview
    is_change: bool = False

    def covers(self, lo: int, hi: int) -> bool:
        """Whether the bytes can be cut at both places."""
        block = CODECS[self.coding].block_values
        return not (lo - self.lo) % block and (hi == self.hi or not (hi - self.lo) % block)

    def part(self, lo: int, hi: int) -> memoryview:
        size_bytes = CODECS[self.coding].size_bytes
        return self.data[size_bytes(lo - self.lo) : size_bytes(hi - self.lo)]


class CodecCache:
    """The cache of one segment. It takes no memory until a result is compressed."""

    def __init__(self, stored: Array) -> None:
        self._stored = stored
        self._coded: RangeMap[EncodedRange | None] | None = None
        self.residual: Array | None = None

    def store(self, lo: int, hi: int, total: Array, compression: Compression, weight: float) -> None:
        """Encode `total`, and store what a worker will decode."""
        encoder = Encoder.of_sum(compression.for_results(), weight, self.made_residual())
        self._cache(EncodedRange(lo, hi, encoder.coding, encoder.encode(total, lo, self._stored[lo:hi])))

    def store_change(self, lo: int, hi: int, weights: Array, compression: Compression) -> None:
        """Move the stored values towards `weights`, by a change that a worker can decode and add.

        What is left between the two is the residual.
        """
        stored = self._stored[lo:hi]
        change = np.empty_like(stored)
        encoder = Encoder.of_sum(compression.for_results(), 1, np.zeros(hi - lo, np.float32))
        data = encoder.encode(weights - stored, 0, change)
        if np.isfinite(change).all():
            stored += change
            self._cache(EncodedRange(lo, hi, encoder.coding, data, is_change=True))
        else:  # The codec would spread it over a whole block, for good.
            stored[:] = weights

    def forget(self, lo: int, hi: int) -> None:
        """Drop the cached bytes. Call it when the stored values change other than through `store`."""
        if self._coded is not None:
            self._coded.assign(lo, hi, None)

    def forms(self, lo: int, hi: int, changes: bool) -> list[tuple[int, int, EncodedRange | None]]:
        """The parts of `lo:hi`, each with its compressed values, or with `changes` its change, if any."""
        if self._coded is None:
            return [(lo, hi, None)]
        return [
            (start, end, coded if coded and coded.is_change == changes and coded.covers(start, end) else None)
            for start, end, coded in self._coded.ranges(lo, hi)
        ]

    def made_residual(self) -> Array:
        if self.residual is None:
            self.residual = np.zeros(self._stored.size, np.float32)
        return self.residual

    def _cache(self, coded: EncodedRange) -> None:
        if self._coded is None:
            self._coded = RangeMap(self._stored.size, None)
        self._coded.assign(coded.lo, coded.hi, coded)
