"""A small, urgent exchange that tells all workers the norm of their mean gradient before it has arrived."""

import math
from typing import NamedTuple

import numpy as np

from kvstore.store import KVStore, lowlevel
from kvstore.training.advice import advising
from kvstore.training.exchange.norms.sketch import Summary

# A sketch that is this far off for the workers' own gradients is not trusted for their mean.
_SKETCH_ERROR_MAX = 0.05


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
    def __init__(self, kv: KVStore, own: Summary | None, width: int, *, with_sketch: bool) -> None:
        """All workers construct it together. `own` is None if this worker's gradients were not measured."""
        totals, self._sketch, self._workers = _NormSums(), None, kv.num_workers
        if own is not None:
            self._sketch = own.sketch.numpy().copy() if with_sketch and own.sketch is not None else None
            sketched = self._sketch is not None
            totals = _NormSums(1, 1, sketched, own.overflowed, own.norm, own.squares, own.sketched_squares)
        self._totals = np.array(totals, np.float64)
        self._handles = [kv.pushpull("norms", self._totals, priority=math.inf, async_op=True)]
        key = f"sketch of {width}"
        if self._sketch is not None:
            self._handles.append(kv.pushpull(key, self._sketch, priority=math.inf, op="mean", async_op=True))
        else:
            # An empty push costs next to nothing, and keeps the key's rounds in step if others have a sketch.
            lowlevel.declare(kv, {key: np.empty(width, np.float32)})
            kv.push(key, None, math.inf, op="mean", async_op=True)

    def is_completed(self) -> bool:
        return all(handle.is_completed() for handle in self._handles)

    def wait(self) -> EarlyNorm:
        with advising("All workers must clip, and step a GradScaler, at the same steps."):
            for handle in self._handles:
                handle.wait()
        totals = _NormSums(*self._totals.tolist())
        if totals.measured < self._workers:  # One that was lost may have a part in the mean, too.
            return EarlyNorm()
        if not math.isfinite(bound := totals.norm / totals.workers):
            return EarlyNorm(bool(totals.overflowed))
        return EarlyNorm(False, bound, self._estimate(totals, bound))

    def _estimate(self, totals: _NormSums, bound: float) -> float:
        if self._sketch is None or totals.sketched < totals.workers:
            return math.inf
        if not abs(totals.sketched_squares - totals.squares) <= _SKETCH_ERROR_MAX * totals.squares:
            return math.inf
        # Values that all workers share fold onto each other in their own sketches too, so this cancels out.
        correction = totals.squares / totals.sketched_squares if totals.squares else 1.0
        # NumPy's sum, unlike BLAS, adds in the same order on every processor.
        return min(bound, math.sqrt(np.square(self._sketch, dtype=np.float64).sum() * correction))
