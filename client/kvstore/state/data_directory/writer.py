"""The writer's two loops: one writes each publish and delete before it takes effect, and one saves the keys.

It is a client of the store, so no round waits for a write, and only server 0's host needs the directory.
"""

import contextlib
import functools
import logging
import threading
import time
from collections.abc import Callable
from typing import Any

from kvserver.checkpoint.key_history import KeyHistory
from kvserver.checkpoint.model_history import ModelEntry
from kvserver.checkpoint.storage import Location, is_out_of_room, locate
from kvserver.deadline import Deadline
from kvserver.errors import CheckpointError, KVStoreError, Timeout
from kvserver.limits import SHUTDOWN_GRACE_S
from kvserver.wire import persistence
from kvserver.wire.control import Fail
from kvserver.wire.persistence import DeleteDue, PublishDue, SaveDue, WriterRequest
from kvstore.ops.scopes import Scopes
from kvstore.state.data_directory import keys
from kvstore.state.data_directory.models import ModelWriter

logger = logging.getLogger("kvstore")


def serve_directory(scopes: Scopes, path: str) -> None:
    """Return once the store's last snapshot is written. An error is reported to the coordinator."""
    try:
        DirectoryWriter(scopes, _claim(locate(path))).run()
    except Exception as error:
        scopes.engine.fail(Fail.of(error).error())
        raise


def _claim(directory: Location) -> Location:
    directory.make_directory()
    # The writer of a server that has just been killed takes a moment to end.
    with contextlib.suppress(Timeout):
        return Deadline(SHUTDOWN_GRACE_S).poll(
            lambda: directory if directory.try_lock() else None, directory.__str__
        )
    raise CheckpointError(f"another store is using {directory}. Give each a --data-dir of its own.")


class DirectoryWriter:
    def __init__(self, scopes: Scopes, directory: Location) -> None:
        self._scopes, self._engine, self._directory = scopes, scopes.engine, directory
        with keys.collector_paused():
            self._keys = KeyHistory(directory)
        self._models = ModelWriter(self._engine, directory)
        self._needs_snapshot = False
        self._removals: list[Callable[[], None]] = []

    def run(self) -> None:
        self._open()
        threading.Thread(target=self._write_changes, name="kvstore-changes", daemon=True).start()
        while not self._save(self._await(persistence.AwaitSave)):
            pass

    @keys.collector_paused()
    def _open(self) -> None:
        task, sources, self._keys.sources = self._ask(persistence.OpenDirectory), self._keys.sources, []
        deleted: list[persistence.DeletedModel] = []
        if task.loads and sources:
            count = keys.load(self._scopes, sources)
            self._scopes.forget_all()
            self._models.adopt(*sources[0])
            models, deleted = self._models.load()
            logger.info("loaded %s: %d keys, %d published models", sources[0][0], count, models)
        elif task.loads and (self._keys.has_changes or self._models.history):
            raise CheckpointError(f"{self._directory} has lost its snapshots, which are folders named save-*")
        elif task.loads:
            self._keys.write_snapshot(self._keys.next_number(), lambda _: {})
        elif task.rewrites:
            self._models.rewrite()
        age_s = time.time() - sources[-1][1].get("written_at", time.time()) if sources else 0.0
        self._ask(persistence.DirectoryReady, max(age_s, 0.0), tuple(deleted))

    @keys.collector_paused()
    def _save(self, due: SaveDue) -> bool:
        """Return whether that was the last."""
        problem, may_retry, check = "", False, functools.partial(self._ask, persistence.CheckSave)
        try:
            keys.save(
                self._scopes, self._keys, due._replace(is_whole=due.is_whole or self._needs_snapshot), check
            )
            self._needs_snapshot = False
        except KVStoreError as error:
            self._needs_snapshot |= isinstance(error, keys.TooManyChanges)
            problem, may_retry = (
                f"cannot save its keys: {error}",
                not isinstance(error, CheckpointError) or self._make_room(error),
            )
        self._scopes.forget_all()
        self._ask(persistence.SaveWritten, Fail.of(KVStoreError(problem)).text, may_retry)
        return due.is_last and not problem

    def _write_changes(self) -> None:
        try:
            while True:
                self._change(self._await(persistence.AwaitChange))
        except Exception as error:
            self._engine.fail(Fail.of(error).error())

    def _change(self, due: PublishDue | DeleteDue) -> None:
        entries, problem = [], ""
        try:
            entries = self._write_change(due)
        except KVStoreError as error:
            problem = Fail.of(KVStoreError(f"cannot write to its disk: {error}")).text
            with contextlib.suppress(CheckpointError):  # If it can, before anybody hears of the refusal.
                self._remove_unused()
        try:
            self._ask(persistence.ChangeWritten, problem)
        except KVStoreError:
            if self._engine.worker.error is not None:
                raise
            with contextlib.suppress(CheckpointError):
                self._remove_unused()
            return
        self._removals.clear()
        with contextlib.suppress(CheckpointError):  # The next change of that model tries again.
            for entry in entries:
                self._models.finish(entry)
        if isinstance(due, PublishDue):
            self._models.replace_patches_if_due(entries[0], due)

    def _write_change(self, due: PublishDue | DeleteDue, may_make_room: bool = True) -> list[ModelEntry]:
        self._remove_unused()
        try:
            if isinstance(due, PublishDue):
                return [self._removable(self._models.write_version(due))]
            entries = [self._removable(self._models.write_deletion(model)) for model in due.models]
            if due.keys:
                number, deleted = (
                    self._keys.next_number(),
                    [{"scope": due.scope, "name": name} for name in due.keys],
                )
                self._keys.write_changes(number, lambda _: {"deleted": deleted})
                self._removals.append(functools.partial(self._keys.remove_changes, number))
            return entries
        except CheckpointError as error:
            if not (may_make_room and self._make_room(error)):
                raise
        return self._write_change(due, may_make_room=False)

    def _removable(self, entry: ModelEntry) -> ModelEntry:
        self._removals.append(functools.partial(self._models.history.remove, entry))
        return entry

    def _remove_unused(self) -> None:
        """Remove the entries of a change that has not taken effect. No later one may be written on top."""
        while self._removals:
            self._removals[-1]()
            self._removals.pop()

    def _make_room(self, error: CheckpointError) -> bool:
        with contextlib.suppress(CheckpointError):
            if is_out_of_room(error) and self._keys.make_room():
                logger.warning("%s is full, so it no longer has a spare snapshot", self._directory)
                return True
        return False

    def _ask(self, kind: Callable[..., WriterRequest], *fields: Any) -> Any:
        return self._engine.request("the coordinator", lambda id: kind(id, *fields))

    def _await(self, kind: Callable[[int], WriterRequest]) -> Any:
        with self._engine.core() as worker:
            call = worker.request("work to do", kind)
        self._engine.poll(call, None)
        if not call.answer:
            raise KVStoreError("the store has stopped")
        return call.answer[0]
