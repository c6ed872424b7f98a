"""Makes the core's `Worker` thread-safe. `LocalEngine` and `RemoteEngine` deliver its messages."""

import contextlib
import logging
import os
import threading
import time
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from kvserver import background
from kvserver.core.names import rank_text
from kvserver.core.worker.operations import Call
from kvserver.core.worker.owners import End
from kvserver.core.worker.replies import Reply
from kvserver.core.worker.worker import Request, Worker
from kvserver.errors import KVStoreError, WorkerLost
from kvserver.limits import SHUTDOWN_GRACE_S
from kvserver.observe.stats import Stats
from kvserver.transport.address import Address
from kvserver.updates import TorchUpdates
from kvserver.wire.control import Control, Fail, JoinWorker
from kvserver.wire.data import Batch
from kvserver.wire.keys import Scope
from kvstore.connection.step_timing import StepTimer, profiled
from kvstore.connection.waiting import Waits, is_over

logger = logging.getLogger("kvstore")

Callback = Callable[[], None]

_engines: "weakref.WeakSet[Engine]" = weakref.WeakSet()


def _note_fork() -> None:
    for engine in _engines:
        engine.forked = True


os.register_at_fork(after_in_child=_note_fork)


def run_callbacks(callbacks: list[Callback]) -> None:
    """Call it without the engine's lock."""
    for callback in callbacks:
        try:
            callback()
        except Exception:
            logger.exception("a handle's callback raised")


class Engine(ABC):
    def __init__(self, hello: JoinWorker, timeout_s: float) -> None:
        self.worker = Worker(hello, TorchUpdates())
        self.hello = hello
        self.address: Address | None = None
        """The coordinator's, unless it is in this process."""
        self.closed = False
        self.error_reported = False
        """Whether the script has been told that the job failed."""
        self.step = 0
        self._observer = StepTimer(self.worker)
        self._pid = os.getpid()
        self.forked = False
        """Whether this is a copy, in a forked child."""
        _engines.add(self)
        self._thread: threading.Thread | None = None
        """The background thread, if there is one."""
        self._lock = threading.Condition(threading.RLock())
        self._copy_lock = threading.RLock()
        """Held during `_process`, which reads and writes users' tensors. Acquire it before `_lock`."""
        self.listing_lock = threading.Lock()
        self.waits = Waits(self.worker, self._lock, self._observer, timeout_s)
        self._callbacks: dict[Call, tuple[float, list[Callback]]] = {}
        """Each call's deadline and callbacks. The deadline is here since no thread may be waiting for it."""
        self._stream_waiter = ThreadPoolExecutor(1, "kvstore-stream-waiter")

    @abstractmethod
    def _flush(self) -> None:
        """Send what the core has queued, or wake the thread that does. Call it without the lock."""

    @abstractmethod
    def _disconnect(self) -> None:
        """Release all resources, after a bounded wait for the coordinator's final message."""

    def remote_servers(self) -> list[Address]:
        return []

    @property
    def is_in_callback(self) -> bool:
        """Whether this is the background thread, which cannot wait for anything."""
        return threading.current_thread() is self._thread

    def check(self) -> None:
        if self.forked:
            raise KVStoreError(
                f"this store belongs to process {self._pid}, and cannot be used from its forked child, "
                "such as a DataLoader worker. Call it from the main process."
            )
        if self.closed:
            raise KVStoreError("this store has been closed")

    @contextlib.contextmanager
    def core(self) -> Iterator[Worker]:
        """Give a user's thread the `Worker` under the lock, then send whatever it has queued."""
        self.check()
        try:
            with self._lock:
                self.waits.note_thread()
                yield self.worker
        except KVStoreError:
            self.error_reported = self.worker.error is not None
            raise
        finally:
            self._flush()

    def end_step(self) -> None:
        with self._lock:
            self._observer.stepped(self.step)
            self.step += 1

    def note_clipping(self, waited: bool) -> None:
        with self._lock:
            self._observer.meter.clipped(waited)

    def stats(self, compressed: bool, reset: bool) -> Stats:
        if self.forked:
            self.check()
        with self._lock:
            return self._observer.stats(compressed, reset)

    def run(self, start: Callable[[Worker], Call]) -> Any:
        """Start a call under the lock, wait for it, and return its answer."""
        with self.core() as worker:
            call = start(worker)
        self.wait(call)
        return call.answer

    def request(self, text: str, make: Callable[[int], Request]) -> Any:
        """Send the coordinator `make(id)`, and return its reply. `text` says what is waited for."""
        return self.run(lambda worker: worker.request(text, make))[0]

    def poll(self, call: Call, timeout_s: float | None) -> bool:
        """Wait for a call that may rightly never finish. Return False, and fail nothing, if time runs out."""
        with self._lock:
            self.waits.poll(call, timeout_s)
        if call.done or self.worker.error or self.worker.disconnected:
            self.wait(call)
        return call.done

    def wait_briefly(self, call: Call, deadline_s: float) -> bool:
        """Like `poll`, but it counts as a wait of this step, and leaves an error for `wait` to raise."""
        with self._lock:
            wait = self._observer.begin_wait(call, threading.current_thread())
            try:
                self.waits.poll(call, deadline_s - time.monotonic())
            finally:
                self._observer.end_wait(wait)
        return call.done

    def in_background(self, call: Call, work: Callable[[], None]) -> None:
        """Run `work` on a thread of its own. `call` is done when that returns, and has its error."""

        def run() -> None:
            error = None
            try:
                work()
            except Exception as cause:
                error = Fail.of(cause).error()
            self.end(call, error)

        with self.core() as worker:
            worker.begin(call)
        threading.Thread(target=run, name=call.text, daemon=True).start()

    def end(self, call: Call, error: KVStoreError | None) -> None:
        """Complete a call that `Worker.begin` has opened."""
        with self._lock:
            self.worker.end(call, error)
            callbacks = self._collect()
        run_callbacks(callbacks)

    def start_after(self, ready: Callable[[], None], call: Call) -> None:
        """Start a call that `awaits_buffers` once `ready` returns: a GPU has then computed its tensors."""

        def wait() -> None:
            try:
                ready()
            except RuntimeError as error:
                self.abort(error)
            with self._lock:
                self.worker.transfers.release(call)
            self._flush()

        background.start(self._stream_waiter, wait)

    def wait(self, call: Call, until_closed: bool = False, began_s: float | None = None) -> None:
        """Wait until the call is done or, with `until_closed`, until its rounds close. Raise if it failed."""
        if not is_over(call, until_closed):
            if self.forked:
                self.check()
            with profiled(call):
                self.block(call, until_closed, began_s or time.monotonic())
        if call.failed or (until_closed and call.unfinished):
            error = call.error or self.worker.error
            assert error is not None
            if isinstance(error, WorkerLost):
                self.fail(error)
            self.error_reported = self.worker.error is not None
            if not self.error_reported:
                with self._lock:
                    self.worker.calls.pop(call, None)  # Or closing the store would raise it again.
            self._await_copies()
            raise Fail.of(error).error()

    def block(self, call: Call, until_closed: bool, began_s: float) -> None:
        """Like `wait`, but do not raise the call's own error: the caller checks for it."""
        if self.is_in_callback:
            raise KVStoreError(
                f"a handle's callback runs on the store's own thread, and cannot wait for {call}"
            )
        if timeout := self.waits.block(call, until_closed, began_s, self._flush):
            self.fail(timeout)
        if not is_over(call, until_closed) and self.worker.error is None:
            raise KVStoreError(f"the store was closed during the wait for {call}")

    def wait_all(self, scope: Scope) -> None:
        began_s = time.monotonic()
        with self.core() as worker:
            worker.check()
            calls = [call for call in worker.calls if call.scope[: len(scope)] == scope and not call.private]
        for call in calls:
            self.wait(call, began_s=began_s)

    def add_callback(self, call: Call, callback: Callback) -> None:
        if self.forked:
            self.check()
        with self._lock:
            if not call.done:
                _, callbacks = self._callbacks.setdefault(call, (time.monotonic() + self.waits.timeout_s, []))
                callbacks.append(callback)
                return
        callback()

    def abort(self, cause: BaseException) -> None:
        """Tell the other workers at once that this one has failed."""
        if self.closed or self.forked:
            return
        self.error_reported = True
        who = rank_text(self.worker.rank) if self.worker.start else "a worker"
        self.fail(WorkerLost(f"{who} ({self.hello.label}) failed with {type(cause).__name__}: {cause}"))

    def shut_down(self) -> None:
        self.closed = True
        self._stream_waiter.shutdown(wait=False)
        self._disconnect()
        if self._observer.timeline is not None:
            self._observer.timeline.close()

    def fail(self, error: KVStoreError) -> None:
        with self._lock:
            self.worker.fail(error)
            callbacks = self._collect()
        self._flush()
        self._await_copies()
        run_callbacks(callbacks)

    def _process(
        self, replies: list[Reply]
    ) -> tuple[list[tuple[int | End, Batch]], list[Control], list[Callback]]:
        """Process replies, and return what to send and the callbacks to run. Copies run without `_lock`."""
        worker = self.worker
        with self._copy_lock:
            if replies:
                worker.write(replies)
            with self._lock:
                if replies:
                    worker.record_replies(replies)
                due = worker.schedule(time.monotonic()), worker.drain_control(), self._collect()
            worker.load()
        return due

    def _await_copies(self) -> None:
        """Wait for any copy in progress, because the user may reuse a failed call's tensors at once."""
        if not self.forked and self._copy_lock.acquire(timeout=SHUTDOWN_GRACE_S):
            self._copy_lock.release()

    def _collect(self) -> list[Callback]:
        """With the lock held: wake the threads whose calls have changed, and return the callbacks to run."""
        changed = self.worker.drain_changes()
        self.waits.wake(changed)
        if not self._callbacks:
            return []
        return [one for call in changed if call.done for one in self._callbacks.pop(call, (0, []))[1]]
