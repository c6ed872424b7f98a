"""`save_checkpoint`. All workers come to rest, and the main one writes everything."""

import contextlib
import functools
from typing import Any

from kvserver.wire.control import Scope
from kvserver.wire.rules import OPTIMIZERS, unpack_rule
from kvstore.checkpoint.contents import Json
from kvstore.checkpoint.coverage import Coverage
from kvstore.checkpoint.directory import Draft
from kvstore.checkpoint.keys import save_keys
from kvstore.checkpoint.manifest import write_manifest
from kvstore.checkpoint.saved_states import StateWriter
from kvstore.checkpoint.storage import Missing, locate
from kvstore.checkpoint.tensor_files import Writer
from kvstore.data.tensors import NUMPY
from kvstore.engine.base import Engine
from kvstore.state.team import Team, together


def save(engine: Engine, scope: Scope, path: Any, extra: Any, keep_last: int, trainable_only: bool) -> None:
    def attempt(team: Team) -> None:
        coverage = Coverage(engine, scope)
        states = StateWriter(team, coverage, trainable_only)
        team.each(lambda: states.collect(extra))
        states.collect_those_of_ranks()
        with contextlib.ExitStack() as cleanup:
            draft = team.lead(lambda: _write(team, coverage, states, path, cleanup))
            # In a step of its own, which a worker that has been dropped meanwhile does not reach.
            team.lead(lambda: draft.commit(keep_last) if draft else None)

    together(engine, scope, "save_checkpoint", attempt)


def _write(
    team: Team, coverage: Coverage, states: StateWriter, path: Any, cleanup: contextlib.ExitStack
) -> Draft:
    directory, keys = locate(path), coverage.keys(coverage.listings())
    draft = Draft(directory)
    cleanup.callback(draft.abandon)
    workers = len(team.engine.worker.roster.members)
    contents: Json = {
        "needs": [],
        "step": team.engine.step,
        "workers": workers,
        "optimizers": _optimizers(coverage),
    }
    try:
        with contextlib.closing(Writer(draft.location)) as writer:
            contents |= states.write(writer, functools.partial(team.progress, f"saving state to {directory}"))
            progress = functools.partial(team.progress, f"saving keys to {directory}")
            parts = save_keys(team.engine, keys, writer, progress)
            contents["keys"] = [
                {
                    "scope": coverage.relative(key.scope),
                    **key.spec._asdict(),
                    "numpy": key.place is NUMPY,
                    "parts": own,
                }
                for key, own in zip(keys, parts, strict=True)
            ]
            contents["files"] = [file._asdict() for file in writer.finish()]
        write_manifest(draft.location, contents)
    except Exception as error:
        draft.abandon()  # Before the others hear of it.
        if isinstance(error, Missing):
            draft.check_not_overtaken()
        raise
    return draft


def _optimizers(coverage: Coverage) -> list[Json]:
    return [
        {
            "scope": coverage.relative(scope),
            "optimizer": rules.optimizer,
            "settings": unpack_rule(rules.default).settings,
            "keys": [[name, unpack_rule(packed).settings] for name, packed in rules.overrides.items()],
        }
        for scope, rules in coverage.rules().items()
        if rules.optimizer in OPTIMIZERS
    ]
