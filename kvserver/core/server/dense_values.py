"""The values of dense keys. A round stores its sum, or uses it as the gradient of an optimizer step."""

import numpy as np

from kvserver.core.server.codec_cache import CodecCache, EncodedRange
from kvserver.core.server.old_values import OldValues
from kvserver.core.server.optimizer_state import Updates
from kvserver.core.server.sums import Adder, Contribution
from kvserver.core.server.values import Undo, Values
from kvserver.core.server.weight_updates import Weights
from kvserver.errors import ProtocolError
from kvserver.wire.codecs import CODECS
from kvserver.wire.data import Op, Open, Push, Want
from kvserver.wire.dtypes import Array, Buffer, dtype_named, from_bytes
from kvserver.wire.payloads import RESIDUAL, StoredState
from kvserver.wire.update_rules import Rule


class DenseValues(Values):
    def __init__(self, spec: Open, updates: Updates) -> None:
        if spec.size < 1:
            raise ProtocolError(f"a segment of {spec.size} values")
        self.spec = spec
        self.stored = np.zeros(spec.size, dtype_named(spec.key.dtype))
        self.before_change = []
        self._adder = Adder(self.stored.dtype, updates)
        self._compressed = CodecCache(self.stored)
        self._weights = Weights(spec, self.stored, self._adder, updates)

    def decode(self, push: Push, data: Buffer, owned: bool) -> Contribution:
        if not push.coding:
            values = from_bytes(data, self.stored.dtype, push.hi - push.lo)
            return Contribution(push.lo, values, push.scale, owned and values.flags.writeable)
        if self._adder.wide_dtype.kind != "f":
            raise ProtocolError(f"compressed values of {self.stored.dtype.name}")
        values = CODECS[push.coding].decode(data, push.hi - push.lo)
        if push.fresh:
            self._compressed.drop_residual(push.lo, push.hi)
        return Contribution(push.lo, values, push.scale, True)

    def add(
        self, lo: int, hi: int, op: Op, contribution: Contribution, total: Contribution | None
    ) -> Contribution | None:
        if total is None:
            return contribution
        return Contribution(lo, self._adder.fold(lo, hi, op, total, contribution, None), 1.0, True)

    def keep(self, lo: int, hi: int, total: Contribution) -> Contribution:
        return Contribution(lo, self._adder.scratch(lo, hi, total), 1.0, True)

    def close(
        self,
        lo: int,
        hi: int,
        op: Op,
        rule: Rule,
        last: Contribution | None,
        so_far: Contribution | None,
        weight: float,
    ) -> None:
        self._will_change(lo, hi)
        stored = self.stored[lo:hi]
        self._compressed.forget(lo, hi)
        total = self._adder.finish(lo, hi, op, last, so_far, weight, None if rule.optimizer else stored)
        if rule.returns_changes:
            self._compressed.store_change(
                lo, hi, self._weights.step_master(lo, hi, rule, total), rule.compression
            )
            return
        if rule.optimizer:
            self._weights.step(lo, hi, rule, total)
            return
        if rule.compression.coding:
            self._compressed.store(lo, hi, total, rule.compression, 1 if op is Op.MEAN else weight)
        elif total is not stored:
            self._adder.copy(stored, total)
        self._weights.replaced(lo, hi)

    def close_empty(self, lo: int, hi: int, *, clears: bool) -> None:
        if not clears:
            return
        self._will_change(lo, hi)
        self.stored[lo:hi] = 0
        self._compressed.forget(lo, hi)
        self._weights.replaced(lo, hi)

    def apply_async(self, lo: int, hi: int, rule: Rule, contribution: Contribution) -> None:
        self._will_change(lo, hi)
        if rule.optimizer:
            gradient = self._adder.scratch(lo, hi, contribution).astype(self._adder.wide_dtype, copy=False)
            self._weights.step(lo, hi, rule, gradient)
        else:
            self._weights.add(lo, hi, self._adder.scaled(lo, hi, contribution))

    def forms(self, lo: int, hi: int, changes: bool = False) -> list[tuple[int, int, EncodedRange | None]]:
        return self._compressed.forms(lo, hi, changes)

    def residual(self, lo: int, hi: int) -> StoredState:
        residual = self._compressed.residual
        return StoredState("", 0, {} if residual is None else {RESIDUAL: residual[lo:hi]})

    def answer(self, want: Want, data: Buffer, has_data: bool) -> Buffer:
        raise ProtocolError("a pull of rows from a key that is not sparse")

    def export(self, lo: int, hi: int) -> StoredState:
        return self._weights.export(lo, hi)

    def restore(self, lo: int, hi: int, state: StoredState) -> None:
        if RESIDUAL in state.arrays:
            self._compressed.restore_residual(lo, hi, state.arrays[RESIDUAL])
            return
        self._will_change(lo, hi)
        self._weights.restore(lo, hi, state)
        self._compressed.forget(lo, hi)

    def keep_old(self) -> Undo:
        return OldValues(self)

    def end_job(self) -> None:
        self._compressed = CodecCache(self.stored)

    def _will_change(self, lo: int, hi: int, ids: Array | None = None) -> None:
        for notify in self.before_change:
            notify(lo, hi, ids)
