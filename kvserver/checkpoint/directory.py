"""A directory of checkpoints, which any number of processes may write and read at once, without a lock.

Each save makes a subdirectory with a higher number than all others, and commits by creating an empty file in
it. The committed save with the highest number is the newest. A save deletes other saves only if they are
numbered below a committed one, so a process that is slow, or wakes from a freeze, can harm only its own save.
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
# A reader's marker file expires after this long, because a load that is killed leaves it behind.
_READ_MARKER_EXPIRY_S = 3600
_LISTINGS_MAX = 100
_TOP_LEVEL = ""
"""The name for a version 1 checkpoint, which has no subdirectory. It counts as the oldest."""


def newest(directory: Location) -> Location:
    for _ in range(_LISTINGS_MAX):
        names = directory.names()
        if committed := _committed(directory, names):
            return directory / committed[-1] if committed[-1] else directory
        # A save may have just replaced the checkpoint that was listed, so look again if the list changed.
        if directory.names() == names:
            raise CheckpointNotFound(f"there is no checkpoint at {directory}")
    raise CheckpointError(f"cannot read {directory}: other saves keep changing it. Try again.")


@contextlib.contextmanager
def reading(checkpoint: Location) -> Iterator[None]:
    """Mark a checkpoint as being read, so that saves do not delete it.

    This is best effort: a save may already be deleting it, and the directory may be read-only.
    """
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
        self._may_be_committed = False
        self.location = directory / self._name
        self.location.make_directory()

    def commit(self, keep_last: int) -> None:
        self.check_not_overtaken()
        self._may_be_committed = True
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
                "its checkpoint, and this save was discarded. Give each job a directory of its own."
            )

    def abandon(self) -> None:
        """Delete this save, unless it may be committed: other saves may then have deleted the older ones."""
        if not self._may_be_committed:
            with contextlib.suppress(CheckpointError):
                _delete(self.location)

    def _delete_older(self, keep_last: int) -> None:
        names = [name for name in self._directory.names() if name < self._name or name == MANIFEST]
        kept = _committed(self._directory, names)[::-1][: keep_last - 1]
        for name in filter(_SAVE.fullmatch, names):
            if name not in kept and not _is_being_read(self._directory / name):
                _delete(self._directory / name)
        if _TOP_LEVEL not in kept and MANIFEST in names:
            _delete_version_1(self._directory, names)


def _committed(directory: Location, names: list[str]) -> list[str]:
    """The committed saves among `names`, oldest first.

    They are checked in that order, so if one has just been deleted, the save that replaced it is checked
    later.
    """
    saves = [name for name in names if _SAVE.fullmatch(name) and _COMMITTED in (directory / name).names()]
    return [_TOP_LEVEL] * (MANIFEST in names) + saves


def _is_being_read(checkpoint: Location) -> bool:
    marks = filter(None, map(_READER.fullmatch, checkpoint.names()))
    return any(int(mark[1]) > time.time() - _READ_MARKER_EXPIRY_S for mark in marks)


def _delete(checkpoint: Location) -> None:
    """Delete only the files that a save makes. The user may have put others beside them."""
    for name in (_COMMITTED, MANIFEST):
        (checkpoint / name).delete()
    for name in checkpoint.names():
        if FILE_NAMES[2].fullmatch(name) or _READER.fullmatch(name):
            (checkpoint / name).delete()
    checkpoint.delete_if_empty()


def _delete_version_1(directory: Location, names: list[str]) -> None:
    """Delete a version 1 checkpoint. A manifest with no version 1 files belongs to another program."""
    if files := list(filter(FILE_NAMES[1].fullmatch, names)):
        for name in (MANIFEST, *files):
            (directory / name).delete()
