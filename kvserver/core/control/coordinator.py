"""The coordinator: starts the job, places keys, runs barriers, and decides how the job ends.

Only the coordinator decides what caused a failure. A process that notices one reports it here, and the first
report is sent to everyone, so that all workers raise the same error.
"""

import math
from collections import deque
from collections.abc import Callable
from enum import Enum
from typing import Any

from kvserver.core.control.clients import Client, Clients
from kvserver.core.control.key_catalog import Catalog
from kvserver.core.control.ledger import Ledger
from kvserver.core.control.membership import AnyMember, Elasticity, Membership, Peer
from kvserver.core.control.probes import Probes
from kvserver.core.control.start_messages import StartMessages
from kvserver.core.control.step_boundaries import StepBoundaries
from kvserver.core.control.store_requests import StoreRequests
from kvserver.core.control.strays import Strays
from kvserver.core.control.worker_requests import WorkerRequests
from kvserver.core.names import gather_text
from kvserver.errors import Deadlock, JobEnded, KVStoreError, ServerLost, WorkerLost
from kvserver.limits import (
    FIRST_CLIENT,
    REDIAL_S,
    RELAY_START_S,
    SHUTDOWN_GRACE_S,
    TICK_S,
    WORKERS_MAX,
)
from kvserver.wire import control
from kvserver.wire.books import Fence
from kvserver.wire.control import Control, Fail, JoinServer, JoinWorker, Role
from kvserver.wire.keys import Declare, Free, GiveBack, KeyRequest
from kvserver.wire.replicas import Unreachable


class Phase(Enum):
    FORMING = "forming"
    STARTING = "starting"
    RUNNING = "running"
    ENDING = "ending"
    """The workers have been told of a failure. The servers stay until they are gone, so that no worker
    mistakes a closing server for the cause."""
    CLEANING_UP = "cleaning up"
    """Persistent servers are bringing their keys to closed rounds, for the next job."""
    STOPPING = "stopping"
    OVER = "over"


_UNDER_WAY = (Phase.STARTING, Phase.RUNNING)
# These errors mean that the reporting worker itself failed or was cut off. A lost server is noticed anyway.
_OWN_FAULTS = (WorkerLost.__name__, ServerLost.__name__)
_WATCHERS_MAX = 64
_ENDED_FOR_CLIENTS = (
    "the job has finished, and its servers with it. `kvserver serve --persistent` outlives jobs."
)
_ENDED = "the job finished before this worker could enter it"


class Coordinator:
    _start_messages: StartMessages
    """Set when the job leaves `Phase.FORMING`."""
    replicas = 1
    fence: Fence | None = None
    """With replicas: it must be on the disk before anything that `drain` has returned is sent."""

    def __init__(
        self, workers: int, servers: int, whole_keys: bool = False, elasticity: Elasticity | None = None
    ) -> None:
        """`whole_keys` keeps every key in one piece. That also happens if the servers have an updater."""
        self._whole_keys = whole_keys
        self._watchers: deque[Peer] = deque(maxlen=_WATCHERS_MAX)
        self._outbox: list[tuple[Peer, Control]] = []
        self._now_s = 0.0
        self._early: dict[Peer, tuple[float, JoinWorker]] = {}
        """Workers whose place is taken, and when to try again: by then its holder may be known to be dead."""
        self._strays = Strays(self._send)
        self._clients = Clients(self._send, self._tell_servers, self._start_client, self._client_removed)
        self._ledger = Ledger(is_kept=self.replicas > 1)
        self.departed_ranks: list[int] = []
        """The rank that each worker which has left cleanly had asked for. Whoever reads it empties it."""
        self.log_lines: list[tuple[int, str]] = []
        """Each with its level. Whoever reads it empties it."""
        self._store: StoreRequests | None = None
        """Set once keys can be placed."""
        self._form(Membership(workers, servers, elasticity))

    def _form(self, members: Membership) -> None:
        """Set up what lasts for one job."""
        self.phase = Phase.FORMING
        self.failure: Fail | None = None
        self.members, members.ledger = members, self._ledger
        self._requests = WorkerRequests(members, self._send, self._free)
        self._probes = Probes(members, self._send)
        self._unready: set[Peer] = set()
        """The shards that have yet to send `Serving`."""
        self._due_s = math.inf
        """When the present phase times out."""

    @property
    def _boundaries(self) -> StepBoundaries | None:
        return self._requests.boundaries

    @property
    def waiting_for(self) -> str:
        """The workers or servers that the job needs in order to start or go on. Empty if there are none."""
        if self.phase is Phase.FORMING:
            return self.members.absent_text()
        return self._boundaries.shortage if self._boundaries else ""

    @property
    def takes_late_servers(self) -> bool:
        return False

    @property
    def client_count(self) -> int:
        return len(self._clients.present)

    def status(self) -> dict[str, Any]:
        return {
            "state": self.phase.value,
            "error": self.failure and self.failure.text,
            "waiting_for": self.waiting_for or None,
            "generation": self._boundaries.generation if self._boundaries else 0,
            "keys": len(self._requests.catalog),
            "clients": sum(one.hello.role is not Role.SNAPSHOTS for one in self._clients.present.values()),
            "replicas": self.replicas,
            "failovers": 0,
            "moving_bytes": 0,
            "unprotected_bytes": 0,
            **self._probes.tracker.describe(self._requests.catalog.placer.holders),
        }

    def drain(self) -> list[tuple[Peer, Control]]:
        if self.phase is Phase.RUNNING:
            self._or_fail(self._advance)
        messages, self._outbox = self._outbox, []
        return messages

    def receive(self, peer: Peer, message: Control) -> None:
        member = self.members.present.get(peer)
        if isinstance(message, control.AskStatus):
            self._send(peer, control.Status(self.status()))
            if message.watching and peer not in self._watchers:
                self._watchers.append(peer)
        elif isinstance(message, control.HangUp):
            self.disconnected(peer)
            self._strays.give_up(peer)
        elif (client := self._clients.present.get(peer)) is not None:
            client.silent_s = 0.0
            self._receive_from_client(client, message)
        elif member is not None:
            member.silent_s = 0.0
            self._receive_from(member, message)
        elif isinstance(message, JoinWorker) and self._is_early(message):
            self._early[peer] = self._now_s + REDIAL_S + 3 * TICK_S, message
        elif isinstance(message, JoinWorker | JoinServer):
            self._admit(peer, message)
        elif hello := self._strays.take_back(peer, message):
            self.receive(peer, hello)

    def disconnected(self, peer: Peer, how: str = "died or lost its connection") -> None:
        self._early.pop(peer, None)
        if peer in self._watchers:
            self._watchers.remove(peer)
        member = self.members.present.get(peer)
        if member and isinstance(member.hello, JoinWorker) and self.phase is Phase.FORMING:
            self._strays.add(peer, member.hello, member.lost(how), self._now_s)
            self._remove(member, None)
        elif member:
            self._expel(member, how)  # It may yet come back, too late, and is then told.
        elif client := self._clients.present.get(peer):
            self._clients.drop(client.number, "lost its connection")

    def tick(self, elapsed_s: float) -> None:
        # If this process was paused, do not count that time as silence of the others.
        elapsed_s = min(elapsed_s, 2 * TICK_S)
        self._now_s += elapsed_s
        self._clients.tick(elapsed_s)
        self._strays.tick(self._now_s)
        for member in list(self.members.present.values()):
            if not member.present:
                continue
            if member.silent_s > (patience_s := self.members.patience_s(member)):
                self._expel(member, f"was silent for {patience_s:g} s: it is frozen, or cut off")
            else:
                member.silent_s += elapsed_s
                self._send(member.peer, control.Ping())
        for peer, (due_s, hello) in list(self._early.items()):
            if due_s <= self._now_s or not self.members.is_taken(hello):
                self._admit(peer, self._early.pop(peer)[1])
        while self.phase is Phase.RUNNING and (overdue := self._requests.collectives.overdue(self._now_s)):
            late = self.members.workers[self._requests.collectives.missing(overdue[0])[0]]
            self._expel(late, f"came too late for {gather_text(next(iter(overdue[0].values())))}")
        if self.phase is Phase.RUNNING:
            self._probes.begin_if_due(self._now_s)
        if self._now_s < self._due_s:
            return
        if self.phase is Phase.FORMING:
            self._begin_start()
        elif self.phase is Phase.STARTING:
            self.fail(ServerLost("a host's relay did not start. KV_HOST_SUM=0 does without relays."))
        elif self.phase is Phase.ENDING:
            self._stop_servers()
            self._wind_down()
        elif self.phase is Phase.STOPPING:
            self.phase = Phase.OVER

    def fail(self, error: KVStoreError) -> None:
        if self.phase in (Phase.FORMING, Phase.STARTING, Phase.RUNNING):
            self.failure = Fail.of(error)
            self.phase, self._due_s = Phase.ENDING, self._now_s + SHUTDOWN_GRACE_S
            self._tell(self.members.workers, self.failure)
            self._wind_down()

    def abort(self, error: KVStoreError) -> None:
        """End the servers too, even if they are persistent."""
        self.fail(error)

    def step_down(self, error: KVStoreError) -> None:
        """Server 0 stops before it has joined. That ends the job, unless this coordinator took it over."""
        self.abort(error)

    def sender_number(self, peer: Peer) -> int | None:
        """What the data ports know a worker, a relay or a client by."""
        members, member = self.members, self.members.present.get(peer)
        if member is None:
            return client.number if (client := self._clients.present.get(peer)) else None
        if isinstance(member.hello, JoinWorker):
            return member.number
        return next(
            (len(members.workers) + at for at, one in enumerate(members.relays) if one is member), None
        )

    # Joining and leaving

    def _is_early(self, hello: JoinWorker) -> bool:
        return hello.role is Role.WORKER and len(self._early) < WORKERS_MAX and self.members.is_taken(hello)

    def _admit(self, peer: Peer, hello: JoinWorker | JoinServer) -> None:
        members = self.members
        try:
            self._check_open(hello)
            if isinstance(hello, JoinWorker) and hello.role is not Role.WORKER:
                self._clients.add(
                    peer, hello, FIRST_CLIENT - 1 + self._ledger.take_number("clients"), self.waiting_for
                )
                return
            if isinstance(hello, JoinWorker):
                members.admit_worker(peer, hello)
            else:
                (members.admit_relay if hello.relays else members.admit_server)(peer, hello)
        except KVStoreError as error:
            self._send(peer, Fail.of(error))
            return
        if self.phase is Phase.FORMING:
            self._start_if_ready()
        elif self._boundaries:
            self._greet_newcomer(members.workers[-1])
        elif len(members.relays) == len(members.relayed):
            self._prepare_servers()

    def _check_open(self, hello: JoinWorker | JoinServer) -> None:
        if self.failure:
            raise self.failure.error()
        if self.phase in (Phase.STOPPING, Phase.OVER):
            if isinstance(hello, JoinWorker) and hello.role is not Role.WORKER:
                raise JobEnded(_ENDED_FOR_CLIENTS)
            if isinstance(hello, JoinServer):
                raise JobEnded("the job finished before this server could join it")
            if self._boundaries:
                raise JobEnded(_ENDED)

    def _start_if_ready(self) -> None:
        members = self.members
        if members.elasticity and members.sufficient:
            self._due_s = min(self._due_s, self._now_s + members.elasticity.start_wait_s)
        else:
            self._due_s = math.inf
        if members.complete or self._due_s <= self._now_s:
            self._begin_start()
        else:
            self._tell(members.workers, control.Pending(members.absent_text()))

    def _begin_start(self) -> None:
        members = self.members
        members.finalize()
        self._start_messages = self._describe_job()
        self._start_messages.adjust(self._open_store())
        if members.elasticity:
            self._requests.begin_steps()
        self.phase, self._due_s = Phase.STARTING, self._now_s + RELAY_START_S
        self._tell([members.workers[ranks[0]] for ranks in members.relayed.values()], control.StartRelay())
        if not members.relayed:
            self._prepare_servers()

    def _describe_job(self) -> StartMessages:
        return StartMessages(self.members, replicas=self.replicas)

    def _open_store(self) -> Catalog:
        if self._store is None:
            self._store = StoreRequests(
                self._start_messages.catalog(self._whole_keys), self._send, self._free
            )
        self._requests.catalog = self._store.catalog
        return self._store.catalog

    def _greet_newcomer(self, newcomer: AnyMember) -> None:
        newcomer.number = len(self.members.workers) - 1
        self.members.book(newcomer)
        self._send(newcomer.peer, self._start_messages.for_newcomer(newcomer, newcomer.number))

    def _prepare_servers(self) -> None:
        self._due_s = math.inf
        for server, serve in self._start_messages.for_servers():
            self._unready.add(server.peer)
            self._send(server.peer, serve)

    def _start(self) -> None:
        self._run()
        for sender, start in self._start_messages.for_senders():
            self._tell([sender], start)
        self._clients.let_in(Role.CLIENT, Role.READER)

    def _run(self) -> None:
        self.phase, self._due_s = Phase.RUNNING, math.inf

    def _expel(self, member: AnyMember, how: str) -> None:
        error = member.lost(how)
        dropped = WorkerLost(f"{error}. It was dropped from the job, which goes on without it.")
        self._send(member.peer, Fail.of(dropped if self._can_spare(member) else error))
        self._remove(member, error)

    def _can_spare(self, member: AnyMember) -> bool:
        members = self.members
        if not (members.elasticity and isinstance(member.hello, JoinWorker) and self.phase in _UNDER_WAY):
            return False
        return members.active != {member.number} and not (members.elasticity.anchored and member.number == 0)

    def _fails_alone(self, member: AnyMember, failure: Fail) -> bool:
        """Whether a failure removes only this worker. In an anchored job, only the anchor's ends the job.

        So another worker's timeout cannot end an anchored job for everyone.
        """
        anchored = self.members.elasticity is not None and self.members.elasticity.anchored
        return anchored or failure.kind in _OWN_FAULTS or member.number not in self.members.active

    def _remove(self, member: AnyMember, error: KVStoreError | None) -> None:
        """Remove a member. Before the start another may replace it. Later, losing it ends a fixed job."""
        forming = self.phase is Phase.FORMING
        self.members.remove(member, free_place=forming)
        if self._store:
            self._store.models.forget(member.peer)
        if forming:
            self._start_if_ready()
        elif error and not self._can_spare(member):
            self.fail(error)
        elif self._boundaries and self.phase in _UNDER_WAY and member.number is not None:
            self._go_on_without(member.number, str(error or f"{member} left"))
        self._wind_down()

    def _go_on_without(self, number: int, change_text: str) -> None:
        members = self.members
        members.active.discard(number)
        self._probes.deadlock.reset()
        self._tell_servers(control.Left(number))
        if not members.active:
            for newcomer in members.present_workers:
                self._send(newcomer.peer, Fail.of(JobEnded(_ENDED)))
                members.remove(newcomer, free_place=False)
            return
        self._requests.forget(number, change_text)

    def _wind_down(self) -> None:
        if self.phase in (Phase.RUNNING, Phase.ENDING) and not self.members.present_workers:
            self._stop_servers()
        # The shard in the coordinator's own process ends with it.
        joined = any(
            one.present and (one.hello.shard or not one.hello.coordinates)
            for one in self.members.servers + self.members.relays
        )
        if self.phase is Phase.STOPPING and not joined:
            self.phase = Phase.OVER

    def _stop_servers(self) -> None:
        self.phase, self._due_s = Phase.STOPPING, self._now_s + SHUTDOWN_GRACE_S
        while self._early:
            self._send(self._early.popitem()[0], self.failure or Fail.of(JobEnded(_ENDED)))
        for client in list(self._clients.present.values()):
            self._clients.remove(client, self.failure or Fail.of(JobEnded(_ENDED_FOR_CLIENTS)))
        self._tell(self.members.relays + self.members.servers, self.failure or control.Stop())
        self._outbox += [(peer, control.Status(self.status())) for peer in self._watchers]

    # Clients

    def _receive_from_client(self, client: Client, message: Control) -> None:
        if isinstance(message, Fail | control.Leave):
            self._clients.remove(client, message if isinstance(message, Fail) else control.Stop())
        elif isinstance(message, Unreachable):
            self._clients.remove(client, Fail(ServerLost.__name__, message.text))
        elif isinstance(message, control.AskMissing):
            self._send(client.peer, control.Missing(message.id, ()))
        elif isinstance(message, KeyRequest | GiveBack) and self._store and client.unconfirmed == set():
            self._store.serve(client.peer, client.number, client.hello.role, message)

    def _start_client(self, client: Client) -> None:
        self._send(client.peer, self._start_messages.for_client(client.number))

    def _client_removed(self, client: Client) -> None:
        if self._store:
            self._store.models.forget(client.peer)

    # The running job

    def _receive_from(self, member: AnyMember, message: Control) -> None:
        # A newcomer can be ready before the job's first workers have been told to start.
        early = self.phase is Phase.STARTING and isinstance(message, control.Step | control.Leave)
        working = (self.phase is Phase.RUNNING or early) and isinstance(member.hello, JoinWorker)
        match message:
            case control.Ping():
                pass
            case control.Report():
                member.report = message
                if (
                    message.stopping
                    and self._boundaries
                    and self._boundaries.shortage
                    and self.phase is Phase.RUNNING
                ):
                    self._boundaries.advance()
                self._probes.note_answer(member.peer)
            case control.Serving() if self._boundaries and self.phase is Phase.RUNNING:
                self._probes.deadlock.reset()
                self._boundaries.confirm(member.peer)
            case control.Serving():
                self._unready.discard(member.peer)
                if self.phase is Phase.STARTING and not self._unready:
                    self._start()
            case Unreachable(_, text):
                self._receive_from(member, Fail(ServerLost.__name__, text))
            case control.Leave() if isinstance(member.hello, JoinServer):
                self._receive_from(member, Fail.of(member.lost("was stopped by SIGTERM")))
            case control.AdmitClient(number) if isinstance(member.hello, JoinServer) and self._store:
                self._clients.confirm(member.peer, number)
            case control.Left(number) if number >= FIRST_CLIENT and isinstance(member.hello, JoinServer):
                self._clients.drop(number, f"sent {member.name} a message that it refused")
            case control.Left() if member in self.members.relays:
                self._probes.deadlock.reset()
                self._tell_servers(message)
            case Fail() if self.phase is Phase.FORMING:
                self._send(member.peer, message)
                self._remove(member, None)
            case Fail() if self._can_spare(member) and self._fails_alone(member, message):
                self._send(member.peer, message)
                self._remove(member, message.error())
            case Fail():
                self.fail(message.error())
            case _ if working and member.number is not None:
                self._probes.deadlock.reset()
                self._serve(member, member.number, message)

    def _serve(self, member: AnyMember, number: int, message: Control) -> None:
        try:
            if isinstance(message, control.Leave):
                self._let_go(member, number)
            elif (
                self._store
                and isinstance(message, KeyRequest | GiveBack)
                and not isinstance(message, Declare)
            ):
                self._store.serve(member.peer, number, Role.WORKER, message)
            else:
                self._requests.serve(number, message, self._now_s)
            self._requests.advance()
        except KVStoreError as error:
            self.fail(error)

    def _let_go(self, worker: AnyMember, number: int) -> None:
        self._send(worker.peer, control.Stop())
        if isinstance(worker.hello, JoinWorker) and worker.hello.rank is not None:
            self.departed_ranks.append(worker.hello.rank)
        if not self._boundaries:
            self._announce_departure(worker, number)
        self._remove(worker, None)

    def _announce_departure(self, worker: AnyMember, number: int) -> None:
        # A relay forwards `Left` once the worker's pushes have reached the servers.
        if relay := self.members.relay_of(worker):
            self._tell([relay], control.Left(number))
        else:
            self._tell_servers(control.Left(number))

    def _advance(self) -> None:
        if self._probes.finish_if_answered() and self.phase is Phase.RUNNING:
            self._look_for_deadlock()
        if self.phase is Phase.RUNNING and self._probes.is_asked_for:
            self._probes.begin_if_due(self._now_s)

    def _look_for_deadlock(self) -> None:
        wave = [member.report for member in self.members.present.values() if member.report]
        self._probes.tracker.note_wave(self._requests.awaited())
        # It is no deadlock if a new worker may still join, or a call's deadline will drop a worker.
        if self.waiting_for or self._requests.collectives.overdue(math.inf):
            self._probes.deadlock.reset()
        elif self._probes.deadlock.proven_by(wave):
            self._all_idle()

    def _all_idle(self) -> None:
        if leavers := [one for one in self.members.present_workers if one.report and one.report.leaving]:
            self._probes.deadlock.reset()  # They keep pushes for rounds that nobody else will join.
            self._serve(leavers[0], leavers[0].number or 0, control.Leave())
            return
        waits = [
            f"rank {worker.rank} waits for {worker.report.waiting}"
            for worker in self.members.present_workers
            if worker.number in self.members.active and worker.report
        ]
        self.fail(Deadlock(f"the workers wait for one another: {'; '.join(waits)}"))

    def _free(self, segments: tuple[int, ...]) -> None:
        if segments:
            self._tell(self.members.relays, Free(segments))
            self._tell_servers(Free(segments))

    def _or_fail(self, action: Callable[[], None]) -> None:
        try:
            action()
        except KVStoreError as error:
            self.fail(error)

    def _log(self, level: int, text: str) -> None:
        self.log_lines.append((level, text))

    def _tell_servers(self, message: Control) -> set[Peer]:
        shards = [shard for shard in self.members.servers if shard.number is not None]
        self._tell(shards, message)
        return {shard.peer for shard in shards}

    def _tell(self, members: list[Any], message: Control) -> None:
        self._outbox += [(member.peer, message) for member in members if member.present]

    def _send(self, peer: Peer, message: Control) -> None:
        self._outbox.append((peer, message))
