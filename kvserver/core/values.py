"""The arithmetic of a round, on ranges of one segment."""

from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from kvserver.wire.data import Op
from kvserver.wire.dtypes import Array, accumulator

_FOLDS: dict[Op, np.ufunc] = {Op.MAX: np.maximum, Op.MIN: np.minimum}


class Term(NamedTuple):
    values: Array
    scale: float


class Values:
    """The outcome of the last round, which pulls read, and the running total of the open one."""

    def __init__(self, dtype: np.dtype[Any], size: int) -> None:
        self.stored: Array = np.zeros(size, dtype)
        self._total_dtype = accumulator(dtype)

    @cached_property
    def _total(self) -> Array:
        return np.empty(self.stored.size, self._total_dtype)

    def add(self, lo: int, hi: int, op: Op, term: Term, begun: bool) -> None:
        """`begun`: the total already holds a term of this round."""
        self._fold(lo, hi, op, term, begun, self._total[lo:hi])

    def close(self, lo: int, hi: int, op: Op, last: Term | None, begun: bool, weight: float) -> bool:
        """Add the last term, and store the outcome. Return False, and store nothing, if there was no term."""
        stored = self.stored[lo:hi]
        if last is not None:
            # Where it loses nothing, the last term is added straight into place, which saves a pass.
            direct = stored.dtype == self._total_dtype or op is Op.BROADCAST
            total = stored if direct else self._total[lo:hi]
            self._fold(lo, hi, op, last, begun, total)
        elif begun:
            total = self._total[lo:hi]
        else:
            return False
        if op is Op.MEAN:
            np.divide(total, weight, out=stored, casting="unsafe")
        elif total is not stored:
            stored[:] = total
        return True

    def _fold(self, lo: int, hi: int, op: Op, term: Term, begun: bool, out: Array) -> None:
        values = term.values
        if term.scale != 1:
            scale = term.scale if out.dtype.kind in "fc" else np.int64(term.scale)
            values = np.multiply(values, scale, dtype=out.dtype, casting="unsafe")
        if begun:
            _FOLDS.get(op, np.add)(self._total[lo:hi], values, out=out)
        else:
            out[:] = values
