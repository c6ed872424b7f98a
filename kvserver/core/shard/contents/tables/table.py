"""What both kinds of table share: rounds of rows, and the pulls that only a table takes.

A push covers the whole segment and lists its rows. So a server runs one round for its part of the table, at a
cost proportional to the rows touched.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence

import numpy as np

from kvserver.core.shard.contents.contents import Contents
from kvserver.core.shard.contents.sums import Contribution
from kvserver.core.shard.contents.tables.exports import ExportLog
from kvserver.core.shard.contents.tables.row_sums import are_among, union
from kvserver.core.shard.contents.updates import Updates
from kvserver.core.shard.contents.view import Cursor
from kvserver.errors import KVStoreError, ProtocolError
from kvserver.limits import MIB, PAGE_VALUES
from kvserver.wire.data import Change, Op, Open, Pull, Push, Want
from kvserver.wire.dtypes import Array, Buffer, dtype_named, to_bytes
from kvserver.wire.pages import JOB_START, Columns, Page, ScanRequest
from kvserver.wire.tables import ID, MIN_COUNT_MAX, pack_rows, unpack_ids, unpack_rows
from kvserver.wire.update_rules import Rule

NO_IDS: Array = np.empty(0, ID)
_UNCHECKED_BYTES_MAX = 256 * MIB


def page_rows(width: int, page_values: int = PAGE_VALUES) -> int:
    return max(1, page_values // max(width, 4))


class TableContents(Contents, ABC):
    _height: int | None = None

    def __init__(self, spec: Open, updates: Updates) -> None:
        super().__init__(spec, updates)
        self._updates = updates
        self._contributions: list[Contribution] = []
        self._step = 0
        """The rounds so far or, in `dist_async`, the pushes."""
        self._touched = self._dropped = NO_IDS
        """The rows that the last step has trained, and removed."""
        self._exports = ExportLog()
        self._state_at_job_start: object = None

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
    def _export(self, after_step: int | None) -> Cursor:
        """The ids and values of all rows, or of those that have changed after a step."""

    @abstractmethod
    def _changes(self, after_step: int) -> Cursor:
        """Pages that bring a copy of the table from that step to the present."""

    @abstractmethod
    def _state_names(self) -> object:
        """Equal for as long as all rows have the same kinds of optimizer state."""

    def note_job_start(self) -> None:
        self._exports.begin(JOB_START, self._step, 0)
        self._state_at_job_start = self._state_names()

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
        is_counted = self.spec.key.hashed
        ids, rows, counts = unpack_rows(data, self.stored.dtype, self.width, self._height, is_counted)
        is_writable = owned and rows.flags.writeable and rows.flags.aligned
        return Contribution(0, rows, push.scale, is_writable, ids, counts)

    def add(
        self, lo: int, hi: int, op: Op, contribution: Contribution, total: Contribution | None
    ) -> Contribution | None:
        if op is Op.BROADCAST:
            return super().add(lo, hi, op, contribution, total)
        self._contributions.append(contribution.retained())
        return None

    def combine(
        self, lo: int, hi: int, op: Op, last: Contribution | None, so_far: Contribution | None
    ) -> Contribution:
        if op is Op.BROADCAST:
            return super().combine(lo, hi, op, last, so_far)
        contributions, self._contributions = [*self._contributions, *([last] if last else [])], []
        if op is Op.SEED:
            return contributions[0].retained()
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
            data, dtype_named(change.dtype), self.width, self._height, counted=True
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

    def answer(
        self, sender: int, pull: Pull, has_data: bool, ranges: Sequence[tuple[int, int]] = ()
    ) -> Buffer:
        data = pull.data or b""
        match pull.want:
            case Want.ROW_COUNT:
                return to_bytes(np.array([self._count()], ID))
            case Want.TOUCHED_ROWS:
                ids = self._touched if has_data else NO_IDS
            case Want.ROWS:
                ids = unpack_ids(data, self._height)
            case Want.CHANGED_ROWS:
                ids = unpack_ids(data, self._height)
                ids = ids[are_among(ids, self._touched) | are_among(ids, self._dropped)]
            case _:
                return super().answer(sender, pull, has_data, ranges)
        # Once for the rows, and once for the reply.
        size_bytes = 2 * ids.size * self.width * self.stored.itemsize
        if size_bytes > _UNCHECKED_BYTES_MAX and size_bytes > self._updates.spare_bytes():
            raise MemoryError(
                f"a server has no room to send {ids.size:,} rows at once. Read fewer at a time."
            )
        return pack_rows(ids, self._read(ids))

    def replica_pages(self) -> list[Page]:
        return [Page({"touched": self._touched, "dropped": self._dropped}, {"last_step": self._step})]

    def load(self, page: Page) -> None:
        if "last_step" in page.facts:
            self._step = page.facts["last_step"]
            self._touched, self._dropped = page.arrays["touched"], page.arrays["dropped"]
        else:
            self._load(page)

    def drop_open_round(self) -> None:
        self._contributions = []

    def _load(self, page: Page) -> None:
        super().load(page)

    def _open_cursor(self, request: ScanRequest, ranges: Iterable[tuple[int, int]]) -> Cursor:
        if request.since == JOB_START:
            if JOB_START not in self._exports.steps or self._state_names() != self._state_at_job_start:
                raise KVStoreError("more has changed since the job began than some of its rows")
            return self._changes(self._exports.steps[JOB_START])
        if request.columns is not Columns.VALUES:
            return super()._open_cursor(request, ranges)
        return self._export(self._exports.begin(request.number, self._step, request.since))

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
        total = np.zeros((ids.size, self.width), np.result_type(*terms))
        counts = np.zeros(ids.size, np.int32)
        for number, (one, rows) in enumerate(zip(contributions, terms, strict=True)):
            assert one.rows is not None
            places = ids.searchsorted(one.rows)
            total[places] = total.take(places, axis=0) + rows if number else rows
            if one.counts is not None and self.spec.key.hashed:
                counts[places] += one.counts
        return ids, total, np.minimum(counts, MIN_COUNT_MAX)
