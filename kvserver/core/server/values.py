"""The arithmetic of a round, on ranges of one segment."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from kvserver.core.feedback import Encoder
from kvserver.core.ranges import RangeMap
from kvserver.core.server.optimizing import OptimizerState, Updates
from kvserver.errors import ProtocolError
from kvserver.wire.codecs import CODECS, Coding
from kvserver.wire.data import Op, Open, Push
from kvserver.wire.dtypes import Array, Buffer, accumulator, dtype_named, from_bytes
from kvserver.wire.parcels import State
from kvserver.wire.rules import UPDATER, Rule

_FOLDS: dict[Op, np.ufunc] = {Op.MAX: np.maximum, Op.MIN: np.minimum}


class Term(NamedTuple):
    """The data of one push. `values[0]` belongs at `lo` or, with `rows`, `values[i]` is row `rows[i]`."""

    lo: int
    values: Array
    scale: float
    rows: Array | None = None

    def part(self, lo: int, hi: int) -> Array:
        """The scaled values for `lo:hi`. They may be the message's own memory."""
        values = self.values[lo - self.lo : hi - self.lo] if self.rows is None else self.values
        if self.scale == 1:
            return values
        dtype = accumulator(values.dtype)
        scale = self.scale if dtype.kind in "fc" else np.int64(self.scale)
        scaled: Array = np.multiply(values, scale, dtype=dtype, casting="unsafe")
        return scaled

    def copy(self) -> "Term":
        """For keeping: the transport uses a message's memory again once it is acknowledged."""
        return Term(self.lo, self.values.copy(), self.scale, None if self.rows is None else self.rows.copy())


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
    """The outcome of the last round, which pulls read, and the running total of the open one."""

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
    def _total(self) -> Array:
        return np.empty(self.stored.size, self._wide_dtype)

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

    def term(self, push: Push, data: Buffer) -> Term:
        if not push.coding:
            return Term(push.lo, from_bytes(data, self.stored.dtype, push.hi - push.lo), push.scale)
        if self._wide_dtype.kind != "f":
            raise ProtocolError(f"compressed values of {self.stored.dtype.name}")
        if push.fresh and "_residual" in vars(self):
            self._residual[push.lo : push.hi] = 0
        return Term(push.lo, CODECS[push.coding].decode(data, push.hi - push.lo), push.scale)

    def forms(self, lo: int, hi: int) -> list[tuple[int, int, Coded | None]]:
        """The parts of `lo:hi`, each with its compressed form if it has one."""
        if self._coded is None:
            return [(lo, hi, None)]
        return [
            (start, end, coded if coded and coded.can_cut(start) and coded.can_cut(end) else None)
            for start, end, coded in self._coded.stretches(lo, hi)
        ]

    def add(self, lo: int, hi: int, op: Op, term: Term, begun: bool) -> None:
        """`begun`: the total already holds a term of this round."""
        self._fold(lo, hi, op, term, begun, self._total[lo:hi])

    def close(
        self, lo: int, hi: int, op: Op, rule: Rule, last: Term | None, begun: bool, weight: float
    ) -> None:
        """Add the last term, if it has data, and store the outcome."""
        stored = self.stored[lo:hi]
        if self._coded is not None:
            self._coded.assign(lo, hi, None)
        # Where it loses nothing, the outcome is made right in its place, which saves a pass.
        direct = not rule.optimizer and (stored.dtype == self._wide_dtype or op is Op.BROADCAST)
        total = out = stored if direct else self._total[lo:hi]
        if last is None:
            total = self._total[lo:hi]
        else:
            self._fold(lo, hi, op, last, begun, out)
        if op is Op.MEAN:
            total = np.divide(total, weight, out=out)
        if rule.optimizer:
            self._optimize(lo, hi, rule, total)
            return
        if rule.compression.coding:
            encoder = Encoder.of_sum(rule.compression, 1 if op is Op.MEAN else weight, self._residual)
            self._coded = self._coded or RangeMap(self.stored.size, None)
            self._coded.assign(lo, hi, Coded(lo, hi, encoder.coding, encoder.encode(total, lo, stored)))
        elif total is not stored:
            stored[:] = total
        if self._master is not None:
            self._master[lo:hi] = stored

    def absorb(self, lo: int, hi: int, rule: Rule, term: Term) -> None:
        """Apply one push by itself: through the optimizer, or else by adding it."""
        if rule.optimizer:
            self._optimize(lo, hi, rule, term.part(lo, hi).astype(self._wide_dtype))
        else:
            self._weights[lo:hi] += term.part(lo, hi)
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
            self.stored[where] = self._master[where]

    def _fold(self, lo: int, hi: int, op: Op, term: Term, begun: bool, out: Array) -> None:
        if begun:
            _FOLDS.get(op, np.add)(self._total[lo:hi], term.part(lo, hi), out=out)
        else:
            out[:] = term.part(lo, hi)
