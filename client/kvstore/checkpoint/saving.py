"""`save_checkpoint`. All workers come to rest, and the main one copies everything to its disk."""

import functools
from typing import Any

from kvserver.wire.control import Scope
from kvserver.wire.rules import OPTIMIZERS, unpack_rule
from kvstore.checkpoint.coverage import Coverage
from kvstore.checkpoint.directory import Json, checked_path, replacing
from kvstore.checkpoint.keys import Progress, save_keys
from kvstore.checkpoint.tensor_files import FILE_BYTES, Writer
from kvstore.data.tensors import NUMPY
from kvstore.engine.base import Engine
from kvstore.state.registry import brief_state, state_text
from kvstore.state.team import Team, together
from kvstore.state.trees import Tree, dtype_name, raw_bytes


def save(engine: Engine, scope: Scope, path: Any, extra: Any) -> None:
    together(engine, scope, "save_checkpoint", lambda team: _save(team, path, extra))


def _save(team: Team, path: Any, extra: Any) -> None:
    coverage = Coverage(team.engine, team.scope)

    def collect() -> list[tuple[Json, Tree]]:
        # Every worker asks, since a `state_dict` may finish transfers, or need the others.
        trees = [
            (
                {"scope": coverage.relative(scope), "name": name},
                Tree(obj.state_dict() if team.is_main else brief_state(obj), state_text(scope, name)),
            )
            for (scope, name), obj in coverage.states().items()
        ]
        trees.append(({}, Tree(extra, "extra")))
        coverage.settle()
        return trees

    def write() -> None:
        directory = checked_path(path)
        keys = coverage.keys(coverage.listings())
        with replacing(directory) as (writer, contents):
            progress = functools.partial(team.progress, f"saving state to {directory}")
            *contents["states"], contents["extra"] = _save_trees(trees, writer, progress)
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
            contents["optimizers"] = _optimizers(coverage)
            contents["step"] = team.engine.step

    trees = team.each(collect)
    team.lead(write)


def _save_trees(trees: list[tuple[Json, Tree]], writer: Writer, progress: Progress) -> list[Json]:
    total_bytes = sum(array.nbytes for _, tree in trees for array in tree.arrays)
    entries = []
    for number, (label, tree) in enumerate(trees):
        arrays = []
        for place, array in enumerate(tree.arrays):
            data, parts = raw_bytes(array), []
            for start in range(0, data.size, FILE_BYTES):
                name = f"state.{number}.{place}.{start}"
                parts.append(writer.add(name, dtype_name(array), data[start : start + FILE_BYTES]))
                progress(writer.written_bytes, total_bytes)
            arrays.append({"bytes": data.size, "parts": parts})
        entries.append({**label, "value": tree.json, "arrays": arrays})
    return entries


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
