"""What an export of a table's changes needs to know of the earlier exports."""

from collections import deque

import numpy as np

from kvserver.errors import KVStoreError
from kvserver.wire.dtypes import Array
from kvserver.wire.tables import ID

_EXPORTS_MAX = 64
# Dropped ids are remembered up to the number of rows, or this. Beyond that, a whole export is no larger.
_DROPPED_MIN = 65_536
# What the record of one step's dropped ids costs, counted in ids.
_RECORD_IDS = 24


class ExportLog:
    def __init__(self) -> None:
        self.steps: dict[int, int] = {}
        """The step of each export that a later one can build on."""
        self._dropped: deque[tuple[int, Array]] = deque()
        self._size = 0

    def forget(self) -> None:
        self.steps, self._dropped, self._size = {}, deque(), 0

    def begin(self, number: int, step: int, since: int) -> int | None:
        """Record an export. Return the step of the export `since`, if that is given."""
        if since and since not in self.steps:
            raise KVStoreError(
                "its changes since that export are not known: it has been loaded or has moved since, has "
                f"dropped more rows than it holds, or has had {_EXPORTS_MAX} later exports. Pass since=None"
            )
        earlier = self.steps.get(since)
        self.steps = dict([*self.steps.items(), (number, step)][-_EXPORTS_MAX:])
        return earlier

    def note_dropped(self, step: int, ids: Array, rows: int) -> None:
        if self.steps and ids.size:
            self._dropped.append((step, ids))
            self._size += ids.size + _RECORD_IDS
        while self._size > max(rows, _DROPPED_MIN):
            oldest, ids = self._dropped.popleft()
            self._size -= ids.size + _RECORD_IDS
            self.steps = {number: exported for number, exported in self.steps.items() if exported >= oldest}
            if not self.steps:
                self.forget()

    def dropped_after(self, step: int) -> Array:
        return np.unique(
            np.concatenate([np.empty(0, ID), *(ids for when, ids in self._dropped if when > step)])
        )
