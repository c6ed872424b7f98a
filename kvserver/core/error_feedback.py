"""Error feedback: what compression loses is stored as a residual, and added to the next values.

Every sender that encodes has a residual: a worker for its pushes, an owner for its host's sums, and a server
for its round results. The workers decide when all of them are dropped, and signal that with `Push.fresh`.
"""

from typing import Any, NamedTuple, Protocol

import numpy as np

from kvserver.wire.codecs import CODECS, Coding, Threshold
from kvserver.wire.compression import Compression
from kvserver.wire.dtypes import Array

# When all n workers send the threshold t, rounding may leave their sum just below n·t.
_SUM_SLACK = 2.0**-14
_RESIDUAL_RATIO_MAX = 256


class Encoder(NamedTuple):
    coding: Coding
    threshold: Threshold
    residual: Array
    fresh: bool = False
    """The residual has just been dropped, so the owner and the server must drop theirs too."""
    carried: float = 1.0
    """The share of the residual that is added to the next values."""

    @classmethod
    def of_sum(
        cls, compression: Compression, weight: float, residual: Array, fresh: bool = False
    ) -> "Encoder":
        """An encoder for a sum whose weights add up to `weight`. Pass 1 for a mean."""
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
                if self.carried != 1:
                    owed *= np.float32(self.carried)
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
    """Zero the residual of each block where it is far above all of the block's new values.

    Such a residual is left over from a gradient spike. Gradient clipping handles a spike that arrives in one
    step, but not one that leaks out over thousands of steps.
    """
    blocks = owed.reshape(-1, min(owed.size, block_values))
    given = np.maximum(np.abs(values).reshape(blocks.shape).max(axis=1).astype(np.float32), level)
    blocks[(np.abs(blocks).max(axis=1) > _RESIDUAL_RATIO_MAX * given) & (given > 0)] = 0


class CompressedKey(Protocol):
    size: int
    residuals: "Residuals | None"


class Residual(NamedTuple):
    compression: Compression
    values: Array | None
    """None until a push has had data."""
    fresh: bool = False
    """The next push with data tells the servers to drop theirs."""


class Residuals:
    """A worker's residuals for the keys of one scope.

    A loss scaler skips a step in which Inf or NaN came back. That step's finite values may be huge too, and
    must not reach later steps. So all residuals are dropped when the next step begins, which is when a key is
    pushed again.
    """

    def __init__(self) -> None:
        self._by_key: dict[CompressedKey, Residual] = {}
        self._step: set[CompressedKey] = set()
        self._overflowed = False
        self._dropped = False

    def drop(self, keeping: Compression | None = None) -> None:
        """Drop the residuals of all other settings. Pushes that were already issued keep theirs."""
        for key in [key for key, known in self._by_key.items() if known.compression != keeping]:
            self._dropped, key.residuals = True, None
            del self._by_key[key]
        self._dropped |= self._overflowed
        self._overflowed = False

    def restart(self, key: CompressedKey) -> None:
        """Drop one key's residual."""
        if (known := self._by_key.get(key)) is not None:
            self._by_key[key] = Residual(known.compression, None, fresh=True)

    def forget(self, key: CompressedKey) -> None:
        self._by_key.pop(key, None)
        self._step.discard(key)

    def encoder(self, key: CompressedKey, compression: Compression, has_data: bool) -> Encoder | None:
        """The encoder for the next push of `key`. A push without data gets None, and keeps its residual."""
        if key in self._step:
            self._step.clear()
            if self._overflowed:
                self.drop()
        self._step.add(key)
        key.residuals = self
        if (known := self._by_key.get(key)) is None or known.compression != compression:
            known = self._by_key[key] = Residual(compression, None, self._dropped or known is not None)
        if not has_data:
            return None
        values = np.zeros(key.size, np.float32) if known.values is None else known.values
        self._by_key[key] = Residual(compression, values)
        threshold = Threshold(compression.threshold, compression.threshold)
        return Encoder(compression.coding, threshold, values, known.fresh)

    def export(self) -> dict[Any, Residual]:
        """What the next pushes will add, by key."""
        return {} if self._overflowed else dict(self._by_key)

    def restore(self, key: CompressedKey, residual: Residual) -> None:
        self._by_key[key] = residual

    def watch(self, outcome: Array) -> None:
        """Check a round's result for Inf and NaN."""
        if not np.isfinite(outcome).all():
            self._overflowed = True
