"""Moves keys between the servers and a checkpoint's files. Jobs' checkpoints and snapshots both use it."""

import functools
import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping

import numpy as np

from kvserver.checkpoint.manifest_checks import FLAT_COLUMNS, HASHED_TABLES, MEMBERS, Json
from kvserver.checkpoint.tensor_files import Progress, TensorReader, TensorWriter
from kvserver.core.worker.operations import Key
from kvserver.limits import PAGE_VALUES
from kvserver.wire.dtypes import Array, dtype_name, dtype_named
from kvserver.wire.keys import ANY_ROWS, Listing, Name, Scope, Spec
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
    saver = KeySaver(others + tables, root, writer, progress)
    groups = batches(others, lambda key: key.size, _FROZEN_VALUES)
    return {
        "keys": [entry for group in groups for entry in scan(engine, group, Columns.SAVED, saver.ranges)],
        HASHED_TABLES: [entry for key in tables for entry in scan(engine, [key], Columns.SAVED, saver.table)],
    }


class KeySaver:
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

    def bundles(self, opened: Scan) -> list[Json]:
        """For small keys of a store's own files. Neighbours share one entry, which lists them as members."""
        entries: list[Json] = []
        for _, group in itertools.groupby(
            opened.pages(), lambda one: (one[0].pieces[0].segment, *page_form(one[1]))
        ):
            keys, pages = zip(*group, strict=True)
            arrays, facts = joined(list(pages))
            tensors = self._write(f"keys.{self._numbers[keys[0]]}", "0", arrays)
            form = {"shape": [arrays["value"].size], "sparse": False, "numpy": False}
            members = [(key.spec.name, key.spec.shape) for key in keys]
            entries.append(
                {**self._entry(keys[0]), **form, "parts": [{**facts, "tensors": tensors}], MEMBERS: members}
            )
        return entries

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

    def row_changes(self, opened: Scan) -> list[Json]:
        """For a scan of a table since `JOB_START`."""
        (key,), pages = opened.keys, list[Json]()
        for _, (arrays, facts) in opened.pages():
            tensors = self._write(f"rows.{self._numbers[key]}", str(len(pages)), arrays)
            pages.append(
                {"facts": facts, "tensors": tensors, "shapes": [one.shape for one in arrays.values()]}
            )
        counted = [page["facts"] for page in pages if "step" in page["facts"]]
        step = max((facts["step"] for facts in counted), default=0)
        for facts in counted:
            facts["step"] = step
        return [] if opened.missing else [{**self._entry(key), "pages": pages}]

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


def _members(entry: Json) -> list[tuple[Name | None, list[int]]]:
    """The name and shape of each key in an entry. One whose name is None is to be skipped."""
    members: list[tuple[Name | None, list[int]]] = entry.get(MEMBERS) or [(entry["name"], entry["shape"])]
    return members


def saved_listings(contents: Json, root: Scope) -> list[Listing]:
    """The keys of a manifest, followed by its hashed tables."""
    listings = []
    for entry in contents["keys"]:
        scope, dtype, sparse = (*root, *entry["scope"]), entry["dtype"], entry["sparse"]
        members = ((name, shape) for name, shape in _members(entry) if name is not None)
        listings += [Listing(scope, Spec(name, dtype, tuple(shape), sparse)) for name, shape in members]
    return listings + [
        Listing((*root, *one["scope"]), Spec(one["name"], one["dtype"], (ANY_ROWS, *one["row"]), True))
        for one in contents[HASHED_TABLES]
    ]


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
    count = len(listings := saved_listings(contents, root)) - len(contents[HASHED_TABLES])
    worker = scopes.engine.worker
    own = {scope for scope, _ in listings if worker.rank_in(scope) >= 0}
    for (scope, spec), entry in zip(listings[count:], contents[HASHED_TABLES], strict=True):
        if scope in own:
            scopes[scope].create([spec], {spec.name: None}, is_small(spec, Hashing(**entry["hashing"])))
    for scope, specs in by_scope(listings[:count]).items():
        if scope in own:
            scopes[scope].create(specs, dict.fromkeys(spec.name for spec in specs))
    for entry in contents["keys"]:
        is_numpy = entry["numpy"] and (scope := (*root, *entry["scope"])) in own
        if is_numpy and (key := worker.keys[scope][entry["name"]]).place is None:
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
        unused = iter(keys)
        parts = []
        for entry in contents["keys"]:
            members = [(None if name is None else next(unused), shape) for name, shape in _members(entry)]
            parts += [(members, part) for part in entry["parts"]]
        for members, part in sorted(parts, key=lambda one: one[1]["tensors"]["value"][1]):  # File by file.
            page = Page(arrays(part), {name: part[name] for name in ("start", "optimizer", "steps")})
            yield from _by_member(members, page)
        for key, entry in zip(unused, contents[HASHED_TABLES], strict=True):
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


def _by_member(members: list[tuple[Key | None, list[int]]], page: Page) -> Iterator[tuple[Key, Page]]:
    end = 0
    for key, shape in members:
        start, end = end, end + max(1, math.prod(shape))
        if key is not None:
            yield (
                key,
                page
                if len(members) == 1
                else Page({n: a[start:end] for n, a in page.arrays.items()}, page.facts),
            )


def load_row_changes(engine: Engine, entries: list[Json], reader: TensorReader) -> None:
    """Load what `KeySaver.row_changes` has written, on top of tables that this process has created."""

    def pages() -> Iterator[tuple[Key, Page]]:
        for entry in entries:
            key = engine.worker.keys[tuple(entry["scope"])][entry["name"]]
            for page in entry["pages"]:
                arrays = {
                    name: reader.tensors(file)[tensor].view(dtype_named(dtype)).reshape(shape)
                    for (name, (dtype, file, tensor)), shape in zip(
                        page["tensors"].items(), page["shapes"], strict=True
                    )
                }
                yield key, Page(arrays, page["facts"])

    load_pages(engine, pages())
