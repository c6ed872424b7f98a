"""An entry of a data directory: a folder in a checkpoint's format, which counts once it has its manifest."""

import contextlib
import time
from collections.abc import Callable, Iterator

from kvserver.checkpoint.directory import delete_save
from kvserver.checkpoint.manifest import MANIFEST, check_tensors, write_manifest
from kvserver.checkpoint.manifest_checks import Json
from kvserver.checkpoint.storage import Location
from kvserver.checkpoint.tensor_files import File, TensorReader, TensorWriter
from kvserver.errors import CheckpointError

Fill = Callable[[TensorWriter], Json]
"""It writes the tensors, and returns the sections of the manifest that list them."""

_EMPTY: Json = {
    **{"step": 0, "workers": 1, "extra": {"value": None, "arrays": []}},
    **{section: [] for section in ("optimizers", "states", "ranks", "keys", "published")},
}


def write_tensors(folder: Location, fill: Fill) -> Json:
    """Return the contents of a manifest for them."""
    with contextlib.closing(TensorWriter(folder)) as writer:
        sections = fill(writer)
        files = [file._asdict() for file in writer.finish()]
    return _EMPTY | sections | {"files": files, "written_at": time.time()}


def write_entry(folder: Location, fill: Fill) -> Json:
    """Return its contents, once it would survive a power cut. After an error it is gone, if it can be."""
    try:
        folder.make_directory()
        write_manifest(folder, contents := write_tensors(folder, fill), atomically=True)
    except BaseException:
        with contextlib.suppress(CheckpointError):
            delete_save(folder)
        raise
    return contents


def finished_entries(directory: Location, is_entry: Callable[[str], object]) -> list[str]:
    """Their names, in order. Those that a crash has left unfinished are deleted."""
    finished = []
    for name in filter(is_entry, directory.entries()):
        if MANIFEST in (directory / name).entries():
            finished.append(name)
        else:
            delete_save(directory / name)
    return finished


@contextlib.contextmanager
def checked_reader(folder: Location, contents: Json) -> Iterator[TensorReader]:
    with contextlib.closing(TensorReader(folder, [File(**file) for file in contents["files"]])) as reader:
        check_tensors(folder, contents, reader.sizes())
        yield reader


def size_bytes(contents: Json) -> int:
    return sum(file["bytes"] for file in contents["files"])
