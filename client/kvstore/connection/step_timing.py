"""Times a worker's waits and steps: for `kv.stats()`, the coordinator, the timeline and torch's profiler."""

import contextlib
import sys
import threading
import time
from typing import NamedTuple

from kvserver.core.worker.operations import Call
from kvserver.core.worker.worker import Worker
from kvserver.observe.memory import resident_bytes
from kvserver.observe.stats import Cause, Meter, Setup, Stats, Totals, cause_of, cause_text
from kvserver.observe.timeline import Timeline
from kvserver.observe.tracers import FIRST_WORKER, TransferTracer
from kvserver.wire.control import Report
from kvstore.torch_internals import internals


class Wait(NamedTuple):
    cause: Cause
    thread: threading.Thread
    began_s: float
    sending_s: float


class StepTimer:
    """Hold the engine's lock to use anything here except `timeline`."""

    def __init__(self, worker: Worker) -> None:
        self.timeline = Timeline.if_wanted()
        if self.timeline is not None:
            worker.transfers.observer = TransferTracer(self.timeline)
        self._worker = worker
        self.meter = Meter(self._totals())
        self._trainer = threading.get_ident()
        """The training thread, which ends the steps. Only its waits count towards a step's time."""
        self._step_began_s = time.monotonic()
        self._waited_s = 0.0
        self._training_wait: Wait | None = None

    def begin(self, label: str) -> None:
        """Start timing. Call it when the job has started."""
        start = self._worker.start
        assert start is not None
        self.meter, self._step_began_s = Meter(self._totals()), time.monotonic()
        if self.timeline is not None:
            self.timeline.begin(FIRST_WORKER + start.rank, f"worker {start.rank} ({label})")

    def begin_wait(self, call: Call, thread: threading.Thread) -> Wait:
        # A thread that Python did not start, such as autograd's, counts as the training thread.
        trains = thread.ident == self._trainer or isinstance(thread, threading._DummyThread)
        now_s = time.monotonic()
        wait = Wait(cause_of(call), thread, now_s, self._worker.transfers.sending_s(now_s))
        if trains and self._training_wait is None and self._worker.start is not None:
            self._training_wait = wait
        return wait

    def end_wait(self, wait: Wait) -> None:
        now_s = time.monotonic()
        if wait is self._training_wait:
            wait_s, sending_s = now_s - wait.began_s, self._worker.transfers.sending_s(now_s) - wait.sending_s
            self._waited_s, self._training_wait = self._waited_s + wait_s, None
            self.meter.waited(wait.cause, wait_s, sending_s)
        if self.timeline is not None:
            self.timeline.add(f"waits of {wait.thread.name}", cause_text(wait.cause), wait.began_s, now_s)

    def stepped(self, step: int) -> None:
        totals, self._trainer = self._totals(), threading.get_ident()
        self.meter.stepped(totals)
        if self.timeline is not None:
            self.timeline.add("steps", f"step {step}", self._step_began_s, totals.now_s)
        self._step_began_s = totals.now_s

    def stats(self, compressed: bool, reset: bool) -> Stats:
        worker, totals = self._worker, self._totals()
        assert worker.start is not None
        setup = Setup(
            worker.rank,
            len(worker.roster.members),
            worker.start.link_load_ratio,
            max(len(worker.host.members), 1),
            compressed,
        )
        stats = self.meter.stats(totals, setup)
        if reset:
            self.meter.reset(totals)
        return stats

    def complete(self, report: Report, step: int) -> Report:
        """Add what the core does not track to a report: the time, memory use, step and time spent waiting."""
        now_s = time.monotonic()
        waited_s = self._waited_s + (now_s - self._training_wait.began_s if self._training_wait else 0.0)
        return report._replace(now_s=now_s, memory_bytes=resident_bytes(), step=step, waited_s=waited_s)

    def _totals(self) -> Totals:
        transfers, now_s = self._worker.transfers, time.monotonic()
        links = transfers.links.values()
        sent, received = sum(link.sent_bytes for link in links), sum(link.received_bytes for link in links)
        return Totals(
            now_s, transfers.sending_s(now_s), sent, received, sum(link.saved_bytes for link in links)
        )


def profiled(call: Call) -> contextlib.AbstractContextManager[object]:
    """Label a wait in `torch.profiler`, if that is running. This never imports torch."""
    if not internals.is_profiling():
        return contextlib.nullcontext()
    name = f"kvstore: wait for {cause_text(cause_of(call))}"
    span: contextlib.AbstractContextManager[object] = sys.modules["torch"].profiler.record_function(name)
    return span
