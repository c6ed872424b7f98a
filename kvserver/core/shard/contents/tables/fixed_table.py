"""A table with a fixed number of rows, of which a segment holds a range."""

import itertools
from collections.abc import Iterator

import numpy as np

from kvserver.core.placement import block_values
from kvserver.core.shard.contents.contents import RangeView
from kvserver.core.shard.contents.tables.table import NO_IDS, TableContents, page_rows
from kvserver.core.shard.contents.updates import Updates
from kvserver.core.shard.contents.view import Cursor, View
from kvserver.core.shard.contents.weights import OptimizerProgress
from kvserver.errors import ProtocolError
from kvserver.wire.data import Open
from kvserver.wire.dtypes import Array, Buffer
from kvserver.wire.pages import Columns, Page
from kvserver.wire.tables import SEED
from kvserver.wire.update_rules import Rule


class FixedTable(TableContents):
    def __init__(self, spec: Open, updates: Updates) -> None:
        super().__init__(spec, updates)
        if spec.size % self.width:
            raise ProtocolError(f"a table of {spec.size} values in rows of {self.width}")
        self._rows = self.stored.reshape(-1, self.width)
        self._height = len(self._rows)
        self._trained: Array | None = None
        """From the first export on, or from a later job on: the step that last changed each row."""

    def _seed(self, data: Buffer) -> None:
        """Fill the table with random values. Each block has its own RNG, so placement does not matter."""
        if len(data) != SEED.size:
            raise ProtocolError("a malformed seed")
        (seed, std), block = SEED.unpack(data), block_values(self.spec.key)
        self._will_change(0, self.stored.size)
        for lo in range(0, self.stored.size if std else 0, block):
            values = self.stored[lo : lo + block]
            generator = np.random.default_rng([seed, (self.spec.offset + lo) // block])
            values[:] = generator.standard_normal(values.size, np.float32) * np.float32(std)

    def _update(self, ids: Array, rows: Array, counts: Array, rule: Rule, *, adds: bool) -> None:
        if self.weights.progress.states[0].optimizer not in ("", rule.optimizer) and rule.optimizer:
            super()._will_change(0, self.stored.size)  # Another optimizer resets the state of all rows.
            self._state_at_job_start = None
        for view in self.views:
            view.save(ids)
        if self._trained is not None:
            self._trained[ids] = self._step
        self.weights.update_rows(ids, rows, rule, adds=adds)

    def _read(self, ids: Array) -> Array:
        return self._rows.take(ids, axis=0)

    def _count(self) -> int:
        return len(self._rows)

    def columns(self) -> dict[str, Array]:
        return super().columns() | ({} if self._trained is None else {"trained": self._trained})

    def freeze(self, columns: Columns) -> View:
        return _FixedTableView(self, columns)

    def _load(self, page: Page) -> None:
        if (rows := page.arrays.get("row")) is None:
            super()._load(page)
            return
        self._exports.forget()
        for view in self.views:
            view.save(rows)
        columns, (optimizer, steps, slots) = self.columns(), page.facts["progress"]
        for name, values in {"master": page.arrays["value"], **page.arrays}.items():
            if name in columns:
                columns[name][rows] = values
        self.weights.progress.assign(0, self.stored.size, OptimizerProgress(optimizer, steps, tuple(slots)))

    def note_job_start(self) -> None:
        self._note_trained_rows()
        super().note_job_start()

    def _export(self, after_step: int | None) -> Cursor:
        self._note_trained_rows()
        view = _FixedTableView(self, Columns.VALUES)
        rows = view.rows_after(-1 if after_step is None else after_step, "value")
        return Cursor(view, (Page({"id": ids, **arrays}) for ids, arrays in rows))

    def _changes(self, after_step: int) -> Cursor:
        view, facts = _FixedTableView(self, Columns.SAVED), {"progress": self.weights.progress.states[0]}
        names = view.row_columns
        # The first page has no rows, and gives the optimizer's step count even if none has changed.
        rows = itertools.chain([(NO_IDS, view.read(NO_IDS, *names))], view.rows_after(after_step, *names))
        return Cursor(view, (Page({"row": ids, **arrays}, facts) for ids, arrays in rows))

    def _state_names(self) -> object:
        optimizer, _, slots = self.weights.progress.states[0]
        return optimizer, slots, tuple(self.columns())

    def _note_trained_rows(self) -> None:
        if self._trained is None:
            self._trained = np.zeros(len(self._rows), np.uint32)

    def _will_change(self, lo: int, hi: int) -> None:
        super()._will_change(lo, hi)
        self._exports.forget()


class _FixedTableView(RangeView):
    @property
    def row_columns(self) -> list[str]:
        """What travels with a row. When it was trained is each server's own record."""
        return [name for name in self.forms if name != "trained"]

    def rows_after(self, step: int, *names: str) -> Iterator[tuple[Array, dict[str, Array]]]:
        first, length = self._offset // self._width, page_rows(self._width)
        for lo in range(0, self.height, length):
            trained = self.read(range(lo, min(lo + length, self.height)), "trained")["trained"]
            if (rows := lo + np.flatnonzero(trained.astype(np.int64) > step)).size:
                yield first + rows, self.read(rows, *names)

    def undo_pages(self) -> list[Page]:
        rows = self.changed_rows()
        old = Page(
            {"row": rows, **self.read(rows, *self.row_columns)}, {"progress": self._progress.states[0]}
        )
        return [old, *super().undo_pages()]
