"""File access for checkpoints, on a disk or through fsspec. The storage need not support rename or append."""

import contextlib
import errno
import fcntl
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from kvserver.errors import CheckpointError, Mismatch

Chunks = Sequence[bytes | memoryview]

_URL = re.compile(r"[A-Za-z][\w+.-]+(://|::)")
# `pathlib` turns a URL's "://" into ":/".
_MANGLED_URL = re.compile(r"[A-Za-z][\w+.-]+:/(?!/)")


class FileMissing(CheckpointError):
    """A file is not there, perhaps because a later save has just deleted it."""


class Location:
    """A file or a directory on a disk. Every failure is a `CheckpointError` that names it."""

    _ERRORS: type[Exception] = OSError

    def __init__(self, path: str) -> None:
        self.path = path

    def __str__(self) -> str:
        return self.path

    def __truediv__(self, name: str) -> "Location":
        return Location(os.path.join(self.path, name))

    def names(self) -> list[str]:
        """The directory's entries, sorted. Empty if there is no such directory."""
        with contextlib.suppress(FileMissing), self._failing(f"use {self} as a directory"):
            return sorted(self._list())
        return []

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

    def _list(self) -> list[str]:
        return os.listdir(self.path)

    def _size(self) -> int:
        return os.path.getsize(self.path)

    def _read(self) -> bytes:
        return Path(self.path).read_bytes()

    def _write(self, chunks: Chunks) -> None:
        with open(self.path, "xb") as file:
            file.writelines(chunks)
            file.flush()
            os.fsync(file.fileno())
        _sync(Path(self.path).parent)

    def _make_directory(self) -> None:
        directory = Path(self.path)
        new = [one for one in (directory, *directory.parents) if not one.exists()]
        directory.mkdir(parents=True, exist_ok=True)
        for one in new:
            _sync(one.parent)

    def _delete(self) -> None:
        os.unlink(self.path)

    def _delete_directory(self) -> None:
        os.rmdir(self.path)


class _Remote(Location):
    # Each store's library has errors of its own.
    _ERRORS = Exception

    def __init__(self, path: str, system: Any, url: str) -> None:
        super().__init__(path)
        self._system = system
        self._url = url

    def __str__(self) -> str:
        return self._url

    def __truediv__(self, name: str) -> Location:
        return _Remote(f"{self.path.rstrip('/')}/{name}", self._system, f"{self._url.rstrip('/')}/{name}")

    def try_lock(self) -> bool:
        return True

    def _list(self) -> list[str]:
        self._system.invalidate_cache()
        return [path.rstrip("/").rpartition("/")[2] for path in self._system.ls(self.path, detail=False)]

    def _size(self) -> int:
        return int(self._system.size(self.path))

    def _read(self) -> bytes:
        return bytes(self._system.cat_file(self.path))

    def _write(self, chunks: Chunks) -> None:
        self._system.pipe_file(self.path, b"".join(chunks))

    def _make_directory(self) -> None:
        self._system.makedirs(self.path, exist_ok=True)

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

        system, inner = fsspec.url_to_fs(text)
    except Exception as error:
        raise CheckpointError(
            f"cannot reach {url}: {error}. A URL needs kvserver[remote], and its store's package, such as "
            "s3fs."
        ) from error
    return _Remote(inner, system, url)


def _sync(directory: Path) -> None:
    # Windows and some network file systems cannot do this for a directory.
    with contextlib.suppress(OSError):
        descriptor = os.open(directory, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
