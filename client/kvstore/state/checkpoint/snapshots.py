"""Loads and writes a persistent store's snapshots, as one of its clients. Each is a checkpoint."""

import contextlib
import functools
import gc
import logging
import time
from collections.abc import Iterator

from kvserver.checkpoint.directory import TOP_LEVEL, PendingSave, newest, reading
from kvserver.checkpoint.manifest import check_tensors, read_manifest
from kvserver.checkpoint.manifest_checks import Json
from kvserver.checkpoint.storage import Location, locate
from kvserver.checkpoint.tensor_files import FILE_BYTES, File, TensorReader, TensorWriter
from kvserver.core.worker.operations import Key
from kvserver.deadline import Deadline
from kvserver.errors import CheckpointError, CheckpointNotFound, KVStoreError, Mismatch, Timeout, UnknownKey
from kvserver.limits import SHUTDOWN_GRACE_S
from kvserver.wire.control import AwaitSnapshot
from kvserver.wire.keys import Listing, ModelListing
from kvstore.ops.inventory import listed
from kvstore.ops.pushpull.arguments import key_arguments
from kvstore.ops.scopes import Scopes
from kvstore.state.checkpoint.keys import by_scope, create_keys, load_keys, reserve_state, save_keys
from kvstore.state.published.versions import PublishedCopy

logger = logging.getLogger("kvstore")

# The one before the newest is there for when the disk has damaged that.
_KEEP_LAST = 2
# The second is for a name that has passed from a key to a published model, or the other way.
_DELETED = (UnknownKey, Mismatch)
_NO_STATE = {
    "step": 0,
    "workers": 1,
    "optimizers": [],
    "states": [],
    "ranks": [],
    "extra": {"value": None, "arrays": []},
}


def keep_snapshots(scopes: Scopes, path: str) -> None:
    """Load the newest snapshot, and then write one whenever the coordinator asks, up to the final one."""
    engine = scopes.engine
    try:
        directory = locate(path)
        _claim(directory)
        # A store that has outlived its last coordinator has newer values than any snapshot.
        loads = engine.worker.start is not None and engine.worker.start.loads
        known = _load(scopes, directory) if loads else [TOP_LEVEL, *directory.entries()]
        failed = final = False
        while not final:
            with engine.core() as worker:
                call = worker.request(
                    "the next snapshot", functools.partial(AwaitSnapshot, last_failed=failed)
                )
            engine.poll(call, None)
            final, failed = call.answer[0].final, False
            try:
                _save(scopes, directory, known)
            except KVStoreError as error:
                if final or engine.worker.error is not None:
                    raise
                failed = True
                logger.error("a snapshot failed, and the one before it stays: %s", error)
    except KVStoreError as error:
        engine.fail(error)
        raise


def _claim(directory: Location) -> None:
    directory.make_directory()
    # The snapshots of a server that has just been killed take a moment to end.
    with contextlib.suppress(Timeout):
        Deadline(SHUTDOWN_GRACE_S).poll(lambda: directory.try_lock() or None, lambda: str(directory))
        return
    raise CheckpointError(f"another store is using {directory}. Give each a --data-dir of its own.")


@contextlib.contextmanager
def _collector_paused() -> Iterator[None]:
    """Many small keys make millions of objects, and looking for cycles among them doubles the time."""
    gc.disable()
    try:
        yield
    finally:
        gc.enable()


@_collector_paused()
def _load(scopes: Scopes, directory: Location) -> list[str]:
    """Return the saves that this store knows of."""
    try:
        snapshot = newest(directory)
    except CheckpointNotFound:
        _save(scopes, directory, known := [TOP_LEVEL])  # If the directory cannot be written, say so now.
        return known
    contents = read_manifest(snapshot)
    if "published" not in contents:
        raise CheckpointError(
            f"{directory} holds a job's checkpoint, which snapshots would replace. Give --data-dir a "
            "directory of its own."
        )
    files = [File(**file) for file in contents["files"]]
    with reading(snapshot), contextlib.closing(TensorReader(snapshot, files)) as reader:
        check_tensors(snapshot, contents, reader.sizes())
        keys = create_keys(scopes, contents, ())
        reserve_state(scopes, contents, ())
        load_keys(scopes.engine, keys, contents, reader, lambda *_: None)
        for entry in contents["published"]:
            copy = PublishedCopy(scopes.engine, tuple(entry["scope"]), entry["name"])
            copy.restore(reader.array(entry["arrays"][0]), entry["version"])
    scopes.forget_all()
    logger.info("loaded %s: %d keys, %d published models", snapshot, len(keys), len(contents["published"]))
    return [snapshot.name]


@_collector_paused()
def _save(scopes: Scopes, directory: Location, known: list[str]) -> None:
    """`known` is updated. Where there are no locks, it keeps a second store from replacing our snapshots."""
    engine, began_s, draft = scopes.engine, time.monotonic(), PendingSave(directory, known, is_snapshot=True)
    try:
        found = listed(engine, (), nested=True, with_scratch=False)
        with contextlib.closing(TensorWriter(draft.location)) as writer:
            contents = save_keys(engine, _look_up(scopes, found.keys), (), writer, lambda *_: None)
            models = contents["published"] = []
            for number, model in enumerate(found.models):
                with contextlib.suppress(*_DELETED):
                    models.append(_save_model(scopes, model, f"published.{number}", writer))
            contents["files"] = [file._asdict() for file in writer.finish()]
        draft.write_manifest(_NO_STATE | contents)
        known.append(draft.name)
        draft.commit(_KEEP_LAST)
        known[:] = [draft.name]
    finally:
        draft.abandon()
        with contextlib.suppress(KVStoreError):
            scopes.forget_all()
    seconds = time.monotonic() - began_s
    logger.info("wrote %s: %s bytes in %.1f s", draft.location, f"{writer.written_bytes:,}", seconds)


def _look_up(scopes: Scopes, listings: tuple[Listing, ...]) -> list[Key]:
    """The keys among these that have not been deleted meanwhile."""
    keys: list[Key] = []
    for scope, specs in by_scope(listings).items():
        try:
            scopes[scope].look_up(key_arguments([spec.name for spec in specs], None, None, 0))
        except _DELETED:
            for spec in specs:
                with contextlib.suppress(*_DELETED):
                    scopes[scope].key(spec.name)
        keys += scopes[scope].keys.values()
    return keys


def _save_model(scopes: Scopes, model: ModelListing, name: str, writer: TensorWriter) -> Json:
    with PublishedCopy(scopes.engine, model.scope, model.name).fetched(None, None) as (version, data):
        starts = range(0, data.size, FILE_BYTES)
        parts = [writer.add(f"{name}.{start}", "uint8", data[start : start + FILE_BYTES]) for start in starts]
    arrays = [{"bytes": data.size, "parts": parts}]
    return {"scope": list(model.scope), "name": model.name, "version": version, "arrays": arrays}
