"""How the workers keep in step during a call that all of them make, and one of them does most of."""

import contextlib
import logging
import time
from collections.abc import Callable
from typing import Any, TypeVar

from kvserver.errors import KVStoreError
from kvserver.wire.control import Fail, Scope
from kvstore.ops.collectives import Collectives
from kvstore.ops.scopes import Scopes

logger = logging.getLogger("kvstore")

T = TypeVar("T")

PROGRESS_S = 10.0


class _LeaderLost(Exception):
    pass


def run_on_all_workers(
    scopes: Scopes, scope: Scope, name: str, work: Callable[["WorkerGroup"], T]
) -> T | None:
    """Run `work` on all workers, and again if an elastic job loses the one that leads it.

    A worker that stands apart from its job does nothing.
    """
    scopes.engine.check()
    while not scopes.engine.worker.solo:
        with contextlib.suppress(_LeaderLost):
            return work(WorkerGroup(scopes, scope, name))
    return None


class WorkerGroup:
    def __init__(self, scopes: Scopes, scope: Scope, name: str) -> None:
        """`name` is that of the user's call."""
        self.scopes = scopes
        self.engine = engine = scopes.engine
        self.scope = scope
        self.collectives = Collectives(scopes, scope)
        self._name = name
        self.leader = min(self.collectives.all_gather(self._name, None)) if engine.worker.elastic else 0
        self.is_main = engine.worker.rank == self.leader
        self._shown_s = self._pulse_s = time.monotonic()

    def on_all(self, work: Callable[[], T]) -> T:
        """Run `work` on every worker, and return its result once all are done. If one fails, all raise."""
        try:
            result = work()
        except Exception as error:
            if self.engine.worker.error is not None:
                raise
            raise self._conclude(error) or error from error
        if failure := self._conclude(None):
            raise failure
        return result

    def on_main(self, work: Callable[[], T]) -> T | None:
        """The same for work of the main worker alone. The others get None."""
        return self.on_all(work if self.is_main else lambda: None)

    def progress(self, doing: str, done_bytes: int, total_bytes: int) -> None:
        """Call it often within `on_main`. The store's timeout then bounds a stall, and not the whole."""
        now_s = time.monotonic()
        if now_s - self._shown_s >= PROGRESS_S:
            self._shown_s = now_s
            # A warning, because Python shows nothing less unless it is told to.
            logger.warning("%s: %.0f%%", doing, 100 * done_bytes / max(total_bytes, 1))
        if now_s - self._pulse_s >= min(PROGRESS_S, self.engine.waits.timeout_s / 4):
            self.gather("busy")
            self._pulse_s = time.monotonic()

    def gather(self, obj: object) -> dict[int, Any]:
        """By rank, without the lost. All survivors miss the leader in the same call, or in none."""
        if self.leader not in (answers := self.collectives.all_gather(self._name, obj)):
            raise _LeaderLost
        return answers

    def confirm(self) -> None:
        """What the leader has sent is whole only if it is still there."""
        if self.engine.worker.elastic:
            self.gather(None)

    def _conclude(self, error: Exception | None) -> KVStoreError | None:
        """Wait for all, and return the error of the lowest rank that has one."""
        mine = None if error is None else Fail.of(error)
        while "busy" in (outcomes := self.gather(mine)).values():
            pass
        for rank, outcome in outcomes.items():
            if outcome is not None:
                kind, text = outcome
                return Fail(kind, f"{self._name}, rank {rank}: {text}").error()
        return None
