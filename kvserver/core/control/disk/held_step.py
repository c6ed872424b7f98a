"""Stops a synchronous job between two steps, so that all its keys can be frozen as they are after one step.

A round of the whole job cannot close without each worker, so it is enough that one of them holds back its
pushes. A scope of some ranks that leaves that worker out goes on.
"""

import itertools

from kvserver.core.control.job.job import JobState
from kvserver.core.control.members import AnyMember
from kvserver.core.control.outbox import Outbox
from kvserver.wire.persistence import HoldStep, StepHeld

HOLD_S_MAX = 10.0


class HeldStep:
    def __init__(self, outbox: Outbox) -> None:
        self._outbox = outbox
        self._serials = itertools.count(1)
        self._serial = 0
        self._worker: AnyMember | None = None
        self._held_s: float | None = None
        self._has_closed = False

    @property
    def is_still(self) -> bool:
        """Whether no key of the job can change."""
        return self._has_closed and self._worker is not None and self._worker.present

    @property
    def has_lasted_too_long(self) -> bool:
        return (self._held_s or 0) > HOLD_S_MAX

    def request(self, job: JobState) -> bool:
        """Call it until it returns True. A job with `dist_async` has no steps to stop between."""
        worker = next((one for one in job.workers.present if one.number in job.workers.active), None)
        if worker is None or worker.hello.asynchronous:
            return worker is not None
        if self._worker is None or not self._worker.present:
            self.release()
            self._worker, self._serial = worker, next(self._serials)
            self._outbox.send(worker.peer, HoldStep(self._serial))
        return self.is_still

    def note(self, report: StepHeld) -> None:
        if self._worker is not None and report.serial == self._serial:
            self._held_s, self._has_closed = self._held_s or 0.0, report.has_closed

    def tick(self, elapsed_s: float) -> None:
        if self._held_s is not None:
            self._held_s += elapsed_s

    def release(self) -> None:
        if self._worker is not None:
            self._outbox.tell([self._worker], HoldStep(0))
        self._worker, self._held_s, self._has_closed = None, None, False
