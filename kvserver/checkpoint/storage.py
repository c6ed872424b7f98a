"""File access for checkpoints, on a disk or through fsspec. The storage need not support rename or append."""

import contextlib
import errno
import fcntl
import math
import os
import re
import shutil
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from kvserver import background
from kvserver.errors import CheckpointError, Mismatch

Chunks = Sequence[bytes | memoryview]

_URL = re.compile(r"[A-Za-z][\w+.-]+(://|::)")
# `pathlib` turns a URL's "://" into ":/".
_MANGLED_URL = re.compile(r"[A-Za-z][\w+.-]+:/(?!/)")


class FileMissing(CheckpointError):
    """A file is not there, perhaps because a later save has just deleted it."""


def is_out_of_room(error: BaseException) -> bool:
    return getattr(error.__cause__, "errno", None) in (errno.ENOSPC, errno.EDQUOT)


class Location:
    """A file or a directory on a disk. Every failure is a `CheckpointError` that names it."""

    TRANSFERS_MAX = 1
    """How many files are worth reading, writing or deleting at a time."""
    _ERRORS: type[Exception] = OSError

    def __init__(self, path: str, name: str = "") -> None:
        self.path = path
        self.name = name
        """What was last added to the path with `/`."""

    def __str__(self) -> str:
        return self.path

    def __truediv__(self, name: str) -> "Location":
        return self._child(name) if name else self

    def identity(self) -> bytes:
        """The same for every spelling of one place."""
        return os.fsencode(os.path.realpath(self.path))

    def entries(self) -> dict[str, bool]:
        """The directory's names in order, and whether each is a folder. Empty if there is no directory."""
        with contextlib.suppress(FileMissing), self._failing(f"use {self} as a directory"):
            return dict(sorted(self._list()))
        return {}

    def is_link(self) -> bool:
        return os.path.islink(self.path)

    def check_reachable(self) -> None:
        """Raise if this directory seems empty only because the storage that it is on is missing."""
        for place in (Path(self.path), *Path(self.path).parents):
            if os.path.islink(place) and not os.path.exists(place):
                raise CheckpointError(
                    f"cannot reach {self}: {place} is a link to {os.readlink(place)}, which does not exist. "
                    "Mount or create that first."
                )

    def read(self, size_bytes: int | None = None) -> bytes:
        """Read the whole file. If `size_bytes` is given, a file of any other size is reported as damaged."""
        with self._failing(f"read {self}"):
            if size_bytes is not None and (found := self._size()) != size_bytes:
                raise CheckpointError(f"{self} is damaged: it has {found:,} bytes, not {size_bytes:,}")
            return self._read()

    def write(self, chunks: Chunks = ()) -> None:
        """Create a file, and return once it would survive a power cut."""
        with self._failing(f"write {self}"):
            self._write(chunks)

    def write_atomically(self, chunks: Chunks) -> None:
        """As `write`, but a power cut leaves the whole file or none. It may leave a file named *.new."""
        with self._failing(f"write {self}"):
            self._write_atomically(chunks)

    def free_bytes(self) -> float:
        """The room that is left where this directory is. Infinite if that is not known."""
        with contextlib.suppress(OSError):
            return shutil.disk_usage(self.path).free
        return math.inf

    def make_directory(self) -> None:
        with self._failing(f"use {self} as a directory"):
            self._make_directory()

    def try_lock(self) -> bool:
        """Claim a directory until this process ends. False if another has. True where there are no locks."""
        with self._failing(f"use {self} as a directory"):
            descriptor = os.open(self.path, os.O_RDONLY)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            os.close(descriptor)
            return not isinstance(error, BlockingIOError)
        return True

    def delete(self) -> None:
        with contextlib.suppress(FileMissing), self._failing(f"delete {self}"):
            self._delete()

    def delete_files(self, names: Iterable[str]) -> None:
        with self.threads() as threads:
            for deletion in [background.start(threads, (self / name).delete) for name in names]:
                deletion.result()

    def threads(self) -> ThreadPoolExecutor:
        return ThreadPoolExecutor(self.TRANSFERS_MAX, "kvstore-checkpoint")

    def delete_if_empty(self) -> None:
        with contextlib.suppress(self._ERRORS):
            self._delete_directory()

    @contextlib.contextmanager
    def _failing(self, what: str) -> Iterator[None]:
        try:
            yield
        except CheckpointError:
            raise
        except FileNotFoundError as error:
            raise FileMissing(f"cannot {what}: {os.strerror(errno.ENOENT)}") from error
        except self._ERRORS as error:
            raise CheckpointError(f"cannot {what}: {getattr(error, 'strerror', None) or error}") from error

    def _child(self, name: str) -> "Location":
        return Location(os.path.join(self.path, name), name)

    def _list(self) -> list[tuple[str, bool]]:
        return [(name, os.path.isdir(os.path.join(self.path, name))) for name in os.listdir(self.path)]

    def _size(self) -> int:
        return os.path.getsize(self.path)

    def _read(self) -> bytes:
        return Path(self.path).read_bytes()

    def _write(self, chunks: Chunks) -> None:
        with open(self.path, "xb") as file:
            file.writelines(chunks)
            file.flush()
            os.fsync(file.fileno())
        sync_directory(Path(self.path).parent)

    def _write_atomically(self, chunks: Chunks) -> None:
        Location(f"{self.path}.new")._write(chunks)
        os.replace(f"{self.path}.new", self.path)
        sync_directory(Path(self.path).parent)

    def _make_directory(self) -> None:
        directory = Path(self.path)
        new = [one for one in (directory, *directory.parents) if not one.exists()]
        directory.mkdir(parents=True, exist_ok=True)
        for one in new:
            sync_directory(one.parent)

    def _delete(self) -> None:
        os.unlink(self.path)

    def _delete_directory(self) -> None:
        os.rmdir(self.path)


class _Remote(Location):
    # One connection gets a small part of what an object store can give.
    TRANSFERS_MAX = 8
    # Each store's library has errors of its own.
    _ERRORS = Exception

    def __init__(self, path: str, system: Any, url: str, name: str = "") -> None:
        super().__init__(path, name)
        self._system = system
        self._url = url

    def __str__(self) -> str:
        return self._url

    def identity(self) -> bytes:
        return os.fsencode(self._url.rstrip("/"))

    def is_link(self) -> bool:
        return False

    def check_reachable(self) -> None:
        self._can_see_bucket()

    def try_lock(self) -> bool:
        return True

    def _child(self, name: str) -> Location:
        path, url = (f"{one.rstrip('/')}/{name}" for one in (self.path, self._url))
        return _Remote(path, self._system, url, name)

    def _list(self) -> list[tuple[str, bool]]:
        self._system.invalidate_cache()
        return [
            (entry["name"].rstrip("/").rpartition("/")[2], entry["type"] != "file")
            for entry in self._system.ls(self.path, detail=True)
        ]

    def _size(self) -> int:
        return int(self._system.size(self.path))

    def _read(self) -> bytes:
        return bytes(self._system.cat_file(self.path))

    def _write(self, chunks: Chunks) -> None:
        self._system.pipe_file(self.path, b"".join(chunks))

    def _write_atomically(self, chunks: Chunks) -> None:
        self._write(chunks)  # An object appears only once it is whole.

    def free_bytes(self) -> float:
        return math.inf

    def _make_directory(self) -> None:
        # In an object store, all that `makedirs` does is to create a bucket that it cannot see.
        if self._can_see_bucket():
            with contextlib.suppress(PermissionError):
                self._system.makedirs(self.path, exist_ok=True)

    def _can_see_bucket(self) -> bool:
        """False if the credentials are limited to a prefix. Even those learn that a bucket is missing."""
        bucket = self.path.strip("/").partition("/")[0]
        # A URL that starts with a host, as for SFTP, has no bucket. Nor has the store in memory.
        if f"://{bucket}" not in self._url or self._system.protocol == "memory":
            return True
        root = "/" * self.path.startswith("/") + bucket
        try:
            # `exists` is quick, but hides why it fails.
            if not self._system.exists(root):
                self._system.ls(root, detail=False)
        except FileNotFoundError:
            raise CheckpointError(
                f"cannot reach {self}: there is no bucket {bucket!r}. Check its name, or create it."
            ) from None
        except self._ERRORS:
            return False
        return True

    def _delete(self) -> None:
        self._system.rm_file(self.path)

    def _delete_directory(self) -> None:
        self._system.rmdir(self.path)


def locate(path: Any) -> Location:
    if not isinstance(path, str | bytes | os.PathLike) or not (text := os.fsdecode(path)):
        raise Mismatch(f"expected a checkpoint path that names a directory, got {path!r:.80}")
    url = re.sub(r"(://?)[^/]*@", r"\1", text)  # Without a password.
    if _MANGLED_URL.match(text):
        raise Mismatch(f"{url!r} looks like a URL that has lost a slash, as in a pathlib.Path. Pass a str.")
    if not _URL.match(text):
        return Location(os.path.expanduser(text))
    try:
        import fsspec
        from fsspec.implementations.local import LocalFileSystem

        system, inner = fsspec.url_to_fs(text)
    except Exception as error:
        raise CheckpointError(
            f"cannot reach {url}: {error}. A URL needs kvserver[remote], and its store's package, such as "
            "s3fs."
        ) from error
    return Location(inner) if type(system) is LocalFileSystem else _Remote(inner, system, url)


def sync_directory(directory: Path) -> None:
    # Windows and some network file systems cannot do this for a directory.
    with contextlib.suppress(OSError):
        descriptor = os.open(directory, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
