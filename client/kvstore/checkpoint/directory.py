"""A checkpoint's directory: the manifest, and how a save replaces the last one in a single step.

Every save gives its files new names. Renaming its manifest into place is the commit. Only files with such
names are ever deleted, so the directory may hold the user's own files too.
"""

import contextlib
import json
import logging
import os
import re
import secrets
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from kvserver import __version__
from kvserver.errors import Mismatch
from kvstore.checkpoint.contents import Sizes, check_coverage, check_form
from kvstore.checkpoint.tensor_files import Writer, write_new
from kvstore.errors import CheckpointError, CheckpointNotFound

logger = logging.getLogger("kvstore")

MANIFEST = "manifest.json"
FORMAT = "kvstore-checkpoint"
VERSION = 1

Json = dict[str, Any]

_OWN_NAME = re.compile(r"kv-[0-9a-f]{16}-(\d{5,}\.safetensors|manifest\.tmp)")


class _Damaged(CheckpointError):
    """Unlike a newer or a foreign manifest, this one may be replaced."""


def checked_path(path: Any) -> Path:
    if not isinstance(path, str | bytes | os.PathLike) or not os.fspath(path):
        raise Mismatch(f"a checkpoint's path names a directory, and {path!r:.80} does not")
    return Path(os.fsdecode(path))


def read_manifest(directory: Path) -> Json:
    """The contents of a manifest that has passed its checksum."""
    path = directory / MANIFEST
    try:
        manifest = json.loads(path.read_bytes())
    except FileNotFoundError:
        raise CheckpointNotFound(f"there is no checkpoint at {directory}: {path} does not exist") from None
    except OSError as error:
        raise CheckpointError(f"cannot read {path}: {error.strerror or error}") from error
    except (ValueError, RecursionError) as error:
        raise _Damaged(f"{path} is damaged, or is not a checkpoint's: {error}") from None
    if not isinstance(manifest, dict) or manifest.get("format") != FORMAT:
        raise CheckpointError(f"{path} is not the manifest of a kvstore checkpoint")
    version, contents = manifest.get("version"), manifest.get("contents")
    if isinstance(version, int) and version > VERSION:
        raise CheckpointError(
            f"{path} has format version {version}, which is newer than this kvserver ({__version__}) can "
            f"read: it knows version {VERSION}. Upgrade it."
        )
    if version != VERSION or not isinstance(contents, dict) or manifest.get("crc32") != _checksum(contents):
        raise _Damaged(f"{path} is damaged: its version or its checksum is wrong")
    with _blamed_on(path):
        check_form(contents)
    if not all(_OWN_NAME.fullmatch(file["name"]) and len(file) == 3 for file in contents["files"]):
        raise _Damaged(f"{path} is damaged: it lists a file that no checkpoint has")
    return contents


def check_tensors(directory: Path, contents: Json, sizes: Sizes) -> None:
    """That the files hold what the manifest says they do."""
    with _blamed_on(directory / MANIFEST):
        check_coverage(contents, sizes)


@contextlib.contextmanager
def _blamed_on(path: Path) -> Iterator[None]:
    try:
        yield
    except (ValueError, OverflowError) as error:
        raise _Damaged(f"{path} is damaged: {error}") from None


@contextlib.contextmanager
def replacing(directory: Path) -> Iterator[tuple[Writer, Json]]:
    """Lend a writer and the contents of a manifest. If the body succeeds, they become the checkpoint."""
    prefix = f"kv-{secrets.token_hex(8)}-"
    writer = Writer(lambda number: directory / f"{prefix}{number:05}.safetensors")
    contents: Json = {}
    _prepare(directory)
    try:
        with contextlib.closing(writer):
            yield writer, contents
            contents["files"] = [file._asdict() for file in writer.finish()]
        _commit(directory, directory / f"{prefix}manifest.tmp", contents)
    except BaseException:
        _sweep(directory)
        raise
    _keep_only(directory, contents)


def _prepare(directory: Path) -> None:
    try:
        new = [one for one in (directory, *directory.parents) if not one.exists()]
        directory.mkdir(parents=True, exist_ok=True)
        for one in new:
            _sync(one.parent)
        used = bool(_own_files(directory))
    except OSError as error:
        raise CheckpointError(f"cannot use {directory} as a directory: {error.strerror or error}") from error
    try:
        read_manifest(directory)
    except CheckpointError as error:
        if not (isinstance(error, CheckpointNotFound) or (isinstance(error, _Damaged) and used)):
            raise CheckpointError(f"will not replace the manifest in {directory}. {error}") from None
    # What a killed save has left may be the very room that this one needs.
    _sweep(directory)


def _commit(directory: Path, temporary: Path, contents: Json) -> None:
    manifest = {"format": FORMAT, "version": VERSION, "crc32": _checksum(contents), "contents": contents}
    write_new(temporary, [json.dumps(manifest).encode(), b"\n"])
    try:
        _sync(directory)
        temporary.replace(directory / MANIFEST)
    except OSError as error:
        raise CheckpointError(f"cannot write {directory / MANIFEST}: {error.strerror or error}") from error
    _sync(directory)


def _sweep(directory: Path) -> None:
    """Delete the files of unfinished saves. The manifest on the disk decides, if it can be read."""
    try:
        _keep_only(directory, read_manifest(directory))
    except CheckpointNotFound:
        _keep_only(directory, {"files": []})
    except CheckpointError:
        pass


def _keep_only(directory: Path, contents: Json) -> None:
    try:
        for name in _own_files(directory) - {file["name"] for file in contents["files"]}:
            (directory / name).unlink(missing_ok=True)
    except OSError as error:
        logger.warning("cannot delete the files of an earlier save: %s", error)


def _own_files(directory: Path) -> set[str]:
    return {path.name for path in directory.iterdir() if _OWN_NAME.fullmatch(path.name)}


def _checksum(contents: Json) -> int:
    return zlib.crc32(json.dumps(contents, separators=(",", ":"), sort_keys=True).encode())


def _sync(directory: Path) -> None:
    # Windows and some network file systems cannot do this for a directory.
    with contextlib.suppress(OSError):
        descriptor = os.open(directory, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
