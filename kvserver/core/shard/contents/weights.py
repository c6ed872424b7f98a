"""A segment's weights, and its optimizer's state. The arithmetic is left to `Updates`, which may use torch.

Half precision is updated in a float32 master copy, and then rounded. Weights whose changes travel compressed
have a master copy too: the stored values are then those that the workers have, and follow the master.
"""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from kvserver.core.ranges import RangeMap
from kvserver.core.shard.contents.sums import Adder
from kvserver.core.shard.contents.updates import Updates
from kvserver.errors import ProtocolError
from kvserver.wire.data import Open
from kvserver.wire.dtypes import Array
from kvserver.wire.update_rules import PER_ROW, UPDATER, Rule


class OptimizerProgress(NamedTuple):
    optimizer: str = ""
    """The one that was last applied."""
    steps: int = 0
    slots: tuple[str, ...] = ()
    """The arrays of state that it has set up."""


def step_number(rule: Rule, steps: int, has_state: bool) -> int:
    """SGD's first step with momentum is not dampened, whenever that comes."""
    return 1 if rule.optimizer == "sgd" and not has_state else steps + 1


class Weights:
    """The master copy and the optimizer's state are created on first use."""

    def __init__(self, spec: Open, stored: Array, width: int, adder: Adder, updates: Updates) -> None:
        self.progress = RangeMap(stored.size, OptimizerProgress())
        self._spec = spec
        self._stored = self._precise = stored
        self._width = width
        self._adder = adder
        self._updates = updates
        self._needs_master = stored.dtype != adder.wide_dtype
        self._slots: dict[str, Array] = {}

    def columns(self) -> dict[str, Array]:
        master = {} if self._precise is self._stored else {"master": self._precise}
        return {"value": self._stored, **master, **self._slots}

    def step(self, lo: int, hi: int, rule: Rule, gradient: Array) -> Array:
        """Return the new weights. If the rule returns changes, the stored values are left to the caller."""
        if self._needs_master or rule.returns_changes:
            self._make_master()
        weights = self._precise[lo:hi]
        if rule.optimizer == UPDATER:
            self._updates.update(self._spec.scope, self._spec.key, weights, gradient)
        else:
            self._optimize(lo, hi, rule, gradient)
        if self._precise is not self._stored and not rule.returns_changes:
            self._adder.copy(self._stored[lo:hi], weights)
        return weights

    def add(self, lo: int, hi: int, values: Array) -> None:
        if self._needs_master:
            self._make_master()
        self._precise[lo:hi] += values
        if self._precise is not self._stored:
            self._adder.copy(self._stored[lo:hi], self._precise[lo:hi])

    def update_rows(self, ids: Array, rows: Array, rule: Rule, *, adds: bool) -> None:
        """Step these rows of a table with `rows` as their gradient. Without an optimizer, add or assign."""
        if rule.optimizer == UPDATER:
            raise ProtocolError("an updater for a table")
        if self._needs_master and (rule.optimizer or adds):
            self._make_master()
        weights = self._precise.reshape(-1, self._width)
        if rule.optimizer:
            self._optimize(0, weights.size, rule, rows, ids)
        else:
            weights[ids] = weights[ids] + rows if adds else rows.astype(self._stored.dtype)
        if self._precise is not self._stored:
            self._stored.reshape(weights.shape)[ids] = weights[ids]

    def replaced(self, lo: int, hi: int) -> None:
        """Call it after writing to the stored values directly."""
        if self._precise is not self._stored:
            self._adder.copy(self._precise[lo:hi], self._stored[lo:hi])

    def load(self, lo: int, hi: int, optimizer: str, steps: int, arrays: Mapping[str, Array]) -> None:
        slots = dict(arrays)
        self._stored[lo:hi] = value = slots.pop("value")
        if "master" in slots:
            self._make_master()
        if self._precise is not self._stored:
            self._precise[lo:hi] = slots.pop("master", value)
        for slot, values in slots.items():
            self._fill(slot, lo, hi, values)
        self.progress.assign(lo, hi, OptimizerProgress(optimizer, steps, tuple(slots)))

    def _make_master(self) -> None:
        if self._precise is self._stored:
            self._precise, self._needs_master = self._stored.astype(self._adder.wide_dtype), False

    def _optimize(self, lo: int, hi: int, rule: Rule, gradient: Array, rows: Array | None = None) -> None:
        """With `rows`, the segment is a table, `gradient` has those rows, and no other is touched."""
        edges, states, needed = self.progress.edges, self.progress.states, rule.slots()
        if self._adder.wide_dtype.kind not in "fc" or (rows is None and PER_ROW in needed):
            raise ProtocolError(f"{rule.optimizer} for a key of {self._stored.dtype.name}, or of this kind")
        span = self.progress.split(lo, hi)
        for index in span:
            start, end, (name, steps, ready) = edges[index], edges[index + 1], states[index]
            if name != rule.optimizer:
                steps, ready = 0, ()
            number = step_number(rule, steps, bool(ready))
            for slot, first_value in needed.items():
                if slot not in ready:
                    self._fill(slot, start, end, first_value)
                    ready += (slot,)
            states[index] = OptimizerProgress(rule.optimizer, steps + 1, ready)
            arrays = [self._precise[start:end], *(self._slots[slot][start:end] for slot in needed)]
            if rows is None:
                self._run(rule, number, gradient[start - lo : end - lo], arrays)
            elif rows.size:
                tables = [array.reshape(len(arrays[0]) // self._width, -1) for array in arrays]
                gathered = [table.take(rows, axis=0) for table in tables]
                self._run(rule, number, gradient.ravel(), [part.ravel() for part in gathered])
                for table, part in zip(tables, gathered, strict=True):
                    table[rows] = part
        self.progress.join(span)

    def _run(self, rule: Rule, step: int, gradient: Array, arrays: list[Array]) -> None:
        slots = dict(zip(rule.slots(), arrays[1:], strict=True))
        self._updates.step(rule, step, arrays[0], gradient, slots)

    def _fill(self, slot: str, lo: int, hi: int, value: float | Array) -> None:
        width, dtype = self._width if slot == PER_ROW else 1, self._adder.wide_dtype
        if slot not in self._slots:
            self._slots[slot] = np.zeros(self._stored.size // width, dtype)
            # Zeros that are never written take no memory, which helps a table with few rows in use.
            if isinstance(value, float) and not value:
                return
        both_parts = isinstance(value, float) and dtype.kind == "c"
        self._slots[slot][slice(lo, hi) if width == 1 else np.arange(lo, hi) // width] = (
            value * (1 + 1j) if both_parts else value
        )
