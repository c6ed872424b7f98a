"""Starts a call's transfers once the GPU has computed its tensors, without making the caller wait."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

from kvserver import background
from kvserver.core.worker.operations import Call
from kvstore.connection.engine import Engine


class StreamWaiter:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._thread = ThreadPoolExecutor(1, "kvstore-stream-waiter")

    def start_after(self, ready: Callable[[], None], call: Call) -> None:
        """Start `call` once `ready` returns, which it does when the call's CUDA events complete."""

        def wait() -> None:
            try:
                ready()
            except RuntimeError as error:
                self._engine.abort(error)
            self._engine.release(call)

        background.start(self._thread, wait)

    def close(self) -> None:
        self._thread.shutdown(wait=False)
