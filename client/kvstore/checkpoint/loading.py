"""`load_checkpoint`. What can fail comes first: the files are checked, then registered state is loaded and
put back if any worker refuses it, and only then do the keys change."""

import contextlib
import copy
import functools
import logging
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np

from kvserver.core.names import key_text, spec_text
from kvserver.errors import KVStoreError, Mismatch
from kvserver.wire.control import Listing, Scope, Spec
from kvserver.wire.dtypes import Array
from kvstore.checkpoint.coverage import Coverage, by_scope
from kvstore.checkpoint.directory import Json, check_tensors, checked_path, read_manifest
from kvstore.checkpoint.keys import load_keys
from kvstore.checkpoint.tensor_files import File, Reader
from kvstore.data.tensors import NUMPY
from kvstore.engine.base import Engine
from kvstore.errors import CheckpointError, CheckpointNotFound
from kvstore.keys.keyspace import Keyspace
from kvstore.keys.parts import refresh
from kvstore.state.courier import Courier
from kvstore.state.registry import Place, Stateful, load_state, state_text
from kvstore.state.team import Team, together
from kvstore.state.trees import Tree, decode

logger = logging.getLogger("kvstore")

_NAMES_SHOWN_MAX = 5


def load(engine: Engine, scope: Scope, path: Any, missing_ok: bool) -> Any:
    def attempt(team: Team) -> Any:
        nonlocal missing_ok
        with contextlib.ExitStack() as cleanup:
            loading = _Loading(team, cleanup)
            team.each(loading.coverage.settle)
            found = team.lead(lambda: loading.open(checked_path(path), missing_ok))
            contents = Courier(team).share_json(found)
            if contents is None:
                return None
            # If the leader is lost from here on, the next must not pass over a half-loaded checkpoint.
            missing_ok = False
            extra = loading.load_states(contents)
            loading.load_keys(contents)
            # What compression still owed belongs to the steps that have just been undone.
            loading.coverage.drop_residuals()
            if not scope:
                engine.step = contents.get("step", 0)
            return extra

    return together(engine, scope, "load_checkpoint", attempt)


class _Loading:
    # Only the main worker has these.
    _directory: Path
    _reader: Reader

    def __init__(self, team: Team, cleanup: contextlib.ExitStack) -> None:
        self.coverage = Coverage(team.engine, team.scope)
        self._team = team
        self._cleanup = cleanup

    def open(self, directory: Path, missing_ok: bool) -> Json | None:
        """On the main worker: check everything, and return the manifest's contents that apply here."""
        try:
            contents = read_manifest(directory)
        except CheckpointNotFound:
            if missing_ok:
                return None
            raise
        self._directory = directory
        self._reader = Reader(directory, [File(**file) for file in contents.pop("files")])
        self._cleanup.callback(self._reader.close)
        saved = [self._listing(entry) for entry in contents["keys"]]
        for section in ("keys", "optimizers"):
            contents[section] = [
                one for one in contents[section] if self.coverage.has_keys_of(self._scope(one))
            ]
        self._check_keys(saved)
        sizes: dict[tuple[int, str], int] = {}
        for number in range(len(self._reader.files)):
            sizes |= {(number, name): data.size for name, data in self._reader.tensors(number).items()}
            self._team.progress(f"checking {directory}", number + 1, len(self._reader.files))
        check_tensors(directory, contents, sizes)
        return contents

    def load_states(self, contents: Json) -> Any:
        """Returns `extra`."""
        team, mine = self._team, self.coverage.states()
        saved = {(self._scope(entry), entry["name"]): entry for entry in contents["states"]}
        wanted = {place: None for places in team.gather(list(mine)).values() for place in places}
        if team.is_main:
            lacking = (state_text(*place) for place in wanted if place not in saved)
            self._warn("does not have, so it leaves as it is,", lacking)
            unused = (state_text(*place) for place in saved if place not in wanted)
            self._warn("has, but no worker has registered,", unused)
        entries = {place: entry for place, entry in saved.items() if place in wanted}

        everything = [*entries.values(), contents["extra"]]
        arrays = team.each(
            lambda: [[np.empty(one["bytes"], np.uint8) for one in entry["arrays"]] for entry in everything]
        )
        team.lead(lambda: self._read_arrays(everything, arrays))
        Courier(team).share([array for own in arrays for array in own])
        *values, extra = team.each(
            lambda: [decode(entry["value"], own) for entry, own in zip(everything, arrays, strict=True)]
        )
        states = dict(zip(entries, values, strict=True))
        self._replace({place: obj for place, obj in mine.items() if place in states}, states)
        return extra

    def load_keys(self, contents: Json) -> None:
        team, engine = self._team, self._team.engine
        listings = [self._listing(entry) for entry in contents["keys"]]

        def create() -> None:
            for scope, specs in by_scope(listings).items():
                Keyspace(engine, scope).create(specs, dict.fromkeys(spec.name for spec in specs))

        def write() -> None:
            parts = {key: entry["parts"] for key, entry in zip(keys, contents["keys"], strict=True)}
            try:
                progress = functools.partial(team.progress, f"loading keys from {self._directory}")
                load_keys(engine, parts, self._reader, progress)
            except CheckpointError as error:
                text = f"{error}. It passed its check a moment ago, so the checkpoint is now partly loaded."
                raise CheckpointError(text) from error

        team.each(create)
        keys = self.coverage.keys(listings)
        for key, entry in zip(keys, contents["keys"], strict=True):
            if key.place is None and entry["numpy"]:
                key.place = NUMPY
        try:
            team.lead(write)
        finally:
            if engine.worker.error is None:
                refresh(engine, keys)
        for entry in contents["optimizers"]:
            rules = Keyspace(engine, self._scope(entry)).rules
            rules.set_optimizer(entry["optimizer"], entry["settings"])
            for name, settings in entry["keys"]:
                rules.change([name], settings)

    def _check_keys(self, saved: list[Listing]) -> None:
        existing = {(scope, spec.name): spec for scope, spec in self.coverage.listings()}
        for scope, spec in saved:
            if (known := existing.pop((scope, spec.name), spec)) != spec:
                raise Mismatch(
                    f"{key_text(scope, spec.name)} is {spec_text(known)} in this job, but "
                    f"{spec_text(spec)} in {self._directory}. Nothing was loaded."
                )
        self._warn("does not have, so it leaves as it is,", (key_text(*place) for place in existing))
        scratch = (
            key_text(scope, spec.name) for scope, spec in saved if not self.coverage.has_keys_of(scope)
        )
        self._warn("has, but this job keeps as scratch,", scratch)

    def _read_arrays(self, entries: list[Json], arrays: list[list[Array]]) -> None:
        done_bytes, total_bytes = 0, sum(array.size for own in arrays for array in own)
        for entry, own in zip(entries, arrays, strict=True):
            for listed, rest in zip(entry["arrays"], own, strict=True):
                for file, name in listed["parts"]:
                    data = self._reader.tensors(file)[name]
                    rest[: data.size] = data
                    rest, done_bytes = rest[data.size :], done_bytes + data.size
                    self._team.progress(f"loading state from {self._directory}", done_bytes, total_bytes)

    def _replace(self, objects: dict[Place, Stateful], states: dict[Place, Any]) -> None:
        """Load all states on all workers, or none."""
        before = self._team.each(lambda: {place: _copy(obj.state_dict()) for place, obj in objects.items()})

        def apply(states: dict[Place, Any]) -> None:
            for place, obj in objects.items():
                load_state(place, obj, states[place])
            self.coverage.settle()

        try:
            self._team.each(lambda: apply(states))
        except KVStoreError as error:
            self._team.engine.worker.check()
            try:
                self._team.each(lambda: apply(before))
            except Mismatch as second:
                raise Mismatch(
                    f"{error}\nThe earlier state could not be put back either: {second}"
                ) from error
            raise

    def _scope(self, entry: Json) -> Scope:
        return self.coverage.absolute(entry["scope"])

    def _listing(self, entry: Json) -> Listing:
        spec = Spec(entry["name"], entry["dtype"], tuple(entry["shape"]), entry["sparse"])
        return Listing(self._scope(entry), spec)

    def _warn(self, relation: str, names: Iterable[str]) -> None:
        if listed := list(names):
            more = f" and {len(listed) - _NAMES_SHOWN_MAX:,} more" if len(listed) > _NAMES_SHOWN_MAX else ""
            shown = ", ".join(listed[:_NAMES_SHOWN_MAX])
            logger.warning("the checkpoint %s %s %s%s", self._directory, relation, shown, more)


def _copy(state: Any) -> Any:
    """On the host, since a GPU may have no room for it."""
    try:
        return Tree(state, "").copy()
    except Mismatch:
        # It need not be fit to save before it is loaded, as a lazy module's is not.
        return copy.deepcopy(state)
