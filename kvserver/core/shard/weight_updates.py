"""Updates stored values in place. Half precision is updated in a float32 master copy, and then rounded.

Weights whose changes travel compressed have a master copy too. The stored values are then those that the
workers have, and follow the master.
"""

from functools import cached_property

from kvserver.core.placement import row_values
from kvserver.core.shard.optimizer_state import OptimizerState, Updates
from kvserver.core.shard.sums import Adder
from kvserver.errors import ProtocolError
from kvserver.wire.data import Open
from kvserver.wire.dtypes import Array
from kvserver.wire.payloads import StoredState
from kvserver.wire.update_rules import UPDATER, Rule


class Weights:
    """The weights of one segment. The master copy and the optimizer's state are created on first use."""

    def __init__(self, spec: Open, stored: Array, adder: Adder, updates: Updates) -> None:
        self._spec = spec
        self._stored = stored
        self._adder = adder
        self._updates = updates
        self._master: Array | None = None

    @cached_property
    def _precise(self) -> Array:
        if self._stored.dtype == self._adder.wide_dtype:
            return self._stored
        self._master = self._stored.astype(self._adder.wide_dtype)
        return self._master

    @cached_property
    def _optimizer(self) -> OptimizerState:
        return OptimizerState(
            self._updates, self._precise, row_values(self._spec.key) if self._spec.key.sparse else 1
        )

    def step(self, lo: int, hi: int, rule: Rule, gradient: Array) -> None:
        self._step(lo, hi, rule, gradient)
        self._round(lo, hi)

    def step_master(self, lo: int, hi: int, rule: Rule, gradient: Array) -> Array:
        """Leave the stored values as they are, and return the new weights."""
        master = self._made_master()
        self._step(lo, hi, rule, gradient)
        return master[lo:hi]

    def _made_master(self) -> Array:
        if self._master is None:
            self._master = self._precise = self._stored.astype(self._adder.wide_dtype)
            self._optimizer.weights = self._master
        return self._master

    def _step(self, lo: int, hi: int, rule: Rule, gradient: Array) -> None:
        if rule.optimizer == UPDATER:
            self._updates.update(self._spec.scope, self._spec.key, self._precise[lo:hi], gradient)
        elif self._adder.wide_dtype.kind in "fc":
            self._optimizer.step(lo, hi, rule, gradient)
        else:
            raise ProtocolError(f"an optimizer for {self._stored.dtype.name}")

    def add(self, lo: int, hi: int, values: Array) -> None:
        self._precise[lo:hi] += values
        self._round(lo, hi)

    def update_rows(self, ids: Array, rows: Array, rule: Rule, *, adds: bool) -> None:
        """Step these rows of a table with `rows` as their gradient. Without an optimizer, add or assign."""
        stored = self._stored.reshape(-1, rows.shape[1])
        if rule.optimizer == UPDATER or (rule.optimizer and self._adder.wide_dtype.kind not in "fc"):
            raise ProtocolError(f"{rule.optimizer} for a table of {stored.dtype.name}")
        if rule.optimizer:
            self._optimizer.step(0, stored.size, rule, rows, ids)
        elif adds:
            self._precise.reshape(stored.shape)[ids] += rows
        else:
            weights = stored if self._master is None else self._master
            weights.reshape(stored.shape)[ids] = rows.astype(stored.dtype)
        if self._master is not None:
            stored[ids] = self._master.reshape(stored.shape)[ids]

    def replaced(self, lo: int, hi: int) -> None:
        """Call it after writing to the stored values directly."""
        if self._master is not None:
            self._adder.copy(self._master[lo:hi], self._stored[lo:hi])

    def edges(self) -> list[int]:
        """`export` must not cross these."""
        return self._optimizer.edges if "_optimizer" in vars(self) else []

    def export(self, lo: int, hi: int) -> StoredState:
        name, steps, slots = self._optimizer.export(lo, hi) if "_optimizer" in vars(self) else ("", 0, {})
        master = {} if self._master is None else {"master": self._master[lo:hi]}
        return StoredState(name, steps, {"value": self._stored[lo:hi], **master, **slots})

    def restore(self, lo: int, hi: int, state: StoredState) -> None:
        slots = dict(state.arrays)
        if "value" not in slots or slots["value"].dtype != self._stored.dtype:
            raise ProtocolError(f"a state without a value of {self._stored.dtype.name}")
        self._stored[lo:hi] = value = slots.pop("value")
        if "master" in slots or self._master is not None:
            self._made_master()[lo:hi] = slots.pop("master", value)
        if state.optimizer or "_optimizer" in vars(self):
            self._optimizer.restore(lo, hi, state.optimizer, state.steps, slots)

    def _round(self, lo: int, hi: int) -> None:
        if self._master is not None:
            self._adder.copy(self._stored[lo:hi], self._master[lo:hi])
