"""`Session` holds a process's connection and state for one job. All `KVStore`s of that job share it."""

import atexit
import logging
import multiprocessing.util
import sys
from collections import Counter, deque
from typing import Any, TypeVar

from kvserver.errors import KVStoreError, Mismatch
from kvserver.wire.control import JoinWorker
from kvserver.wire.keys import Name, Scope
from kvstore.connection import shutdown
from kvstore.connection.engine import Engine
from kvstore.connection.remote_engine import RemoteEngine
from kvstore.ops.scopes import Scopes
from kvstore.state.published.versions import PublishedCopy
from kvstore.state.registry import Registry
from kvstore.state.steps import Steps
from kvstore.store.job import Job

logger = logging.getLogger("kvstore")

T = TypeVar("T")

# At exit we cannot always tell whether the script failed, so we give up on pushes that stall for this long.
_EXIT_STALLED_S = 30.0


class Session:
    """Closes when all the stores that `create` returned for it are closed, or at exit."""

    def __init__(self, engine: Engine) -> None:
        self.engine = engine
        self.scopes = Scopes(engine)
        self.registry = Registry()
        engine.worker.is_scratch = self.registry.is_scratch
        self.published: dict[tuple[Scope, Name], PublishedCopy] = {}
        published = self.published  # The worker must not refer to the session, which would make a cycle.
        engine.worker.discard_model = lambda place: published.pop(place, None)
        self.job = Job(self.scopes, Steps(self.scopes, self.registry))
        self._stores = 0
        self._name_counts = Counter[Scope]()
        self._unused_scopes: deque[Scope] = deque()
        self._singletons: dict[tuple[Scope, type], Any] = {}
        self._at_exit = None
        if isinstance(engine, RemoteEngine):
            _open.append(self)
            # A `multiprocessing` child runs these finalizers when it ends, but no `atexit` functions.
            self._at_exit = multiprocessing.util.Finalize(None, self._exit, exitpriority=0)

    @property
    def in_a_job(self) -> bool:
        return isinstance(self.engine, RemoteEngine) and not self.engine.closed

    def check_compatible(self, wanted: JoinWorker) -> None:
        """Raise unless a second store with these settings can share this session."""
        self.engine.check()
        joined = self.engine.hello
        if wanted.deterministic and not joined.deterministic:
            raise Mismatch("this process has already joined its job, without deterministic=True")
        if wanted.asynchronous != joined.asynchronous or wanted.max_staleness not in (
            None,
            joined.max_staleness,
        ):
            raise Mismatch("this process has already joined its job, with another type or max_staleness")

    def singleton(self, scope: Scope, kind: type[T]) -> T:
        if (scope, kind) not in self._singletons:
            self._singletons[scope, kind] = kind()
        instance: T = self._singletons[scope, kind]
        return instance

    def numbered(self, scope: Scope, name: str) -> str:
        place = (*scope, name)
        self._name_counts[place] += 1
        return f"{name}#{self._name_counts[place]}"

    def free_scope(self, scope: Scope) -> None:
        self.scopes.release(scope)
        for name in [name for name in self._name_counts if name[: len(scope)] == scope]:
            del self._name_counts[name]

    def free_scope_later(self, scope: Scope) -> None:
        """Queue a scope to be freed. Safe in a finalizer, which may run on any thread and during any call."""
        self.registry.scratch.add(scope)
        self._unused_scopes.append(scope)

    def free_unused_scopes(self) -> None:
        while self._unused_scopes:
            self.free_scope(self._unused_scopes.popleft())

    def add_store(self) -> None:
        self._stores += 1

    def remove_store(self) -> None:
        self._stores -= 1
        if self._stores:
            return
        if self._at_exit is not None:
            self._at_exit.cancel()
            _open.remove(self)
        try:
            shutdown.close(self.engine)
        finally:
            if self.engine.closed:
                # Break the cycle between a registered model and its store, or both live until a garbage
                # collection.
                self.registry.states.clear()
                self.published.clear()

    def _exit(self) -> None:
        interactive = hasattr(sys, "ps1")
        cause = sys.exc_info()[1] or (None if interactive else getattr(sys, "last_value", None))
        if cause is not None and not (isinstance(cause, SystemExit) and not cause.code):
            self.engine.abort(cause)
        try:
            shutdown.close(self.engine, _EXIT_STALLED_S)
        except KVStoreError as error:
            logger.error("at exit: %s: %s", type(error).__name__, error)


_open: list[Session] = []


@atexit.register
def _close_all() -> None:
    """Close the open sessions. Registered on import, so the script's `atexit` functions can still save."""
    for session in _open[::-1]:
        session._exit()
