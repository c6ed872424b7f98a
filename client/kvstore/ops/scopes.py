"""Holds the keys and settings of each scope of a job, so that stores of the same scope share them."""

import threading

from kvserver.wire.keys import Scope
from kvstore.connection.engine import Engine
from kvstore.ops.pushpull.keyspace import Keyspace
from kvstore.ops.pushpull.scope_settings import ScopeSettings
from kvstore.ops.stored.residuals import ScopeResiduals


class Scopes:
    def __init__(self, engine: Engine) -> None:
        self.engine = engine
        self.rules: dict[Scope, ScopeSettings] = {}
        self.first_thread = threading.current_thread()
        self.is_loading = False
        """Whether a checkpoint's states are being loaded. If it is not refused, its residuals follow."""

    def __getitem__(self, scope: Scope) -> Keyspace:
        with self.engine.core() as worker:
            assert worker.start is not None
            keys = worker.keys.setdefault(scope, {})
            rules = self.rules.setdefault(scope, ScopeSettings(worker.start.updater and not scope))
        return Keyspace(self.engine, scope, keys, rules)

    def residuals(self, scope: Scope) -> ScopeResiduals:
        return ScopeResiduals(scope, self.rules, self.__getitem__)

    def forget_all(self) -> None:
        """For a client: drop the records of all keys, which may be deleted and made anew at any time."""
        with self.engine.core() as worker:
            worker.forget([key for keys in worker.keys.values() for key in keys.values()])

    def release(self, outer: Scope) -> None:
        """Permanently release a scope and its nested scopes. The servers free them once all workers have."""
        with self.engine.core() as worker:
            worker.release(outer)
            for scope in [scope for scope in self.rules if scope[: len(outer)] == outer]:
                del self.rules[scope]
