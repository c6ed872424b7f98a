"""Adds up the pushes of a round, with their weights, in at least float32.

A running total starts in the buffer of the first push. So a slice is not copied before it is added, and its
memory is reused for the next slice while it is still in the CPU's cache.
"""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from kvserver.core.shard.contents.updates import Updates
from kvserver.limits import CHUNK_VALUES
from kvserver.wire.data import Op
from kvserver.wire.dtypes import Array, accumulator

_FOLDS: dict[Op, np.ufunc] = {Op.MAX: np.maximum, Op.MIN: np.minimum}


@dataclass(eq=False, slots=True)
class Contribution:
    """The data of one push, or the running total of several.

    `values[0]` belongs at `lo` or, with `rows`, `values[i]` is row `rows[i]`.
    """

    lo: int
    values: Array
    scale: float
    owned: bool
    """If set, the server may keep and overwrite `values`. If not, they are valid only until acknowledged."""
    rows: Array | None = None
    counts: Array | None = None
    """For a hashed table: how often each row was looked up."""

    def view(self, lo: int, hi: int) -> Array:
        return self.values[lo - self.lo : hi - self.lo] if self.rows is None else self.values

    def retained(self) -> "Contribution":
        """This contribution, in memory that stays valid after its message is acknowledged."""
        if self.owned:
            return self
        rows, counts = (None if array is None else array.copy() for array in (self.rows, self.counts))
        return Contribution(self.lo, self.values.copy(), self.scale, True, rows, counts)


class Adder:
    def __init__(self, dtype: np.dtype[Any], updates: Updates) -> None:
        self.wide_dtype = accumulator(dtype)
        self._dtype = dtype
        self._updates = updates

    def finish(
        self,
        lo: int,
        hi: int,
        op: Op,
        last: Contribution | None,
        so_far: Contribution | None,
        weight: float,
        out: Array | None,
    ) -> Array:
        """The round's sum or mean. To save a pass, it is computed in `out` if that loses no precision."""
        exact = self._dtype == self.wide_dtype or op is Op.BROADCAST
        if not exact or (so_far and self._is_extreme(so_far)) or (last and self._is_extreme(last)):
            out = None
        if so_far is not None and last is not None:
            total = self.fold(lo, hi, op, so_far, last, out)
        else:
            only = so_far or last
            assert only is not None
            if out is None:
                total = self.scratch(lo, hi, only)
            else:
                total = only.view(lo, hi) if op is Op.BROADCAST else self.scaled(lo, hi, only)
        if op is Op.MEAN:
            total = _divide(total, weight, total if out is None else out)
        return total.astype(self.wide_dtype) if total.itemsize > self.wide_dtype.itemsize else total

    def fold(
        self, lo: int, hi: int, op: Op, total: Contribution, contribution: Contribution, out: Array | None
    ) -> Array:
        first, second = self.scaled(lo, hi, total), self.scaled(lo, hi, contribution)
        if out is None and self._may_overwrite(total) and first.itemsize >= second.itemsize:
            out = first
        folded: Array = _FOLDS.get(op, np.add)(first, second, out=out)
        return folded

    def scaled(self, lo: int, hi: int, contribution: Contribution) -> Array:
        """A contribution's values, weighted and in the accumulator dtype. They may share its memory."""
        values = contribution.view(lo, hi)
        if contribution.scale == 1 and values.dtype == self.wide_dtype:
            return values
        if self._is_extreme(contribution):
            values = values.astype(np.complex128 if values.dtype.kind == "c" else np.float64)
        elif values.dtype != self.wide_dtype:
            values = self.copy(np.empty(values.shape, self.wide_dtype), values)
        if contribution.scale == 1:
            return values
        scale = contribution.scale if values.dtype.kind in "fc" else np.int64(contribution.scale)
        scaled: Array = np.multiply(values, scale, dtype=values.dtype, casting="unsafe")
        return scaled

    def _is_extreme(self, contribution: Contribution) -> bool:
        """Whether it needs float64: its weight is very large or small, or it is a total of such pushes."""
        wide = self.wide_dtype
        return contribution.values.itemsize > wide.itemsize or (
            contribution.scale != 1 and not is_moderate(contribution.scale) and wide.kind in "fc"
        )

    def scratch(self, lo: int, hi: int, contribution: Contribution) -> Array:
        """As `scaled`, in memory that may be kept and overwritten."""
        values = self.scaled(lo, hi, contribution)
        return values if self._may_overwrite(contribution) else values.copy()

    def _may_overwrite(self, contribution: Contribution) -> bool:
        """Whether `scaled` returns memory that the server owns."""
        return contribution.owned or contribution.scale != 1 or contribution.values.dtype != self.wide_dtype

    def copy(self, out: Array, values: Array) -> Array:
        # NumPy converts float16 slowly, so torch does it. Small arrays skip that, to avoid loading torch.
        if out.dtype != values.dtype and out.size > CHUNK_VALUES and self._dtype == np.float16:
            self._updates.convert(out, values)
        else:
            out[...] = values
        return out


def is_moderate(weight: float) -> bool:
    """Whether float32 is safe for this weight. With others a product may underflow or overflow.

    That can happen even when the mean itself fits in float32.
    """
    return 2.0**-10 <= weight <= 2.0**20


def _divide(total: Array, weight: float, out: Array) -> Array:
    # Multiplying is faster, and gives the same bits if the weight is a power of two.
    exact = 1 <= weight <= 2**53 and math.frexp(weight)[0] == 0.5 and total.dtype.kind == "f"
    mean: Array = np.multiply(total, 1 / weight, out=out) if exact else np.divide(total, weight, out=out)
    return mean
