"""How the workers keep in step during a call that all of them make, and one of them does most of."""

import contextlib
import logging
import time
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np

from kvserver.core.client.operations import Call
from kvserver.core.names import COLLECTIVES
from kvserver.errors import KVStoreError, Mismatch
from kvserver.limits import ERROR_CHARS_MAX, KIB, MIB
from kvserver.wire.control import Scope
from kvserver.wire.data import Op
from kvserver.wire.dtypes import Array
from kvstore import plain
from kvstore.arguments import Columns
from kvstore.checkpoint.errors import CheckpointError, CheckpointNotFound
from kvstore.engine.base import Engine
from kvstore.keyspace import Keyspace

logger = logging.getLogger("kvstore")

T = TypeVar("T")

PROGRESS_S = 10.0
# A key stays on the servers for good, so bytes of any length pass through one of these two.
_PIPES_BYTES = (64 * KIB, 8 * MIB)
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
        self._name = name
        self.leader = min(self._exchange(None)) if engine.worker.elastic else 0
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
        if self.leader not in (answers := self._exchange(obj)):
            raise _LeaderLost
        return answers

    def _exchange(self, obj: object) -> dict[int, Any]:
        call = Call(self.scope)
        with self.engine.core() as worker:
            worker.gather(call, self._name, payload=plain.dumps(obj))
        self.engine.wait(call)
        return {rank: plain.loads(payload) for rank, payload in enumerate(call.answer) if payload is not None}

    def share_bytes(self, data: bytes) -> bytes:
        """The main worker's `data`, of any length."""
        size = self.gather(len(data))[self.leader]
        buffer = np.frombuffer(data, np.uint8) if self.is_main else np.empty(size, np.uint8)
        self.share([buffer])
        return buffer.tobytes()

    def share(self, buffers: list[Array]) -> None:
        """Fill flat arrays of uint8 with the main worker's, which have the same lengths."""
        if len(self.engine.worker.roster.members) == 1:
            return
        pipe = _pipe(sum(buffer.size for buffer in buffers))
        pairs: list[tuple[Array, Array]] = []
        used = 0
        for rest in buffers:
            while rest.size:
                count = min(rest.size, pipe.size - used)
                pairs.append((rest[:count], pipe[used : used + count]))
                rest, used = rest[count:], (used + count) % pipe.size
                if not used:
                    self._broadcast(pipe, pairs)
                    pairs = []
        if pairs:
            self._broadcast(pipe, pairs)
        self._confirm()

    def attend(self, size_bytes: int) -> None:
        """Take part in the others' `share` of this many bytes, and get none of them."""
        pipe = _pipe(size_bytes)
        for _ in range(0, size_bytes, pipe.size):
            self._broadcast(pipe, [])
        self._confirm()

    def _broadcast(self, pipe: Array, pairs: list[tuple[Array, Array]]) -> None:
        for own, in_pipe in pairs if self.is_main else ():
            in_pipe[:] = own
        keys, name = Keyspace(self.engine, (*self.scope, COLLECTIVES)), f"{pipe.size} bytes of a checkpoint"
        keys.introduce([keys.describe(name, pipe)])
        call = Call(self.scope)
        value, out = (pipe, None) if self.is_main else (None, pipe if pairs else None)
        keys.submit(call, Columns([name], [value], [out], [0.0], None), Op.BROADCAST)
        self.engine.wait(call)
        for own, in_pipe in () if self.is_main else pairs:
            own[:] = in_pipe

    def _confirm(self) -> None:
        """What came is whole only if the leader is still there."""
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


def _pipe(size_bytes: int) -> Array:
    small, large = _PIPES_BYTES
    return np.zeros(small if size_bytes <= 8 * small else large, np.uint8)
