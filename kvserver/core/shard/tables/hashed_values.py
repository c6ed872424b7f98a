"""A hashed table, which takes any id. A segment holds the ids of a range of buckets.

A pull never makes a row: an id without one reads as its first values. So only a round changes the table, and
the order in which workers look ids up cannot matter.
"""

import contextlib
import itertools
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from kvserver.core.shard.optimizer_state import Updates, step_number
from kvserver.core.shard.tables.admission import Admission
from kvserver.core.shard.tables.eviction import Eviction
from kvserver.core.shard.tables.exports import OpenScan, page_rows
from kvserver.core.shard.tables.first_values import first_values
from kvserver.core.shard.tables.hash_index import ABSENT
from kvserver.core.shard.tables.row_store import OldRows, OutOfRoom, RowStore
from kvserver.core.shard.tables.row_values import RowValues
from kvserver.core.shard.values import Snapshot, Undo
from kvserver.errors import KVStoreError, ProtocolError
from kvserver.limits import HASH_BUCKETS, PAGE_VALUES
from kvserver.wire.data import Open
from kvserver.wire.dtypes import Array, Buffer
from kvserver.wire.tables import Hashing, Page, buckets_of
from kvserver.wire.update_rules import PER_ROW, STATE_NAMES, UPDATER, Rule

_PAGE_BUCKETS = 256


class _Progress(NamedTuple):
    optimizer: str = ""
    steps: int = 0


class HashedValues(RowValues):
    def __init__(self, spec: Open, updates: Updates) -> None:
        super().__init__(spec, updates)
        if self._adder.wide_dtype.kind != "f" or not 0 <= spec.offset <= HASH_BUCKETS - spec.size:
            raise ProtocolError(
                f"a hashed table of {spec.key.dtype}, with {spec.size} buckets from {spec.offset}"
            )
        self._updates = updates
        self._hashing: Hashing | None = None
        self._progress = _Progress()
        self._empty()

    def load(self, lo: int, hi: int, data: Buffer) -> None:
        """Take a page of a scan with state. The first empties the table."""
        self._fill_rows(Page.unpack(data))

    def has_loaded(self, data: Buffer) -> bool:
        ids = Page.unpack(data).arrays.get("id")
        return ids is not None and bool((self._store.find(ids[:1]) != ABSENT).any())

    def _fill_rows(self, page: Page) -> None:
        arrays, facts = page
        try:
            with self._explained():
                if facts:
                    self._begin_load(dict(facts))
                elif "bucket" in arrays:
                    self._made_admission().restore(arrays["bucket"], arrays["counters"])
                else:
                    self._load_rows(dict(arrays))
        except (LookupError, TypeError, ValueError) as error:
            if isinstance(error, KVStoreError):
                raise
            raise ProtocolError(f"a malformed page of a table: {error!r}") from None

    def keep_old(self) -> Undo:
        return _Undo(self)

    def _empty(self) -> None:
        self._store = RowStore(self._updates.spare_bytes)
        self._store.add_column("value", self.stored.dtype, (self._width,))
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
            kept = slots != ABSENT
            kept[~kept] = self._made_admission().admits(ids[~kept], counts[~kept], self._settings.min_count)
            ids, rows, slots = ids[kept], rows[kept], slots[kept]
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
            self._updates.step(rule.optimizer, rule.settings, number, weights.ravel(), rows.ravel(), flat)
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
            steps = 0
        number = step_number(rule, steps, not store.arrays.keys().isdisjoint(STATE_NAMES[rule.optimizer]))
        for name in state.keys() - store.arrays.keys():
            self._add_column(name)
            store.arrays[name][: store.end] = state[name]
        self._progress = _Progress(rule.optimizer, steps + 1)
        return number

    def _add_column(self, name: str) -> None:
        self._store.add_column(name, self._adder.wide_dtype, () if name == PER_ROW else (self._width,))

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
        return first_values(ids, self._width, *self._settings[:2]).astype(self.stored.dtype, copy=False)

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

    # Scans, and loading what they gave

    def _open_scan(self, after_step: int | None, *, with_state: bool) -> OpenScan:
        old, facts = (
            OldRows(self._store),
            {"hashing": self._settings, "step": self._step, **self._progress._asdict()},
        )
        if with_state:
            counters = self._admission.counters.copy() if self._admission else None
            return OpenScan(facts, self._state_pages(old, self._step, counters), old.close)
        dropped = self._exports.dropped_after(self._step if after_step is None else after_step)
        return OpenScan(
            {},
            self._export_pages(old, after_step or 0, dropped[self._store.find(dropped) == ABSENT]),
            old.close,
        )

    def _snapshot_rows(self) -> Snapshot:
        if self._hashing is None:
            return Snapshot(iter(()))
        facts, pages, close = self._open_scan(None, with_state=True)
        first = Page(facts={**facts, "columns": list(self._store.arrays)})
        return Snapshot(itertools.chain([first], pages), close)

    def _rows_after(
        self, old: OldRows, step: int, names: list[str] | None = None
    ) -> Iterator[dict[str, Array]]:
        length = page_rows(self._width)
        for lo in range(0, old.end, length):
            if (wanted := old.read(lo, lo + length, ["trained"])["trained"] > step).any():
                yield {name: array[wanted] for name, array in old.read(lo, lo + length, names).items()}

    def _export_pages(self, old: OldRows, after_step: int, dropped: Array) -> Iterator[Page]:
        yield from map(Page, self._rows_after(old, after_step, ["id", "value"]))
        for lo in range(0, dropped.size, PAGE_VALUES):
            yield Page({"dropped": dropped[lo : lo + PAGE_VALUES]})

    def _state_pages(self, old: OldRows, step: int, all_counters: Array | None) -> Iterator[Page]:
        for arrays in self._rows_after(old, 0):
            # In `dist_async` each server counts its own steps, so only ages can be compared.
            ages = step - arrays.pop("trained").astype(np.int64)
            yield Page({**arrays, "age": ages})
        if all_counters is None:
            return
        for lo in range(0, self.spec.size, _PAGE_BUCKETS):
            counters = all_counters[lo : lo + _PAGE_BUCKETS]
            if (used := np.flatnonzero(counters.any(axis=1))).size:
                yield Page({"bucket": used + lo + self.spec.offset, "counters": counters[used]})

    def _begin_load(self, facts: dict[str, Any]) -> None:
        """A table that this job has made keeps its limits."""
        saved = Hashing(*facts["hashing"])
        self._hashing = (self._hashing or saved)._replace(seed=saved.seed, std=saved.std)
        self._step, self._progress = (
            int(facts["step"]),
            _Progress(str(facts["optimizer"]), int(facts["steps"])),
        )
        self._empty()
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


class _Undo:
    """The counts of ids without a row are not undone."""

    def __init__(self, values: HashedValues) -> None:
        self._values = values
        self._rows = OldRows(values._store)
        self._counters = values._step, values._progress
        self._store = values._store

    def close(self) -> None:
        self._rows.close()

    def put_back(self) -> None:
        values = self._values
        self._rows.put_back()
        if values._store is self._store:  # Or a checkpoint has replaced it.
            values._step, values._progress = self._counters
            values._eviction = Eviction(self._store)
            values._exports.forget()
