"""What a segment stores: the values of dense keys. Tables and published models extend the class.

`Rounds` decides when a round closes, and the contents compute its result. For each range, a round calls:

    decode(push)             for each push that has data
    add(...)                 for all but the last of those, and `own_copy` if a total outlives its message
    close or close_empty     once

If the segment has replicas, the primary calls `combine` first, and all of them `close` with that one total.
Outside rounds, `freeze` gives a view that can be read in pages, and `load` writes a page back.

`lo:hi` counts values from the segment's start. Input that no correct worker sends raises `ProtocolError`.
"""

import itertools
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from kvserver.core.placement import row_values
from kvserver.core.ranges import RangeMap
from kvserver.core.shard.contents.allocation import release
from kvserver.core.shard.contents.codec_cache import CodecCache, EncodedRange
from kvserver.core.shard.contents.sums import Adder, Contribution
from kvserver.core.shard.contents.updates import Updates
from kvserver.core.shard.contents.view import Cursor, Scans, View
from kvserver.core.shard.contents.weights import OptimizerProgress, Weights
from kvserver.errors import KVStoreError, ProtocolError
from kvserver.limits import PAGE_VALUES
from kvserver.wire.codecs import CODECS
from kvserver.wire.data import Change, Op, Open, Pull, Push, Want
from kvserver.wire.dtypes import Array, Buffer, dtype_named, from_bytes, to_bytes
from kvserver.wire.pages import RESIDUAL, Columns, Page, ScanRequest, pack_pages, unpack_pages
from kvserver.wire.update_rules import Rule


class Contents:
    def __init__(self, spec: Open, updates: Updates) -> None:
        self.spec = spec
        self.width = row_values(spec.key) if spec.key.sparse else 1
        if spec.size < 1 or self.width < 1:
            raise ProtocolError(f"a segment of {spec.size} values, in rows of {self.width}")
        self.stored = np.zeros(spec.size, dtype_named(spec.key.dtype))
        """The outcome of the last round, flat, as a plain pull reads it."""
        self.has_encoded = False
        """Whether `forms` may have anything but the values themselves."""
        self.views: list[View] = []
        self.scans = Scans()
        self._adder = Adder(self.stored.dtype, updates)
        self._compressed = CodecCache(self.stored)
        self._deleted = RangeMap(spec.size, False)
        self.weights = Weights(spec, self.stored, self.width, self._adder, updates)

    def decode(self, push: Push, data: Buffer, owned: bool) -> Contribution:
        """Check a push's payload, and view it as values. If it is `owned`, it may be overwritten."""
        if not push.coding:
            values = from_bytes(data, self.stored.dtype, push.hi - push.lo)
            return Contribution(push.lo, values, push.scale, owned and values.flags.writeable)
        if self._adder.wide_dtype.kind != "f":
            raise ProtocolError(f"compressed values of {self.stored.dtype.name}")
        return Contribution(push.lo, CODECS[push.coding].decode(data, push.hi - push.lo), push.scale, True)

    def add(
        self, lo: int, hi: int, op: Op, contribution: Contribution, total: Contribution | None
    ) -> Contribution | None:
        """Return the new running total, which may be `contribution` itself. None if this object holds it."""
        if total is None:
            return contribution
        return Contribution(lo, self._adder.fold(lo, hi, op, total, contribution, None), 1.0, True)

    def own_copy(self, lo: int, hi: int, total: Contribution) -> Contribution:
        return Contribution(lo, self._adder.scratch(lo, hi, total), 1.0, True)

    def combine(
        self, lo: int, hi: int, op: Op, last: Contribution | None, so_far: Contribution | None
    ) -> Contribution:
        """A round's total, in memory of its own. Closing with it alone gives the same bits."""
        if last and so_far:
            return Contribution(lo, self._adder.fold(lo, hi, op, so_far, last, None), 1.0, True)
        only = last or so_far
        assert only is not None
        return Contribution(lo, only.view(lo, hi), only.scale, only.owned).retained()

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
        """Add the `last` push, if it has data. Store the outcome, or step the rule's optimizer with it."""
        self._will_change(lo, hi)
        stored = self.stored[lo:hi]
        self._compressed.forget(lo, hi)
        self.has_encoded |= bool(rule.compression.coding)
        total = self._adder.finish(lo, hi, op, last, so_far, weight, None if rule.optimizer else stored)
        if rule.optimizer:
            weights = self.weights.step(lo, hi, rule, total)
            if rule.returns_changes:
                self._compressed.store_change(lo, hi, weights, rule.compression)
            return
        if rule.compression.coding:
            self._compressed.store(lo, hi, total, rule.compression, 1 if op is Op.MEAN else weight)
        elif total is not stored:
            self._adder.copy(stored, total)
        self.weights.replaced(lo, hi)

    def close_empty(self, lo: int, hi: int, *, clears: bool) -> None:
        """Close a sum or a mean in which no push had data. It `clears` unless it has an optimizer."""
        if not clears:
            return
        self._will_change(lo, hi)
        self.stored[lo:hi] = 0
        self._compressed.forget(lo, hi)
        self.weights.replaced(lo, hi)

    def apply_async(self, lo: int, hi: int, rule: Rule, contribution: Contribution) -> None:
        """For `dist_async`: apply one push by itself, through the optimizer or else by adding it."""
        self._will_change(lo, hi)
        if rule.optimizer:
            gradient = self._adder.scratch(lo, hi, contribution).astype(self._adder.wide_dtype, copy=False)
            self.weights.step(
                lo, hi, rule._replace(pulls_changes=False) if rule.pulls_changes else rule, gradient
            )
        else:
            self.weights.add(lo, hi, self._adder.scaled(lo, hi, contribution))

    def forms(self, lo: int, hi: int, changes: bool = False) -> list[tuple[int, int, EncodedRange | None]]:
        return self._compressed.forms(lo, hi, changes)

    def drop_residual(self, lo: int, hi: int) -> None:
        if self._compressed.residual is not None:
            self._will_change(lo, hi)
            self._compressed.residual[lo:hi] = 0

    def delete(self, lo: int, hi: int) -> None:
        """Free the memory of small keys that have been deleted, and that of their state."""
        self._will_change(lo, hi)
        self._compressed.forget(lo, hi)
        self.weights.progress.assign(lo, hi, OptimizerProgress())
        # A page of memory may be covered only together with keys that were deleted before.
        self._deleted.assign(lo, hi, True)
        (run,) = self._deleted.overlapping(lo, hi)
        for array in self.columns().values():
            release(array, *self._deleted.edges[run : run + 2])

    def drop_open_round(self) -> None:
        """Only a table has anything to drop."""

    def note_job_start(self) -> None:
        """A table can later tell which of its rows have changed since."""

    def end_job(self) -> None:
        self.drop_open_round()
        self._compressed = CodecCache(self.stored)

    def answer(
        self, sender: int, pull: Pull, has_data: bool, ranges: Sequence[tuple[int, int]] = ()
    ) -> Buffer:
        """The reply to a pull of anything but plain values. A scan covers `ranges`, or else the pull's."""
        if pull.want is not Want.SCAN:
            raise ProtocolError(f"a pull of {pull.want.name.lower()} from a key that has none")
        request, parts = ScanRequest.unpack(pull.data or b""), ranges or [(pull.lo, pull.hi)]
        return pack_pages(self.scans.answer(sender, request, lambda: self._open_cursor(request, parts)))

    # Reading out and writing back

    def columns(self) -> dict[str, Array]:
        residual = {} if self._compressed.residual is None else {RESIDUAL: self._compressed.residual}
        height = self.stored.size // self.width
        return {
            name: array.reshape(height, -1) for name, array in (self.weights.columns() | residual).items()
        }

    def freeze(self, columns: Columns) -> View:
        return RangeView(self, columns)

    def replica_pages(self) -> list[Page]:
        """What a new replica has to `load` besides the pages of a view."""
        return []

    def write(self, op: Op, lo: int, hi: int, data: Buffer) -> None:
        """Take a push that belongs to no round."""
        if op is not Op.LOAD:
            raise ProtocolError(f"a {op.name.lower()} outside any round")
        try:
            for page in unpack_pages(data):
                self.load(page)
        except (LookupError, TypeError, ValueError) as error:
            if isinstance(error, KVStoreError):
                raise
            raise ProtocolError(f"a malformed page: {error!r}") from None

    def has_written(self, data: Buffer) -> bool:
        """For a repeated write: whether it has taken effect, and must not again."""
        return False

    def load(self, page: Page) -> None:
        arrays, lo = dict(page.arrays), page.facts["start"]
        hi = lo + page.size
        fits = 0 <= lo < hi <= self.stored.size and all(one.shape == (hi - lo,) for one in arrays.values())
        if not fits or arrays.get("value", self.stored).dtype != self.stored.dtype:
            raise ProtocolError(
                f"a page for {lo}:{hi} of {self.stored.size} values of {self.stored.dtype.name}"
            )
        self._will_change(lo, hi)
        if (residual := arrays.pop(RESIDUAL, None)) is not None:
            self._compressed.made_residual()[lo:hi] = residual
        if arrays:
            self.weights.load(lo, hi, str(page.facts["optimizer"]), int(page.facts["steps"]), arrays)
            self._compressed.forget(lo, hi)

    def _open_cursor(self, request: ScanRequest, ranges: Iterable[tuple[int, int]]) -> Cursor:
        view = self.freeze(request.columns)
        return Cursor(view, itertools.chain.from_iterable(itertools.starmap(view.pages, ranges)))

    def _will_change(self, lo: int, hi: int) -> None:
        for view in self.views:
            view.save(range(lo // self.width, -(-hi // self.width)))


class RangeView(View):
    def __init__(self, contents: Contents, columns: Columns) -> None:
        super().__init__(contents, contents.stored.size // contents.width, columns)
        self._width, self._offset = contents.width, contents.spec.offset
        self._progress = contents.weights.progress.copy()

    def pages(self, lo: int, hi: int, page_values: int = PAGE_VALUES) -> Iterator[Page]:
        """They end where the key's own count of values is a multiple of the size, whatever its pieces."""
        for start, end, (optimizer, steps, slots) in self._progress.ranges(lo, hi):
            names = [name for name in ("value", "master", *slots, RESIDUAL) if name in self.forms]
            edges = range(start + page_values - (self._offset + start) % page_values, end, page_values)
            for first, last in itertools.pairwise([start, *edges, end] if names else ()):
                yield Page(
                    self._flat(first, last, names), {"start": first, "optimizer": optimizer, "steps": steps}
                )

    def undo_pages(self) -> list[Page]:
        width = self._width
        return [page for lo, hi in self.changed_ranges() for page in self.pages(lo * width, hi * width)]

    def _flat(self, lo: int, hi: int, names: list[str]) -> dict[str, Array]:
        """A column with one number for each row repeats it for each value."""
        rows, skipped = range(lo // self._width, -(-hi // self._width)), lo % self._width
        return {
            name: np.broadcast_to(array, (len(rows), self._width)).ravel()[skipped : skipped + hi - lo]
            for name, array in self.read(rows, *names).items()
        }
