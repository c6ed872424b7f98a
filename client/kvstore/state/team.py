"""How the workers keep in step during a call that all of them make, and one of them does most of."""

import contextlib
import logging
import time
from collections.abc import Callable
from typing import Any, TypeVar

from kvserver.errors import KVStoreError, Mismatch
from kvserver.limits import ERROR_CHARS_MAX
from kvserver.wire.control import Scope
from kvstore.engine.base import Engine
from kvstore.errors import CheckpointError, CheckpointNotFound
from kvstore.keys.collectives import Collectives

logger = logging.getLogger("kvstore")

T = TypeVar("T")

PROGRESS_S = 10.0
_KINDS = (CheckpointNotFound, CheckpointError, Mismatch, KVStoreError)


class _LeaderLost(Exception):
    pass


def together(engine: Engine, scope: Scope, name: str, work: Callable[["Team"], T]) -> T | None:
    """Run `work` on all workers, and again if an elastic job loses the one that leads it.

    A worker that stands apart from its job does nothing.
    """
    engine.check()
    while not engine.worker.rehearsal:
        with contextlib.suppress(_LeaderLost):
            return work(Team(engine, scope, name))
    return None


class Team:
    def __init__(self, engine: Engine, scope: Scope, name: str) -> None:
        """`name` is that of the user's call."""
        self.engine = engine
        self.scope = scope
        self.collectives = Collectives(engine, scope)
        self._name = name
        self.leader = min(self.collectives.all_gather(self._name, None)) if engine.worker.elastic else 0
        self.is_main = engine.worker.rank == self.leader
        self._shown_s = self._pulse_s = time.monotonic()

    def each(self, work: Callable[[], T]) -> T:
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

    def lead(self, work: Callable[[], T]) -> T | None:
        """The same for work of the main worker alone. The others get None."""
        return self.each(work if self.is_main else lambda: None)

    def progress(self, doing: str, done_bytes: int, total_bytes: int) -> None:
        """Call it often from the work of `lead`: the store's timeout then bounds a stall, not the whole."""
        now_s = time.monotonic()
        if now_s - self._shown_s >= PROGRESS_S:
            self._shown_s = now_s
            # A warning, because Python shows nothing less unless it is told to.
            logger.warning("%s: %.0f%%", doing, 100 * done_bytes / max(total_bytes, 1))
        if now_s - self._pulse_s >= min(PROGRESS_S, self.engine.timeout_s / 4):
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
        mine = None
        if error is not None:
            kind = next((kind for kind in _KINDS if isinstance(error, kind)), KVStoreError)
            text = str(error) if isinstance(error, KVStoreError) else f"{type(error).__name__}: {error}"
            mine = (_KINDS.index(kind), text[:ERROR_CHARS_MAX])
        while "busy" in (outcomes := self.gather(mine)).values():
            pass
        for rank, outcome in outcomes.items():
            if outcome is not None:
                place: int = outcome[0]
                return _KINDS[place](f"{self._name}, rank {rank}: {outcome[1]}")
        return None
