"""What both kinds of table share: rounds of rows, and the pulls that only a table takes.

A push covers the whole segment and lists its rows. So a server runs one round for its part of the table, at a
cost proportional to the rows touched.
"""

import itertools
from abc import abstractmethod

import numpy as np

from kvserver.core.placement import row_values
from kvserver.core.shard.dense_values import DenseValues
from kvserver.core.shard.optimizer_state import Updates
from kvserver.core.shard.sums import Contribution
from kvserver.core.shard.tables.exports import ExportLog, OpenScan, Scans
from kvserver.core.shard.tables.row_sums import are_among, union
from kvserver.core.shard.values import Snapshot
from kvserver.errors import ProtocolError
from kvserver.wire.data import Change, Op, Open, Push, Want
from kvserver.wire.dtypes import Array, Buffer, dtype_named, to_bytes
from kvserver.wire.payloads import ID, pack_rows, unpack_ids, unpack_rows
from kvserver.wire.tables import MIN_COUNT_MAX, Page, Scan
from kvserver.wire.update_rules import Rule

NO_IDS: Array = np.empty(0, ID)


class RowValues(DenseValues):
    _height: int | None = None

    def __init__(self, spec: Open, updates: Updates) -> None:
        super().__init__(spec, updates)
        self._width = row_values(spec.key)
        if self._width < 1:
            raise ProtocolError(f"a table with rows of {self._width} values")
        self._contributions: list[Contribution] = []
        self._step = 0
        """The rounds so far or, in `dist_async`, the pushes."""
        self._touched = self._dropped = NO_IDS
        """The rows that the last step has trained, and removed."""
        self._exports = ExportLog()
        self._scans = Scans(self._exports)

    @abstractmethod
    def _seed(self, data: Buffer) -> None:
        """Take the payload of an `Op.SEED`."""

    @abstractmethod
    def _update(self, ids: Array, rows: Array, counts: Array, rule: Rule, *, adds: bool) -> None:
        """Step the rule's optimizer with `rows` as the gradient. Without one, add or assign them."""

    @abstractmethod
    def _read(self, ids: Array) -> Array: ...

    @abstractmethod
    def _count(self) -> int: ...

    @abstractmethod
    def _open_scan(self, after_step: int | None, *, with_state: bool) -> OpenScan:
        """A scan of all rows, or of those that have changed after a step."""

    @abstractmethod
    def _snapshot_rows(self) -> Snapshot: ...

    def _fill_rows(self, page: Page) -> None:
        super().fill(page)

    def _end_step(self) -> None:
        """Call it after each step, whether or not that has trained any row."""

    def decode(self, push: Push, data: Buffer, owned: bool) -> Contribution:
        if push.coding:
            raise ProtocolError("compressed rows")
        if push.op is Op.BROADCAST and self._height is not None:
            return super().decode(push, data, owned)
        if (push.lo, push.hi) != (0, self.stored.size) or push.op not in (Op.SUM, Op.MEAN, Op.SEED):
            raise ProtocolError("a push of rows must cover the table, and be a sum or a mean")
        if push.op is Op.SEED:
            return Contribution(0, np.frombuffer(data, np.uint8), 1.0, False)
        ids, rows, counts = unpack_rows(
            data, self.stored.dtype, self._width, self._height, self.spec.key.hashed
        )
        return Contribution(
            0, rows, push.scale, owned and rows.flags.writeable and rows.flags.aligned, ids, counts
        )

    def add(
        self, lo: int, hi: int, op: Op, contribution: Contribution, total: Contribution | None
    ) -> Contribution | None:
        if op is Op.BROADCAST:
            return super().add(lo, hi, op, contribution, total)
        self._contributions.append(contribution.kept())
        return None

    def combine(
        self, lo: int, hi: int, op: Op, last: Contribution | None, so_far: Contribution | None
    ) -> Contribution:
        if op is Op.BROADCAST:
            return super().combine(lo, hi, op, last, so_far)
        contributions, self._contributions = [*self._contributions, *([last] if last else [])], []
        if op is Op.SEED:
            return contributions[0].kept()
        ids, total, counts = self._sum(contributions)
        return Contribution(0, total, 1.0, True, ids, counts.astype(np.uint8))

    def pack(self, total: Contribution) -> Buffer:
        return (
            super().pack(total) if total.rows is None else pack_rows(total.rows, total.values, total.counts)
        )

    def unpack(self, change: Change, data: Buffer) -> Contribution:
        if change.op is Op.BROADCAST:
            return super().unpack(change, data)
        if change.op is Op.SEED:
            return Contribution(0, np.frombuffer(data, np.uint8), 1.0, False)
        ids, rows, counts = unpack_rows(
            data, dtype_named(change.dtype), self._width, self._height, counted=True
        )
        return Contribution(0, rows, change.scale, False, ids, counts)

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
        if op is Op.BROADCAST:
            super().close(lo, hi, op, rule, last, so_far, weight)
            return
        contributions, self._contributions = [*self._contributions, *([last] if last else [])], []
        if op is Op.SEED:
            self._seed(contributions[0].values.data)
        else:
            self._take_step(contributions, rule, weight if op is Op.MEAN else 1, adds=False)

    def close_empty(self, lo: int, hi: int, *, clears: bool) -> None:
        """A round changes only the rows that it names."""
        self._step += 1
        self._touched = NO_IDS
        self._end_step()

    def apply_async(self, lo: int, hi: int, rule: Rule, contribution: Contribution) -> None:
        self._take_step([contribution], rule, 1, adds=True)

    def answer(self, want: Want, data: Buffer, has_data: bool) -> Buffer:
        match want:
            case Want.ROW_COUNT:
                return to_bytes(np.array([self._count()], ID))
            case Want.SCAN:
                return self._scans.answer(Scan.unpack(data), self._step, self._open_scan).pack()
            case Want.TOUCHED_ROWS:
                ids = self._touched if has_data else NO_IDS
            case Want.ROWS:
                ids = unpack_ids(data, self._height)
            case Want.CHANGED_ROWS:
                ids = unpack_ids(data, self._height)
                ids = ids[are_among(ids, self._touched) | are_among(ids, self._dropped)]
            case _:
                raise ProtocolError(f"a pull of a table's {want.name.lower()}")
        return pack_rows(ids, self._read(ids))

    def snapshot(self) -> Snapshot:
        last_step = Page({"touched": self._touched, "dropped": self._dropped}, {"last_step": self._step})
        rows = self._snapshot_rows()
        return Snapshot(itertools.chain(rows.pages, [last_step]), rows.close)

    def fill(self, page: Page) -> None:
        if "last_step" in page.facts:
            self._step = page.facts["last_step"]
            self._touched, self._dropped = page.arrays["touched"], page.arrays["dropped"]
        else:
            self._fill_rows(page)

    def forget_open(self) -> None:
        self._contributions = []
        self._scans.close_all()

    def end_job(self) -> None:
        self._contributions = []

    def _take_step(
        self, contributions: list[Contribution], rule: Rule, divisor: float, *, adds: bool
    ) -> None:
        ids, total, counts = self._sum(contributions)
        if divisor != 1:
            total /= divisor
        self._step += 1
        self._touched = ids
        self._update(ids, total.astype(self._adder.wide_dtype, copy=False), counts, rule, adds=adds)
        self._end_step()

    def _sum(self, contributions: list[Contribution]) -> tuple[Array, Array, Array]:
        """The ids that were pushed, the sum of each one's rows in the order given, and its count."""
        ids = union([one.rows for one in contributions if one.rows is not None])
        terms = [self._adder.scaled(0, 0, one) for one in contributions]
        total, counts = (
            np.zeros((ids.size, self._width), np.result_type(*terms)),
            np.zeros(ids.size, np.int32),
        )
        for number, (one, rows) in enumerate(zip(contributions, terms, strict=True)):
            assert one.rows is not None
            places = ids.searchsorted(one.rows)
            total[places] = total.take(places, axis=0) + rows if number else rows
            if one.counts is not None and self.spec.key.hashed:
                counts[places] += one.counts
        return ids, total, np.minimum(counts, MIN_COUNT_MAX)
