"""A hashed table, which takes any id. A segment holds the ids of a range of buckets.

A pull never makes a row: an id without one reads as its first values. So only a round changes the table, and
the order in which workers look ids up cannot matter.
"""

import contextlib
import itertools
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from kvserver.core.shard.contents.tables.admission import Admission
from kvserver.core.shard.contents.tables.eviction import Eviction
from kvserver.core.shard.contents.tables.first_values import first_values
from kvserver.core.shard.contents.tables.hash_index import ABSENT
from kvserver.core.shard.contents.tables.row_store import OutOfRoom, RowStore
from kvserver.core.shard.contents.tables.table import TableContents, page_rows
from kvserver.core.shard.contents.updates import Updates
from kvserver.core.shard.contents.view import Cursor, View
from kvserver.core.shard.contents.weights import step_number
from kvserver.errors import ProtocolError
from kvserver.limits import HASH_BUCKETS, PAGE_VALUES
from kvserver.wire.data import Open
from kvserver.wire.dtypes import Array, Buffer
from kvserver.wire.pages import Columns, Page, unpack_pages
from kvserver.wire.tables import Hashing, buckets_of
from kvserver.wire.update_rules import PER_ROW, STATE_NAMES, UPDATER, Rule

_PAGE_BUCKETS = 256


class HashedTable(TableContents):
    def __init__(self, spec: Open, updates: Updates) -> None:
        super().__init__(spec, updates)
        if self._adder.wide_dtype.kind != "f" or not 0 <= spec.offset <= HASH_BUCKETS - spec.size:
            raise ProtocolError(
                f"a hashed table of {spec.key.dtype}, with {spec.size} buckets from {spec.offset}"
            )
        self._hashing: Hashing | None = None
        self._progress = "", 0
        """The optimizer that was last applied, and its number of steps."""
        self._empty()

    def _empty(self) -> None:
        self._store = RowStore(self._updates.spare_bytes)
        self._store.add_column("value", self.stored.dtype, (self.width,))
        self._eviction = Eviction(self._store)
        self._admission: Admission | None = None
        self._exports.forget()

    def _seed(self, data: Buffer) -> None:
        self._hashing = Hashing.unpack(data)

    @property
    def _settings(self) -> Hashing:
        return self._hashing or Hashing(0, 0.0)

    def _read(self, ids: Array) -> Array:
        slots = self._store.find(ids)
        rows = self._store.arrays["value"].take(slots, axis=0, mode="clip")
        if (absent := np.flatnonzero(slots == ABSENT)).size:
            rows[absent] = 0 if self._settings.min_count > 1 else self._first_values(ids[absent])
        return rows

    def _count(self) -> int:
        return self._store.count

    def _update(self, ids: Array, rows: Array, counts: Array, rule: Rule, *, adds: bool) -> None:
        if rule.optimizer == UPDATER:
            raise ProtocolError("an updater for a table")
        store, state, slots = self._store, rule.slots(), self._store.find(ids)
        if self._settings.min_count > 1:
            admitted = slots != ABSENT
            admitted[~admitted] = self._made_admission().admits(
                ids[~admitted], counts[~admitted], self._settings.min_count
            )
            ids, rows, slots = ids[admitted], rows[admitted], slots[admitted]
        with self._explained():
            number = self._prepare(rule, state) if rule.optimizer else 0
            if (rule.optimizer or adds) and self.stored.dtype != self._adder.wide_dtype:
                self._add_master()
            store.will_change(slots[slots != ABSENT])
            if (new := np.flatnonzero(slots == ABSENT)).size:
                slots[new] = self._add_rows(ids[new], state)
        if not slots.size:
            return
        names = ["master" if "master" in store.arrays else "value", *state]
        weights, *gathered = (store.arrays[name].take(slots, axis=0) for name in names)
        if rule.optimizer:
            flat = {name: array.ravel() for name, array in zip(state, gathered, strict=True)}
            self._updates.step(rule, number, weights.ravel(), rows.ravel(), flat)
        else:
            weights = weights + rows if adds else rows.astype(self.stored.dtype)
        changed = {"trained": self._step, "value": weights} | dict(
            zip(names, (weights, *gathered), strict=True)
        )
        for name, values in changed.items():
            store.arrays[name][slots] = values

    def _end_step(self) -> None:
        _, _, _, max_rows, expire_after_steps = self._settings
        if max_rows or expire_after_steps:
            lo, hi = self.spec.offset, self.spec.offset + self.spec.size
            share = max_rows * hi // HASH_BUCKETS - max_rows * lo // HASH_BUCKETS if max_rows else None
            self._dropped = self._eviction.drop(
                share, self._step - expire_after_steps if expire_after_steps else 0
            )
            self._exports.note_dropped(self._step, self._dropped, self._store.count)

    def _prepare(self, rule: Rule, state: dict[str, float]) -> int:
        """Make the columns of the optimizer's state, and return the number of its step."""
        store, (optimizer, steps) = self._store, self._progress
        if optimizer != rule.optimizer:
            for name in store.arrays.keys() & STATE_NAMES.get(optimizer, ()):
                store.remove_column(name)
            steps, self._state_at_job_start = 0, None
        number = step_number(rule, steps, not store.arrays.keys().isdisjoint(STATE_NAMES[rule.optimizer]))
        for name in state.keys() - store.arrays.keys():
            self._add_column(name)
            store.arrays[name][: store.end] = state[name]
        self._progress = rule.optimizer, steps + 1
        return number

    def _add_column(self, name: str) -> None:
        self._store.add_column(name, self._adder.wide_dtype, () if name == PER_ROW else (self.width,))

    def _add_master(self) -> None:
        if "master" not in (store := self._store).arrays:
            self._add_column("master")
            store.arrays["master"][: store.end] = store.arrays["value"][: store.end]

    def _add_rows(self, ids: Array, state: dict[str, float]) -> Array:
        slots, values = self._store.add(ids), self._first_values(ids)
        for name, array in self._store.arrays.items():
            if name != "id":
                array[slots] = values if name in ("value", "master") else state.get(name, 0)
        return slots

    def _first_values(self, ids: Array) -> Array:
        return first_values(ids, self.width, *self._settings[:2]).astype(self.stored.dtype, copy=False)

    def _made_admission(self) -> Admission:
        self._admission = self._admission or Admission(self.spec.offset, self.spec.size)
        return self._admission

    @contextlib.contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except OutOfRoom as error:
            raise OutOfRoom(
                f"the table is full: {error}. Give it max_rows=, expire_after_steps= or min_count=, add "
                "servers, or raise --max-memory."
            ) from None

    # Reading out and writing back

    def freeze(self, columns: Columns) -> "_HashedView":
        return _HashedView(self, columns)

    def has_written(self, data: Buffer) -> bool:
        """Pages that begin by emptying the table may be written again. Rows may not."""
        ids = unpack_pages(data)[0].arrays.get("id")
        return ids is not None and bool((self._store.find(ids[:1]) != ABSENT).any())

    def _export(self, after_step: int | None) -> Cursor:
        view = self.freeze(Columns.VALUES)
        dropped = self._exports.dropped_after(self._step if after_step is None else after_step)
        dropped = dropped[self._store.find(dropped) == ABSENT]
        gone = (
            Page({"dropped": dropped[lo : lo + PAGE_VALUES]}) for lo in range(0, dropped.size, PAGE_VALUES)
        )
        rows = view.rows_after(after_step or 0, PAGE_VALUES, "id", "value")
        return Cursor(view, itertools.chain(map(Page, rows), gone))

    def _changes(self, after_step: int) -> Cursor:
        view = self.freeze(Columns.SAVED)
        return Cursor(view, view.changes(after_step, self._exports.dropped_after(after_step)))

    def _state_names(self) -> object:
        return tuple(self._store.arrays)

    def _load(self, page: Page) -> None:
        arrays, facts = page
        with self._explained():
            if "limits" in facts:
                self._hashing = Hashing(*self._settings[:2], *facts["limits"])
            elif facts:
                self._begin_load(facts, arrays.get("dropped"))
            elif "bucket" in arrays:
                self._made_admission().restore(arrays["bucket"], arrays["counters"])
            else:
                self._load_rows(dict(arrays))

    def _begin_load(self, facts: Mapping[str, Any], dropped: Array | None) -> None:
        """Remove only the `dropped` rows, or else all. In that case the limits that this job has set stay."""
        if facts["hashing"] is not None:
            saved = Hashing(*facts["hashing"])
            limits = self._hashing if self._hashing and dropped is None else saved
            self._hashing = limits._replace(seed=saved.seed, std=saved.std)
        self._step, self._progress = int(facts["step"]), (str(facts["optimizer"]), int(facts["steps"]))
        if dropped is None:
            self._empty()
        else:
            slots = self._store.find(dropped)
            self._store.remove(slots[slots != ABSENT])
            for name in self._store.arrays.keys() - set(facts["columns"]):
                self._store.remove_column(name)
            self._eviction = Eviction(self._store)
            self._exports.forget()
        self._add_columns(facts.get("columns", ()))

    def _add_columns(self, names: Iterable[str]) -> None:
        for name in set(names) - self._store.arrays.keys():
            self._add_master() if name == "master" else self._add_column(name)

    def _load_rows(self, arrays: dict[str, Array]) -> None:
        store, ids, trained = self._store, arrays.pop("id"), self._step - arrays.pop("age")
        buckets = buckets_of(ids) - self.spec.offset
        is_valid = (buckets >= 0) & (buckets < self.spec.size) & (trained > 0) & (store.find(ids) == ABSENT)
        if not is_valid.all() or np.unique(ids).size < ids.size:
            raise ValueError("a row is there twice, is too old, or belongs elsewhere")
        self._add_columns(arrays)
        slots = self._add_rows(ids, {})
        for name, values in {"master": arrays["value"], **arrays, "trained": trained}.items():
            if name in store.arrays:
                store.arrays[name][slots] = values


class _HashedView(View):
    def __init__(self, table: HashedTable, columns: Columns) -> None:
        super().__init__(table._store, table._store.end, columns)
        self._table, self._step, (optimizer, steps) = table, table._step, table._progress
        progress = {"step": self._step, "optimizer": optimizer, "steps": steps}
        self._facts = {"hashing": table._hashing, "columns": list(self.forms), **progress}
        admission = table._admission if columns & Columns.COUNTERS else None
        self._counters = admission.counters.copy() if admission else np.empty((0, 0), np.uint8)

    def pages(self, lo: int, hi: int, page_values: int = PAGE_VALUES) -> Iterator[Page]:
        yield Page(facts=self._facts)
        yield from map(self._with_ages, self.rows_after(0, page_values))
        yield from self._counter_pages()

    def changes(self, after_step: int, dropped: Array) -> Iterator[Page]:
        """A row that has changed is dropped, and then loaded anew."""
        for lo in range(0, max(dropped.size, 1), PAGE_VALUES):
            yield Page({"dropped": dropped[lo : lo + PAGE_VALUES]}, self._facts)
        for arrays in self.rows_after(after_step, PAGE_VALUES):
            yield Page({"dropped": arrays["id"]}, self._facts)
            yield self._with_ages(arrays)
        yield from self._counter_pages()

    def _counter_pages(self) -> Iterator[Page]:
        for first in range(0, len(self._counters), _PAGE_BUCKETS):
            counters = self._counters[first : first + _PAGE_BUCKETS]
            if (used := np.flatnonzero(counters.any(axis=1))).size:
                yield Page({"bucket": self._table.spec.offset + first + used, "counters": counters[used]})

    def rows_after(self, step: int, page_values: int, *names: str) -> Iterator[dict[str, Array]]:
        length = page_rows(self._table.width, page_values)
        for lo in range(0, self.height, length):
            slots = range(lo, min(lo + length, self.height))
            if (wanted := self.read(slots, "trained")["trained"] > step).any():
                yield {name: array[wanted] for name, array in self.read(slots, *names).items()}

    def undo_pages(self) -> list[Page]:
        """They go by ids, since a replica has other slots. The counts of ids without a row are not undone."""
        if (store := self._table._store) is not self.source:  # A checkpoint has replaced the table.
            return []
        changed = self.changed_rows()
        slots = np.concatenate([changed, np.arange(self.height, store.end)])
        present_ids = store.arrays["id"][slots[store.arrays["trained"][slots] > 0]]
        old, length = changed[self.read(changed, "trained")["trained"] > 0], page_rows(self._table.width)
        rows = (self._with_ages(self.read(old[lo : lo + length])) for lo in range(0, old.size, length))
        return [Page({"dropped": present_ids}, self._facts), *rows]

    def _with_ages(self, arrays: dict[str, Array]) -> Page:
        """In `dist_async` each server counts its own steps, so only ages can be compared."""
        ages = self._step - arrays.pop("trained").astype(np.int64)
        return Page({**arrays, "age": ages})
