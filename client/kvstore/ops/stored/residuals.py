"""Saves, restores and drops what compression has left unsent, on this worker and on the servers."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np

from kvserver.core.error_feedback import Residual
from kvserver.core.names import ranks_of
from kvserver.core.worker.operations import Key
from kvserver.limits import PAGE_VALUES
from kvserver.wire.compression import checked_compression
from kvserver.wire.dtypes import Array
from kvserver.wire.keys import MemoryNeeds, Name, Scope, Spec
from kvserver.wire.pages import RESIDUAL, Columns, Page
from kvstore.ops.pushpull.keyspace import Keyspace
from kvstore.ops.pushpull.scope_settings import ScopeSettings
from kvstore.ops.stored.calls import wait_for_rounds
from kvstore.ops.stored.loads import load_pages
from kvstore.ops.stored.scans import Scan, scan
from kvstore.ops.tensors.conversion import to_array, to_tensor

RESIDUALS = "kvstore's compression residuals"
"""Their name in a checkpoint, where they are one more state of each rank."""


class ScopeResiduals:
    """Those of a scope and its nested scopes. Scratch ones count too: they hold a model's gradients."""

    def __init__(
        self, scope: Scope, rules: Mapping[Scope, ScopeSettings], keys_of: Callable[[Scope], Keyspace]
    ) -> None:
        self._scope = scope
        self._rules = [one for inner, one in list(rules.items()) if inner[: len(scope)] == scope]
        self._keys_of = keys_of
        self._engine = keys_of(scope).engine

    def drop(self, names: Iterable[Name] | None = None) -> None:
        """Have the next pushes of these keys, or of all, start from zero, here and on the servers."""
        if names is None:
            for rules in self._rules:
                rules.residuals.drop()
            return
        keys = self._keys_of(self._scope)
        for name in names:
            keys.rules.residuals.restart(keys.keys[name])

    def collect(self, *, with_servers: bool) -> dict[str, Any] | None:
        """This worker's state, or None if it has compressed nothing. The next push changes its arrays."""
        wait_for_rounds(self._engine, self._own())
        own = self._own()
        if not own:
            return None
        led = [key for key in own if self._handles_servers(key.scope, with_servers)]
        on_servers = scan(self._engine, led, Columns.RESIDUALS, _residuals_in) if led else {}
        keys = [
            {
                "scope": key.scope[len(self._scope) :],
                "spec": tuple(key.spec),
                "compression": residual.compression.as_dict(),
                "fresh": residual.fresh,
                "own": residual.values,
                "servers": on_servers.get(key),
            }
            for key, residual in own.items()
        ]
        return {**self._place(), "keys": keys}

    def state_dict(self) -> dict[str, Any] | None:
        """What `collect` returns, with copies in tensors. One worker may call it alone."""
        state = self.collect(with_servers=True)
        for entry in state["keys"] if state else ():
            for side in ("own", "servers"):
                entry[side] = None if entry[side] is None else to_tensor(entry[side].copy())
        return state

    def restore(self, state: Mapping[str, Any] | None, *, with_servers: bool) -> None:
        """Replace all residuals by those of a state. All workers call it, and one of them `with_servers`.

        A worker that got another's state, since the ranks have changed, starts from zero.
        """
        worker, pushed = self._engine.worker, self._own()
        self.drop()
        if state is None:
            return
        same_ranks = all(state[name] == number for name, number in self._place().items())
        is_summed = bool(worker.host.members)
        by_scope: dict[Scope, dict[Spec, dict[str, Any]]] = {}
        for entry in state["keys"]:
            by_scope.setdefault((*self._scope, *entry["scope"]), {})[Spec(*entry["spec"])] = entry
        for scope, entries in by_scope.items():
            if worker.rank_in(scope) < 0:
                continue
            keys, leads = self._keys_of(scope), self._handles_servers(scope, with_servers)
            keys.reserve([], MemoryNeeds(compressed=True))
            keys.introduce(list(entries))
            for spec, entry in entries.items():
                if (key := keys.keys[spec.name]).spec != spec:
                    continue
                own = np.array(to_array(entry["own"])) if same_ranks and entry["own"] is not None else None
                # What an owner or a server has gathered since the save must go, if nothing overwrites it.
                is_stale = key in pushed and (is_summed or (leads and entry["servers"] is None))
                compression = checked_compression(entry["compression"])
                keys.rules.residuals.restore(key, Residual(compression, own, entry["fresh"] or is_stale))
                if leads and entry["servers"] is not None:
                    self._write(key, to_array(entry["servers"]))

    def _place(self) -> dict[str, int]:
        worker = self._engine.worker
        return {"rank": worker.rank_in(self._scope), "workers": len(worker.members(self._scope))}

    def _handles_servers(self, scope: Scope, with_servers: bool) -> bool:
        """In a nested scope of fewer ranks, the first of those stands in for the main worker."""
        if ranks_of(scope) == ranks_of(self._scope):
            return with_servers
        return self._engine.worker.rank_in(scope) == 0

    def _own(self) -> dict[Key, Residual]:
        return {key: one for rules in self._rules for key, one in rules.residuals.export().items()}

    def _write(self, key: Key, values: Array) -> None:
        pages = (
            Page(
                {RESIDUAL: values[start : start + PAGE_VALUES]}, {"start": start, "optimizer": "", "steps": 0}
            )
            for start in range(0, key.size, PAGE_VALUES)
        )
        load_pages(self._engine, ((key, page) for page in pages))


def _residuals_in(opened: Scan) -> dict[Key, Array]:
    found: dict[Key, Array] = {}
    for key, page in opened.pages():
        if key not in found:
            found[key] = np.zeros(key.size, np.float32)
        found[key][page.facts["start"] :][: page.size] = page.arrays[RESIDUAL]
    return found
