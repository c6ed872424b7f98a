"""The scans of a table that are under way, and what later exports need to know of earlier ones."""

from collections import deque
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, Protocol

import numpy as np

from kvserver.limits import PAGE_VALUES
from kvserver.wire.dtypes import Array
from kvserver.wire.payloads import ID
from kvserver.wire.tables import Page, Scan, ScanStep

_SCANS_MAX = 8
_EXPORTS_MAX = 64
# Dropped ids are remembered up to the number of rows, or this. Beyond that, a whole export is no larger.
_DROPPED_MIN = 65_536
# What the record of one step's dropped ids costs, counted in ids.
_RECORD_IDS = 24
_INTERRUPTED = f"it moved to another server, or over {_SCANS_MAX} exports and saves of it ran at once"


def page_rows(width: int) -> int:
    return max(1, PAGE_VALUES // max(width, 4))


class ExportLog:
    def __init__(self) -> None:
        self.steps: dict[int, int] = {}
        """The step of each export that a later one can build on."""
        self._dropped: deque[tuple[int, Array]] = deque()
        self._size = 0

    def forget(self) -> None:
        self.steps, self._dropped, self._size = {}, deque(), 0

    def add(self, number: int, step: int) -> None:
        self.steps = dict([*self.steps.items(), (number, step)][-_EXPORTS_MAX:])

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


class OpenScan(NamedTuple):
    facts: dict[str, Any]
    pages: Iterator[Page]
    close: Callable[[], None] = lambda: None


class _Opener(Protocol):
    def __call__(self, after_step: int | None, *, with_state: bool) -> OpenScan: ...


class Scans:
    def __init__(self, exports: ExportLog) -> None:
        self._exports = exports
        self._open: dict[int, OpenScan] = {}

    def answer(self, scan: Scan, step: int, opener: _Opener) -> Page:
        if scan.step is ScanStep.NEXT:
            if scan.number not in self._open:
                return Page(facts={"problem": _INTERRUPTED, "interrupted": True})
            return next(self._open[scan.number].pages, Page())
        self._close(scan.number)
        if scan.step is ScanStep.CLOSE:
            return Page()
        if scan.since and scan.since not in self._exports.steps:
            problem = (
                "its changes since that export are not known: it has been loaded or has moved since, has "
                f"dropped more rows than it holds, or has had {_EXPORTS_MAX} later exports. Pass since=None"
            )
            return Page(facts={"problem": problem})
        if len(self._open) == _SCANS_MAX:  # The reader of the oldest has probably died.
            self._close(next(iter(self._open)))
        opened = self._open[scan.number] = opener(
            self._exports.steps.get(scan.since), with_state=scan.with_state
        )
        if not scan.with_state:
            self._exports.add(scan.number, step)
        return Page(facts=opened.facts)

    def close_all(self) -> None:
        for number in list(self._open):
            self._close(number)

    def _close(self, number: int) -> None:
        if scan := self._open.pop(number, None):
            scan.close()
