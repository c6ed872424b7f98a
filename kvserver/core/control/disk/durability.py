"""The coordinator's side of a data directory: it directs the writer, a process that loads and writes it.

What the store has acknowledged is on the disk. So a writer that is lost is simply started again, and a store
that loses a server's only copy of something is emptied and loaded again.
"""

import logging
from collections.abc import Callable
from typing import Any

from kvserver.core.control.disk.held_step import HOLD_S_MAX
from kvserver.core.control.disk.saves import Saves
from kvserver.core.control.disk.write_ahead import WriteAhead
from kvserver.core.control.job.job import JobState
from kvserver.core.control.members import AnyMember, Peer
from kvserver.core.control.store.store import Store
from kvserver.errors import KVStoreError
from kvserver.wire import persistence
from kvserver.wire.control import Control, Fail, Refused, Role
from kvserver.wire.keys import Commit, Declare, Delete, Done

logger = logging.getLogger("kvserver")


class Durability:
    def __init__(self, store: Store, save_every_s: float, deliver: Callable[[Peer, Control], None]) -> None:
        self.saves = Saves(store, save_every_s)
        self.changes = WriteAhead(store, deliver)
        self.has_opened = False
        """A writer of this coordinator has been ready. Until then, an unusable directory is fatal."""
        self.lost_writer = ""
        """The label of the last that was lost. If it is only frozen, it has to be killed."""
        self._store = store
        self._writer: AnyMember | None = None
        self._problems: dict[type, str] = {}
        """For each kind of the writer's reports, the error in the last one."""
        self._closing_s: float | None = None

    @property
    def is_finished(self) -> bool:
        """Whether a store that is closing has nothing left to write."""
        return not self._store.is_loaded or (self.saves.has_written_last and not self.changes.is_busy)

    def status(self) -> dict[str, Any]:
        return {
            "snapshot_age_s": self.saves.age_s,
            "snapshot_error": next(iter(self._problems.values()), None),
        }

    def takes(self, member: AnyMember, message: Control) -> bool:
        """Handle a message of a client or a worker, if it concerns the disk."""
        if member.hello.role is Role.SNAPSHOTS:
            return self._takes_from_writer(member, message)
        if isinstance(message, Commit | Delete):
            self.changes.add(member, message)
        elif isinstance(message, persistence.StepHeld):
            self.saves.step.note(member, message)
        else:
            return (
                isinstance(message, Declare) and member.is_worker and self.changes.postpones(member, message)
            )
        return True

    def tick(self, elapsed_s: float) -> None:
        self.saves.tick(elapsed_s)
        if self._closing_s is not None:
            self._closing_s += elapsed_s

    def advance(self, job: JobState | None, *, is_closing: bool) -> None:
        if self._writer is not None and not (self._writer.present or self.saves.has_written_last):
            self._note_writer_lost(self._writer)
        if is_closing and self._closing_s is None:
            self._closing_s = 0.0
        if not is_closing and (problem := self.saves.end_long_hold()):
            self._note_problem(persistence.SaveWritten, problem)
        # The writer exits after the last save, so that save waits for every change.
        awaits_changes = is_closing and job is None and self.changes.is_busy
        if not (self.changes.is_deleting_keys or awaits_changes):
            self.saves.advance(job, is_closing=is_closing)
        self.changes.advance(may_delete_keys=not self.saves.is_freezing)
        if job and self.changes.is_busy:
            job.deadlock.reset()

    def may_end(self, job: JobState) -> bool:
        """For a store that is closing: whether its job has stopped between two steps, or has had time to."""
        is_late = (self._closing_s or 0) > HOLD_S_MAX
        return is_late or not self._store.catalog.has_lasting_keys_in_use or self.saves.step.request(job)

    def abandon(self, job: JobState | None, failure: Fail) -> None:
        """What is in memory will never be written, since the store has failed or has lost a part of it."""
        self.changes.clear()
        self.saves.abandon(job, failure)

    def _takes_from_writer(self, writer: AnyMember, message: Control) -> bool:
        store = self._store
        answer: Control | None = None
        match message:
            case persistence.OpenDirectory(id):
                self._replace_writer(writer)
                answer = persistence.DirectoryTask(
                    id, not store.is_loaded, store.is_loaded and not self.has_opened
                )
            case persistence.DirectoryReady(id):
                self._note_ready(message)
                answer = Done(id)
            case persistence.AwaitChange(id):
                self.changes.writer = writer.peer, id
            case persistence.ChangeWritten():
                self._note_problem(type(message), message.problem)
                self.changes.note_written(writer.peer, message)
            case persistence.AwaitSave(id):
                self.saves.writer = writer.peer, id
            case persistence.CheckSave(id):
                is_valid = self.saves.check(is_closing=self._closing_s is not None)
                answer = (
                    Done(id) if is_valid else Refused(id, KVStoreError.__name__, "its keys were changing")
                )
            case persistence.SaveWritten(id, problem, may_retry):
                if not may_retry:
                    self._note_problem(type(message), problem)
                self.saves.note_written(message)
                answer = Done(id)
            case Fail() if not self.has_opened:
                raise message.error()
            case Fail():
                self._note_problem(Fail, f"cannot use its data directory: {message.text}")
                return False
            case _:
                return False
        if answer is not None:
            store.outbox.send(writer.peer, answer)
        return True

    def _replace_writer(self, writer: AnyMember) -> None:
        if (old := self._writer) is not None:
            if old.present:
                self._store.clients.drop(old, "has been replaced")
            self._note_writer_lost(old)
        if not self._store.is_loaded:
            self._store.empty()  # The last writer may have loaded a part.
        self._writer = writer

    def _note_ready(self, report: persistence.DirectoryReady) -> None:
        store = self._store
        if not store.is_loaded:
            store.requests.models.restore_deleted(report.deleted)
            store.set_loaded(True)
        elif not self.has_opened:
            self.saves.save_all_soon()
        if not self.has_opened:
            self.saves.age_s = report.snapshot_age_s
        self.has_opened = True
        self._note_problem(Fail, "")

    def _note_writer_lost(self, writer: AnyMember) -> None:
        self._writer, self.lost_writer = None, writer.hello.label
        logger.warning(
            "the process that writes to the disk (%s) is gone, and is started again", self.lost_writer
        )
        self.changes.note_writer_lost()
        self.saves.note_writer_lost()

    def _note_problem(self, kind: type, problem: str) -> None:
        self._problems.pop(kind, None)
        if problem:
            self._problems[kind] = f"the store {problem}"
            logger.error("the store %s", problem)
