"""The published models of a data directory: for each, its last whole version and the patches since.

Each is an entry in `models/`, named by a digest of the model's name, its version and its kind. A model that
has been deleted leaves an entry without bytes, which holds its last version number.
"""

import hashlib
import re
import threading
from collections import defaultdict
from collections.abc import Iterator
from enum import IntEnum
from typing import NamedTuple

import msgpack
import numpy as np

from kvserver.checkpoint.directory import delete_save
from kvserver.checkpoint.entries import checked_reader, finished_entries, write_entry
from kvserver.checkpoint.manifest import read_manifest
from kvserver.checkpoint.manifest_checks import Json
from kvserver.checkpoint.storage import Location
from kvserver.checkpoint.tensor_files import FILE_BYTES, TensorWriter
from kvserver.errors import CheckpointError
from kvserver.wire import patches
from kvserver.wire.dtypes import Array
from kvserver.wire.keys import Name, Scope

_NAME = re.compile(r"([0-9a-f]{32})-(\d{19})-(patch|whole|deleted)")
_PATCHES_MAX = 1000

ModelName = tuple[Scope, Name]


class EntryKind(IntEnum):
    """Of two entries with one version, the greater kind counts."""

    PATCH = 0
    WHOLE = 1
    DELETED = 2


class ModelEntry(NamedTuple):
    digest: str
    version: int
    kind: EntryKind

    def __str__(self) -> str:
        return f"{self.digest}-{self.version:019}-{self.kind.name.lower()}"


class ModelHistory:
    """Any thread may use it."""

    def __init__(self, data_directory: Location) -> None:
        self._directory = data_directory / "models"
        self._lock = threading.RLock()
        self._entries: dict[str, dict[ModelEntry, int]] = defaultdict(dict)
        """By digest, each with its size in bytes if that is known."""
        for name in finished_entries(self._directory, _NAME.fullmatch):
            digest, version, kind = name.split("-")
            self._entries[digest][ModelEntry(digest, int(version), EntryKind[kind.upper()])] = 0

    def __bool__(self) -> bool:
        return any(self._entries.values())

    def __contains__(self, model: ModelName) -> bool:
        return bool(self._entries.get(_digest(model)))

    def write(self, model: ModelName, version: int, kind: EntryKind, data: Array | None = None) -> ModelEntry:
        entry, flat = (
            ModelEntry(_digest(model), version, kind),
            np.empty(0, np.uint8) if data is None else data,
        )

        def fill(writer: TensorWriter) -> Json:
            starts = range(0, flat.size, FILE_BYTES)
            parts = [writer.add(f"published.{at}", "uint8", flat[at : at + FILE_BYTES]) for at in starts]
            arrays = [{"bytes": flat.size, "parts": parts}]
            return {
                "published": [{"scope": model[0], "name": model[1], "version": version, "arrays": arrays}]
            }

        if entry not in self._entries[entry.digest]:
            delete_save(self._directory / str(entry))
            write_entry(self._directory / str(entry), fill)
            with self._lock:
                self._entries[entry.digest][entry] = flat.size
        return entry

    def remove(self, entry: ModelEntry) -> None:
        with self._lock:
            delete_save(self._directory / str(entry))
            self._entries[entry.digest].pop(entry, None)

    def remove_after(self, model: ModelName, version: int) -> None:
        """Remove the later versions, which were written but never took effect."""
        with self._lock:
            for entry in sorted(self._entries[_digest(model)], reverse=True):
                if entry.version > version:
                    self.remove(entry)

    def remove_outdated(self, current: ModelEntry) -> None:
        """Remove what the model no longer needs, now that this entry has taken effect."""
        with self._lock:
            entries = sorted(self._entries[current.digest])
            bases = [one for one in entries if one.kind is not EntryKind.PATCH and one <= current]
            for entry in entries[: entries.index(bases[-1])] if bases else ():
                self.remove(entry)

    def needs_whole_version(self, digest: str, model_bytes: int) -> bool:
        """Whether a whole version should replace the patches: they are many, or will soon fill the disk."""
        with self._lock:
            sizes = [size for one, size in self._entries[digest].items() if one.kind is EntryKind.PATCH]
        is_tight = self._directory.free_bytes() < 1.5 * model_bytes
        return len(sizes) >= _PATCHES_MAX or sum(sizes) >= model_bytes * (1 / 8 if is_tight else 1) > 0

    def names(self) -> list[tuple[ModelName, ModelEntry]]:
        """Each model, with its newest entry."""
        newest = [max(entries) for entries in self._entries.values() if entries]
        listed = [read_manifest(self._directory / str(entry))["published"][0] for entry in newest]
        return [
            ((tuple(one["scope"]), one["name"]), entry) for one, entry in zip(listed, newest, strict=True)
        ]

    def read(self, newest: ModelEntry) -> Array:
        """The bytes of a model's newest version."""
        self.remove_outdated(newest)
        parts = self._read_chain(sorted(self._entries[newest.digest]))
        data = next(parts)
        for patch in parts:
            patches.apply(patch.data, data)
        return data

    def _read_chain(self, entries: list[ModelEntry]) -> Iterator[Array]:
        for number, entry in enumerate(entries):
            folder = self._directory / str(entry)
            if (entry.version - number, entry.kind is EntryKind.WHOLE) != (entries[0].version, not number):
                raise CheckpointError(f"{folder} is a patch to a version that is missing")
            contents = read_manifest(folder)
            with checked_reader(folder, contents) as reader:
                data = reader.array(contents["published"][0]["arrays"][0])
            self._entries[entry.digest][entry] = data.size
            yield data


def _digest(model: ModelName) -> str:
    return hashlib.sha256(msgpack.packb(model)).hexdigest()[:32]
