"""A directory of checkpoints, which any number of processes may write and read at once, without a lock.

Each save makes a folder with a higher number than all others, marks it as unfinished, and commits by creating
one more file in it. The committed save with the highest number is the newest. A save deletes other saves only
if they are numbered below a committed one, so a process that is slow, or wakes from a freeze, can harm only
its own save.

People copy, rename and link these folders. So a save that has lost its marks still counts, and one that has
lost its name is never passed over in silence.
"""

import contextlib
import logging
import re
import secrets
import time
from collections.abc import Collection, Iterator, Mapping, Sequence

from kvserver.checkpoint.manifest import (
    FILE_NAMES,
    MANIFEST,
    SAVED_AS,
    TooNew,
    frozen_digests,
    read_manifest,
    read_saved_name,
    write_manifest,
)
from kvserver.checkpoint.manifest_checks import Json
from kvserver.checkpoint.storage import Location
from kvserver.errors import CheckpointError, CheckpointNotFound

logger = logging.getLogger("kvstore")

_SAVE = re.compile(r"save-(\d{8})-[0-9a-f]{8}")
_UNFINISHED, _COMMITTED = "unfinished", "complete"
# Only the names of the marks count. They have some text because many tools do not copy empty files.
_MARK_TEXT = b"kvstore needs this file.\n"
_READER = re.compile(r"being-read-(\d{1,12})-[0-9a-f]{8}")
# A reader's marker file expires after this long, because a load that is killed leaves it behind.
_READ_MARKER_EXPIRY_S = 3600
_LISTINGS_MAX = 100
TOP_LEVEL = ""
"""The name of a checkpoint that has no folder of its own, as in version 1. It counts as the oldest."""


def newest(directory: Location) -> Location:
    entries, name = _newest(directory)
    moved = _moved(directory, entries)
    for folder, saved_as in moved.items():
        if name is None or saved_as > moved.get(name, name):
            beside = "" if name is None else f", and is newer than {directory / name}"
            raise CheckpointError(
                f"{directory / folder} is a save that has been moved or renamed{beside}. To go on from it, "
                f"make it the folder {directory / (saved_as or 'save-00000001-00000000')}, or load it by its "
                f"own path. Otherwise move it out of {directory}."
            )
    if name is None:
        directory.check_reachable()
    for later in (one for one in entries if _SAVE.fullmatch(one) and one > (name or "")):
        logger.warning("%s was not finished, and is skipped", directory / later)
    if name is None:
        raise CheckpointNotFound(f"there is no checkpoint at {directory}")
    return directory / name


@contextlib.contextmanager
def reading(checkpoint: Location) -> Iterator[None]:
    """Mark a checkpoint as being read, so that saves do not delete it.

    This is best effort: a save may already be deleting it, and the directory may be read-only.
    """
    mark = checkpoint / f"being-read-{int(time.time())}-{secrets.token_hex(4)}"
    with contextlib.suppress(CheckpointError):
        if _is_committed(checkpoint.entries()):
            mark.write()
    try:
        yield
    finally:
        with contextlib.suppress(CheckpointError):
            mark.delete()


class PendingSave:
    """A save that has not been committed."""

    def __init__(self, directory: Location, known: Sequence[str] = (), is_snapshot: bool = False) -> None:
        """`known` names the last save that this job loaded or made there, and then those it has begun since.

        If another has been committed after that one, this job's state is out of date, and is refused.
        """
        entries, last = _newest(directory)
        # A store need not read its own last snapshot, whose manifest may be long.
        if last is not None and not (is_snapshot and last and last in known):
            _check_replaceable(directory, last, is_snapshot)
        taken = [*entries, *_moved(directory, entries).values()]
        numbers = [int(found[1]) for name in taken if (found := _SAVE.fullmatch(name))]
        self.name = f"save-{max(numbers, default=0) + 1:08}-{secrets.token_hex(4)}"
        self.location = directory / self.name
        self.directory = directory
        self._known = list(known)
        self._is_snapshot = is_snapshot
        self._frozen: set[str] = set()
        self._may_be_committed = False
        self.check_not_overtaken()
        self.location.make_directory()
        try:
            (self.location / _UNFINISHED).write([_MARK_TEXT])
        except CheckpointError:
            self.abandon()
            self.check_not_overtaken()
            raise

    def write_manifest(self, contents: Json) -> None:
        self._frozen = frozen_digests(contents)
        write_manifest(self.location, {**contents, SAVED_AS: self.name})

    def commit(self, keep_last: int) -> None:
        self.check_not_overtaken()
        self._may_be_committed = True
        try:
            (self.location / _COMMITTED).write([_MARK_TEXT])
        except CheckpointError:
            self.check_not_overtaken()  # A later save may just have deleted this one.
            raise
        try:
            (self.location / _UNFINISHED).delete()
            self._delete_older(keep_last)
        except CheckpointError as error:
            logger.warning("cannot delete the files of an earlier save: %s", error)

    def check_not_overtaken(self) -> None:
        since = min([self.name, *self._known[:1]])
        others = self.directory.entries().keys() - {MANIFEST, self.name, *self._known}
        if not (committed := _committed(self.directory, [name for name in others if name > since])):
            return
        if self._is_snapshot:
            raise CheckpointError(
                f"{self.directory / committed[-1]} is not from this store. Give each a --data-dir of its own."
            )
        if committed[-1] > self.name:
            raise CheckpointError(
                f"another save into {self.directory} began later and has finished, so {committed[-1]} is "
                "its checkpoint, and this save was discarded. Give each job a directory of its own."
            )
        raise CheckpointError(
            f"{self.directory / committed[-1]} was saved by another job since this one last used that "
            "directory, so nothing was saved. Load it first, or give each job a directory of its own."
        )

    def abandon(self) -> None:
        """Delete this save, unless it may be committed: other saves may then have deleted the older ones."""
        if not self._may_be_committed:
            with contextlib.suppress(CheckpointError):
                delete_save(self.location)

    def _delete_older(self, keep_last: int) -> None:
        names = [name for name in self.directory.entries() if name < self.name or name == MANIFEST]
        older = _committed(self.directory, names)[::-1]
        spared = {*older[: keep_last - 1], *self._sources_of_frozen(older)}
        for name in filter(_SAVE.fullmatch, names):
            if name not in spared and not _is_being_read(self.directory / name):
                delete_save(self.directory / name)
        if TOP_LEVEL not in spared and MANIFEST in names:
            _delete_version_1(self.directory, names)

    def _sources_of_frozen(self, older: list[str]) -> Iterator[str]:
        """The saves, given newest first, that may be the last to hold a parameter that this one left out."""
        wanted = set(self._frozen)
        for name in older:
            if not wanted:
                return
            try:
                lacking = frozen_digests(read_manifest(self.directory / name))
            except CheckpointError:
                yield name
                continue
            if not wanted <= lacking:
                wanted &= lacking
                yield name


def delete_all_but_newest(directory: Location) -> bool:
    """Return whether there was any other committed save."""
    older = [name for name in _committed(directory, directory.entries())[:-1] if name != TOP_LEVEL]
    for name in older:
        delete_save(directory / name)
    return bool(older)


def _newest(directory: Location) -> tuple[Mapping[str, bool], str | None]:
    """The directory's entries, and its newest committed save."""
    for _ in range(_LISTINGS_MAX):
        entries = directory.entries()
        if committed := _committed(directory, entries):
            return entries, committed[-1]
        # A save may have just replaced the checkpoint that was listed, so look again if the list changed.
        if directory.entries() == entries:
            return entries, None
    raise CheckpointError(f"cannot read {directory}: other saves keep changing it. Try again.")


def _committed(directory: Location, names: Collection[str]) -> list[str]:
    """The committed saves among `names`, oldest first.

    They are checked in that order, so if one has just been deleted, the save that replaced it is checked
    later.
    """
    saves = sorted(filter(_SAVE.fullmatch, names))
    committed = [name for name in saves if _is_committed((directory / name).entries())]
    return [TOP_LEVEL] * (MANIFEST in names) + committed


def _is_committed(files: Collection[str]) -> bool:
    return _COMMITTED in files or (MANIFEST in files and _UNFINISHED not in files)


def _moved(directory: Location, entries: Mapping[str, bool]) -> dict[str, str]:
    """The checkpoints that are not in a `save-*` folder, with the names that they were saved under, or ""."""
    folders = [name for name, is_folder in entries.items() if is_folder and not _SAVE.fullmatch(name)]
    found = {one: read_saved_name(directory / one) for one in [TOP_LEVEL] * (MANIFEST in entries) + folders}
    return {one: name if _SAVE.fullmatch(name) else "" for one, name in found.items() if name is not None}


def _check_replaceable(directory: Location, name: str, by_snapshot: bool) -> None:
    try:
        contents = read_manifest(directory / name)
    except TooNew as error:
        raise CheckpointError(f"will not replace the checkpoint in {directory}. {error}") from None
    except CheckpointError:
        return
    if "published" in contents and not by_snapshot:
        raise CheckpointError(
            f"{directory} holds a persistent store's snapshots, which a job's checkpoint would replace. Save "
            "to another directory."
        )


def _is_being_read(checkpoint: Location) -> bool:
    marks = filter(None, map(_READER.fullmatch, checkpoint.entries()))
    return any(int(mark[1]) > time.time() - _READ_MARKER_EXPIRY_S for mark in marks)


def delete_save(checkpoint: Location) -> None:
    """Delete only the files that a save makes. The user may have put others beside them."""
    if checkpoint.is_link():
        checkpoint.delete()  # The files belong to another directory.
        return
    # In this order, a save that is half deleted never counts as committed.
    for name in (_COMMITTED, MANIFEST, f"{MANIFEST}.new"):
        (checkpoint / name).delete()
    checkpoint.delete_files(
        name for name in checkpoint.entries() if FILE_NAMES[2].fullmatch(name) or _READER.fullmatch(name)
    )
    (checkpoint / _UNFINISHED).delete()
    checkpoint.delete_if_empty()


def _delete_version_1(directory: Location, names: list[str]) -> None:
    """Delete a version 1 checkpoint. A manifest with no version 1 files belongs to another program."""
    if files := list(filter(FILE_NAMES[1].fullmatch, names)):
        (directory / MANIFEST).delete()
        directory.delete_files(files)
