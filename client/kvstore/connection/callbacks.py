"""Stores and runs the callbacks registered with `Handle.add_done_callback`."""

import logging
import time
from collections.abc import Callable

from kvserver.core.worker.operations import Call

logger = logging.getLogger("kvstore")

Callback = Callable[[], None]


class Callbacks:
    """Hold the engine's lock to use it. Run the callbacks themselves without the lock."""

    def __init__(self) -> None:
        self._pending: dict[Call, tuple[float, list[Callback]]] = {}
        """Each call's deadline and callbacks. The deadline is here since no thread may be waiting for it."""

    def add(self, call: Call, callback: Callback, timeout_s: float) -> None:
        self._pending.setdefault(call, (time.monotonic() + timeout_s, []))[1].append(callback)

    def take_due(self, changed: list[Call]) -> list[Callback]:
        if not self._pending:
            return []
        return [one for call in changed if call.done for one in self._pending.pop(call, (0, []))[1]]

    def overdue(self) -> Call | None:
        """The oldest call, if its deadline has passed."""
        call = next(iter(self._pending), None)
        return call if call is not None and time.monotonic() > self._pending[call][0] else None


def run_callbacks(callbacks: list[Callback]) -> None:
    for callback in callbacks:
        try:
            callback()
        except Exception:
            logger.exception("a handle's callback raised")
