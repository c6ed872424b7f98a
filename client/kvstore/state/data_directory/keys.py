"""Loads a store's keys from its data directory, and saves them as they all were at one moment."""

import contextlib
import gc
import logging
import math
import time
from collections.abc import Callable, Iterator

from kvserver.checkpoint.directory import reading
from kvserver.checkpoint.entries import checked_reader
from kvserver.checkpoint.key_history import KeyHistory
from kvserver.checkpoint.manifest_checks import HASHED_TABLES, MEMBERS, Json
from kvserver.checkpoint.storage import Location
from kvserver.checkpoint.tensor_files import TensorWriter
from kvserver.core.worker.operations import Key
from kvserver.errors import KVStoreError
from kvserver.limits import CHUNK_VALUES
from kvserver.wire.dtypes import dtype_named
from kvserver.wire.keys import Name, Scope
from kvserver.wire.pages import JOB_START, Columns
from kvserver.wire.persistence import SaveDue
from kvstore.ops.inventory import listed
from kvstore.ops.pushpull.arguments import key_arguments
from kvstore.ops.scopes import Scopes
from kvstore.ops.stored.scans import Scan, ScanRefused
from kvstore.state.checkpoint.keys import (
    KeySaver,
    by_scope,
    create_keys,
    load_keys,
    load_row_changes,
    reserve_state,
    saved_listings,
)

logger = logging.getLogger("kvstore")


class TooManyChanges(KVStoreError):
    """They are better written as a snapshot."""


@contextlib.contextmanager
def collector_paused() -> Iterator[None]:
    """Many small keys make millions of objects, and looking for cycles among them doubles the time."""
    gc.disable()
    try:
        yield
    finally:
        gc.enable()


def load(scopes: Scopes, sources: list[tuple[Location, Json]]) -> int:
    """Load each key from the last source that has it whole, with later changes of rows. Count them."""
    last_source: dict[tuple[Scope, Name], float] = {}
    for number, (_, contents) in enumerate(sources[1:], 1):
        last_source |= {_name(entry): math.inf for entry in contents.get("deleted", ())}
        last_source |= {(scope, spec.name): number for scope, spec in saved_listings(contents, ())}
    count = 0
    for number, (folder, contents) in enumerate(sources):
        with reading(folder), checked_reader(folder, contents) as reader:
            if last_source:
                _drop_keys(contents, last_source, number)
            count += len(keys := create_keys(scopes, contents, ()))
            reserve_state(scopes, contents, ())
            load_keys(scopes.engine, keys, contents, reader, lambda *_: None)
            rows = [one for one in contents.get("rows", ()) if last_source.get(_name(one), 0) < number]
            load_row_changes(scopes.engine, rows, reader)
    return count


def _drop_keys(contents: Json, last_source: dict[tuple[Scope, Name], float], number: int) -> None:
    """Leave only the keys for which this source is the last."""
    for entry in contents["keys"]:
        for member in entry.get(MEMBERS, ()):
            if last_source.get((tuple(entry["scope"]), member[0]), 0) != number:
                member[0] = None
    for section in ("keys", HASHED_TABLES):
        entries = contents[section]
        contents[section] = [
            one for one in entries if MEMBERS in one or last_source.get(_name(one), 0) == number
        ]


def save(scopes: Scopes, history: KeyHistory, due: SaveDue, check: Callable[[], None]) -> None:
    """`check` raises if the store no longer wants this save. Its first call lets training go on."""
    engine, began_s, number = scopes.engine, time.monotonic(), history.next_number()
    room_bytes = history.room_for_changes_bytes
    changed = () if due.is_whole else listed(engine, (), nested=True, with_scratch=False, changed=True).keys
    if not (due.is_whole or changed or history.has_changes):
        return
    dense_bytes = sum(
        math.prod(spec.shape) * dtype_named(spec.dtype).itemsize for _, spec in changed if not spec.sparse
    )
    is_whole = due.is_whole or due.is_last or dense_bytes > room_bytes
    listings = listed(engine, (), nested=True, with_scratch=False).keys if is_whole else changed
    keys: list[Key] = []
    for scope, specs in by_scope(listings).items():
        scopes[scope].look_up(key_arguments([spec.name for spec in specs], None, None, 0))
        keys += scopes[scope].keys.values()
    with contextlib.ExitStack() as stack:
        scans = _freeze(scopes, keys, stack, takes_row_changes=not is_whole)
        check()

        def fill(writer: TensorWriter) -> Json:
            def check_size(*_: int) -> None:
                if not is_whole and writer.written_bytes > room_bytes:
                    raise TooManyChanges("the changes are too many for an entry")

            saver = KeySaver(keys, (), writer, check_size)
            read = {
                "keys": saver.ranges,
                MEMBERS: saver.bundles,
                HASHED_TABLES: saver.table,
                "rows": saver.row_changes,
            }
            sections = {
                name: [entry for one in own for entry in read[name](one)] for name, own in scans.items()
            }
            sections["keys"] += sections.pop(MEMBERS)
            check()
            return sections

        if is_whole:
            logger.info(
                "wrote %s in %.1f s", history.write_snapshot(number, fill), time.monotonic() - began_s
            )
        else:
            history.write_changes(number, fill)


def _freeze(
    scopes: Scopes, keys: list[Key], stack: contextlib.ExitStack, *, takes_row_changes: bool
) -> dict[str, list[Scan]]:
    """Open scans of all keys, for each section of a manifest."""

    def opened(group: list[Key], since: int = 0) -> Scan:
        scan = stack.enter_context(contextlib.closing(Scan(scopes.engine, group, Columns.SAVED, since)))
        scan.open()
        return scan

    scans: dict[str, list[Scan]] = {"keys": [], HASHED_TABLES: [], "rows": []}
    dense = [key for key in keys if not key.spec.sparse]
    ranges, small = (
        [key for key in dense if key.size > CHUNK_VALUES],
        [key for key in dense if key.size <= CHUNK_VALUES],
    )
    for table in (key for key in keys if key.spec.sparse):
        with contextlib.suppress(ScanRefused):
            if takes_row_changes:
                scans["rows"].append(opened([table], JOB_START))
                continue
        if table.spec.hashed:
            scans[HASHED_TABLES].append(opened([table]))
        else:
            ranges.append(table)
    scans["keys"] = [opened(ranges)] if ranges else []
    scans[MEMBERS] = [opened(small)] if small else []
    return scans


def _name(entry: Json) -> tuple[Scope, Name]:
    return tuple(entry["scope"]), entry["name"]
