"""The arithmetic of a round, on ranges of one segment."""

from functools import cached_property
from typing import Any

import numpy as np

from kvserver.wire.data import Op
from kvserver.wire.dtypes import Array, accumulator

_FOLDS: dict[Op, np.ufunc] = {Op.MAX: np.maximum, Op.MIN: np.minimum}


class Values:
    """The outcome of the last round, which pulls read, and the running total of the open one."""

    def __init__(self, dtype: np.dtype[Any], size: int) -> None:
        self.stored: Array = np.zeros(size, dtype)
        self._total_dtype = accumulator(dtype)

    @cached_property
    def _total(self) -> Array:
        return np.empty(self.stored.size, self._total_dtype)

    def add(self, lo: int, hi: int, op: Op, term: Array, weight: float, first: bool) -> None:
        self._fold(lo, hi, op, term, weight, first, self._total[lo:hi])

    def close(
        self, lo: int, hi: int, op: Op, term: Array | None, weight: float, first: bool, total_weight: float
    ) -> None:
        """Add the last term, if it has data, and store the outcome."""
        stored = self.stored[lo:hi]
        if term is None:
            total = self._total[lo:hi]
        else:
            # Where it loses nothing, the last term is added straight into place, which saves a pass.
            direct = stored.dtype == self._total_dtype or op is Op.BROADCAST
            total = stored if direct else self._total[lo:hi]
            self._fold(lo, hi, op, term, weight, first, total)
        if op is Op.MEAN:
            np.divide(total, total_weight, out=stored, casting="unsafe")
        elif total is not stored:
            stored[:] = total

    def _fold(self, lo: int, hi: int, op: Op, term: Array, weight: float, first: bool, out: Array) -> None:
        if weight != 1:
            term = np.multiply(term, weight if out.dtype.kind in "fc" else np.int64(weight), dtype=out.dtype,
                               casting="unsafe")  # fmt: skip
        if first:
            out[:] = term
        else:
            _FOLDS.get(op, np.add)(self._total[lo:hi], term, out=out)
