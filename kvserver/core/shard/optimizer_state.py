"""An optimizer's state for one segment. The arithmetic is left to an `Updates`, which may use torch."""

from collections.abc import Callable, Mapping
from typing import Any, Protocol

import numpy as np

from kvserver.core.ranges import RangeMap
from kvserver.errors import ProtocolError
from kvserver.wire.dtypes import Array
from kvserver.wire.keys import Scope, Spec
from kvserver.wire.update_rules import PER_ROW, Rule


class Updates(Protocol):
    """`step` and `update` change `weights` in place, and may change `gradient`."""

    spare_bytes: Callable[[], float]
    """How much more memory this process may take."""

    def step(
        self,
        name: str,
        settings: Mapping[str, Any],
        step: int,
        weights: Array,
        gradient: Array,
        slots: dict[str, Array],
    ) -> None: ...

    def update(self, scope: Scope, spec: Spec, weights: Array, gradient: Array) -> None: ...

    def convert(self, out: Array, values: Array) -> None:
        """Copy between float16 and float32."""


def step_number(rule: Rule, steps: int, has_state: bool) -> int:
    """SGD's first step with momentum is not dampened, whenever that comes."""
    return 1 if rule.optimizer == "sgd" and not has_state else steps + 1


class OptimizerState:
    def __init__(self, updates: Updates, weights: Array, width: int) -> None:
        """`weights` is the whole segment, in the precision in which it is optimized, in rows of `width`."""
        self._width = width
        self._updates = updates
        self.weights = weights
        self._slots: dict[str, Array] = {}
        self._progress: RangeMap[tuple[str, int, tuple[str, ...]]] = RangeMap(weights.size, ("", 0, ()))
        """The optimizer that was last applied, its number of steps, and the slots that it has set up."""

    @property
    def edges(self) -> list[int]:
        return self._progress.edges

    def step(self, lo: int, hi: int, rule: Rule, gradient: Array, rows: Array | None = None) -> None:
        """With `rows`, the segment is a table, `gradient` has those rows, and no other is touched."""
        edges, states = self._progress.edges, self._progress.states
        needed = rule.slots()
        span = self._progress.split(lo, hi)
        for index in span:
            start, end, (name, steps, ready) = edges[index], edges[index + 1], states[index]
            if name != rule.optimizer:
                steps, ready = 0, ()
            number = step_number(rule, steps, bool(ready))
            for slot, first_value in needed.items():
                if slot not in ready:
                    self._reset(slot, start, end, first_value)
                    ready += (slot,)
            states[index] = (rule.optimizer, steps + 1, ready)
            arrays = [self.weights[start:end], *(self._slots[slot][start:end] for slot in needed)]
            if rows is None:
                if PER_ROW in needed:
                    raise ProtocolError(f"{rule.optimizer} for a key that is not sparse")
                self._run(rule, number, gradient[start - lo : end - lo], arrays)
            elif rows.size:
                tables = [array.reshape(len(arrays[0]) // self._width, -1) for array in arrays]
                gathered = [table.take(rows, axis=0) for table in tables]
                self._run(rule, number, gradient.ravel(), [part.ravel() for part in gathered])
                for table, part in zip(tables, gathered, strict=True):
                    table[rows] = part
        self._progress.join(span)

    def export(self, lo: int, hi: int) -> tuple[str, int, dict[str, Array]]:
        name, steps, ready = self._progress.within(lo, hi)[0]
        return name, steps, {slot: self._of_values(slot, lo, hi) for slot in ready}

    def restore(self, lo: int, hi: int, name: str, steps: int, slots: dict[str, Array]) -> None:
        for slot, values in slots.items():
            self._reset(slot, lo, hi, values)
        span = self._progress.split(lo, hi)
        self._progress.states[span.start : span.stop] = [(name, steps, tuple(slots))] * len(span)
        self._progress.join(span)

    def _of_values(self, slot: str, lo: int, hi: int) -> Array:
        """A slot's state for each of these values. That of whole rows is a view, with a row for each."""
        state, width = self._slots[slot], self._width
        if slot != PER_ROW:
            return state[lo:hi]
        if lo % width or hi % width:
            return state.take(np.arange(lo, hi) // width)
        return np.broadcast_to(state[lo // width : hi // width, None], ((hi - lo) // width, width))

    def _run(self, rule: Rule, step: int, gradient: Array, arrays: list[Array]) -> None:
        slots = dict(zip(rule.slots(), arrays[1:], strict=True))
        self._updates.step(rule.optimizer, rule.settings, step, arrays[0], gradient, slots)

    def _reset(self, slot: str, lo: int, hi: int, value: float | Array) -> None:
        width = self._width if slot == PER_ROW else 1
        if slot not in self._slots:
            self._slots[slot] = np.zeros(self.weights.size // width, self.weights.dtype)
            # Zeros that are never written take no memory, which helps a table with few rows in use.
            if isinstance(value, float) and not value:
                return
        both_parts = isinstance(value, float) and self.weights.dtype.kind == "c"
        self._slots[slot][slice(lo, hi) if width == 1 else np.arange(lo, hi) // width] = (
            value * (1 + 1j) if both_parts else value
        )
