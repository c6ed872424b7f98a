"""The coordinator: admits each process, passes its messages to the store or the job, and watches it.

A store has zero or one job. An ordinary store opens for its job and closes with it, and a persistent one runs
one job after another. `phases` lists what each goes through.
"""

import contextlib
import functools
import logging
from collections import deque
from collections.abc import Iterator
from typing import Any

from kvserver.core.control.announcer import Announcer
from kvserver.core.control.disk.durability import Durability
from kvserver.core.control.job.identity import JobIdentity
from kvserver.core.control.job.job import ENDED_BEFORE_ENTERING, JobState
from kvserver.core.control.job.workers import Elasticity
from kvserver.core.control.members import AnyMember, Peer, ShardMember
from kvserver.core.control.outbox import Mail
from kvserver.core.control.partitions import Partitions
from kvserver.core.control.phases import JobPhase, StorePhase, can_move, move
from kvserver.core.control.probes import Probes
from kvserver.core.control.recovery import takeover
from kvserver.core.control.recovery.rejoining import CONNECT_S, Rejoining
from kvserver.core.control.recovery.succession import Succession
from kvserver.core.control.status import StatusTracker
from kvserver.core.control.store.store import CannotLeave, Store
from kvserver.core.control.waiting_room import WaitingRoom
from kvserver.errors import JobEnded, KVStoreError, Mismatch, ServerLost
from kvserver.limits import HEARTBEAT_TIMEOUT_S, PAUSE_WAIT_S, SHUTDOWN_GRACE_S, TICK_S, WORKERS_MAX
from kvserver.wire import control
from kvserver.wire.control import Control, Fail, JoinServer, JoinWorker, Role
from kvserver.wire.records import Fence
from kvserver.wire.replicas import Frozen, NoRoom, Rejoin, ReplicaComplete, Unreachable

logger = logging.getLogger("kvserver")

_WATCHERS_MAX = 64
_STOPPED = Fail.of(ServerLost("the servers were told to stop"))
_ENDED_FOR_SERVERS = Fail.of(JobEnded("the job finished before this server could join it"))
_ENDED_FOR_CLIENTS = Fail.of(
    JobEnded("the job has finished, and its servers with it. `kvserver serve --persistent` outlives jobs.")
)


class Coordinator:
    def __init__(
        self,
        workers: int | None,
        servers: int,
        *,
        elasticity: Elasticity | None = None,
        whole_keys: bool = False,
        persistent: bool = False,
        snapshot_every_s: float | None = None,
        replicas: int = 1,
        began_ns: int = 0,
        fence: Fence | None = None,
    ) -> None:
        """Without `workers`, each job's first worker gives its size. `whole_keys` cuts no key into pieces."""
        self.phase = StorePhase.FORMING
        self.store = store = Store(servers, replicas, persistent, snapshot_every_s is not None, whole_keys)
        self.job = None if persistent else JobState(store, workers or 1, elasticity)
        self.succession = Succession(store, began_ns, fence)
        self._job_size = workers, elasticity
        self._identity = JobIdentity(workers, elasticity, persistent)
        self._outbox = store.outbox
        self._waiting = WaitingRoom(store.outbox, self._admit)
        self._announcer, self._partitions = Announcer(store), Partitions(store)
        self._probes, self._tracker = Probes(store), StatusTracker(store)
        self.disk = None if snapshot_every_s is None else Durability(store, snapshot_every_s, self.receive)
        self._watchers: deque[Peer] = deque(maxlen=_WATCHERS_MAX)
        self._now_s = self._stopped_s = 0.0
        self._state_seen: tuple[object, ...] = ()
        self._failure: Fail | None = None
        self._rejoining: Rejoining | None = None
        self._has_retired = False

    @property
    def failure(self) -> Fail | None:
        """Why the store has ended. An ordinary one ends with its job's error."""
        return (self.job.failure if self.job and not self.store.persistent else None) or self._failure

    @property
    def waiting_for(self) -> str:
        """What the store or its job needs in order to start or go on. Empty if there is nothing."""
        if self.phase is StorePhase.RECOVERING:
            return "the members of the running job to come back"
        if self.phase is StorePhase.LOADING:
            return "the snapshot to be loaded"
        if self.job and self.job.can_start and self.disk and self.disk.saves.holds_up_next_job:
            return "the store to be saved"
        if self.job:
            return self.job.waiting_for
        return f"{absent} to join" if (absent := self.store.servers.absent_text) else ""

    @property
    def is_open(self) -> bool:
        return self.phase in (StorePhase.LOADING, StorePhase.SERVING)

    @property
    def client_count(self) -> int:
        """Those that wait to join are counted too."""
        return len(self.store.clients) + len(self._waiting)

    def status(self) -> dict[str, Any]:
        job, state = self.job, "idle" if self.phase is StorePhase.SERVING else self.phase.value
        if job and job.phase is not JobPhase.OVER and self.phase is not StorePhase.RECOVERING:
            state = job.phase.value
        failure = self.failure or (job.failure if job else None)
        summary = {"state": state, "error": failure and failure.text, "waiting_for": self.waiting_for or None}
        disk = self.disk.status() if self.disk else {"snapshot_age_s": None, "snapshot_error": None}
        return summary | disk | self._tracker.describe(job)

    def sender_number(self, peer: Peer) -> int | None:
        """What the data ports know a worker or a client by."""
        member = self.store.members.get(peer)
        return None if member is None or member.is_shard else member.number

    # What the driver calls

    def receive(self, peer: Peer, message: Control) -> None:
        member = self.store.members.get(peer)
        if isinstance(message, control.AskStatus):
            self._outbox.send(peer, control.Status(self.status()))
            if message.watching and peer not in self._watchers:
                self._watchers.append(peer)
        elif isinstance(message, control.HangUp):
            self.disconnected(peer)
            self._waiting.pop(peer, None)
        elif member is not None:
            member.silent_s = 0.0
            with self._ending_on_error():
                self._receive_from(member, message)
        elif peer in self._waiting:
            self._waiting.receive(peer, message)
        elif isinstance(message, JoinWorker | JoinServer):
            self._waiting.add(peer, message)
        elif self._rejoining or (isinstance(message, Rejoin) and self._begin_recovery(peer)):
            assert self._rejoining is not None
            self._rejoining.receive(peer, message)

    def disconnected(self, peer: Peer, how: str = "died or lost its connection") -> None:
        self._waiting.disconnected(peer)
        if peer in self._watchers:
            self._watchers.remove(peer)
        if self._rejoining:
            self._rejoining.disconnected(peer)
        member = self.store.members.get(peer)
        if member and member.is_worker and self.job and self.job.phase is JobPhase.FORMING:
            self.job.remove(member)
            self._waiting.add(peer, member.hello, is_connected=False)
        elif member:
            self._expel(member, how)

    def tick(self, elapsed_s: float) -> None:
        # If this process was paused, do not count that time as silence of the others.
        elapsed_s = min(elapsed_s, 2 * TICK_S)
        self._now_s += elapsed_s
        self._check_heartbeats(elapsed_s)
        self._waiting.tick(elapsed_s)
        self.store.clients.bulk.tick()
        for peer in self._rejoining.tick(elapsed_s) if self._rejoining else ():
            self._outbox.send(peer, control.Ping())
        if self.job:
            self.job.tick(elapsed_s)
        if self.disk:
            self.disk.tick(elapsed_s)
        if self.phase in (StorePhase.SERVING, StorePhase.CLOSING):
            self._probes.begin_if_due(self._now_s)

    def drain(self) -> Mail:
        """Make the moves that are due, and return the messages to send."""
        if self._has_retired:
            return []
        while True:
            with self._ending_on_error():
                self._advance()
            state = self.phase, self.job, self.job and self.job.phase, self.store.members.changes
            if state == self._state_seen:
                break
            self._state_seen = state
            self._waiting.retry()
        if self.failure or self.phase is StorePhase.OVER:
            mail = self._outbox.take_stops() + self._outbox.take_urgent()
        else:
            mail = self._announcer.drain(self.job)
        if self.store.replicas > 1 and self.store.record:
            has_ended = bool(self.failure) or (self.store.persistent and self.phase is StorePhase.STOPPING)
            self.succession.update_fence(
                has_told_of_gone=self._announcer.has_told_of_gone, has_ended=has_ended
            )
            if self.phase is StorePhase.SERVING and self.succession.has_handed_over():
                self._retire()
        return mail

    def abort(self, error: KVStoreError) -> None:
        """End the job and the store with this error."""
        if self.phase not in (StorePhase.STOPPING, StorePhase.OVER):
            self._failure, self._rejoining = self._failure or Fail.of(error), None
            self._close()
            if self.job:
                self.job.fail(error)
            if self.disk:
                self.disk.abandon(self.job, Fail.of(error))

    def step_down(self, error: KVStoreError) -> None:
        """Exit, as its own shard has no log yet. The store ends too, unless it was taken over."""
        if self.succession.has_taken_over and self.phase is StorePhase.SERVING:
            self._retire()
        else:
            self.abort(error)

    # Joining and leaving

    def _admit(self, peer: Peer, hello: JoinWorker | JoinServer, waited_s: float) -> str:
        """Admit a process, raise, or return what it has to wait for."""
        store, role = self.store, hello.role if isinstance(hello, JoinWorker) else None
        if self.phase is StorePhase.RECOVERING or self._has_retired:
            return self.waiting_for or "the next coordinator"
        is_closed = not can_move(self.phase, StorePhase.CLOSING)
        if self.failure or (is_closed and not (role is Role.SNAPSHOTS and self.phase is StorePhase.CLOSING)):
            raise self._farewell(role).error()
        if isinstance(hello, JoinWorker) and role is Role.WORKER:
            job = self._job_for(hello)
            return self._identity.check(hello, job.workers) or job.admit(peer, hello, waited_s)
        if isinstance(hello, JoinWorker):
            if not (store.is_loaded or (store.record and role is Role.SNAPSHOTS)):
                return self.waiting_for or "the store to open"
            store.clients.admit(peer, hello)
        else:
            store.admit_server(peer, hello)
        return ""

    def _job_for(self, hello: JoinWorker) -> JobState:
        workers, elasticity = self._job_size
        if workers is None and hello.expected_workers is None:
            raise Mismatch(
                "these servers take jobs of any size, so a worker must say how many workers its job has. "
                "Start it with torchrun, set KV_WORKERS, or pass num_workers= to create."
            )
        if self.job is None or self._is_abandoned(self.job):
            self.job = JobState(
                self.store, workers or min(hello.expected_workers or 1, WORKERS_MAX), elasticity
            )
        return self.job

    def _give_way(self, job: JobState) -> None:
        """Send a forming job's workers back to wait, behind those that are waiting already."""
        for worker in (workers := list(job.workers)):
            job.remove(worker)
        self._waiting.retry()
        for worker in workers:
            self._waiting.add(worker.peer, worker.hello)

    def _is_abandoned(self, job: JobState) -> bool:
        return self.store.persistent and job.phase is JobPhase.FORMING and not job.workers

    def _farewell(self, role: Role | None) -> Fail:
        """What a process is told that comes, or is still here, when the store closes."""
        if self.failure or self.store.persistent:
            return self.failure or _STOPPED
        return {None: _ENDED_FOR_SERVERS, Role.WORKER: ENDED_BEFORE_ENTERING}.get(role, _ENDED_FOR_CLIENTS)

    def _check_heartbeats(self, elapsed_s: float) -> None:
        """A server gets the shortest timeout any worker asked for, unless a persistent store needs it."""
        workers = self.job.workers.present if self.job else []
        shortest_s = min((one.hello.heartbeat_timeout_s for one in workers), default=HEARTBEAT_TIMEOUT_S)
        for member in list(self.store.members.values()):
            patience_s = getattr(member.hello, "heartbeat_timeout_s", shortest_s)
            is_needed = member.is_shard and self.store.persistent and member.present
            if is_needed and member.silent_s > patience_s and not self.store.can_spare(member):
                patience_s = max(patience_s, PAUSE_WAIT_S)
            if member.present and member.silent_s > patience_s:
                self._expel(member, f"was silent for {patience_s:g} s: it is frozen, or cut off")
            member.silent_s += elapsed_s
            self._outbox.tell([member], control.Ping())

    def _expel(self, member: AnyMember, how: str) -> None:
        had_failed = self.failure is not None
        with self._ending_on_error():
            if member.is_client:
                self.store.clients.drop(member, how)
            elif member.is_shard and not self._lose_server(member, error := member.lost(how)):
                self.abort(self.store.explain(member, error))
                self._outbox.send(member.peer, Fail.of(error))
                self.store.members.remove(member)
            elif self.job and not member.is_shard:
                self.job.expel(member, how)
        self.succession.may_be_cut_off |= self.failure is not None and not had_failed

    def _lose_server(self, shard: ShardMember, error: KVStoreError) -> bool:
        """Go on without it, if that loses nothing. Before the store opens, another may take its place."""
        if self.store.record is None:
            self._outbox.send(shard.peer, Fail.of(error))
            self.store.servers.remove(shard)
            return True
        is_going_on = not self.failure and self.phase not in (StorePhase.STOPPING, StorePhase.OVER)
        return is_going_on and (self.store.lose(shard, error) or self._reload_without(shard, error))

    def _reload_without(self, shard: ShardMember, error: KVStoreError) -> bool:
        """Replace what was lost with a shard from the data directory. That ends the job."""
        is_own = shard.hello.coordinates and not shard.hello.shard
        if self.disk is None or is_own or not self.is_open or len(self.store.servers.numbered) < 2:
            return False
        error = ServerLost(f"{error}. The store is being loaded again from its data directory.")
        logger.warning("%s", error)
        if self.job and self.job.phase is not JobPhase.FORMING:
            self.job.fail(error)
        if self.phase is StorePhase.SERVING:
            self._enter(StorePhase.LOADING)
        self.disk.abandon(self.job, Fail.of(error))
        self.store.empty_without(shard, Fail.of(error))
        return True

    # Messages from members

    def _receive_from(self, member: AnyMember, message: Control) -> None:
        match message:
            case control.Ping():
                pass
            case control.Confirmed(serial):
                self._outbox.confirm(member.peer, serial)
            case control.Report() if not member.is_client:
                self._probes.note(member, message)
            case Rejoin():
                self._expel(member, "came back too late to the restarted coordinator")
            case Unreachable():
                # That server may have died, which takes a moment to notice.
                servers = [one for one in self.store.members.values() if isinstance(one.hello, JoinServer)]
                self._outbox.after_confirmation(servers, functools.partial(self._judge, member, message))
            case _ if member.is_shard:
                self._receive_from_shard(member, message)
            case _ if self.disk and self._may_ask(member) and self.disk.takes(member, message):
                pass
            case _ if member.is_client:
                self.store.clients.receive(member, message)
            case _ if self.job:
                self.job.receive(member, message)

    def _may_ask(self, member: AnyMember) -> bool:
        is_running = self.job is not None and self.job.phase is JobPhase.RUNNING
        return member.job is not None and (member.is_client or (member.is_worker and is_running))

    def _receive_from_shard(self, shard: ShardMember, message: Control) -> None:
        store = self.store
        match message:
            case control.Leave() if shard.number is None:
                self._lose_server(shard, shard.lost("was stopped by SIGTERM"))
            case Fail(kind) if kind == ServerLost.__name__ or shard.number is None:
                if not self._lose_server(shard, message.error()):
                    self.abort(message.error())
            case Fail() if self.job and self.job.phase is JobPhase.RUNNING:
                self.job.fail(message.error())
            case Fail() if not (self.job and self.job.failure):
                logger.warning("%s has met an error outside any job: %s", shard, message.text)
            case _ if self.failure or shard.number is None:
                pass
            case control.Leave() if self.is_open:
                store.leave(shard)
            case control.Stop() if store.persistent:
                self._close()
            case ReplicaComplete() | Frozen():
                store.replica_sets.note(message)
            case NoRoom():
                store.note_no_room(message)
            case control.ClosedRounds() if self.job:
                self.job.note_closed_rounds(shard.peer, message)
            case control.Left(number, cause) if number in store.clients:
                how = f"sent {shard.name} a message that it refused"
                store.clients.drop(store.clients[number], f"{how} ({cause})" if cause else how)

    def _judge(self, reporter: AnyMember, report: Unreachable) -> None:
        if not reporter.present or report.shard in self.store.servers.gone or self.failure:
            return
        shard = next((one for one in self.store.servers.shards if one.number == report.shard), None)
        if reporter.is_client or not (
            shard and self._partitions.drop_a_server(self.job, reporter, shard, report.text)
        ):
            self._receive_from(reporter, Fail(ServerLost.__name__, report.text))

    # Phases

    def _advance(self) -> None:
        store, job = self.store, self.job
        self._outbox.run_confirmed_actions()
        store.clients.bulk.advance(has_job=bool(store.job_record.first_workers))
        if self._probes.finish_if_answered():
            self._tracker.note_wave(job)
            store.catalog.machines.note_reports()
            if job:
                job.note_reports()
        if (
            job
            and job.phase is JobPhase.FORMING
            and self._identity.must_give_way(job.workers, self._waiting.hellos)
        ):
            self._give_way(job)
        elif job:
            self._advance_job(job)
        if self.disk and store.record and not self.failure:
            self.disk.advance(self.job, is_closing=self.phase is StorePhase.CLOSING)
        match self.phase:
            case StorePhase.FORMING if self._can_open():
                store.open()
                store.log.append(self.succession.lineage)
                self._enter(StorePhase.LOADING)
            case StorePhase.RECOVERING if self._rejoining and self._rejoining.is_over:
                self._finish_recovery(self._rejoining)
            case StorePhase.LOADING if store.is_loaded:
                self._enter(StorePhase.SERVING)
            case StorePhase.CLOSING if self._can_stop():
                self._stop_servers()
            case StorePhase.STOPPING if self._have_servers_stopped():
                self._enter(StorePhase.OVER)
        if self.is_open or (self.phase is StorePhase.CLOSING and store.record and not self.failure):
            job = self.job
            may_add, may_promote = (job.is_steady, job.allows_promotions) if job else (True, True)
            store.advance(may_add_servers=self.is_open and may_add, may_promote=self.is_open and may_promote)

    def _advance_job(self, job: JobState) -> None:
        store = self.store
        job.advance(store_goes_on=store.persistent and not self.failure)
        if job.can_start and self.phase is StorePhase.SERVING and self._announcer.has_undone:
            if not (self.disk and self.disk.saves.holds_up_next_job):
                job.start()
        elif (
            self.phase is StorePhase.CLOSING and job.workers.present and can_move(job.phase, JobPhase.ENDING)
        ):
            # A job whose workers have all left is finishing by itself.
            if not (self.disk and job.phase is JobPhase.RUNNING) or self.disk.may_end(job):
                job.fail(_STOPPED.error())
        elif not store.persistent and (job.failure or job.phase is JobPhase.OVER):
            self._close()
        elif store.persistent and (job.phase is JobPhase.OVER or self._is_abandoned(job)):
            if job.failure and self.phase is StorePhase.SERVING:
                logger.warning("a job failed, and its closed rounds are kept: %s", job.failure.text)
            if self.disk and job.phase is JobPhase.OVER:
                self.disk.saves.note_job_ended(job)
            self.job = None

    def _enter(self, phase: StorePhase) -> None:
        self.phase = move(self.phase, phase)

    def _can_open(self) -> bool:
        if not self.store.persistent:
            return self.job is not None and self.job.can_start
        # The servers of a store that has outlived its last coordinator need time to connect.
        return not self.store.servers.absent and (self.store.replicas == 1 or self._now_s >= CONNECT_S)

    def _close(self) -> None:
        if can_move(self.phase, StorePhase.CLOSING):
            self._enter(StorePhase.CLOSING)
            for client in list(self.store.clients.values()):
                if client.hello.role is not Role.SNAPSHOTS:
                    self.store.clients.remove(client, self._farewell(client.hello.role))

    def _can_stop(self) -> bool:
        if self.job and self.job.phase is not JobPhase.OVER:
            return False
        return bool(self.failure) or self.disk is None or self.disk.is_finished

    def _stop_servers(self) -> None:
        self._enter(StorePhase.STOPPING)
        self._stopped_s = self._now_s
        for client in list(self.store.clients.values()):
            self.store.clients.remove(client, self._farewell(client.hello.role))
        self._outbox.tell(self.store.servers.shards, self.failure or control.Stop())
        for peer in self._watchers:
            self._outbox.send(peer, control.Status(self.status()))

    def _have_servers_stopped(self) -> bool:
        """The shard in the coordinator's own process ends with it."""
        others = [one for one in self.store.servers.shards if one.hello.shard or not one.hello.coordinates]
        return self._now_s >= self._stopped_s + SHUTDOWN_GRACE_S or not any(one.present for one in others)

    @contextlib.contextmanager
    def _ending_on_error(self) -> Iterator[None]:
        """A persistent store stops in good order if a server that is to leave has nobody to hand over to."""
        try:
            yield
        except KVStoreError as error:
            if isinstance(error, CannotLeave) and self.store.persistent:
                logger.warning("%s, so the store stops", error)
                self._close()
            else:
                self.abort(error)

    # Outliving a coordinator

    def _begin_recovery(self, peer: Peer) -> bool:
        """A member of a store that has lost its coordinator has connected. Return whether to listen to it."""
        store = self.store
        if self.phase is not StorePhase.FORMING or store.replicas == 1:
            # A coordinator that never opened a store is about to exit, so the member waits for the next one.
            if store.record:
                self.succession.dismiss(peer, [], "came back too late to the restarted coordinator")
            return False
        self._enter(StorePhase.RECOVERING)
        self._rejoining = Rejoining(self.succession.fence)
        for member in list(store.members.values()):
            (self.job.remove if self.job and member.is_worker else store.servers.remove)(member)
            self._waiting.add(member.peer, member.hello)
        return True

    def _finish_recovery(self, rejoining: Rejoining) -> None:
        if (may_take_over := self.succession.may_take_over(rejoining)) is None:
            return
        self._rejoining = None
        self._enter(StorePhase.SERVING if may_take_over else StorePhase.FORMING)
        if may_take_over:
            self.job = takeover.apply_log(self.store, self.succession, rejoining)
            takeover.catch_up(self.store, self.job, rejoining, self.receive)

    def _retire(self) -> None:
        """Exit, and leave the store to the next coordinator."""
        self._enter(StorePhase.OVER)
        self._has_retired = True
