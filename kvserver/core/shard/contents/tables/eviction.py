"""Finds the rows that were trained least recently, without a list that every step would have to update.

One pass over the table picks its oldest sixteenth. Those that are not trained meanwhile stay older than all
others, so they are handed out in order until none is left.
"""

import numpy as np

from kvserver.core.shard.contents.tables.row_store import RowStore
from kvserver.wire.dtypes import Array

_SHARE = 16
_CANDIDATES_MIN = 4096


class Eviction:
    def __init__(self, store: RowStore) -> None:
        self._store = store
        self._slots: Array = np.empty(0, np.int32)
        self._steps: Array = np.empty(0, np.uint32)

    def drop(self, rows_max: int | None, expired_step: int) -> Array:
        """Drop the rows last trained by `expired_step`, and the oldest beyond `rows_max`. Return the ids."""
        store, dropped = self._store, [np.empty(0, np.int64)]
        while store.count:
            excess = 0 if rows_max is None else max(store.count - rows_max, 0)
            if not (excess or expired_step > 0):
                break
            if not self._slots.size:
                self._pick()
            expired = int(self._steps.searchsorted(np.uint32(max(expired_step, 0)), "right"))
            if not (count := max(excess, expired)):
                break
            slots, steps = self._slots[:count], self._steps[:count]
            self._slots, self._steps = self._slots[count:], self._steps[count:]
            dropped.append(store.remove(slots[store.arrays["trained"].take(slots) == steps]))
        return np.sort(np.concatenate(dropped))

    def _pick(self) -> None:
        store = self._store
        # Free slots wrap around, and come last.
        ages = store.arrays["trained"][: store.end] - np.uint32(1)
        last = min(store.count, max(store.count // _SHARE, _CANDIDATES_MIN)) - 1
        slots = np.flatnonzero(ages <= np.partition(ages, last)[last])
        # Ties go by id, so that a resumed run drops the same rows.
        slots = slots[np.lexsort((store.arrays["id"].take(slots), ages[slots]))]
        self._slots, self._steps = slots.astype(np.int32), ages[slots] + np.uint32(1)
