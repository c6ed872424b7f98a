"""The keys of a data directory: its newest snapshot, and the numbered entries in `changes/` that came after.

An entry has whole keys, the changed rows of tables, or the names of keys that were deleted. The snapshot
before the newest stays too, with its own changes, for when the disk has damaged that.
"""

import contextlib
import itertools
import re
import threading

from kvserver.checkpoint.directory import TOP_LEVEL, PendingSave, delete_all_but_newest, delete_save, newest
from kvserver.checkpoint.entries import Fill, finished_entries, size_bytes, write_entry, write_tensors
from kvserver.checkpoint.manifest import FIRST_CHANGE, read_manifest
from kvserver.checkpoint.manifest_checks import Json
from kvserver.checkpoint.storage import Location
from kvserver.errors import CheckpointError, CheckpointNotFound

_CHANGES = "changes"
_NAME = re.compile(r"\d{12}")
# The changes are replaced by a snapshot once they are this share of the last one, or this many.
_CHANGES_SHARE_MAX, _CHANGES_MAX = 1 / 3, 256


def has_later_changes(directory: Location, snapshot: Json) -> bool:
    numbers = (
        map(int, filter(_NAME.fullmatch, (directory / _CHANGES).entries())) if "published" in snapshot else ()
    )
    return any(number >= snapshot.get(FIRST_CHANGE, 0) for number in numbers)


class KeyHistory:
    """One thread may write a snapshot, while another writes an entry."""

    def __init__(self, directory: Location) -> None:
        self.sources: list[tuple[Location, Json]] = []
        """What was there at the start: the snapshot, and then its changes. The loader empties it."""
        self._directory = directory
        self._lock = threading.Lock()
        self._keep_last = 2
        self._changes = dict.fromkeys(map(int, finished_entries(directory / _CHANGES, _NAME.fullmatch)), 0)
        """By number, the size of each in bytes."""
        self._first_change = self._snapshot_bytes = 0
        self._known = [TOP_LEVEL]
        with contextlib.suppress(CheckpointNotFound):
            self._read_manifests(newest(directory))
        self._numbers = itertools.count(max([self._first_change, *self._changes]) + 1)

    @property
    def has_changes(self) -> bool:
        return any(number >= self._first_change for number in list(self._changes))

    @property
    def room_for_changes_bytes(self) -> float:
        """An entry that would be larger than this is to be a snapshot. So is the first since version 0.1."""
        sizes = [size for number, size in list(self._changes.items()) if number >= self._first_change]
        is_full = len(sizes) >= _CHANGES_MAX or not self._first_change
        return -1 if is_full else _CHANGES_SHARE_MAX * self._snapshot_bytes - sum(sizes)

    def next_number(self) -> int:
        """Take it at the moment that an entry or a snapshot stands for."""
        return next(self._numbers)

    def write_changes(self, number: int, fill: Fill) -> None:
        follows = {"follows": self._first_change}
        self._changes[number] = size_bytes(
            write_entry(self._folder(number), lambda writer: fill(writer) | follows)
        )

    def remove_changes(self, number: int) -> None:
        delete_save(self._folder(number))
        self._changes.pop(number, None)

    def write_snapshot(self, number: int, fill: Fill) -> Location:
        # Where there are no locks, knowing our own saves stops a second store from replacing them.
        draft = PendingSave(self._directory, self._known, is_snapshot=True)
        try:
            contents = write_tensors(draft.location, fill) | {FIRST_CHANGE: number}
            draft.write_manifest(contents)
            with self._lock:
                self._known.append(draft.name)
                draft.commit(self._keep_last)
                needed_from = self._first_change if self._keep_last > 1 else number
                self._known, self._first_change, self._snapshot_bytes = (
                    [draft.name],
                    number,
                    size_bytes(contents),
                )
                with contextlib.suppress(CheckpointError):  # The next snapshot tries again.
                    self._remove_changes_before(needed_from)
        finally:
            draft.abandon()
        return draft.location

    def make_room(self) -> bool:
        """Give up the spare snapshot, now and from now on. Return whether there was one."""
        with self._lock:
            self._keep_last, had_spare = 1, delete_all_but_newest(self._directory)
            self._remove_changes_before(self._first_change)
        return had_spare

    def _read_manifests(self, snapshot: Location) -> None:
        contents = read_manifest(snapshot)
        if "published" not in contents:
            raise CheckpointError(
                f"{self._directory} holds a job's checkpoint, which snapshots would replace. Give --data-dir "
                "a directory of its own."
            )
        self.sources, self._known = [(snapshot, contents)], [snapshot.name]
        self._first_change, self._snapshot_bytes = contents.get(FIRST_CHANGE, 0), size_bytes(contents)
        for number in (number for number in self._changes if number >= self._first_change):
            changes = read_manifest(folder := self._folder(number))
            if changes["follows"] > self._first_change:
                raise CheckpointError(
                    f"{folder} builds on a snapshot that is missing. To go back to {snapshot}, remove it and "
                    "the later folders beside it."
                )
            self.sources.append((folder, changes))
            self._changes[number] = size_bytes(changes)

    def _remove_changes_before(self, number: int) -> None:
        for old in [old for old in list(self._changes) if old < number]:
            self.remove_changes(old)

    def _folder(self, number: int) -> Location:
        return self._directory / _CHANGES / f"{number:012}"
