"""Synchronizes workers and shares errors in calls that all make but one leads, such as `save_checkpoint`."""

import contextlib
import logging
import time
from collections.abc import Callable
from typing import Any, TypeVar

from kvserver.errors import KVStoreError
from kvserver.wire.control import Fail
from kvserver.wire.keys import Scope
from kvstore.ops.collectives.calls import Collectives
from kvstore.ops.scopes import Scopes

logger = logging.getLogger("kvstore")

T = TypeVar("T")

PROGRESS_S = 10.0


class _LeaderLost(Exception):
    pass


def run_on_all_workers(
    scopes: Scopes, scope: Scope, name: str, work: Callable[["WorkerGroup"], T]
) -> T | None:
    """Run `work` on all workers, and retry if an elastic job loses the leader.

    A worker in solo mode does nothing, and returns None.
    """
    scopes.engine.check()
    while not scopes.engine.worker.solo:
        with contextlib.suppress(_LeaderLost):
            return work(WorkerGroup(scopes, scope, name))
    return None


class WorkerGroup:
    def __init__(self, scopes: Scopes, scope: Scope, name: str) -> None:
        """`name` is the user's call, for error messages."""
        self.scopes = scopes
        self.engine = engine = scopes.engine
        self.scope = scope
        self.collectives = Collectives(scopes, scope)
        self._name = name
        self.leader = min(self.collectives.all_gather(self._name, None)) if engine.worker.elastic else 0
        self.rank, self.size = engine.worker.rank_in(scope), len(engine.worker.members(scope))
        self.is_main = self.rank == self.leader
        self._shown_s = self._keepalive_s = time.monotonic()

    def on_all(self, work: Callable[[], T]) -> T:
        """Run `work` on every worker, and return its result once all are done. If one fails, all raise."""
        try:
            result = work()
        except Exception as error:
            if self.engine.worker.error is not None:
                raise
            raise self._first_error(error) or error from error
        if failure := self._first_error(None):
            raise failure
        return result

    def on_main(self, work: Callable[[], T]) -> T | None:
        """Like `on_all`, but only the main worker runs `work`. The others get None."""
        return self.on_all(work if self.is_main else lambda: None)

    def progress(self, doing: str, done_bytes: int, total_bytes: int) -> None:
        """Call it often within `on_main`: it logs progress, and makes the timeout apply only to stalls."""
        now_s = time.monotonic()
        if now_s - self._shown_s >= PROGRESS_S:
            self._shown_s = now_s
            # A warning, because Python hides lower levels by default.
            logger.warning("%s: %.0f%%", doing, 100 * done_bytes / max(total_bytes, 1))
        if now_s - self._keepalive_s >= min(PROGRESS_S, self.engine.waits.timeout_s / 4):
            self.gather("busy")
            self._keepalive_s = time.monotonic()

    def gather(self, obj: object) -> dict[int, Any]:
        """All-gather `obj` by rank, omitting lost workers. All see the leader's loss in the same call."""
        if self.leader not in (answers := self.collectives.all_gather(self._name, obj)):
            raise _LeaderLost
        return answers

    def confirm(self) -> None:
        """Check that the leader is still in the job. If it is not, what it sent may be incomplete."""
        if self.engine.worker.elastic:
            self.gather(None)

    def _first_error(self, error: Exception | None) -> KVStoreError | None:
        """Wait for all workers, and return the error of the lowest rank that has one."""
        mine = None if error is None else Fail.of(error)
        while "busy" in (outcomes := self.gather(mine)).values():
            pass
        for rank, outcome in outcomes.items():
            if outcome is not None:
                kind, text = outcome
                return Fail(kind, f"{self._name}, rank {rank}: {text}").error()
        return None
