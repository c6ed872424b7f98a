"""How the workers keep in step during a call that all of them make, and one of them does most of."""

import logging
import time
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np

from kvserver.core.names import COLLECTIVES
from kvserver.core.operations import Call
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


class Team:
    def __init__(self, engine: Engine, scope: Scope, name: str) -> None:
        """`name` is that of the user's call."""
        engine.check()
        self.engine = engine
        self.scope = scope
        self.is_main = engine.worker.rank == 0
        self._name = name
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

    def gather(self, obj: object) -> list[Any]:
        call = Call(self.scope)
        with self.engine.core() as worker:
            worker.gather(call, self._name, payload=plain.dumps(obj))
        self.engine.wait(call)
        return [plain.loads(payload) for payload in call.answer]

    def share_bytes(self, data: bytes) -> bytes:
        """The main worker's `data`, of any length."""
        size = self.gather(len(data))[0]
        buffer = np.frombuffer(data, np.uint8) if self.is_main else np.empty(size, np.uint8)
        self.share([buffer])
        return buffer.tobytes()

    def share(self, buffers: list[Array]) -> None:
        """Fill flat arrays of uint8 with the main worker's, which have the same lengths."""
        assert self.engine.worker.start is not None
        if self.engine.worker.start.workers == 1:
            return
        small, large = _PIPES_BYTES
        pipe = np.zeros(small if sum(buffer.size for buffer in buffers) <= 8 * small else large, np.uint8)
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

    def _broadcast(self, pipe: Array, pairs: list[tuple[Array, Array]]) -> None:
        for own, in_pipe in pairs if self.is_main else ():
            in_pipe[:] = own
        call = Call(self.scope)
        rows = Columns([f"{pipe.size} bytes of a checkpoint"], [pipe], [pipe], [0.0], None)
        Keyspace(self.engine, (*self.scope, COLLECTIVES)).submit(call, rows, Op.BROADCAST)
        self.engine.wait(call)
        for own, in_pipe in () if self.is_main else pairs:
            own[:] = in_pipe

    def _conclude(self, error: Exception | None) -> KVStoreError | None:
        """Wait for all, and return the error of the lowest rank that has one."""
        mine = None
        if error is not None:
            kind = next((kind for kind in _KINDS if isinstance(error, kind)), KVStoreError)
            text = str(error) if isinstance(error, KVStoreError) else f"{type(error).__name__}: {error}"
            mine = (_KINDS.index(kind), text[:ERROR_CHARS_MAX])
        while "busy" in (outcomes := self.gather(mine)):
            pass
        for rank, outcome in enumerate(outcomes):
            if outcome is not None:
                place: int = outcome[0]
                return _KINDS[place](f"{self._name}, rank {rank}: {outcome[1]}")
        return None
