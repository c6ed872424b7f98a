"""The coordinator: starts the job, places keys, runs barriers, and decides how the job ends.

It alone names the cause of a failure. Whoever notices one tells it, and it tells everyone the first that it
heard of, so that all workers raise the same error.
"""

import itertools
import math
from collections import Counter, deque
from enum import Enum
from typing import Any

from kvserver.core.boundaries import Boundaries
from kvserver.core.catalog import Catalog, Conflict
from kvserver.core.collectives import Call, Collectives, gather_text
from kvserver.core.deadlock import DeadlockDetector
from kvserver.core.membership import AnyMember, Elasticity, Membership, Peer
from kvserver.core.names import key_text, left_text
from kvserver.core.overview import Overview, crowding
from kvserver.core.placement import Placer, server_shares
from kvserver.errors import Deadlock, JobEnded, KVStoreError, Mismatch, ProtocolError, ServerLost, WorkerLost
from kvserver.limits import FAREWELL_S, PROBE_S, RELAY_START_S, TICK_S
from kvserver.wire import control
from kvserver.wire.control import Control, Declare, Fail, Gather, JoinServer, JoinWorker


class Phase(Enum):
    FORMING = "forming"
    STARTING = "starting"
    RUNNING = "running"
    ENDING = "ending"
    """The workers have been told of a failure. The servers stay until they are gone, so that no worker
    mistakes a closing server for the cause."""
    STOPPING = "stopping"
    OVER = "over"


_UNDER_WAY = (Phase.STARTING, Phase.RUNNING)
# A worker that reports one of these has failed, or been cut off, by itself. If a server has, we will notice.
_OWN_FAULTS = (WorkerLost.__name__, ServerLost.__name__)
_CALLS_SAMPLED_MAX = 16
_WATCHERS_MAX = 64
_ENDED = "the job finished before this worker could enter it"


class Coordinator:
    def __init__(
        self, workers: int, servers: int, whole_keys: bool = False, elasticity: Elasticity | None = None
    ) -> None:
        """`whole_keys` keeps every key in one piece, as the servers' having an updater does."""
        self._whole_keys = whole_keys
        self.phase = Phase.FORMING
        self.failure: Fail | None = None
        self.members = Membership(workers, servers, elasticity)
        self._catalog = Catalog(Placer([1 / servers] * servers))
        self._collectives = Collectives(self.members.active)
        self._boundaries: Boundaries | None = None
        """In an elastic job, once it has started."""
        self._founders = workers
        self._inits: list[tuple[int, Declare]] = []
        """Declarations that wait for rank 0's."""
        self._deadlock = DeadlockDetector()
        self._overview = Overview(self.members)
        self._watchers: deque[Peer] = deque(maxlen=_WATCHERS_MAX)
        self._shares = [1 / servers] * servers
        self._unanswered: set[Peer] = set()
        """Who still owes a `Serving`, or a `Report` in this wave."""
        self._outbox: list[tuple[Peer, Control]] = []
        self._now_s = 0.0
        self._due_s = math.inf
        """When the next probe is due or, at the start and the end, the next phase."""

    @property
    def waiting_for(self) -> str:
        """Whom the job lacks, if it cannot start or go on without them."""
        if self.phase is Phase.FORMING:
            return self.members.absent_text()
        return self._boundaries.shortage if self._boundaries else ""

    def status(self) -> dict[str, Any]:
        return {
            "state": self.phase.value,
            "error": self.failure and self.failure.text,
            "waiting_for": self.waiting_for or None,
            "generation": self._boundaries.generation if self._boundaries else 0,
            "keys": len(self._catalog),
            **self._overview.describe(self._catalog.placer.loads_bytes),
        }

    def drain(self) -> list[tuple[Peer, Control]]:
        messages, self._outbox = self._outbox, []
        return messages

    def receive(self, peer: Peer, message: Control) -> None:
        member = self.members.present.get(peer)
        if isinstance(message, control.AskStatus):
            self._send(peer, control.Status(self.status()))
            if message.watching and peer not in self._watchers:
                self._watchers.append(peer)
        elif member is not None:
            member.silent_s = 0.0
            self._receive_from(member, message)
        elif isinstance(message, JoinWorker | JoinServer):
            self._admit(peer, message)

    def disconnected(self, peer: Peer, how: str = "died or lost its connection") -> None:
        if peer in self._watchers:
            self._watchers.remove(peer)
        if member := self.members.present.get(peer):
            self._remove(member, member.lost(how))

    def tick(self, elapsed_s: float) -> None:
        # Time in which this process did not run is not held against the others.
        elapsed_s = min(elapsed_s, 2 * TICK_S)
        self._now_s += elapsed_s
        for member in list(self.members.present.values()):
            if member.silent_s > (patience_s := self.members.patience_s(member)):
                self._expel(member, f"was silent for {patience_s:g} s: it is frozen, or cut off")
            else:
                member.silent_s += elapsed_s
                self._send(member.peer, control.Ping())
        while self.phase is Phase.RUNNING and (overdue := self._collectives.overdue(self._now_s)):
            late = self.members.workers[self._collectives.missing(overdue[0])[0]]
            self._expel(late, f"came too late for {gather_text(next(iter(overdue[0].values())))}")
        if self._now_s < self._due_s:
            return
        if self.phase is Phase.FORMING:
            self._close_roll()
        elif self.phase is Phase.RUNNING and not self._unanswered:
            self._due_s = self._now_s + PROBE_S
            self._unanswered = set(self.members.present)
            self._tell(list(self.members.present.values()), control.Probe())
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
            self.phase, self._due_s = Phase.ENDING, self._now_s + FAREWELL_S
            self._tell(self.members.workers, self.failure)
            self._wind_down()

    # Joining and leaving

    def _admit(self, peer: Peer, hello: JoinWorker | JoinServer) -> None:
        members = self.members
        try:
            if self.failure:
                raise self.failure.error()
            if self._boundaries and self.phase in (Phase.STOPPING, Phase.OVER):
                raise JobEnded(_ENDED)
            if isinstance(hello, JoinWorker):
                members.admit_worker(peer, hello)
            else:
                (members.admit_relay if hello.relays else members.admit_server)(peer, hello)
        except KVStoreError as error:
            self._send(peer, Fail.of(error))
            return
        if self.phase is Phase.FORMING:
            self._review_roll()
        elif self._boundaries:
            self._greet_newcomer()
        elif len(members.relays) == len(members.relayed):
            self._prepare_servers()

    def _review_roll(self) -> None:
        members = self.members
        if members.elasticity and members.sufficient:
            self._due_s = min(self._due_s, self._now_s + members.elasticity.start_wait_s)
        else:
            self._due_s = math.inf
        if members.complete or self._due_s <= self._now_s:
            self._close_roll()
        else:
            self._tell(members.workers, control.Pending(members.absent_text()))

    def _close_roll(self) -> None:
        members = self.members
        members.close_roll()
        self._founders = len(members.workers)
        self._boundaries = Boundaries(members, self._collectives, self._send) if members.elasticity else None
        self.phase, self._due_s = Phase.STARTING, self._now_s + RELAY_START_S
        self._tell([members.workers[ranks[0]] for ranks in members.relayed.values()], control.Summon())
        if not members.relayed:
            self._prepare_servers()

    def _greet_newcomer(self) -> None:
        """Until it has entered, it passes for the last rank."""
        members = self.members
        newcomer, present = members.workers[-1], members.present_workers
        newcomer.number = number = len(members.workers) - 1
        neighbours = sum(one.hello.host == newcomer.hello.host for one in present) - 1
        routes, updater = members.routes(newcomer, number), bool(members.servers[0].hello.updater)
        start = control.Start(
            number, neighbours, len(present), routes, False, updater, elastic=True, late=True
        )
        self._send(newcomer.peer, start._replace(crowding=crowding(members, self._shares)))

    def _prepare_servers(self) -> None:
        workers, servers, relays = self.members.workers, self.members.servers, self.members.relays
        self._shares = shares = server_shares(
            [one.hello.host for one in workers], [one.hello.host for one in servers]
        )
        limits = [one.hello.memory_bytes_max for one in servers]
        self._catalog = Catalog(Placer(shares, self._whole_keys or bool(servers[0].hello.updater), limits))
        groups = tuple(self.members.relayed[relay.hello.host] for relay in relays)
        hosts = [one.hello.host for one in workers] + [one.hello.host for one in relays]
        job = workers[0].hello
        mode = job.deterministic, job.asynchronous, job.max_staleness, bool(self._boundaries)
        self._due_s, self._unanswered = math.inf, {server.peer for server in servers + relays}
        for number, server in enumerate(servers + relays):
            near = tuple(sender for sender, host in enumerate(hosts) if host == server.hello.host)
            self._send(
                server.peer,
                control.Serve(
                    number, len(workers), len(servers), groups, near, *mode, self.members.ring_bytes(server)
                ),
            )

    def _start(self) -> None:
        self.phase, self._due_s = Phase.RUNNING, self._now_s
        members, on_host = self.members, Counter[str]()
        clients: list[AnyMember] = [*members.workers[: self._founders], *members.relays]
        updater = bool(members.servers[0].hello.updater)
        elastic, crowded = bool(self._boundaries), crowding(members, self._shares)
        for sender, client in enumerate(clients):
            routes, host = members.routes(client, sender), client.hello.host
            relayed = len(routes) > len(members.servers)
            place = sender, on_host[host], self._founders
            self._tell([client], control.Start(*place, routes, relayed, updater, elastic, crowding=crowded))
            on_host[host] += 1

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
        """Only its anchor speaks for an anchored job: another's impatience must not end it for all."""
        anchored = self.members.elasticity is not None and self.members.elasticity.anchored
        return anchored or failure.kind in _OWN_FAULTS or member.number not in self.members.active

    def _remove(self, member: AnyMember, error: KVStoreError | None) -> None:
        """Before the start a member's place becomes free again. Afterwards its loss ends a fixed job."""
        forming = self.phase is Phase.FORMING
        self.members.remove(member, free_place=forming)
        self._unanswered.discard(member.peer)
        if forming:
            self._review_roll()
        elif error and not self._can_spare(member):
            self.fail(error)
        elif self._boundaries and self.phase in _UNDER_WAY and member.number is not None:
            self._go_on_without(self._boundaries, member.number, str(error or f"{member} left"))
        self._wind_down()

    def _go_on_without(self, boundaries: Boundaries, number: int, news: str) -> None:
        members = self.members
        members.active.discard(number)
        self._deadlock.reset()
        self._tell(members.servers, control.Left(number))
        if not members.active:
            for newcomer in members.present_workers:
                self._send(newcomer.peer, Fail.of(JobEnded(_ENDED)))
                members.remove(newcomer, free_place=False)
            return
        for call in self._collectives.forget(number):
            self._answer(call)
        self._inits = [(rank, request) for rank, request in self._inits if rank != number]
        self._retry_inits()
        boundaries.note_gone(number, news)

    def _wind_down(self) -> None:
        if self.phase in (Phase.RUNNING, Phase.ENDING) and not self.members.present_workers:
            self._stop_servers()
        # The coordinator's own server ends with it.
        joined = any(
            one.present and not one.hello.coordinates for one in self.members.servers + self.members.relays
        )
        if self.phase is Phase.STOPPING and not joined:
            self.phase = Phase.OVER

    def _stop_servers(self) -> None:
        self.phase, self._due_s = Phase.STOPPING, self._now_s + FAREWELL_S
        self._tell(self.members.relays + self.members.servers, self.failure or control.Stop())
        self._outbox += [(peer, control.Status(self.status())) for peer in self._watchers]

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
                self._answered(member)
            case control.Serving() if self._boundaries and self.phase is Phase.RUNNING:
                self._deadlock.reset()
                self._boundaries.confirm(member.peer)
            case control.Serving():
                self._answered(member)
            case control.Left() if member in self.members.relays:
                self._deadlock.reset()
                self._tell(self.members.servers, message)
            case Fail() if self.phase is Phase.FORMING:
                self._send(member.peer, message)
                self._remove(member, None)
            case Fail() if self._can_spare(member) and self._fails_alone(member, message):
                self._send(member.peer, message)
                self._remove(member, message.error())
            case Fail():
                self.fail(message.error())
            case _ if working and member.number is not None:
                self._deadlock.reset()
                self._serve(member, member.number, message)

    def _serve(self, member: AnyMember, rank: int, message: Control) -> None:
        try:
            match message:
                case control.Step(id) if self._boundaries:
                    self._boundaries.step(rank, id)
                case control.Resume() if self._boundaries:
                    self._boundaries.resume(rank, message)
                case control.Leave() if self._boundaries:
                    self._send(member.peer, control.Stop())
                    self._remove(member, None)
                case Declare():
                    self._declare(rank, message)
                case Gather():
                    self._gather(rank, message)
                case control.Inventory(id):
                    self._send(member.peer, control.Listed(id, self._catalog.listing()))
                case control.Who(id):
                    self._send(member.peer, control.Missing(id, self._missing(rank, id)))
                case control.Leave():
                    self._send(member.peer, control.Stop())
                    # A relay passes the news on once the leaver's pushes have reached the servers.
                    relay = self.members.relay_of(member)
                    self._tell([relay] if relay else self.members.servers, control.Left(rank))
                    self._remove(member, None)
                case _:
                    raise ProtocolError(f"{member} sent {type(message).__name__} to the coordinator")
            self._check_abandoned()
        except Conflict as conflict:
            self.fail(Mismatch(str(conflict)))
        except KVStoreError as error:
            self.fail(error)

    def _declare(self, rank: int, request: Declare) -> None:
        peer, known = self.members.workers[rank].peer, len(self._catalog)
        try:
            layouts = self._catalog.declare(rank, request, min(self.members.active))
        except KVStoreError as error:
            self._send(peer, control.Refused(request.id, *Fail.of(error)))
            return
        if layouts is None:
            self._inits.append((rank, request))
            return
        self._send(peer, control.Placed(request.id, layouts))
        if len(self._catalog) > known:
            self._retry_inits()

    def _retry_inits(self) -> None:
        waiting, self._inits = self._inits, []
        for rank, request in waiting:
            self._declare(rank, request)

    def _gather(self, rank: int, request: Gather) -> None:
        if request.drop_after_s is not None and not self._boundaries:
            raise ProtocolError(f"rank {rank} asked to drop workers from a fixed job")
        if call := self._collectives.add(rank, request, self._now_s):
            self._answer(call)

    def _answer(self, call: Call) -> None:
        senders = tuple(sorted(call))
        payloads = tuple(call[rank].payload for rank in senders)
        for rank in senders:
            self._tell([self.members.workers[rank]], control.Gathered(call[rank].id, senders, payloads))

    def _missing(self, rank: int, id: int) -> tuple[int, ...]:
        for call in self._collectives:
            if rank in call and call[rank].id == id:
                return self._collectives.missing(call)
        if any((rank, id) == (waiter, request.id) for waiter, request in self._inits):
            return (min(self.members.active),)
        return self._boundaries.missing(rank) if self._boundaries else ()

    def _awaited(self) -> set[int]:
        """The workers that a barrier, an object call or a step boundary lacks."""
        calls = itertools.islice(self._collectives, _CALLS_SAMPLED_MAX)
        awaited = {number for call in calls for number in self._collectives.missing(call)}
        if self._boundaries:
            awaited.update(next(filter(None, map(self._boundaries.missing, self.members.active)), ()))
        return awaited

    def _check_abandoned(self) -> None:
        """Raise if a call waits for a worker that has left."""
        if self._boundaries:
            return
        gone = {rank for rank, worker in enumerate(self.members.workers) if not worker.present}
        if not gone:
            return
        for call in self._collectives:
            if lacking := gone - call.keys():
                raise WorkerLost(f"{gather_text(next(iter(call.values())))}: {left_text(lacking)}")
        if self._inits and 0 in gone:
            request = self._inits[0][1]
            raise WorkerLost(f"init of {key_text(request.scope, request.specs[0].name)}: {left_text([0])}")

    def _answered(self, member: AnyMember) -> None:
        self._unanswered.discard(member.peer)
        if self._unanswered:
            return
        if self.phase is Phase.STARTING:
            self._start()
        elif self.phase is Phase.RUNNING:
            wave = [member.report for member in self.members.present.values() if member.report]
            self._overview.note_wave(self._awaited())
            # A newcomer can end a shortage, and time a call that has a deadline.
            if self.waiting_for or self._collectives.overdue(math.inf):
                self._deadlock.reset()
            elif self._deadlock.proven_by(wave):
                waits = [
                    f"rank {worker.rank} waits for {worker.report.waiting}"
                    for worker in self.members.present_workers
                    if worker.number in self.members.active and worker.report
                ]
                self.fail(Deadlock(f"the workers wait for one another: {'; '.join(waits)}"))

    def _tell(self, members: list[Any], message: Control) -> None:
        self._outbox += [(member.peer, message) for member in members if member.present]

    def _send(self, peer: Peer, message: Control) -> None:
        self._outbox.append((peer, message))
