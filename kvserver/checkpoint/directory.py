"""A directory of checkpoints, which any number of processes may write and read at once, without a lock.

Each save makes a subdirectory that is numbered above all others, and commits by creating an empty file there.
The committed one with the highest number is the newest. One rule keeps that whole: a save deletes only what
is numbered below a committed one. So whoever is slow, or wakes from a freeze, can spoil only its own.
"""

import contextlib
import logging
import re
import secrets
import time
from collections.abc import Iterator

from kvserver.checkpoint.manifest import FILE_NAMES, MANIFEST, TooNew, read_manifest
from kvserver.checkpoint.storage import Location
from kvserver.errors import CheckpointError, CheckpointNotFound

logger = logging.getLogger("kvstore")

_SAVE = re.compile(r"save-(\d{8})-[0-9a-f]{8}")
_COMMITTED = "complete"
_READER = re.compile(r"being-read-(\d{1,12})-[0-9a-f]{8}")
# A load that was killed leaves its mark behind.
_READ_S = 3600
_LOOKS_MAX = 100
_ITSELF = ""
"""Stands for a checkpoint that lies in the directory itself, as those of version 1 do. It is the oldest."""


def newest(directory: Location) -> Location:
    for _ in range(_LOOKS_MAX):
        names = directory.names()
        if committed := _committed(directory, names):
            return directory / committed[-1] if committed[-1] else directory
        # Or a save may have replaced the one that was listed.
        if directory.names() == names:
            raise CheckpointNotFound(f"there is no checkpoint at {directory}")
    raise CheckpointError(f"{directory} changes too fast to be read")


@contextlib.contextmanager
def reading(checkpoint: Location) -> Iterator[None]:
    """Ask saves to leave it for later. They may have begun to delete it, and we may be unable to write."""
    mark = checkpoint / f"being-read-{int(time.time())}-{secrets.token_hex(4)}"
    with contextlib.suppress(CheckpointError):
        if _COMMITTED in checkpoint.names():
            mark.write()
    try:
        yield
    finally:
        with contextlib.suppress(CheckpointError):
            mark.delete()


class PendingSave:
    """A save that has not been committed."""

    def __init__(self, directory: Location) -> None:
        try:
            read_manifest(newest(directory))
        except TooNew as error:
            raise CheckpointError(f"will not replace the checkpoint in {directory}. {error}") from None
        except CheckpointError:
            pass
        numbers = [int(found[1]) for name in directory.names() if (found := _SAVE.fullmatch(name))]
        self._directory = directory
        self._name = f"save-{max(numbers, default=0) + 1:08}-{secrets.token_hex(4)}"
        self._decided = False
        self.location = directory / self._name
        self.location.make_directory()

    def commit(self, keep_last: int) -> None:
        self.check_not_overtaken()
        self._decided = True
        (self.location / _COMMITTED).write()
        try:
            self._delete_older(keep_last)
        except CheckpointError as error:
            logger.warning("cannot delete the files of an earlier save: %s", error)

    def check_not_overtaken(self) -> None:
        later = [name for name in self._directory.names() if name > self._name and name != MANIFEST]
        if committed := _committed(self._directory, later):
            raise CheckpointError(
                f"another save into {self._directory} began later and has finished, so {committed[-1]} is "
                "its checkpoint, and this one was given up. Give each job a directory of its own."
            )

    def abandon(self) -> None:
        """Once it may have been committed, others may have deleted what came before it."""
        if not self._decided:
            with contextlib.suppress(CheckpointError):
                _delete(self.location)

    def _delete_older(self, keep_last: int) -> None:
        names = [name for name in self._directory.names() if name < self._name or name == MANIFEST]
        kept = _committed(self._directory, names)[::-1][: keep_last - 1]
        for name in filter(_SAVE.fullmatch, names):
            if name not in kept and not _is_being_read(self._directory / name):
                _delete(self._directory / name)
        if _ITSELF not in kept and MANIFEST in names:
            _delete_version_1(self._directory, names)


def _committed(directory: Location, names: list[str]) -> list[str]:
    """Oldest first. Looked at in that order, one that has just gone is followed by what has replaced it."""
    saves = [name for name in names if _SAVE.fullmatch(name) and _COMMITTED in (directory / name).names()]
    return [_ITSELF] * (MANIFEST in names) + saves


def _is_being_read(checkpoint: Location) -> bool:
    marks = filter(None, map(_READER.fullmatch, checkpoint.names()))
    return any(int(mark[1]) > time.time() - _READ_S for mark in marks)


def _delete(checkpoint: Location) -> None:
    """Only the files that a save makes. The user may have put others beside them."""
    for name in (_COMMITTED, MANIFEST):
        (checkpoint / name).delete()
    for name in checkpoint.names():
        if FILE_NAMES[2].fullmatch(name) or _READER.fullmatch(name):
            (checkpoint / name).delete()
    checkpoint.delete_if_empty()


def _delete_version_1(directory: Location, names: list[str]) -> None:
    """A manifest without such files beside it is another program's."""
    if files := list(filter(FILE_NAMES[1].fullmatch, names)):
        for name in (MANIFEST, *files):
            (directory / name).delete()
