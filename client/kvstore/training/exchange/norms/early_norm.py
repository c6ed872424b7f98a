"""A small, urgent exchange that tells all workers the norm of their mean gradient before it has arrived."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from kvstore.store import Handle, KVStore, lowlevel
from kvstore.training.advice import advising
from kvstore.training.exchange.background import Background
from kvstore.training.exchange.norms.sketch import Summary
from kvstore.training.shards.place import ShardPlace

# A sketch that is this far off for the workers' own gradients is not trusted for their mean.
_SKETCH_ERROR_MAX = 0.05
ADVICE = "All workers must clip, and step a GradScaler, at the same steps."


class _NormSums(NamedTuple):
    """Each is summed over the workers."""

    workers: float = 1
    measured: float = 0
    sketched: float = 0
    overflowed: float = 0
    norm: float = 0
    squares: float = 0
    sketched_squares: float = 0


class EarlyNorm(NamedTuple):
    """What is known of the mean gradient. It is the same on all workers. An unknown norm is infinite."""

    overflowed: bool = False
    bound: float = math.inf
    estimate: float = math.inf


class NormCheck:
    def __init__(
        self, kv: KVStore, place: ShardPlace, width: int, norm_type: float, unscale: Tensor | None
    ) -> None:
        """`kv` has the workers of all shards. The norms in the result are multiplied by `unscale`."""
        self._kv, self._workers = kv, kv.num_workers
        self._place, self._width, self._norm_type, self._unscale = place, width, norm_type, unscale
        self._factor = 1.0
        self._totals = np.zeros((place.shards, len(_NormSums._fields)))
        self._sketch: NDArray[np.float32] | None = None

    def start(
        self, background: Background, measured: Callable[[], Summary] | None, with_sketch: bool
    ) -> None:
        """All workers call it together. `measured` is None if this worker's gradients were not measured."""
        self._handle = background.start(
            "the norm of the gradients", lambda: self._send(measured() if measured else None, with_sketch)
        )

    def is_completed(self) -> bool:
        return self._handle.is_completed()

    def wait(self) -> EarlyNorm:
        with advising(ADVICE):
            self._handle.wait()
        totals, shards = _NormSums(*self._totals.sum(0).tolist()), [_NormSums(*row) for row in self._totals]
        if totals.measured < self._workers:  # One that was lost may have a part in the mean, too.
            return EarlyNorm()
        with np.errstate(all="ignore"):
            bound = float(np.linalg.norm([one.norm / one.workers for one in shards], self._norm_type))
        if not math.isfinite(bound):
            return EarlyNorm(bool(totals.overflowed))
        return EarlyNorm(False, bound * self._factor, self._estimate(totals, bound) * self._factor)

    def _send(self, own: Summary | None, with_sketch: bool) -> list[Handle]:
        kv, totals = self._kv, _NormSums()
        if self._unscale is not None:
            self._factor = self._unscale.item()
        if own is not None:
            if with_sketch and own.sketch is not None:
                # The shards' sketches add up to the model's, but the mean divides by all workers.
                self._sketch = own.sketch.numpy() * np.float32(self._place.shards)
            sketched = self._sketch is not None
            totals = _NormSums(1, 1, sketched, own.overflowed, own.norm, own.squares, own.sketched_squares)
        self._totals[self._place.number] = totals
        handles = [kv.pushpull("norms", self._totals, priority=math.inf, async_op=True)]
        key = f"sketch of {self._width}"
        if self._sketch is not None:
            return [*handles, kv.pushpull(key, self._sketch, priority=math.inf, op="mean", async_op=True)]
        # An empty push costs next to nothing, and keeps the key's rounds in step if others have a sketch.
        lowlevel.declare(kv, {key: np.empty(self._width, np.float32)})
        kv.push(key, None, math.inf, op="mean", async_op=True)
        return handles

    def _estimate(self, totals: _NormSums, bound: float) -> float:
        if self._sketch is None or totals.sketched < totals.workers:
            return math.inf
        if not abs(totals.sketched_squares - totals.squares) <= _SKETCH_ERROR_MAX * totals.squares:
            return math.inf
        # Values that all workers share fold onto each other in their own sketches too, so this cancels out.
        correction = totals.squares / totals.sketched_squares if totals.squares else 1.0
        # NumPy's sum, unlike BLAS, adds in the same order on every processor.
        return min(bound, math.sqrt(np.square(self._sketch, dtype=np.float64).sum() * correction))


class NormOfShards:
    """The true norm of a sharded model's mean gradient. All workers construct it, and get the same bits."""

    def __init__(
        self, kv: KVStore, place: ShardPlace, background: Background, own: Tensor, norm_type: float
    ) -> None:
        """`own` is the norm of this worker's shard."""
        self._norms, self._norm_type = np.zeros(place.shards), norm_type

        def send() -> list[Handle]:
            self._norms[place.number] = own.item() * place.shards
            return [kv.pushpull("norm of each shard", self._norms, None, math.inf, op="mean", async_op=True)]

        self._handle = background.start("the norms of the other shards' gradients", send)

    def is_completed(self) -> bool:
        return self._handle.is_completed()

    def wait(self) -> list[float]:
        with advising(ADVICE):
            self._handle.wait()
        with np.errstate(all="ignore"):
            return [float(np.linalg.norm(self._norms, self._norm_type))]
