"""Saves and loads what compression has left unsent, on each worker and on the servers.

It is written as one more state of each rank. The main worker's has the servers' part too.
"""

from typing import Any

import numpy as np

from kvserver.core.client.operations import Key
from kvserver.core.error_feedback import Residual
from kvserver.wire.compression import checked_compression
from kvserver.wire.data import Want
from kvserver.wire.dtypes import Array
from kvserver.wire.keys import MemoryNeeds, Scope, Spec
from kvserver.wire.payloads import RESIDUAL, StoredState
from kvstore.ops.scope_settings import ScopeSettings
from kvstore.ops.stored_state import PART_VALUES, Span, begin_read, begin_write, settle
from kvstore.state.worker_group import WorkerGroup

RESIDUALS = "kvstore's compression residuals"


class SavedResiduals:
    """Those of a scope and its nested scopes. Scratch ones count too: they hold a model's gradients."""

    def __init__(self, group: WorkerGroup) -> None:
        self._group = group
        self._worker = group.engine.worker

    def collect(self) -> dict[str, Any] | None:
        """This worker's state, or None if it has compressed nothing."""
        group = self._group
        settle(group.engine, [key for rules in self._rules() for key in rules.residuals.export()])
        kept = {key: one for rules in self._rules() for key, one in rules.residuals.export().items()}
        on_servers = self._read(list(kept)) if group.is_main else {}
        keys = [
            {
                "scope": key.scope[len(group.scope) :],
                "spec": tuple(key.spec),
                "compression": residual.compression.as_dict(),
                "fresh": residual.fresh,
                "own": residual.values,
                "servers": on_servers.get(key),
            }
            for key, residual in kept.items()
        ]
        state = {"rank": self._worker.rank, "workers": len(self._worker.roster.members), "keys": keys}
        return state if keys else None

    def restore(self, state: dict[str, Any] | None) -> None:
        """Replace all residuals by those of a loaded state. All workers call it, once the keys are loaded.

        A worker that got another's state, since the ranks have changed, starts from zero.
        """
        group, worker = self._group, self._worker
        for rules in self._rules():
            rules.residuals.drop()
        if state is None:
            return
        same_ranks = (state["rank"], state["workers"]) == (worker.rank, len(worker.roster.members))
        by_scope: dict[Scope, dict[Spec, dict[str, Any]]] = {}
        for entry in state["keys"]:
            by_scope.setdefault((*group.scope, *entry["scope"]), {})[Spec(*entry["spec"])] = entry
        for scope, entries in by_scope.items():
            keys = group.scopes[scope]
            keys.reserve([], MemoryNeeds(compressed=True))
            keys.introduce(list(entries))
            for spec, entry in entries.items():
                if (key := keys.keys[spec.name]).spec != spec:
                    continue
                own = np.array(entry["own"]) if same_ranks and entry["own"] is not None else None
                compression = checked_compression(entry["compression"])
                keys.rules.residuals.restore(key, Residual(compression, own, entry["fresh"]))
                if group.is_main and entry["servers"] is not None:
                    self._write(key, entry["servers"])

    def _rules(self) -> list[ScopeSettings]:
        outer = self._group.scope
        return [one for scope, one in list(self._group.scopes.rules.items()) if scope[: len(outer)] == outer]

    def _read(self, keys: list[Key]) -> dict[Key, Array]:
        spans = [
            Span(key, start, min(start + PART_VALUES, key.size))
            for key in keys
            for start in range(0, key.size, PART_VALUES)
        ]
        found: dict[Key, Array] = {}
        for (key, start, _), parts in zip(
            spans, begin_read(self._group.engine, spans, Want.RESIDUAL)(), strict=True
        ):
            for values in (part.arrays[RESIDUAL] for part in parts if part.arrays):
                if key not in found:
                    found[key] = np.zeros(key.size, np.float32)
                found[key][start : start + values.size] = values
                start += values.size
        return found

    def _write(self, key: Key, values: Array) -> None:
        parts = [
            (key, start, StoredState("", 0, {RESIDUAL: values[start : start + PART_VALUES]}))
            for start in range(0, key.size, PART_VALUES)
        ]
        begin_write(self._group.engine, parts)()
