"""Decides when the keys are saved: at intervals during a job, when a job has ended, and when the store stops.

A save first freezes the keys, which takes a moment. Meanwhile no job starts or takes a step, and no key is
deleted. The writer then reads and writes them while training goes on.
"""

from dataclasses import dataclass

from kvserver.core.control.disk.held_step import HOLD_S_MAX, HeldStep
from kvserver.core.control.job.job import JobState
from kvserver.core.control.members import Peer
from kvserver.core.control.phases import JobPhase
from kvserver.core.control.store.store import Store
from kvserver.errors import CheckpointError
from kvserver.wire.control import Fail, Stop
from kvserver.wire.persistence import SaveDue, SaveWritten

# After a failure, the next attempt comes no later than this.
_RETRY_S = 30.0
_RETRIES_AT_ONCE_MAX = 20


@dataclass
class _Save:
    due: SaveDue
    job: JobState | None
    """The job that was running when it began."""
    is_held: bool
    follows_job: bool
    is_frozen: bool = False
    is_valid: bool = True


class Saves:
    def __init__(self, store: Store, every_s: float) -> None:
        self.writer: tuple[Peer, int] | None = None
        """The writer, and the id of its request, while it waits for a save."""
        self.step = HeldStep(store)
        self.age_s = 0.0
        self.has_written_last = False
        self._store = store
        self._catalog = store.catalog
        self._every_s = self._wait_s = every_s
        self._save: _Save | None = None
        self._ended_job: JobState | None = None
        self._retries = 0

    @property
    def is_freezing(self) -> bool:
        return self._save is not None and not self._save.is_frozen

    @property
    def holds_up_next_job(self) -> bool:
        return self._ended_job is not None or self.is_freezing

    def note_job_ended(self, job: JobState) -> None:
        self.step.release()
        self._ended_job = job
        is_saving_all = self._save is not None and self._save.due.is_whole
        if not (self._catalog.changed or self._catalog.needs_whole_save or is_saving_all):
            self._answer_job(Stop())

    def save_all_soon(self) -> None:
        self._catalog.needs_whole_save, self._wait_s = True, 0.0

    def tick(self, elapsed_s: float) -> None:
        self.age_s += elapsed_s
        self._wait_s -= elapsed_s
        self.step.tick(elapsed_s)

    def end_long_hold(self) -> str:
        """Return the problem, if there was one to end."""
        if not self.step.has_lasted_too_long:
            return ""
        self.step.release()
        self._wait_s = self._every_s
        return f"has put off a save, since the job did not stop between two steps within {HOLD_S_MAX:g} s"

    def advance(self, job: JobState | None, *, is_closing: bool) -> None:
        if self._save or self.writer is None or self.has_written_last:
            return
        is_due = self._wait_s <= 0
        if job is None or job.phase is JobPhase.FORMING:
            if self._ended_job or is_closing or (is_due and self._catalog.needs_whole_save):
                self._begin(None, is_last=is_closing and job is None)
        elif job.phase is JobPhase.RUNNING and is_due and not is_closing:
            if not (self._catalog.needs_whole_save or self._catalog.has_lasting_keys_in_use):
                self._wait_s = self._every_s
            elif self.step.request(job):
                self._begin(job, is_last=False)

    def check(self, *, is_closing: bool) -> bool:
        """The writer has frozen the keys, or is about to commit them. Return whether it may go on."""
        if (save := self._save) is None:
            return False
        if not save.is_frozen:
            is_running = save.job is None or save.job.phase is JobPhase.RUNNING
            save.is_frozen, save.is_valid = True, is_running and (self.step.is_still or not save.is_held)
            if not is_closing:
                self.step.release()
        return save.is_valid

    def note_written(self, report: SaveWritten) -> None:
        """Raises if the store's last save has failed."""
        if (save := self._save) is None:
            return
        self._save = None
        if not save.is_frozen:
            self.step.release()
        if report.problem and report.may_retry and self._retries < _RETRIES_AT_ONCE_MAX:
            self._catalog.needs_whole_save |= save.due.is_whole
            self._wait_s, self._retries = (
                (self._wait_s if save.is_valid else self._every_s),
                self._retries + 1,
            )
            return
        self._retries, self._wait_s = 0, min(self._every_s, _RETRY_S) if report.problem else self._every_s
        self._catalog.needs_whole_save |= bool(report.problem)
        self.age_s *= bool(report.problem)
        if save.follows_job:
            self._catalog.changed.clear()
            failure = CheckpointError(
                f"what this job has left is only in memory, since the store {report.problem}"
            )
            self._answer_job(Fail.of(failure) if report.problem else Stop())
        if save.due.is_last and report.problem:
            raise CheckpointError(f"the last snapshot has failed: the store {report.problem}")
        self.has_written_last = save.due.is_last

    def note_writer_lost(self) -> None:
        self.writer = None
        self.note_written(SaveWritten(0, "has lost the process that writes to its disk", may_retry=True))

    def abandon(self, job: JobState | None, failure: Fail) -> None:
        self._save = self.writer = None
        self._ended_job = self._ended_job or job
        self._answer_job(failure)

    def _begin(self, job: JobState | None, *, is_last: bool) -> None:
        assert self.writer is not None
        (peer, id), self.writer = self.writer, None
        due = SaveDue(id, self._catalog.needs_whole_save, is_last)
        self._save = _Save(due, job, self.step.is_still, self._ended_job is not None)
        self._catalog.needs_whole_save = False
        self._store.outbox.send(peer, self._save.due)

    def _answer_job(self, answer: Stop | Fail) -> None:
        job, self._ended_job = self._ended_job, None
        if job is not None and job.last_to_leave is not None:
            self._store.outbox.send(job.last_to_leave, answer)
            job.last_to_leave = None
