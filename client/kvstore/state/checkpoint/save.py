"""Implements `save_checkpoint`. All workers finish their rounds, then the main worker writes everything."""

import contextlib
import functools
import sys
import traceback
from collections.abc import Callable
from typing import Any

from kvserver.checkpoint.directory import PendingSave
from kvserver.checkpoint.manifest_checks import Json
from kvserver.checkpoint.storage import FileMissing, locate
from kvserver.checkpoint.tensor_files import TensorWriter
from kvserver.core.names import ranks_of
from kvserver.errors import KVStoreError
from kvserver.wire.keys import Scope
from kvserver.wire.update_rules import OPTIMIZERS, unpack_rule
from kvstore.ops.scopes import Scopes
from kvstore.state.checkpoint.keys import save_keys
from kvstore.state.checkpoint.save_states import StateWriter
from kvstore.state.checkpoint.scope_contents import ScopeContents
from kvstore.state.registry import Registry
from kvstore.state.worker_group import WorkerGroup, run_on_all_workers


def save(
    scopes: Scopes,
    registry: Registry,
    scope: Scope,
    path: Any,
    extra: Any,
    keep_last: int,
    trainable_only: bool,
) -> None:
    def attempt(group: WorkerGroup) -> None:
        covered = ScopeContents(scopes, registry, scope)
        with contextlib.ExitStack() as cleanup:
            states = cleanup.enter_context(contextlib.closing(StateWriter(group, covered, trainable_only)))
            group.on_all(lambda: states.collect(extra))
            states.gather_per_rank_states()
            optimizers = _optimizers_of_others(group, covered)
            draft = group.on_main(lambda: _write(group, covered, states, optimizers, begin(cleanup)))
            # If the main worker is lost just after its commit, the next must not take that for another job's.
            place, name = group.gather(draft and (draft.directory.identity(), draft.name))[group.leader]
            registry.known_saves.setdefault(place, []).append(name)
            # Commit in a separate phase, so that a main worker that was dropped while writing never commits.
            group.on_main(lambda: draft.commit(keep_last) if draft else None)
            registry.known_saves[place] = [name]

    def begin(cleanup: contextlib.ExitStack) -> PendingSave:
        directory = locate(path)
        draft = PendingSave(directory, registry.known_saves.get(directory.identity(), ()))
        cleanup.callback(draft.abandon)
        return draft

    scripts_own = sys.exc_info()[1]
    try:
        run_on_all_workers(scopes, scope, "save_checkpoint", attempt)
    except KVStoreError as error:
        # Its frames hold views of the model, which to `step()` would look like a stored `state_dict()`.
        cause: BaseException | None = error
        while cause is not None and cause is not scripts_own:
            traceback.clear_frames(cause.__traceback__)
            cause = cause.__context__
        raise


def _write(
    group: WorkerGroup,
    covered: ScopeContents,
    states: StateWriter,
    optimizers: list[Json],
    draft: PendingSave,
) -> PendingSave:
    directory, keys = draft.directory, covered.keys(covered.listings())
    workers = group.size
    contents: Json = {
        "step": group.engine.step,
        "workers": workers,
        "optimizers": _optimizers(covered, lambda scope: group.engine.worker.rank_in(scope) >= 0)
        + optimizers,
    }
    try:
        with contextlib.closing(TensorWriter(draft.location)) as writer:
            contents |= states.write(
                writer, functools.partial(group.progress, f"saving state to {directory}")
            )
            progress = functools.partial(group.progress, f"saving keys to {directory}")
            contents |= save_keys(group.engine, keys, group.scope, writer, progress)
            contents["files"] = [file._asdict() for file in writer.finish()]
        draft.write_manifest(contents)
    except Exception as error:
        draft.abandon()  # Clean up before the other workers get the error.
        if isinstance(error, FileMissing):
            draft.check_not_overtaken()
        raise
    return draft


def _optimizers_of_others(group: WorkerGroup, covered: ScopeContents) -> list[Json]:
    """Those of the nested scopes that the main worker takes no part in. Each one's first rank sends it."""
    worker = group.engine.worker
    own = _optimizers(covered, lambda scope: bool(ranks_of(scope)) and worker.rank_in(scope) == 0)
    return [one for theirs in group.gather([] if group.is_main else own).values() for one in theirs]


def _optimizers(covered: ScopeContents, is_wanted: Callable[[Scope], bool]) -> list[Json]:
    return [
        {
            "scope": covered.relative(scope),
            "optimizer": rules.optimizer,
            "settings": unpack_rule(rules.default).settings,
            "keys": [[name, unpack_rule(packed).settings] for name, packed in rules.overrides.items()],
        }
        for scope, rules in covered.rules().items()
        if rules.optimizer in OPTIMIZERS and is_wanted(scope)
    ]
