"""Loads a store's published models from its data directory, and writes each new version before it counts."""

import contextlib
import logging
from concurrent.futures import Future, ThreadPoolExecutor

from kvserver.checkpoint.entries import checked_reader
from kvserver.checkpoint.manifest_checks import Json
from kvserver.checkpoint.model_history import EntryKind, ModelEntry, ModelHistory, ModelName
from kvserver.checkpoint.storage import Location
from kvserver.errors import KVStoreError, Mismatch, UnknownKey
from kvserver.wire.persistence import DeletedModel, PublishDue
from kvstore.connection.engine import Engine
from kvstore.ops.inventory import listed
from kvstore.state.published.versions import PublishedCopy, read_draft

logger = logging.getLogger("kvstore")

# The second is for a name that has passed from a published model to a key.
_DELETED = (UnknownKey, Mismatch)


class ModelWriter:
    def __init__(self, engine: Engine, directory: Location) -> None:
        self.history = ModelHistory(directory)
        self._engine = engine
        self._background = ThreadPoolExecutor(1, "kvstore-models")
        self._rewriting: Future[None] | None = None

    def adopt(self, snapshot: Location, contents: Json) -> None:
        """Copy the models out of a snapshot of version 0.1, which held them itself."""
        models = [
            one for one in contents["published"] if (tuple(one["scope"]), one["name"]) not in self.history
        ]
        if models:
            with checked_reader(snapshot, contents) as reader:
                for one in models:
                    data = reader.array(one["arrays"][0])
                    self.history.write(
                        (tuple(one["scope"]), one["name"]), one["version"], EntryKind.WHOLE, data
                    )

    def load(self) -> tuple[int, list[DeletedModel]]:
        """Return how many there are, and those that have been deleted."""
        count, deleted = 0, []
        for model, newest in self.history.names():
            # A key may have taken the name of a first version that was written, but never took effect.
            if newest.kind is EntryKind.DELETED or listed(self._engine, model[0], model[1]).keys:
                deleted.append(DeletedModel(*model, newest.version))
                self.finish(self.history.write(model, newest.version, EntryKind.DELETED))
            else:
                PublishedCopy(self._engine, *model).restore(self.history.read(newest), newest.version)
                count += 1
        return count, deleted

    def rewrite(self) -> None:
        """Make the directory agree with a store that has gone on without it."""
        present = {
            (one.scope, one.name) for one in listed(self._engine, (), nested=True, changed=True).models
        }
        for model in present:
            if entry := self._write_newest(model):
                self.history.remove_after(model, entry.version)
                self.history.remove(entry._replace(kind=EntryKind.DELETED))  # If any, it never took effect.
        for model, newest in self.history.names():
            if model not in present:
                self.finish(self.history.write(model, newest.version, EntryKind.DELETED))

    def write_version(self, due: PublishDue) -> ModelEntry:
        model, number = (due.scope, due.layout.spec.name), due.version.number
        self.history.remove_after(model, number - 1)
        data = read_draft(self._engine, due.layout, due.version, is_patch=due.is_patch)
        return self.history.write(model, number, EntryKind.PATCH if due.is_patch else EntryKind.WHOLE, data)

    def write_deletion(self, deleted: DeletedModel) -> ModelEntry:
        self.history.remove_after(model := (deleted.scope, deleted.name), deleted.version)
        return self.history.write(model, deleted.version, EntryKind.DELETED)

    def finish(self, entry: ModelEntry) -> None:
        """Call it once an entry has taken effect."""
        self.history.remove_outdated(entry)

    def replace_patches_if_due(self, entry: ModelEntry, due: PublishDue) -> None:
        """That happens in the background, so no publish waits for it."""
        is_idle = self._rewriting is None or self._rewriting.done()
        if is_idle and self.history.needs_whole_version(entry.digest, due.layout.spec.shape[0]):
            self._rewriting = self._background.submit(
                self._replace_patches, (due.scope, due.layout.spec.name)
            )

    def _replace_patches(self, model: ModelName) -> None:
        try:
            self._write_newest(model)
        except KVStoreError as error:
            logger.warning("the patches of published model %r stay on the disk: %s", model[1], error)

    def _write_newest(self, model: ModelName) -> ModelEntry | None:
        with (
            contextlib.suppress(*_DELETED),
            PublishedCopy(self._engine, *model).fetched(None, None) as newest,
        ):
            self.finish(entry := self.history.write(model, newest[0], EntryKind.WHOLE, newest[1]))
            return entry
        return None
