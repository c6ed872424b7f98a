"""Error feedback: what a codec leaves out stays behind as a residual, and is added to the next values.

Whoever encodes has one: a worker for its pushes, a relay for its host's sums, a server for its outcomes. The
workers decide when all of them are dropped, and say so with `Push.fresh`.
"""

from typing import NamedTuple, Protocol

import numpy as np

from kvserver.wire.codecs import CODECS, Coding, Threshold
from kvserver.wire.compression import Compression
from kvserver.wire.dtypes import Array

# When all of n workers send t, rounding may leave their sum just short of n·t.
_SUM_SLACK = 2.0**-14
_OWED_RATIO_MAX = 256


class Encoder(NamedTuple):
    coding: Coding
    threshold: Threshold
    residual: Array
    fresh: bool = False
    """The residual has just been dropped, so those further along the way should drop theirs."""

    @classmethod
    def of_sum(
        cls, compression: Compression, weight: float, residual: Array, fresh: bool = False
    ) -> "Encoder":
        """For a sum whose terms have `weight` in all. That of a mean is 1."""
        level = compression.threshold * weight
        return cls(compression.coding, Threshold(level, level * (1 - _SUM_SLACK)), residual, fresh)

    def encode(self, values: Array, start: int = 0, decoded: Array | None = None) -> memoryview:
        """Encode `values`, whose residual begins at `start`. `decoded` gets what a receiver will see."""
        codec, residual = CODECS[self.coding], self.residual[start : start + values.size]
        data = np.empty(codec.size_bytes(values.size), np.uint8)
        with np.errstate(all="ignore"):
            for in_values, in_bytes in codec.tiles(values.size):
                owed = residual[in_values]
                _drop_outliers(owed, values[in_values], codec.block_values, self.threshold.level)
                owed += values[in_values]
                sent = np.empty_like(owed)
                codec.encode_tile(owed, self.threshold, data[in_bytes])
                codec.decode_tile(data[in_bytes], sent)
                owed -= sent
                if not (finite := np.isfinite(owed)).all():
                    owed[~finite] = 0
                if decoded is not None:
                    decoded[in_values] = sent
        return data.data


def _drop_outliers(owed: Array, values: Array, block_values: int, level: float) -> None:
    """A residual far above all that its block is given now is left from a spike.

    Clipping would have dealt with the spike in one step, and cannot with what trickles out over thousands.
    """
    blocks = owed.reshape(-1, min(owed.size, block_values))
    given = np.maximum(np.abs(values).reshape(blocks.shape).max(axis=1).astype(np.float32), level)
    blocks[(np.abs(blocks).max(axis=1) > _OWED_RATIO_MAX * given) & (given > 0)] = 0


class CompressedKey(Protocol):
    size: int
    residuals: "Residuals | None"


class Residuals:
    """A worker's, for the keys of one scope.

    A step in which Inf or NaN came back is one that a loss scaler skips. Its finite values may be huge too,
    and must not reach later steps, so all residuals are dropped when the next step begins: that is, when a
    key is pushed again.
    """

    def __init__(self) -> None:
        self._arrays: dict[CompressedKey, Array] = {}
        self._step: set[CompressedKey] = set()
        self._overflowed = False
        self._dropped = False

    def drop(self) -> None:
        """Pushes that have been issued keep the residual that they were given."""
        arrays, self._arrays = self._arrays, {}
        for key in arrays:
            key.residuals = None
        self._dropped |= bool(arrays) or self._overflowed
        self._overflowed = False

    def encoder(self, key: CompressedKey, compression: Compression, has_data: bool) -> Encoder | None:
        """For the next push of `key`. One without data needs none, and leaves its residual as it is."""
        if key in self._step:
            self._step.clear()
            if self._overflowed:
                self.drop()
        self._step.add(key)
        key.residuals = self
        if not has_data:
            return None
        residual, fresh = self._arrays.get(key), False
        if residual is None:
            residual, fresh = self._arrays.setdefault(key, np.zeros(key.size, np.float32)), self._dropped
        threshold = Threshold(compression.threshold, compression.threshold)
        return Encoder(compression.coding, threshold, residual, fresh)

    def watch(self, outcome: Array) -> None:
        """Take note of values that have come back."""
        if not np.isfinite(outcome).all():
            self._overflowed = True
