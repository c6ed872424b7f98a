"""The arithmetic of a round, on ranges of one segment."""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from kvserver.core.feedback import Encoder
from kvserver.core.ranges import RangeMap
from kvserver.core.server.optimizing import OptimizerState, Updates
from kvserver.errors import ProtocolError
from kvserver.limits import CHUNK_VALUES
from kvserver.wire.codecs import CODECS, Coding
from kvserver.wire.data import Op, Open, Push
from kvserver.wire.dtypes import Array, Buffer, accumulator, dtype_named, from_bytes
from kvserver.wire.parcels import State
from kvserver.wire.rules import UPDATER, Rule

_FOLDS: dict[Op, np.ufunc] = {Op.MAX: np.maximum, Op.MIN: np.minimum}


@dataclass(eq=False, slots=True)
class Term:
    """The data of one push, or the running total of several.

    `values[0]` belongs at `lo` or, with `rows`, `values[i]` is row `rows[i]`.
    """

    lo: int
    values: Array
    scale: float
    owned: bool
    """The server may keep `values` and write to them. Otherwise they are gone once they are acknowledged."""
    rows: Array | None = None

    def view(self, lo: int, hi: int) -> Array:
        return self.values[lo - self.lo : hi - self.lo] if self.rows is None else self.values

    def kept(self) -> "Term":
        """This term, in memory that outlasts its message."""
        if self.owned:
            return self
        rows = None if self.rows is None else self.rows.copy()
        return Term(self.lo, self.values.copy(), self.scale, True, rows)


@dataclass(eq=False, frozen=True, slots=True)
class Coded:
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


class Values:
    """The outcome of the last round, which pulls read.

    The open round's totals are kept by slice, and begin as the first push's own message. So a slice is not
    copied before it is added, and the memory of a closed slice serves the next while it is in the cache.
    """

    def __init__(self, spec: Open, updates: Updates) -> None:
        if spec.size < 1:
            raise ProtocolError(f"a segment of {spec.size} values")
        self.stored: Array = np.zeros(spec.size, dtype_named(spec.key.dtype))
        self.spec = spec
        self._updates = updates
        self._wide_dtype = accumulator(self.stored.dtype)
        self._master: Array | None = None
        """Half precision that is updated, not replaced, keeps its values in float32 too."""
        self._coded: RangeMap[Coded | None] | None = None
        """Where the outcome was compressed. It is encoded once, so that every reader gets the same."""

    @cached_property
    def _residual(self) -> Array:
        return np.zeros(self.stored.size, np.float32)

    @cached_property
    def _weights(self) -> Array:
        if self.stored.dtype == self._wide_dtype:
            return self.stored
        self._master = self.stored.astype(self._wide_dtype)
        return self._master

    @cached_property
    def _optimizer(self) -> OptimizerState:
        return OptimizerState(self._updates, self._weights)

    def term(self, push: Push, data: Buffer, owned: bool) -> Term:
        if not push.coding:
            values = from_bytes(data, self.stored.dtype, push.hi - push.lo)
            return Term(push.lo, values, push.scale, owned and values.flags.writeable)
        if self._wide_dtype.kind != "f":
            raise ProtocolError(f"compressed values of {self.stored.dtype.name}")
        if push.fresh and "_residual" in vars(self):
            self._residual[push.lo : push.hi] = 0
        return Term(push.lo, CODECS[push.coding].decode(data, push.hi - push.lo), push.scale, True)

    def forms(self, lo: int, hi: int) -> list[tuple[int, int, Coded | None]]:
        """The parts of `lo:hi`, each with its compressed form if it has one."""
        if self._coded is None:
            return [(lo, hi, None)]
        return [
            (start, end, coded if coded and coded.can_cut(start) and coded.can_cut(end) else None)
            for start, end, coded in self._coded.stretches(lo, hi)
        ]

    def add(self, lo: int, hi: int, op: Op, term: Term, total: Term | None) -> Term | None:
        """The total of `lo:hi` with `term` in it. It may be `term` itself."""
        if total is None:
            return term
        return Term(lo, self._fold(lo, hi, op, total, term, None), 1.0, True)

    def keep(self, lo: int, hi: int, total: Term) -> Term:
        """`lo:hi` of a total, in memory that outlasts its message."""
        return Term(lo, self._scratch(lo, hi, total), 1.0, True)

    def close(
        self, lo: int, hi: int, op: Op, rule: Rule, last: Term | None, so_far: Term | None, weight: float
    ) -> None:
        """Add the last term, if it has data, and store the outcome."""
        stored = self.stored[lo:hi]
        if self._coded is not None:
            self._coded.assign(lo, hi, None)
        # Where it loses nothing, the outcome is made right in its place, which saves a pass.
        direct = not rule.optimizer and (stored.dtype == self._wide_dtype or op is Op.BROADCAST)
        direct &= not any(term and self._is_extreme(term) for term in (so_far, last))
        if so_far is not None and last is not None:
            total = self._fold(lo, hi, op, so_far, last, stored if direct else None)
        else:
            only = so_far or last
            assert only is not None
            if not direct:
                total = self._scratch(lo, hi, only)
            else:
                total = only.view(lo, hi) if op is Op.BROADCAST else self._scaled(lo, hi, only)
        if op is Op.MEAN:
            total = _divide(total, weight, stored if direct else total)
        if total.itemsize > self._wide_dtype.itemsize:
            total = total.astype(self._wide_dtype)
        if rule.optimizer:
            self._optimize(lo, hi, rule, total)
            return
        if rule.compression.coding:
            encoder = Encoder.of_sum(rule.compression, 1 if op is Op.MEAN else weight, self._residual)
            self._coded = self._coded or RangeMap(self.stored.size, None)
            self._coded.assign(lo, hi, Coded(lo, hi, encoder.coding, encoder.encode(total, lo, stored)))
        elif total is not stored:
            self._copy(stored, total)
        if self._master is not None:
            self._copy(self._master[lo:hi], stored)

    def clear(self, lo: int, hi: int) -> None:
        """Store the outcome of a round whose pushes were all zeros."""
        self.stored[lo:hi] = 0
        if self._coded is not None:
            self._coded.assign(lo, hi, None)
        if self._master is not None:
            self._master[lo:hi] = 0

    def absorb(self, lo: int, hi: int, rule: Rule, term: Term) -> None:
        """Apply one push by itself: through the optimizer, or else by adding it."""
        if rule.optimizer:
            self._optimize(lo, hi, rule, self._scratch(lo, hi, term).astype(self._wide_dtype, copy=False))
        else:
            self._weights[lo:hi] += self._scaled(lo, hi, term)
            self._round(slice(lo, hi))

    def export(self, lo: int, hi: int) -> State:
        name, steps, slots = self._optimizer.export(lo, hi) if "_optimizer" in vars(self) else ("", 0, {})
        master = {} if self._master is None else {"master": self._master[lo:hi]}
        return State(name, steps, {"value": self.stored[lo:hi], **master, **slots})

    def restore(self, lo: int, hi: int, state: State) -> None:
        slots = dict(state.arrays)
        if "value" not in slots or slots["value"].dtype != self.stored.dtype:
            raise ProtocolError(f"a state without a value of {self.stored.dtype.name}")
        self.stored[lo:hi] = value = slots.pop("value")
        if self._coded is not None:
            self._coded.assign(lo, hi, None)
        if "master" in slots or self._master is not None:
            self._weights[lo:hi] = slots.pop("master", value)
        if state.optimizer or "_optimizer" in vars(self):
            self._optimizer.restore(lo, hi, state.optimizer, state.steps, slots)

    def _optimize(self, lo: int, hi: int, rule: Rule, gradient: Array) -> None:
        if rule.optimizer == UPDATER:
            self._updates.update(self.spec.scope, self.spec.key, self._weights[lo:hi], gradient)
        elif self._wide_dtype.kind in "fc":
            self._optimizer.step(lo, hi, rule, gradient)
        else:
            raise ProtocolError(f"an optimizer for {self.stored.dtype.name}")
        self._round(slice(lo, hi))

    def _round(self, where: slice) -> None:
        if self._master is not None:
            self._copy(self.stored[where], self._master[where])

    def _fold(self, lo: int, hi: int, op: Op, total: Term, term: Term, out: Array | None) -> Array:
        first, second = self._scaled(lo, hi, total), self._scaled(lo, hi, term)
        if out is None and self._may_overwrite(total) and first.itemsize >= second.itemsize:
            out = first
        folded: Array = _FOLDS.get(op, np.add)(first, second, out=out)
        return folded

    def _scaled(self, lo: int, hi: int, term: Term) -> Array:
        """A term's values, weighted and in the dtype of sums. They may be its own memory."""
        values = term.view(lo, hi)
        if self._is_extreme(term):
            values = values.astype(np.complex128 if values.dtype.kind == "c" else np.float64)
        elif values.dtype != self._wide_dtype:
            values = self._copy(np.empty(values.shape, self._wide_dtype), values)
        if term.scale == 1:
            return values
        scale = term.scale if values.dtype.kind in "fc" else np.int64(term.scale)
        scaled: Array = np.multiply(values, scale, dtype=values.dtype, casting="unsafe")
        return scaled

    def _is_extreme(self, term: Term) -> bool:
        """Whether it is weighted in float64, or is a total of such terms."""
        wide = self._wide_dtype
        return term.values.itemsize > wide.itemsize or (not is_moderate(term.scale) and wide.kind in "fc")

    def _scratch(self, lo: int, hi: int, term: Term) -> Array:
        """As `_scaled`, in memory that may be kept and overwritten."""
        values = self._scaled(lo, hi, term)
        return values if self._may_overwrite(term) else values.copy()

    def _may_overwrite(self, term: Term) -> bool:
        """Whether `_scaled` gives memory of the server's own."""
        return term.owned or term.scale != 1 or term.values.dtype != self._wide_dtype

    def _copy(self, out: Array, values: Array) -> Array:
        # NumPy converts float16 one value at a time. A job with only small keys of it need not load torch.
        if out.dtype != values.dtype and out.size > CHUNK_VALUES and self.stored.dtype == np.float16:
            self._updates.convert(out, values)
        else:
            out[...] = values
        return out


def is_moderate(weight: float) -> bool:
    """A product with any other weight might vanish or overflow in float32, where the mean would not."""
    return 2.0**-10 <= weight <= 2.0**20


def _divide(total: Array, weight: float, out: Array) -> Array:
    # Multiplying is faster, and gives the same bits if the weight is a power of two.
    exact = 1 <= weight <= 2**53 and math.frexp(weight)[0] == 0.5 and total.dtype.kind == "f"
    mean: Array = np.multiply(total, 1 / weight, out=out) if exact else np.divide(total, weight, out=out)
    return mean
