"""What a segment held at one moment, kept by copying each part just before it changes."""

from typing import NamedTuple

import numpy as np

from kvserver.core.placement import row_values
from kvserver.core.ranges import RangeMap
from kvserver.core.shard.values import Values
from kvserver.limits import PAGE_VALUES
from kvserver.wire.dtypes import Array
from kvserver.wire.payloads import StoredState


class _Saved(NamedTuple):
    lo: int
    hi: int
    ids: Array | None
    """For a table: the rows that were saved."""
    state: StoredState


class OldValues:
    """It grows to one copy of the segment's values and state at most, until it is closed."""

    def __init__(self, values: Values) -> None:
        self._values = values
        self._width = row_values(values.spec.key)
        self._saved: list[_Saved] = []
        self._saved_ranges = RangeMap(values.stored.size, False)
        self._saved_rows: Array | None = None
        values.before_change.append(self._save)

    def close(self) -> None:
        self._values.before_change.remove(self._save)

    def export(self, lo: int, hi: int) -> StoredState:
        state = self._values.export(lo, hi)
        arrays = {name: array.flatten() for name, array in state.arrays.items()}
        for start, end, ids, old in reversed(self._saved):
            if start >= hi or end <= lo:
                continue
            state = old
            arrays = {
                name: arrays[name] if name in arrays else np.zeros(hi - lo, one.dtype)
                for name, one in old.arrays.items()
            }
            if ids is None:
                first, last = max(lo, start), min(hi, end)
                for name, array in arrays.items():
                    array[first - lo : last - lo] = old.arrays[name][first - start : last - start]
                continue
            rows = slice(*np.searchsorted(ids, [lo // self._width, -(-hi // self._width)]))
            places = ids[rows, None] * self._width + np.arange(-lo, self._width - lo)
            inside = (places >= 0) & (places < hi - lo)
            for name, array in arrays.items():
                array[places[inside]] = old.arrays[name][rows][inside]
        return state._replace(arrays=arrays)

    def put_back(self) -> None:
        """Close it, and undo every change."""
        self.close()
        size = self._values.stored.size
        for lo in range(0, size, PAGE_VALUES):
            hi = min(lo + PAGE_VALUES, size)
            self._values.restore(lo, hi, self.export(lo, hi))

    def _save(self, lo: int, hi: int, ids: Array | None) -> None:
        if ids is not None:
            state, ids = self._values.export(lo, hi), self._not_yet_saved(ids)
            rows = {name: array.reshape(-1, self._width)[ids] for name, array in state.arrays.items()}
            if ids.size or not self._saved:
                self._saved.append(_Saved(lo, hi, ids, state._replace(arrays=rows)))
            return
        for start, end, saved in self._saved_ranges.ranges(lo, hi):
            if not saved:
                state = self._values.export(start, end)
                copies = {name: array.flatten() for name, array in state.arrays.items()}
                self._saved.append(_Saved(start, end, None, state._replace(arrays=copies)))
        self._saved_ranges.assign(lo, hi, True)

    def _not_yet_saved(self, ids: Array) -> Array:
        if not self._saved:
            return ids  # Most live for one round, and need no flag for every row.
        if self._saved_rows is None:
            self._saved_rows = np.zeros(self._values.stored.size // self._width, bool)
        ids = ids[~self._saved_rows[ids]]
        self._saved_rows[ids] = True
        return ids
