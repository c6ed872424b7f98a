"""A view of a segment's contents as they were at one moment, and the scans that read such views.

Freezing copies nothing. Each row is copied just before it first changes, so a view grows to one copy of its
columns at most. Checkpoints, snapshots, exports, new replicas and the undo of a round all read through one.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, Protocol

import numpy as np

from kvserver.core.ranges import RangeMap
from kvserver.errors import KVStoreError
from kvserver.limits import PAGE_VALUES
from kvserver.wire.dtypes import Array
from kvserver.wire.pages import RESIDUAL, Columns, Page, ScanRequest, ScanStep

RowIndex = range | Array
"""A range of rows, or their numbers in rising order."""

_SCANS_MAX = 8
_INTERRUPTED = f"it moved to another server, or over {_SCANS_MAX} exports and saves of it ran at once"
_KINDS = {
    "value": Columns.VALUES,
    "id": Columns.VALUES,
    "trained": Columns.VALUES,
    RESIDUAL: Columns.RESIDUALS,
}
# Most views last for one round, and need no flag for every row until they have saved rows this often.
_SAVES_WITHOUT_FLAGS = 3


class ColumnSource(Protocol):
    views: list["View"]
    """It calls `save` on each of these before it changes any row."""

    def columns(self) -> dict[str, Array]: ...


class View(ABC):
    def __init__(self, source: ColumnSource, height: int, columns: Columns) -> None:
        self.source = source
        self.height = height
        self.forms = {
            name: (array.dtype, array.shape[1:])
            for name, array in source.columns().items()
            if _KINDS.get(name, Columns.OPTIMIZER) & columns
        }
        self._saved: list[tuple[RowIndex, dict[str, Array]]] = []
        self._saved_ranges = RangeMap(height, False)
        self._is_saved: Array | None = None
        source.views.append(self)

    @abstractmethod
    def pages(self, lo: int, hi: int, page_values: int = PAGE_VALUES) -> Iterator[Page]:
        """The values `lo:hi` of the segment. A hashed table has no order, and gives all of its rows."""

    @abstractmethod
    def undo_pages(self) -> list[Page]:
        """Loading these takes the contents back to this view, here or on a replica."""

    def close(self) -> None:
        if self in self.source.views:
            self.source.views.remove(self)

    def save(self, rows: RowIndex) -> None:
        if isinstance(rows, range):
            parts = self._saved_ranges.ranges(rows.start, rows.stop)
            self._saved += [
                (range(lo, hi), self._present(range(lo, hi))) for lo, hi, done in parts if not done
            ]
            self._saved_ranges.assign(rows.start, rows.stop, True)
            return
        rows = np.sort(rows[rows < self.height])
        if self._is_saved is None and len(self._saved) > _SAVES_WITHOUT_FLAGS:
            self._is_saved = np.zeros(self.height, bool)
        if self._is_saved is not None:
            rows = rows[~self._is_saved[rows]]
            self._is_saved[rows] = True
        if rows.size:
            self._saved.append((rows, self._present(rows)))

    def read(self, rows: RowIndex, *names: str) -> dict[str, Array]:
        """Copies of these columns, or of all, as they were."""
        arrays = self._present(rows, *names)
        for saved_rows, saved in reversed(self._saved):
            here, there = _overlap(rows, saved_rows)
            for name, array in arrays.items():
                array[here] = saved[name][there]
        return arrays

    def changed_ranges(self) -> list[tuple[int, int]]:
        return [(lo, hi) for lo, hi, saved in self._saved_ranges.ranges(0, self.height) if saved]

    def changed_rows(self) -> Array:
        """Those that have changed one by one, and not as part of a range."""
        parts = [rows for rows, _ in self._saved if not isinstance(rows, range)]
        return np.unique(np.concatenate([np.empty(0, np.int64), *parts]))

    def _present(self, rows: RowIndex, *names: str) -> dict[str, Array]:
        columns, copies = self.source.columns(), {}
        for name in names or self.forms:
            if name not in columns:  # All of its rows were saved before it was removed.
                dtype, shape = self.forms[name]
                copies[name] = np.zeros((len(rows), *shape), dtype)
            elif isinstance(rows, range):
                copies[name] = columns[name][rows.start : rows.stop].copy()
            else:
                copies[name] = columns[name].take(rows, axis=0)
        return copies


def _overlap(first: RowIndex, second: RowIndex) -> tuple[Any, Any]:
    """The places, within each, of the rows that both have."""
    if isinstance(first, range) and isinstance(second, range):
        lo = max(first.start, second.start)
        hi = max(lo, min(first.stop, second.stop))
        return slice(lo - first.start, hi - first.start), slice(lo - second.start, hi - second.start)
    if isinstance(first, range):
        return _overlap(second, first)[::-1]
    if isinstance(second, range):
        inside = slice(*first.searchsorted([second.start, second.stop]))
        return inside, first[inside] - second.start
    return np.intersect1d(first, second, assume_unique=True, return_indices=True)[1:]


class Cursor(NamedTuple):
    view: View
    pages: Iterator[Page]


class Scans:
    """The scans of one segment that are under way."""

    def __init__(self) -> None:
        self._open: dict[tuple[int, int], Cursor] = {}
        """By sender and number."""

    def answer(self, sender: int, request: ScanRequest, open_cursor: Callable[[], Cursor]) -> list[Page]:
        name = sender, request.number
        if request.step is ScanStep.NEXT:
            return self._next_pages(name)
        self._close(name)
        if request.step is ScanStep.OPEN:
            if len(self._open) == _SCANS_MAX:  # The reader of the oldest has probably died.
                self._close(next(iter(self._open)))
            try:
                self._open[name] = open_cursor()
            except KVStoreError as error:
                return [Page(facts={"problem": str(error)})]
        return []

    def close(self, is_meant: Callable[[int], bool] = lambda _: True) -> None:
        """Close the scans of some senders, or of all."""
        for name in [name for name in self._open if is_meant(name[0])]:
            self._close(name)

    def _next_pages(self, name: tuple[int, int]) -> list[Page]:
        if name not in self._open:
            return [Page(facts={"problem": _INTERRUPTED, "interrupted": True})]
        pages, size = [], 0
        for page in self._open[name].pages:
            pages.append(page)
            if (size := size + page.size) >= PAGE_VALUES:
                return pages
        self._close(name)
        return [*pages, Page()]

    def _close(self, name: tuple[int, int]) -> None:
        if cursor := self._open.pop(name, None):
            cursor.view.close()
