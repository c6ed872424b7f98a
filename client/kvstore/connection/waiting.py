"""Blocks a user's thread until its call is done. Warnings and timeouts name the ranks that it waits for."""

import logging
import sys
import threading
import time
import weakref
from collections.abc import Callable

from kvserver.core.names import rank_text, ranks_text
from kvserver.core.worker.operations import Call
from kvserver.core.worker.worker import Worker
from kvserver.errors import Timeout
from kvserver.limits import START_LOG_S, WAIT_LOG_S
from kvstore.connection.step_timing import StepTimer
from kvstore.torch_internals import callers

logger = logging.getLogger("kvstore")

_INQUIRY_S = 2.0
_OWN_THREADS = "kvstore"


def is_over(call: Call, until_closed: bool) -> bool:
    """Whether the call is done. With `until_closed`, a plain push must also wait for its round to close."""
    return call.is_finished if until_closed else call.done


def _in_backward() -> set[int]:
    """The threads that are inside `backward()`."""
    return {
        thread
        for thread, innermost in sys._current_frames().items()
        for frame in callers(innermost)
        if (frame.f_globals.get("__name__"), frame.f_code.co_name) == ("torch.autograd", "backward")
    }


class Waits:
    """Tracks the waiting threads. Hold the engine's lock for every method except `block`."""

    def __init__(
        self, worker: Worker, lock: threading.Condition, observer: StepTimer, timeout_s: float
    ) -> None:
        self.timeout_s = timeout_s
        self._worker = worker
        self._lock = lock
        self._observer = observer
        self._users: weakref.WeakSet[threading.Thread] = weakref.WeakSet()
        self._autograds: weakref.WeakSet[threading.Thread] = weakref.WeakSet()
        self._blocked: dict[threading.Thread, tuple[Call, bool]] = {}
        self._polled: set[Call] = set()

    def note_thread(self) -> None:
        """Record this thread as a store user. Skip autograd's, which run only while `backward()` waits."""
        thread = threading.current_thread()
        if isinstance(thread, threading._DummyThread) and (thread in self._autograds or _in_backward()):
            self._autograds.add(thread)
        else:
            self._users.add(thread)

    def block(
        self, call: Call, until_closed: bool, began_s: float, flush: Callable[[], None]
    ) -> Timeout | None:
        """Wait until the call or the job ends, and return a `Timeout` if neither does in time.

        `flush` sends the queued messages.
        """

        def over() -> bool:
            return is_over(call, until_closed) or self._worker.error is not None or self._worker.disconnected

        thread, log_s = threading.current_thread(), WAIT_LOG_S
        if self._worker.start is None:
            log_s = min(log_s, START_LOG_S)
        with self._lock:
            self.note_thread()
            self._blocked[thread] = (call, until_closed)
            wait = self._observer.begin_wait(call, thread)
        try:
            while True:
                until_s = min(log_s, self.timeout_s)
                with self._lock:
                    if self._lock.wait_for(over, began_s + until_s - time.monotonic()):
                        return None
                text = self._explain(call, flush)
                if over():
                    return None
                if until_s == self.timeout_s:
                    return Timeout(f"{text} timed out after {until_s:g} s")
                logger.warning("%s has lasted %g s", text, until_s)
                log_s = (time.monotonic() - began_s) // WAIT_LOG_S * WAIT_LOG_S + WAIT_LOG_S
        finally:
            with self._lock:
                del self._blocked[thread]
                self._observer.end_wait(wait)

    def poll(self, call: Call, timeout_s: float | None) -> None:
        """Wait for something outside the job. That may take long, and so is neither logged nor a deadlock."""
        self._polled.add(call)
        try:
            self._lock.wait_for(
                lambda: call.done or self._worker.error or self._worker.disconnected, timeout_s
            )
        finally:
            self._polled.remove(call)

    def wake(self, changed: list[Call]) -> None:
        """Wake the waiting threads, but only if one has a reason to, since each wake-up takes the GIL."""
        if (self._blocked or self._polled) and (
            self._worker.error
            or self._worker.disconnected
            or any(call in changed for call, _ in self._blocked.values())
            or not self._polled.isdisjoint(changed)
        ):
            self._lock.notify_all()

    def status(self) -> tuple[list[Call], bool]:
        """For deadlock detection: the calls that threads wait for, and whether all threads wait."""
        waits = {
            thread: call
            for thread, (call, until_closed) in self._blocked.items()
            if not is_over(call, until_closed)
        }
        # While autograd's thread for a GPU waits, so does the thread that called `backward()`.
        held_up = set() if self._autograds.isdisjoint(waits) else _in_backward()
        # A thread that is not waiting could still make the call that ends a wait. Daemon threads that have
        # never used the store are assumed not to.
        stuck = bool(waits) and not any(
            thread not in waits
            and thread.ident not in held_up
            and (thread in self._users or not thread.daemon)
            for thread in threading.enumerate()
            if not thread.name.startswith(_OWN_THREADS) and (thread.daemon or thread.is_alive())
        )
        return list(waits.values()), stuck

    def _explain(self, call: Call, flush: Callable[[], None]) -> str:
        if self._worker.start is None:
            return f"the wait for {call}"
        with self._lock:
            self._worker.inquire(call)
        flush()
        with self._lock:
            self._lock.wait_for(lambda: not call.asked, _INQUIRY_S)
            missing = [rank for rank, one in enumerate(self._worker.roster.members) if one in call.missing]
            whom = f", which needs {ranks_text(missing)}," if missing else ""
            return f"{rank_text(self._worker.rank)}'s wait for {call}{whom}"
