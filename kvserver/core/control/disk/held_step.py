"""Stops a synchronous job between two steps, so that all its keys can be frozen as they are after one step.

A round of the whole job cannot close without each worker, so it is enough that one of them holds back its
pushes. Where some keys belong to a scope of some ranks, all workers hold. Each stops at its own next chance,
and one that has pushed less than another to the keys that they share is sent on for another step.
"""

import itertools
from collections import Counter

from kvserver.core.control.job.job import JobState
from kvserver.core.control.members import AnyMember
from kvserver.core.control.store.store import Store
from kvserver.core.names import ranks_of
from kvserver.wire.persistence import HoldStep, StepHeld

HOLD_S_MAX = 10.0


class HeldStep:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._serials = itertools.count(1)
        self._reports: dict[AnyMember, StepHeld] = {}
        """The last of each worker that has been asked."""
        self._most_pushes = Counter[tuple[int, ...]]()
        self._held_s = 0.0

    @property
    def is_still(self) -> bool:
        """Whether no key of the job can change."""
        return bool(self._reports) and all(
            report.has_closed and worker.present for worker, report in self._reports.items()
        )

    @property
    def has_lasted_too_long(self) -> bool:
        return self._held_s > HOLD_S_MAX

    def request(self, job: JobState) -> bool:
        """Call it until it returns True. A job with `dist_async` has no steps to stop between."""
        workers = [one for one in job.workers.present if one.number in job.workers.active]
        if not workers or workers[0].hello.asynchronous:
            return bool(workers)
        if not self._reports or not all(worker.present for worker in self._reports):
            self.release()
            needs_all = any(map(ranks_of, self._store.catalog.lasting_scopes_in_use()))
            for worker in workers if needs_all else workers[:1]:
                self._ask(worker)
        return self.is_still

    def note(self, sender: AnyMember, report: StepHeld) -> None:
        if sender not in self._reports or report.serial != self._reports[sender].serial:
            return
        self._reports[sender] = report
        self._most_pushes |= Counter(dict(report.pushes))
        for worker in [one for one, last in self._reports.items() if last.is_held and self._is_behind(one)]:
            self._ask(worker)

    def tick(self, elapsed_s: float) -> None:
        if any(report.is_held for report in self._reports.values()):
            self._held_s += elapsed_s

    def release(self) -> None:
        self._store.outbox.tell(self._reports, HoldStep(0))
        self._reports.clear()
        self._most_pushes.clear()
        self._held_s = 0.0

    def _ask(self, worker: AnyMember) -> None:
        self._reports[worker] = StepHeld(serial := next(self._serials), False, False, ())
        self._store.outbox.tell([worker], HoldStep(serial))

    def _is_behind(self, worker: AnyMember) -> bool:
        own = dict(self._reports[worker].pushes)
        shared = (ranks for ranks in self._most_pushes if not ranks or worker.number in ranks)
        return any(own.get(ranks, 0) < self._most_pushes[ranks] for ranks in shared)
