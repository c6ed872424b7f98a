"""The values of dense keys. A round stores its sum, or uses it as the gradient of an optimizer step."""

import itertools

import numpy as np

from kvserver.core.shard.codec_cache import CodecCache, EncodedRange
from kvserver.core.shard.old_values import OldValues
from kvserver.core.shard.optimizer_state import Updates
from kvserver.core.shard.sums import Adder, Contribution
from kvserver.core.shard.values import Snapshot, Undo, Values
from kvserver.core.shard.weight_updates import Weights
from kvserver.errors import ProtocolError
from kvserver.limits import CHUNK_VALUES
from kvserver.wire.codecs import CODECS
from kvserver.wire.data import Change, Op, Open, Push, Want
from kvserver.wire.dtypes import Array, Buffer, dtype_named, from_bytes, to_bytes
from kvserver.wire.payloads import RESIDUAL, StoredState
from kvserver.wire.tables import Page
from kvserver.wire.update_rules import Rule

_SNAPSHOT_PAGE_VALUES = 16 * CHUNK_VALUES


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
        return Contribution(push.lo, CODECS[push.coding].decode(data, push.hi - push.lo), push.scale, True)

    def add(
        self, lo: int, hi: int, op: Op, contribution: Contribution, total: Contribution | None
    ) -> Contribution | None:
        if total is None:
            return contribution
        return Contribution(lo, self._adder.fold(lo, hi, op, total, contribution, None), 1.0, True)

    def keep(self, lo: int, hi: int, total: Contribution) -> Contribution:
        return Contribution(lo, self._adder.scratch(lo, hi, total), 1.0, True)

    def combine(
        self, lo: int, hi: int, op: Op, last: Contribution | None, so_far: Contribution | None
    ) -> Contribution:
        if last and so_far:
            return Contribution(lo, self._adder.fold(lo, hi, op, so_far, last, None), 1.0, True)
        only = last or so_far
        assert only is not None
        return Contribution(lo, only.view(lo, hi), only.scale, only.owned).kept()

    def pack(self, total: Contribution) -> Buffer:
        return to_bytes(total.values)

    def unpack(self, change: Change, data: Buffer) -> Contribution:
        values = from_bytes(data, dtype_named(change.dtype), change.hi - change.lo)
        return Contribution(change.lo, values, change.scale, values.flags.writeable)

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
        self.has_encoded |= bool(rule.compression.coding)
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

    def drop_residual(self, lo: int, hi: int) -> None:
        self._compressed.drop_residual(lo, hi)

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

    def snapshot(self) -> Snapshot:
        """It is one copy, made at once: the next round would change all values anyway."""
        states = [(*part, read(*part)) for read in (self.export, self.residual) for part in self._parts()]
        pages = [page for lo, hi, state in states for page in state_pages(lo, hi, state)]
        return Snapshot(pages.pop() for _ in range(len(pages)))

    def fill(self, page: Page) -> None:
        lo, hi, optimizer, steps = page.facts["state"]
        self.restore(lo, hi, StoredState(optimizer, steps, dict(page.arrays)))

    def _parts(self) -> list[tuple[int, int]]:
        """Ranges of a page's size, in each of which the optimizer has taken equally many steps."""
        edges = {*self._weights.edges(), *range(0, self.stored.size, _SNAPSHOT_PAGE_VALUES), self.stored.size}
        return list(itertools.pairwise(sorted(edges)))

    def end_job(self) -> None:
        self._compressed = CodecCache(self.stored)

    def _will_change(self, lo: int, hi: int, ids: Array | None = None) -> None:
        for notify in self.before_change:
            notify(lo, hi, ids)


def state_pages(lo: int, hi: int, state: StoredState) -> list[Page]:
    """A page with a copy of the state, or none if a new segment has just that."""
    arrays = {name: array.flatten() for name, array in state.arrays.items()}
    is_new = not (
        state.optimizer or "master" in arrays or any(one.view(np.uint8).any() for one in arrays.values())
    )
    return [] if is_new else [Page(arrays, {"state": (lo, hi, state.optimizer, state.steps)})]
