"""One job, from its first worker's request to join until the servers are ready for the next.

Only the coordinator decides what caused a failure. A process that notices one reports it here, and the first
report is sent to everyone, so that all workers raise the same error.
"""

import contextlib
import functools
import math
from collections.abc import Iterator

from kvserver.core.control.job.deadlock import DeadlockDetector
from kvserver.core.control.job.requests import WorkerRequests
from kvserver.core.control.job.workers import Elasticity, Workers
from kvserver.core.control.members import AnyMember, Peer, WorkerMember
from kvserver.core.control.phases import JobPhase, can_move, move
from kvserver.core.control.store.store import Store
from kvserver.core.names import gather_text
from kvserver.errors import Deadlock, JobEnded, KVStoreError, ServerLost, WorkerLost
from kvserver.limits import REDIAL_S, SHUTDOWN_GRACE_S, TICK_S
from kvserver.wire import control
from kvserver.wire.control import ClosedRounds, Control, Fail, JoinWorker, Left
from kvserver.wire.records import JobRecord
from kvserver.wire.replicas import CanResend, Placement

ENDED_BEFORE_ENTERING = Fail.of(JobEnded("the job finished before this worker could enter it"))
_TIMEOUTS_S = {JobPhase.ENDING: SHUTDOWN_GRACE_S}
# If a worker's place is taken, it waits this long. By then the one that has it may be known to be dead.
_PLACE_WAIT_S = REDIAL_S + 3 * TICK_S
# These errors mean that the reporting worker itself failed or was cut off. A lost server is noticed anyway.
_OWN_FAULTS = (WorkerLost.__name__, ServerLost.__name__)


class JobState:
    def __init__(self, store: Store, workers_max: int, elasticity: Elasticity | None) -> None:
        self.phase = JobPhase.FORMING
        self.failure: Fail | None = None
        self.workers = Workers(workers_max, elasticity, store.members, store.log)
        self.requests = WorkerRequests(self.workers, store)
        self.deadlock = DeadlockDetector()
        self.resends = store.replicas > 1
        """Whether workers hold each push until it is answered, since its segment may move."""
        self.departed_ranks: list[int] = []
        """The rank that each worker which has left cleanly had asked for. Whoever reads it empties it."""
        self.last_to_leave: Peer | None = None
        """In a store with a data directory, its `close()` returns only once the job's keys are saved."""
        self._store = store
        self._outbox = store.outbox
        self._now_s = 0.0
        self._due_s = math.inf
        """When the present phase times out."""
        self._members_seen = -1
        self._cannot_resend: set[Peer] = set()
        """The senders that may have a push under way from before `resends` was set."""
        self._clean_up_began: tuple[int, int] | None = None
        """The counts of changes among the servers, and of promotions, when the shards were sent `EndJob`."""
        self._closed_rounds: dict[Peer, ClosedRounds] = {}

    @property
    def waiting_for(self) -> str:
        """The workers or servers that the job needs in order to start or go on. Empty if there are none."""
        if self.phase is not JobPhase.FORMING:
            return self.requests.boundaries.shortage if self.requests.boundaries else ""
        absent = filter(None, [self.workers.absent_text, self._store.servers.absent_text])
        return f"{text} to join" if (text := " and ".join(absent)) else ""

    @property
    def can_start(self) -> bool:
        is_due = len(self.workers) == self.workers.wanted or self._due_s <= self._now_s
        return self.phase is JobPhase.FORMING and is_due and not self._store.servers.absent

    @property
    def is_steady(self) -> bool:
        """Whether it is not ending, so that servers can be added."""
        return self.phase in (JobPhase.FORMING, JobPhase.RUNNING)

    @property
    def allows_promotions(self) -> bool:
        is_running = self.phase is JobPhase.RUNNING and self.resends and not self._cannot_resend
        return is_running or self.phase is JobPhase.FORMING

    # Joining and leaving

    def admit(self, peer: Peer, hello: JoinWorker, waited_s: float) -> str:
        """Admit a worker, raise, or return what it has to wait for."""
        workers, is_fixed = self.workers, not self.workers.elasticity
        if self.phase is not JobPhase.FORMING:
            has_shrunk = is_fixed and self._store.persistent and len(workers.present) < len(workers)
            if has_shrunk or not (workers.present and can_move(self.phase, JobPhase.ENDING)):
                return "the previous job to end"
        if waited_s < _PLACE_WAIT_S and workers.is_taken(hello):
            return "its place in the job to become free"
        if self.phase is not JobPhase.FORMING and is_fixed and self._store.persistent:
            raise KVStoreError("these servers are running another job, and take one at a time")
        workers.admit(peer, hello)
        return ""

    def start(self) -> None:
        store, workers = self._store, self.workers
        workers.assign_ranks()
        self._enter(JobPhase.RUNNING)
        if workers.elasticity:
            self.requests.begin_steps()
        self.resends |= store.is_moving
        workers_min = workers.wanted_min if workers.elasticity else 0
        store.log.append(JobRecord(store.job_record.number + 1, len(workers), workers.wanted, workers_min))

    def resume(self) -> None:
        """Go on as the running job whose records a restarted coordinator has applied."""
        self._enter(JobPhase.RUNNING)
        for number, worker in enumerate(self.workers):
            if not worker.present:
                self._announce_departure(worker, number)

    def can_spare(self, member: AnyMember) -> bool:
        workers = self.workers
        is_running = bool(workers.elasticity) and self.phase is JobPhase.RUNNING
        return (
            is_running
            and workers.active != {member.number}
            and not (workers.is_anchored and not member.number)
        )

    def expel(self, member: AnyMember, how: str) -> None:
        error = member.lost(how)
        dropped = WorkerLost(f"{error}. It was dropped from the job, which goes on without it.")
        self._outbox.send(member.peer, Fail.of(dropped if self.can_spare(member) else error))
        self.remove(member, error)

    def remove(self, member: AnyMember, error: KVStoreError | None = None) -> None:
        """Before the start, another worker may take its place. Later, losing it ends a job of fixed size."""
        can_spare = self.can_spare(member)
        self.workers.dismiss(member)
        self._store.requests.models.forget(member.peer)
        if self.phase is JobPhase.FORMING:
            return
        if error and not can_spare:
            self.fail(error)
        elif self.phase is JobPhase.RUNNING:
            self._go_on_without(member, str(error or f"{member} left"))

    def fail(self, error: KVStoreError) -> None:
        if can_move(self.phase, JobPhase.ENDING):
            self.failure = Fail.of(error)
            self._enter(JobPhase.ENDING)
            self._outbox.tell(self.workers, self.failure)

    # Messages and time

    def receive(self, member: AnyMember, message: Control) -> None:
        """Take a message from a worker."""
        self.deadlock.reset()
        match message:
            case Fail() if self.phase is JobPhase.FORMING:
                self._outbox.send(member.peer, message)
                self.remove(member)
            case Fail() if self.can_spare(member) and self._fails_alone(member, message):
                self._outbox.send(member.peer, message)
                self.remove(member, message.error())
            case Fail():
                self.fail(message.error())
            case _ if self.phase is not JobPhase.RUNNING:
                pass
            case CanResend():
                self._cannot_resend.discard(member.peer)
            case control.Leave():
                self._leave(member)
            case _:
                with self.failing_on_error():
                    self.requests.serve(member, message, self._now_s)

    def note_closed_rounds(self, shard: Peer, report: ClosedRounds) -> None:
        if report.serial == self._store.log.counters["clean-ups"]:
            self._closed_rounds[shard] = report

    def note_reports(self) -> None:
        """Call it when all members have answered a probe."""
        boundaries, store = self.requests.boundaries, self._store
        if self.phase is not JobPhase.RUNNING:
            return
        if boundaries and boundaries.shortage:
            boundaries.advance()
        # It is no deadlock if a worker may still join, a deadline will drop one, or messages are held back.
        if self.waiting_for or self.requests.collectives.overdue(math.inf) or not store.is_committed:
            self.deadlock.reset()
        elif self.deadlock.proven_by([one.report for one in store.members.values() if one.report]):
            self._resolve_standstill()

    def tick(self, elapsed_s: float) -> None:
        self._now_s += elapsed_s
        collectives = self.requests.collectives
        while self.phase is JobPhase.RUNNING and (overdue := collectives.overdue(self._now_s)):
            late = self.workers[collectives.missing(overdue[0])[0]]
            self.expel(late, f"came too late for {gather_text(next(iter(overdue[0].values())))}")

    def advance(self, *, store_goes_on: bool) -> None:
        """Make the moves that are due. If the store ends with this job, its keys need no cleaning up."""
        is_overdue, is_empty = self._due_s <= self._now_s, not self.workers.on_host.total()
        match self.phase:
            case JobPhase.FORMING if self._members_seen != self._store.members.changes:
                self._note_arrivals()
            case JobPhase.RUNNING if is_empty:
                self._end()
            case JobPhase.RUNNING if self._store.is_moving and not self.resends:
                self._begin_resending()
            case JobPhase.ENDING if is_overdue or not self.workers.present:
                self._end()
            case JobPhase.CLEANING_UP if not store_goes_on or self._clean_up():
                self._enter(JobPhase.OVER)

    def _enter(self, phase: JobPhase) -> None:
        self.phase, self._due_s = move(self.phase, phase), self._now_s + _TIMEOUTS_S.get(phase, math.inf)
        if phase is JobPhase.RUNNING:
            hosts = [worker.hello.host for worker in self.workers.present]
            self._store.fit_to_workers(hosts, self.workers.wanted, self.workers[0].hello.deterministic)

    def _note_arrivals(self) -> None:
        workers, self._members_seen = self.workers, self._store.members.changes
        if workers.elasticity and workers.are_enough and not self._store.servers.absent:
            self._due_s = min(self._due_s, self._now_s + workers.elasticity.start_wait_s)
        else:
            self._due_s = math.inf
        if not self.can_start:
            self._outbox.tell(workers, control.Pending(self.waiting_for))

    def _begin_resending(self) -> None:
        self.resends, workers = True, self.workers
        senders: list[AnyMember] = [one for one in workers if one.job is not None]
        self._outbox.tell(senders, Placement(resends=True))
        # One that has left a job of fixed size may have a push in an open round, which nobody could send
        # again. It never answers, so no primary moves for the rest of that job.
        self._cannot_resend = {one.peer for one in senders if one.present or not workers.elasticity}

    @contextlib.contextmanager
    def failing_on_error(self) -> Iterator[None]:
        try:
            yield
        except KVStoreError as error:
            self.fail(error)

    def _fails_alone(self, worker: AnyMember, failure: Fail) -> bool:
        """In an anchored job only the anchor's failure ends the job, and not another worker's timeout."""
        workers = self.workers
        return workers.is_anchored or failure.kind in _OWN_FAULTS or worker.number not in workers.active

    def _leave(self, worker: WorkerMember) -> None:
        if self._store.log.is_replicated:
            # It may be the only one to have had an answer, which a restarted coordinator would need.
            self._outbox.after_confirmation(self.workers, functools.partial(self._let_go, worker))
        else:
            self._let_go(worker)

    def _let_go(self, worker: WorkerMember) -> None:
        if not worker.present or self.phase is not JobPhase.RUNNING:
            return
        if worker.hello.rank is not None:
            self.departed_ranks.append(worker.hello.rank)
        self.remove(worker)
        if self._store.durable and not self.workers.present:
            self.last_to_leave = worker.peer
        else:
            self._outbox.send(worker.peer, control.Stop())

    def _announce_departure(self, worker: AnyMember, number: int) -> None:
        self._store.to_shards.append(Left(number))
        here = [one for one in self.workers.present if one.hello.host == worker.hello.host]
        self._outbox.tell(here, Left(number))

    def _go_on_without(self, worker: AnyMember, change_text: str) -> None:
        self.deadlock.reset()
        if self.workers.elasticity:
            self._cannot_resend.discard(worker.peer)
        self._announce_departure(worker, worker.number or 0)
        if not self.workers.active:
            self._dismiss_all(ENDED_BEFORE_ENTERING)
            return
        with self.failing_on_error():
            self.requests.forget(worker.number or 0, change_text)

    def _dismiss_all(self, last_message: Control | None) -> None:
        for worker in self.workers.present:
            if last_message is not None:
                self._outbox.send(worker.peer, last_message)
            self.workers.dismiss(worker)
            self._store.requests.models.forget(worker.peer)

    def _resolve_standstill(self) -> None:
        """Nobody has anything left to do, and no message is on its way."""
        present = self.workers.present
        if leavers := [one for one in present if one.report and one.report.leaving]:
            self.deadlock.reset()  # They hold pushes for rounds that nobody else will join.
            self._leave(leavers[0])
        else:
            waits = [
                f"rank {worker.rank} waits for {worker.report.waiting}"
                for worker in present
                if worker.number in self.workers.active and worker.report
            ]
            self.fail(Deadlock(f"the workers wait for one another: {'; '.join(waits)}"))

    def _end(self) -> None:
        self._enter(JobPhase.CLEANING_UP)
        self._dismiss_all(None)

    def _clean_up(self) -> bool:
        """Ask the primaries which rounds have closed, again if they change. Return whether that is done."""
        store = self._store
        if self._clean_up_began != (state := (store.servers.changes, store.replica_sets.promotions)):
            self._clean_up_began, self._closed_rounds = state, {}
            store.to_shards.append(control.EndJob(store.log.next_number("clean-ups")))
        if not all(shard.peer in self._closed_rounds for shard in store.servers.numbered):
            return False
        undo = store.catalog.end_job(self._closed_rounds.values())
        self.workers.remove_records()
        store.log.append(JobRecord(store.job_record.number + 1, undo=undo))
        store.fit_to_workers([], 0, False)
        return True
