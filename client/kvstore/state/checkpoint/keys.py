"""Moves keys between the servers and a checkpoint's files. Jobs' checkpoints and snapshots both use it."""

import functools
import itertools
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping

import numpy as np

from kvserver.checkpoint.manifest_checks import FLAT_COLUMNS, HASHED_TABLES, Json
from kvserver.checkpoint.tensor_files import Progress, TensorReader, TensorWriter
from kvserver.core.worker.operations import Key
from kvserver.limits import PAGE_VALUES
from kvserver.wire.dtypes import Array, dtype_name, dtype_named
from kvserver.wire.keys import ANY_ROWS, Listing, Scope, Spec
from kvserver.wire.pages import Columns, Page
from kvserver.wire.tables import Hashing
from kvserver.wire.update_rules import state_needs
from kvstore.connection.engine import Engine
from kvstore.ops.scopes import Scopes
from kvstore.ops.stored.loads import joined, load_pages, page_form
from kvstore.ops.stored.scans import Scan, batches, scan
from kvstore.ops.tables.creation import is_small
from kvstore.ops.tensors.conversion import NUMPY

# Keys are frozen this many values at a time. While a snapshot reads them, the servers copy what changes.
_FROZEN_VALUES = 16 * PAGE_VALUES
_TABLE_FACTS = ("step", "optimizer", "steps")


def save_keys(engine: Engine, keys: list[Key], root: Scope, writer: TensorWriter, progress: Progress) -> Json:
    """Return their sections of the manifest, without keys that have been deleted or have no value."""
    tables, others = [key for key in keys if key.spec.hashed], [key for key in keys if not key.spec.hashed]
    saver = _KeySaver(others + tables, root, writer, progress)
    groups = batches(others, lambda key: key.size, _FROZEN_VALUES)
    return {
        "keys": [entry for group in groups for entry in scan(engine, group, Columns.SAVED, saver.ranges)],
        HASHED_TABLES: [entry for key in tables for entry in scan(engine, [key], Columns.SAVED, saver.table)],
    }


class _KeySaver:
    def __init__(self, keys: list[Key], root: Scope, writer: TensorWriter, progress: Progress) -> None:
        self._root, self._writer, self._progress = root, writer, progress
        self._done, self._total = 0, sum(key.size for key in keys)
        self._numbers = {key: number for number, key in enumerate(keys)}
        self._attempts = Counter[Key]()

    def ranges(self, opened: Scan) -> list[Json]:
        parts, sizes, suffix = defaultdict(list), Counter[Key](), self._suffix(opened)
        # The pieces of a key are joined, so that the files do not show where it was cut.
        for (key, *_), run in itertools.groupby(
            opened.pages(), lambda one: (one[0], one[1].facts["start"] // PAGE_VALUES, *page_form(one[1]))
        ):
            arrays, facts = joined([page for _, page in run])
            sizes[key] += arrays["value"].size
            tensors = self._write(f"key.{self._numbers[key]}", f"{facts['start']}{suffix}", arrays)
            parts[key].append({**facts, "tensors": tensors})
        return [
            {**self._entry(key), "shape": key.spec.shape, "sparse": key.spec.sparse}
            | {"numpy": key.place is NUMPY, "parts": parts[key]}
            for key in opened.keys
            if sizes[key] == key.size
        ]

    def table(self, opened: Scan) -> list[Json]:
        (key,), suffix, of_servers = opened.keys, self._suffix(opened), []
        pages: list[Json] = []
        for _, (arrays, facts) in opened.pages():
            if facts:
                of_servers.append(facts)
            else:
                tensors = self._write(f"table.{self._numbers[key]}", f"{len(pages)}{suffix}", arrays)
                pages.append({"length": len(next(iter(arrays.values()))), "tensors": tensors})
        if opened.missing:
            return []
        facts = max(of_servers, key=lambda one: one["step"])  # In `dist_async` each counts for itself.
        hashing = Hashing(*facts["hashing"] or (0, 0.0))._asdict()
        entry = {**self._entry(key), "row": key.spec.shape[1:], "hashing": hashing, "pages": pages}
        return [entry | {name: facts[name] for name in _TABLE_FACTS}]

    def _entry(self, key: Key) -> Json:
        return {"scope": key.scope[len(self._root) :], "name": key.spec.name, "dtype": key.spec.dtype}

    def _suffix(self, opened: Scan) -> str:
        """A scan that was interrupted has left tensors behind, so those of the next need other names."""
        earlier = self._attempts[opened.keys[0]]
        self._attempts[opened.keys[0]] += 1
        return f".{earlier}" if earlier else ""

    def _write(self, prefix: str, suffix: str, arrays: Mapping[str, Array]) -> Json:
        tensors = {}
        for name, array in arrays.items():
            dtype, data = dtype_name(array.dtype), array.ravel().view(np.uint8)
            tensors[name] = dtype, *self._writer.add(f"{prefix}.{name}.{suffix}", dtype, data)
        self._done = min(self._done + array.size, self._total)
        self._progress(self._done, self._total)
        return tensors


def saved_listings(contents: Json, root: Scope) -> list[Listing]:
    """The keys of a manifest, followed by its hashed tables."""
    specs = [Spec(one["name"], one["dtype"], tuple(one["shape"]), one["sparse"]) for one in contents["keys"]]
    specs += [
        Spec(one["name"], one["dtype"], (ANY_ROWS, *one["row"]), True) for one in contents[HASHED_TABLES]
    ]
    entries = contents["keys"] + contents[HASHED_TABLES]
    return [Listing((*root, *entry["scope"]), spec) for entry, spec in zip(entries, specs, strict=True)]


def by_scope(listings: Iterable[Listing]) -> dict[Scope, list[Spec]]:
    groups = defaultdict(list)
    for scope, spec in listings:
        groups[scope].append(spec)
    return groups


def reserve_state(scopes: Scopes, contents: Json, root: Scope) -> None:
    """Raise if servers with a memory limit lack room for the optimizer state of a manifest's keys."""
    parts = ((key["scope"], part) for key in contents["keys"] for part in key["parts"])
    kinds = {(tuple(scope), part["optimizer"], tuple(part["tensors"])): None for scope, part in parts}
    for scope, optimizer, names in kinds:
        if any(needs := state_needs(optimizer, names)):
            scopes[(*root, *scope)].reserve([], needs)


def create_keys(scopes: Scopes, contents: Json, root: Scope) -> list[Key]:
    """Create those that do not exist, in the scopes that this process takes part in, and return those."""
    listings, count = saved_listings(contents, root), len(contents["keys"])
    worker = scopes.engine.worker
    own = {scope for scope, _ in listings if worker.rank_in(scope) >= 0}
    for (scope, spec), entry in zip(listings[count:], contents[HASHED_TABLES], strict=True):
        if scope in own:
            scopes[scope].create([spec], {spec.name: None}, is_small(spec, Hashing(**entry["hashing"])))
    for scope, specs in by_scope(listings[:count]).items():
        if scope in own:
            scopes[scope].create(specs, dict.fromkeys(spec.name for spec in specs))
    for (scope, spec), entry in zip(listings, contents["keys"], strict=False):
        if scope in own and (key := worker.keys[scope][spec.name]).place is None and entry["numpy"]:
            key.place = NUMPY
    return [worker.keys[scope][spec.name] for scope, spec in listings if scope in own]


def load_keys(
    engine: Engine, keys: list[Key], contents: Json, reader: TensorReader, progress: Progress
) -> None:
    """`keys` are in the order of `saved_listings`."""
    tensors_in = functools.lru_cache(1)(reader.tensors)

    def arrays(listed: Json) -> dict[str, Array]:
        return {
            name: tensors_in(file)[tensor].view(dtype_named(dtype))
            for name, (dtype, file, tensor) in listed["tensors"].items()
        }

    def pages() -> Iterator[tuple[Key, Page]]:
        parts = [
            (key, part) for key, entry in zip(keys, contents["keys"], strict=False) for part in entry["parts"]
        ]
        for key, part in sorted(parts, key=lambda one: one[1]["tensors"]["value"][1]):  # File by file.
            yield key, Page(arrays(part), {name: part[name] for name in ("start", "optimizer", "steps")})
        for key, entry in zip(keys[len(contents["keys"]) :], contents[HASHED_TABLES], strict=True):
            facts = {name: entry[name] for name in _TABLE_FACTS}
            yield key, Page(facts={**facts, "hashing": Hashing(**entry["hashing"])})
            for page in entry["pages"]:
                flat, length = arrays(page), page["length"]
                yield (
                    key,
                    Page({n: a if n in FLAT_COLUMNS else a.reshape(length, -1) for n, a in flat.items()}),
                )

    total = sum(key.size for key in keys)
    load_pages(engine, pages(), lambda done: progress(min(done, total), total))
