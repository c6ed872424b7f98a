"""What both drivers share: the lock around the core, waiting, callbacks and closing."""

import contextlib
import logging
import os
import sys
import threading
import time
import weakref
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor

from kvserver.core.client.operations import Call
from kvserver.core.client.replies import Reply
from kvserver.core.client.worker import Worker
from kvserver.core.names import ranks_text
from kvserver.errors import KVStoreError, Timeout, WorkerLost, rebuild
from kvserver.limits import FAREWELL_S, WAIT_LOG_S
from kvserver.observe.stats import Stats
from kvserver.transport.address import Address
from kvserver.wire.control import Control, JoinWorker, Scope
from kvserver.wire.data import Batch
from kvstore.data import background
from kvstore.engine.observing import Observer, profiled

logger = logging.getLogger("kvstore")

Callback = Callable[[], None]

_INQUIRY_S = 2.0
_OWN_THREADS = "kvstore"


class Engine(ABC):
    def __init__(self, hello: JoinWorker, timeout_s: float) -> None:
        self.worker = Worker(hello)
        self.hello = hello
        self.timeout_s = timeout_s
        self.closed = False
        self.step = 0
        self.home = threading.current_thread()
        self.unused: deque[Callback] = deque()
        """Releases of scopes whose owner has been collected. They run at a user's next call."""
        self._observer = Observer(self.worker)
        self._reported = False
        self._pid = os.getpid()
        self._thread: threading.Thread | None = None
        """The background thread, if there is one."""
        self._lock = threading.Condition(threading.RLock())
        self._moving = threading.RLock()
        """Held through a turn, and so while users' tensors are read or written. It comes before `_lock`."""
        self._users: weakref.WeakSet[threading.Thread] = weakref.WeakSet()
        self._waits: dict[threading.Thread, tuple[Call, bool]] = {}
        self._callbacks: dict[Call, tuple[float, list[Callback]]] = {}
        """With their deadlines, since whoever waits for a callback does not wait in here."""
        self._stager = ThreadPoolExecutor(1, "kvstore-stager")

    @abstractmethod
    def _kick(self) -> None:
        """See to it that what the core has queued is sent. Called without the lock."""

    @abstractmethod
    def _disconnect(self) -> None:
        """Release everything, after a bounded wait for the coordinator's last word."""

    def distant_servers(self) -> list[Address]:
        return []

    @property
    def forked(self) -> bool:
        return os.getpid() != self._pid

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
        """Lend the core to a user's thread."""
        self.check()
        try:
            with self._lock:
                self._note_user()
                yield self.worker
        except KVStoreError:
            self._reported = self.worker.error is not None
            raise
        finally:
            self._kick()

    def end_step(self) -> None:
        with self._lock:
            self._observer.stepped(self.step)
            self.step += 1

    def stats(self, compressed: bool, reset: bool) -> Stats:
        if self.forked:
            self.check()
        with self._lock:
            return self._observer.stats(compressed, reset)

    def release_after(self, ready: Callable[[], None], call: Call) -> None:
        """Start a gated call once `ready` has returned, which it waits for on another thread."""

        def release() -> None:
            try:
                ready()
            except RuntimeError as error:
                self.abort(error)
            with self._lock:
                self.worker.transfers.release(call)
            self._kick()

        background.start(self._stager, release)

    def wait(self, call: Call, settled: bool = False, began_s: float | None = None) -> None:
        """Return when the call is done or, if asked, when its rounds have closed. Raise if it failed."""
        if not _reached(call, settled):
            if self.forked:
                self.check()
            with profiled(call):
                self._block(call, settled, began_s or time.monotonic())
        if call.failed or (settled and call.unfinished):
            error = call.error or self.worker.error
            assert error is not None
            if isinstance(error, WorkerLost):
                self._fail(error)
            self._reported = self.worker.error is not None
            self._await_turn()
            # A fresh one each time, since an exception keeps the frames, and the tensors, of its raising.
            raise rebuild(type(error).__name__, str(error))

    def wait_all(self, scope: Scope) -> None:
        began_s = time.monotonic()
        with self.core() as worker:
            worker.check()
            calls = [call for call in worker.calls if call.scope[: len(scope)] == scope]
        for call in calls:
            self.wait(call, began_s=began_s)

    def add_callback(self, call: Call, callback: Callback) -> None:
        if self.forked:
            self.check()
        with self._lock:
            if not call.done:
                self._callbacks.setdefault(call, (time.monotonic() + self.timeout_s, []))[1].append(callback)
                return
        callback()

    def close(self, stalled_s: float | None = None) -> None:
        """Finish what is under way, and leave the job.

        With `stalled_s`, only deliver the pushes, and give up once nothing has moved for that long.
        """
        if self.closed or self.forked:
            return
        try:
            if self.worker.error is None:
                self._finish(stalled_s)
                with self.core() as worker:
                    worker.leave()
            elif not self._reported and self.worker.calls:
                # Work was lost, and no call has said so yet.
                self.worker.check()
        except BaseException as error:
            self.abort(error)
            raise
        finally:
            self._shut_down()

    def abort(self, cause: BaseException) -> None:
        """Tell the others at once that this worker has failed."""
        if self.closed or self.forked:
            return
        self._reported = True
        who = f"rank {self.worker.rank}" if self.worker.start else "a worker"
        self._fail(WorkerLost(f"{who} ({self.hello.label}) failed with {type(cause).__name__}: {cause}"))

    def _note_user(self) -> None:
        """Autograd's threads never end, but work only while the thread that called `backward()` waits."""
        thread, torch = threading.current_thread(), sys.modules.get("torch")
        if not (
            isinstance(thread, threading._DummyThread) and torch and torch._C._current_graph_task_id() != -1
        ):
            self._users.add(thread)

    def _finish(self, stalled_s: float | None) -> None:
        began_s = time.monotonic()
        with self.core() as worker:
            calls = list(worker.calls)
        for call in calls:
            if stalled_s is not None:
                self._deliver(call, stalled_s)
            elif call.push_only:
                self._block(call, False, began_s)
            else:
                self.wait(call, began_s=began_s)
        worker.check()
        if dropped := [call for call in calls if call.dropped]:
            logger.warning(
                "rank %d: %d pushes were never delivered: %s", worker.rank, len(dropped), dropped[0].error
            )

    def _deliver(self, call: Call, stalled_s: float) -> None:
        moved, moved_s = -1, 0.0
        with self._lock:
            while call.undelivered and not call.dropped and self.worker.error is None:
                if moved != (moved := sum(link.activity for link in self.worker.transfers.links.values())):
                    moved_s = time.monotonic()
                elif time.monotonic() - moved_s > stalled_s:
                    raise Timeout(f"the script has ended, and its push for {call} made no progress")
                self._lock.wait(0.01)

    def _shut_down(self) -> None:
        self.closed = True
        self._stager.shutdown(wait=False)
        self._disconnect()
        if self._observer.timeline is not None:
            self._observer.timeline.close()

    def _fail(self, error: KVStoreError) -> None:
        with self._lock:
            self.worker.fail(error)
            callbacks = self._collect()
        self._kick()
        self._await_turn()
        self._run(callbacks)

    def _turn(self, replies: list[Reply]) -> tuple[list[tuple[int, Batch]], list[Control], list[Callback]]:
        """Take in what has come, and return what to send and what to run. Bytes move outside the lock."""
        worker = self.worker
        with self._moving:
            if replies:
                worker.write(replies)
            with self._lock:
                if replies:
                    worker.book(replies)
                due = worker.schedule(time.monotonic()), worker.drain_control(), self._collect()
            worker.load()
        return due

    def _await_turn(self) -> None:
        """A call that has failed gives its tensors back, so a copy that began before must be over."""
        if not self.forked and self._moving.acquire(timeout=FAREWELL_S):
            self._moving.release()

    def _block(self, call: Call, settled: bool, began_s: float) -> None:
        def over() -> bool:
            return _reached(call, settled) or self.worker.error is not None or self.worker.dismissed

        thread, log_s = threading.current_thread(), WAIT_LOG_S
        if thread is self._thread:
            raise KVStoreError(
                f"a handle's callback runs on the store's own thread, and cannot wait for {call}"
            )
        with self._lock:
            self._note_user()
            self._waits[thread] = (call, settled)
            wait = self._observer.begin_wait(call, thread)
        try:
            while True:
                until_s = min(log_s, self.timeout_s)
                with self._lock:
                    if self._lock.wait_for(over, began_s + until_s - time.monotonic()):
                        break
                text = self._explain(call)
                if over():
                    break
                if until_s == self.timeout_s:
                    self._fail(Timeout(f"{text} timed out after {until_s:g} s"))
                    break
                logger.warning("%s has lasted %g s", text, until_s)
                log_s = (time.monotonic() - began_s) // WAIT_LOG_S * WAIT_LOG_S + WAIT_LOG_S
        finally:
            with self._lock:
                del self._waits[thread]
                self._observer.end_wait(wait)
        if not _reached(call, settled) and self.worker.error is None:
            raise KVStoreError(f"the store was closed during the wait for {call}")

    def _explain(self, call: Call) -> str:
        if self.worker.start is None:
            return f"the wait for {call}"
        with self._lock:
            self.worker.inquire(call)
        self._kick()
        with self._lock:
            self._lock.wait_for(lambda: not call.asked, _INQUIRY_S)
            missing = [rank for rank, one in enumerate(self.worker.roster.members) if one in call.missing]
            whom = f", which needs {ranks_text(missing)}," if missing else ""
            return f"rank {self.worker.rank}'s wait for {call}{whom}"

    def _answer_probe(self) -> None:
        waits = {
            thread: call for thread, (call, settled) in self._waits.items() if not _reached(call, settled)
        }
        # Any thread may yet make the call that ends a wait, unless it is a daemon that has never made one.
        blocked = bool(waits) and not any(
            thread not in waits and (thread in self._users or not thread.daemon)
            for thread in threading.enumerate()
            if not thread.name.startswith(_OWN_THREADS) and (thread.daemon or thread.is_alive())
        )
        self.worker.report(waits.values(), blocked, lambda report: self._observer.complete(report, self.step))

    def _expire_callbacks(self) -> None:
        for call, (deadline_s, _) in self._callbacks.items():
            if time.monotonic() > deadline_s:
                text = f"rank {self.worker.rank}'s wait for {call} timed out after {self.timeout_s:g} s"
                self.worker.fail(Timeout(text))
            return

    def _collect(self) -> list[Callback]:
        """With the lock held: wake the waiters that have a reason, and return the callbacks to run."""
        changed = self.worker.drain_changes()
        if self._waits and (
            self.worker.error
            or self.worker.dismissed
            or any(call in changed for call, _ in self._waits.values())
        ):
            self._lock.notify_all()
        if not self._callbacks:
            return []
        return [
            callback for call in changed if call.done for callback in self._callbacks.pop(call, (0, []))[1]
        ]

    @staticmethod
    def _run(callbacks: list[Callback]) -> None:
        for callback in callbacks:
            try:
                callback()
            except Exception:
                logger.exception("a handle's callback raised")


def _reached(call: Call, settled: bool) -> bool:
    return call.settled if settled else call.done
