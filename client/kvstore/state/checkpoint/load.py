"""Implements `load_checkpoint`.

The steps that can fail come first. The files are verified. Then the registered state is loaded, and rolled
back if any worker rejects it. Only then do the keys change.
"""

import contextlib
import functools
import logging
from typing import Any

from kvserver.checkpoint.directory import TOP_LEVEL, newest, reading
from kvserver.checkpoint.key_history import has_later_changes
from kvserver.checkpoint.manifest import MANIFEST, check_tensors, read_manifest
from kvserver.checkpoint.manifest_checks import HASHED_TABLES, Json
from kvserver.checkpoint.storage import Location, locate
from kvserver.checkpoint.tensor_files import File, TensorReader
from kvserver.core.names import key_text, ranks_of, spec_text
from kvserver.core.worker.operations import Key
from kvserver.errors import CheckpointError, CheckpointNotFound, Mismatch
from kvserver.wire.dtypes import Array
from kvserver.wire.keys import Listing, Scope
from kvstore.ops.scopes import Scopes
from kvstore.ops.stored.calls import refresh
from kvstore.state.checkpoint.keys import create_keys, load_keys, reserve_state, saved_listings
from kvstore.state.checkpoint.load_states import StateLoader
from kvstore.state.checkpoint.scope_contents import ScopeContents
from kvstore.state.registry import Registry, state_text
from kvstore.state.transfer import StateTransfer
from kvstore.state.worker_group import WorkerGroup, run_on_all_workers

logger = logging.getLogger("kvstore")

_NAMES_SHOWN_MAX = 5
_ATTEMPTS_MAX = 20


def load(scopes: Scopes, registry: Registry, scope: Scope, path: Any, missing_ok: bool, strict: bool) -> Any:
    may_be_missing, attempts = missing_ok, 0

    def attempt(group: WorkerGroup) -> Any:
        nonlocal may_be_missing, attempts
        while True:
            with contextlib.ExitStack() as cleanup:
                loading, attempts = _Loading(group, registry, cleanup, strict), attempts + 1
                group.on_all(loading.covered.wait_for_rounds)
                try:
                    found = group.on_main(functools.partial(loading.open, path, may_be_missing))
                    extra = None
                    if (contents := StateTransfer(group).share_json(found)) is not None:
                        # If the leader is lost from here on, the retry must not report a half-done load as
                        # "no checkpoint".
                        may_be_missing = False
                        extra = loading.load(contents)
                    place, name = group.gather(group.is_main and loading.source())[group.leader]
                    registry.known_saves[place] = [name]
                    return {} if extra is None and missing_ok and contents is not None else extra
                except CheckpointError:
                    if attempts >= _ATTEMPTS_MAX or not StateTransfer(group).share_json(
                        loading.was_replaced()
                    ):
                        raise

    return run_on_all_workers(scopes, scope, "load_checkpoint", attempt)


class _Loading:
    def __init__(
        self, group: WorkerGroup, registry: Registry, cleanup: contextlib.ExitStack, strict: bool
    ) -> None:
        self.covered = ScopeContents(group.scopes, registry, group.scope)
        self._group = group
        self._cleanup = cleanup
        self._strict = strict
        # Only the main worker has these:
        self._directory: Location
        self._reader: TensorReader
        self._checkpoint: Location | None = None
        self._lacking_keys: list[str] = []

    def open(self, path: Any, missing_ok: bool) -> Json | None:
        """On the main worker: check everything, and return the manifest's contents that apply here."""
        self._directory = locate(path)
        try:
            self._checkpoint = checkpoint = newest(self._directory)
        except CheckpointNotFound:
            if missing_ok:
                return None
            raise
        self._cleanup.enter_context(reading(checkpoint))
        contents = read_manifest(checkpoint)
        if has_later_changes(self._directory, contents):
            raise CheckpointError(
                f"{self._directory} belongs to a store that has changed since its last snapshot. "
                f"Stop that store with SIGTERM first, or load the older state from {checkpoint}."
            )
        self._reader = TensorReader(checkpoint, [File(**file) for file in contents.pop("files")])
        self._cleanup.callback(self._reader.close)
        saved = saved_listings(contents, self._group.scope)
        for section in ("keys", HASHED_TABLES, "optimizers"):
            contents[section] = [
                one for one in contents[section] if self.covered.has_keys_of(self._scope(one))
            ]
        self._check_keys(saved)
        progress = functools.partial(self._group.progress, f"checking {self._directory}")
        check_tensors(checkpoint, contents, self._reader.sizes(progress))
        return contents

    def source(self) -> tuple[bytes, str]:
        """On the main worker: the directory's identity, and the name of the save that was found there."""
        return self._directory.identity(), self._checkpoint.name if self._checkpoint else TOP_LEVEL

    def was_replaced(self) -> bool:
        """Whether a save has deleted the checkpoint since it was found."""
        with contextlib.suppress(CheckpointError):
            gone = self._checkpoint is not None and MANIFEST not in self._checkpoint.entries()
            return gone and str(newest(self._directory)) != str(self._checkpoint)
        return False

    def load(self, contents: Json) -> Any:
        """Load the states and then the keys, and return `extra`."""
        group = self._group
        states = StateLoader(group, self.covered, contents, self._read_array)
        group.on_main(lambda: self._compare(states))
        group.on_main(lambda: reserve_state(group.scopes, contents, group.scope))
        group.scopes.is_loading = True
        try:
            extra, residuals = states.load()
        finally:
            group.scopes.is_loading = False
        self._load_keys(contents)
        self.covered.note_skipped(states.unused() if self._strict else set())
        group.on_all(
            lambda: group.scopes.residuals(group.scope).restore(residuals, with_servers=group.is_main)
        )
        if not group.scope:
            group.engine.step = contents["step"]
        return extra

    def _compare(self, states: StateLoader) -> None:
        lacking, unused = (
            states.lacking() + self._lacking_keys,
            sorted(state_text(*one) for one in states.unused()),
        )
        if lacking and self._strict:
            instead = f", and has {_listed(unused)} instead" * bool(unused)
            raise Mismatch(
                f"the checkpoint {self._directory} does not have {_listed(lacking)}{instead}. Nothing was "
                "loaded. Build, wrap and register just what the job that saved it did, in the same order. To "
                "leave the rest as it is, pass strict=False."
            )
        problems = [f"does not have {_listed(lacking)} (left unchanged)"] * bool(lacking)
        problems += [f"has, but no worker has registered, {_listed(unused)}"] * bool(unused)
        if merged := states.merged():
            problems.append(f"is from other ranks, so all workers get rank 0's {_listed(merged)}")
        for problem in problems:
            logger.warning("the checkpoint %s %s", self._directory, problem)

    def _load_keys(self, contents: Json) -> None:
        group, engine = self._group, self._group.engine
        keys: list[Key] = []

        def write() -> None:
            try:
                progress = functools.partial(group.progress, f"loading keys from {self._directory}")
                saved = self.covered.keys(saved_listings(contents, group.scope))
                load_keys(engine, saved, contents, self._reader, progress)
            except CheckpointError as error:
                text = f"{error}. It passed its check a moment ago, so the checkpoint is now partly loaded."
                raise CheckpointError(text) from error

        group.on_all(lambda: keys.extend(create_keys(group.scopes, contents, group.scope)))
        try:
            group.on_main(write)
        finally:
            if engine.worker.error is None:
                refresh(engine, keys)
        for entry in contents["optimizers"]:
            rules = group.scopes[self._scope(entry)].rules
            rules.set_optimizer(entry["optimizer"], entry["settings"])
            for name, settings in entry["keys"]:
                rules.change([name], settings)

    def _check_keys(self, saved: list[Listing]) -> None:
        existing = {(scope, spec.name): spec for scope, spec in self.covered.listings()}
        members = set(self._group.engine.worker.members(self._group.scope))
        for scope, spec in saved:
            if not members.issuperset(ranks_of(scope)):
                raise Mismatch(
                    f"{self._directory} has {key_text(scope, spec.name)}, but not all of those ranks are "
                    "loading it. Nothing was loaded."
                )
            if (known := existing.pop((scope, spec.name), spec)) != spec:
                raise Mismatch(
                    f"{key_text(scope, spec.name)} is {spec_text(known)} in this job, but "
                    f"{spec_text(spec)} in {self._directory}. Nothing was loaded."
                )
        # A key that was not created by `init` holds only the last sum, so the checkpoint need not have it.
        others = self.covered.keys([Listing(scope, spec) for (scope, _), spec in existing.items()])
        self._lacking_keys = [str(key) for key in others if key.initialised]
        if scratch := [
            key_text(scope, spec.name) for scope, spec in saved if not self.covered.has_keys_of(scope)
        ]:
            logger.warning(
                "the checkpoint %s has %s, which this job keeps as scratch", self._directory, _listed(scratch)
            )

    def _read_array(self, listed: Json, with_progress: bool) -> Array:
        """Read one array. Pass `with_progress` only while the other workers wait in a phase of this load."""
        progress = functools.partial(self._group.progress, f"loading state from {self._directory}")
        return self._reader.array(listed, progress if with_progress else None)

    def _scope(self, entry: Json) -> Scope:
        return self.covered.absolute(entry["scope"])


def _listed(names: list[str]) -> str:
    more = len(names) - _NAMES_SHOWN_MAX
    return ", ".join(names[:_NAMES_SHOWN_MAX]) + f" and {more:,} more" * (more > 0)
