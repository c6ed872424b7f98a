"""The coordinator of a job with replicas. It leaves its books with the servers, for the next one.

Its address is its lock: whoever listens there is the coordinator, so there is no election. It starts as any
other, and learns of a running job when the first member sends `Rejoin`. `fencing` says whether it may go on.
"""

import functools
import logging
from typing import Any

from kvserver.core.control.coordinator import Phase
from kvserver.core.control.fencing import why_not_take_over
from kvserver.core.control.membership import AnyMember, Elasticity, Member, Membership, Peer
from kvserver.core.control.moving_coordinator import MovingCoordinator
from kvserver.core.control.recovery import Recovery
from kvserver.core.control.start_messages import StartMessages
from kvserver.errors import KVStoreError, Mismatch, ServerLost, WorkerLost
from kvserver.limits import TICK_S, WORKERS_MAX
from kvserver.wire import control
from kvserver.wire.books import (
    Fence,
    JobRecord,
    KeyRecord,
    ModelRecord,
    NeedsRecord,
    ShardRecord,
    Tally,
    Term,
    Witnesses,
    WorkerRecord,
)
from kvserver.wire.control import (
    Control,
    Fail,
    Gathered,
    JoinServer,
    JoinWorker,
    Resumed,
    Roster,
    SyncBarrierDone,
)
from kvserver.wire.keys import Delete
from kvserver.wire.replicas import Books, Rejoin, ReplicaSet

Answer = Gathered | SyncBarrierDone | Resumed | Roster
Request = control.Gather | control.SyncBarrier | control.Resume | control.Step
_WAITING = "the members of the running job to come back"
# A coordinator numbers its books from the time of its start, and at least this far beyond the last one's. So
# they are newer than those that the last one had sent only to a server which was then cut off.
_SERIALS_SKIPPED = 2**30


class ReplicatedCoordinator(MovingCoordinator):
    def __init__(
        self,
        workers: int,
        servers: int,
        elasticity: Elasticity | None,
        replicas: int,
        began_ns: int,
        fence: Fence | None,
    ) -> None:
        """`began_ns` is the Unix time, and `fence` that of the last coordinator on this machine."""
        self.replicas = replicas
        super().__init__(workers, servers, elasticity=elasticity)
        self.fence = fence
        self._term, self._first_serial = Term(began_ns, began_ns), began_ns
        self._recovery: Recovery | None = None
        self._queued: dict[Peer, JoinWorker | JoinServer] = {}
        """Those who want to join, while the job is being recovered."""
        self._has_had_own_shard = self._has_taken_over = self._has_retired = False
        self._may_be_cut_off = False
        """Whether the job failed for the loss of members, which may go on under the next coordinator."""

    @property
    def waiting_for(self) -> str:
        return _WAITING if self._recovery else super().waiting_for

    def status(self) -> dict[str, Any]:
        return super().status() | ({"state": "recovering"} if self._recovery else {})

    def receive(self, peer: Peer, message: Control) -> None:
        if self._has_retired or (isinstance(message, Rejoin) and self.failure and not self._changes):
            return  # The next coordinator is asked again.
        if isinstance(message, Rejoin) and self._recovery is None:
            if self.phase is not Phase.FORMING:
                self._dismiss(peer, [], "came back too late to the coordinator that was started again")
                return
            self._queued |= {one.peer: one.hello for one in self.members.present.values()}
            self._queued |= self._clients.take_waiting()
            self._recovery = Recovery(self.fence)
            self._reform()
        if peer in self._queued and isinstance(message, Fail | control.Leave):
            del self._queued[peer]
            self._send(peer, message if isinstance(message, Fail) else control.Stop())
        elif self._recovery is None or isinstance(message, _FROM_ANYONE):
            super().receive(peer, message)
        elif isinstance(message, control.Ping):
            self._recovery.note_alive(peer)
        else:
            self._recovery.receive(peer, message)
            self._recover_if_ready()

    def disconnected(self, peer: Peer, how: str = "died or lost its connection") -> None:
        self._queued.pop(peer, None)
        super().disconnected(peer, how)
        if self._recovery:
            self._recovery.disconnected(peer)
            self._recover_if_ready()

    def tick(self, elapsed_s: float) -> None:
        super().tick(elapsed_s)
        pinged = self._recovery.tick(min(elapsed_s, 2 * TICK_S)) if self._recovery else []
        self._outbox += [(peer, control.Ping()) for peer in (*pinged, *self._queued)]
        self._recover_if_ready()

    def step_down(self, error: KVStoreError) -> None:
        if self._has_taken_over and self.phase is Phase.RUNNING:
            self.phase, self._has_retired = Phase.OVER, True
        else:
            super().step_down(error)

    def drain(self) -> list[tuple[Peer, Control]]:
        if self._has_retired:
            return []
        messages = super().drain()
        self._move_fence()
        if any(shard.hello.coordinates for shard in self.members.servers):
            self._has_had_own_shard |= self.phase is Phase.RUNNING
        elif self._has_had_own_shard and self.phase is Phase.RUNNING and self._is_settled:
            # Server 0 has left, and the job waits for another.
            self.phase, self._has_retired = Phase.OVER, True
        return messages

    @property
    def _is_settled(self) -> bool:
        return self._changes is not None and self._changes.gate.is_open

    def _move_fence(self) -> None:
        if self._changes and self.fence:
            servers = {shard.peer for shard in self.members.servers}
            if not self._changes.gate.has_agreed_on_gone:
                servers.update(self.fence.servers)
            has_failed = self.failure is not None and not self._may_be_cut_off
            self.fence = Fence(self._term, tuple(sorted(servers)), has_failed)

    # While the job runs

    def _expel(self, member: AnyMember, how: str) -> None:
        was_running = self.failure is None
        super()._expel(member, how)
        self._may_be_cut_off |= was_running and self.failure is not None

    def _admit(self, peer: Peer, hello: JoinWorker | JoinServer) -> None:
        if isinstance(hello, JoinServer) and hello.updater:
            error = Mismatch("--updater may keep state that cannot be copied, so it rules out --replicas")
            self._send(peer, Fail.of(error))
        elif self._recovery and len(self._queued) < WORKERS_MAX:
            self._queued[peer] = hello
        elif self._recovery:
            full = KVStoreError(f"{WORKERS_MAX:,} processes are already waiting for {_WAITING}")
            self._send(peer, Fail.of(full))
        else:
            super()._admit(peer, hello)

    def _run(self) -> None:
        super()._run()
        assert self._changes is not None
        self._changes.gate.serial = self._first_serial
        if not (self.fence and self.fence.term == self._term):
            self.fence = Fence(self._term, tuple(shard.peer for shard in self.members.servers), False)
        self._ledger.put(("job",), self._start_messages.record)
        self._ledger.put(("term",), self._term)
        members: list[AnyMember] = [*self.members.workers, *self.members.servers, *self.members.relays]
        for member in members:
            self.members.book(member)

    def _serve(self, member: AnyMember, rank: int, message: Control) -> None:
        if isinstance(message, control.Leave) and self.phase is Phase.RUNNING:
            # It may be the only one to have had an answer, which a new coordinator would need.
            self._probes.after_a_wave(functools.partial(self._serve_leave, member, rank))
        else:
            super()._serve(member, rank, message)

    def _serve_leave(self, member: AnyMember, rank: int) -> None:
        if member.present and self.phase is Phase.RUNNING:
            super()._serve(member, rank, control.Leave())

    # Taking over

    def _reform(self) -> None:
        old = self.members
        self._form(Membership(old.workers_wanted, old.servers_wanted, old.elasticity))

    def _recover_if_ready(self) -> None:
        if (recovery := self._recovery) is None or not recovery.is_over or self.phase is not Phase.FORMING:
            return
        if (problem := why_not_take_over(recovery)) and not recovery.all_could_connect:
            return
        self._recovery = None
        if problem:
            # What is left of that job must not keep a new one from starting here.
            self._log(logging.WARNING, f"an earlier job cannot go on: {problem}")
            for peer, returned in recovery.returned.items():
                self._dismiss(peer, returned.messages, f"belongs to a job that cannot go on: {problem}")
        else:
            self._or_fail(functools.partial(self._take_over, recovery))
        queued, self._queued = self._queued, {}
        for peer, hello in queued.items():
            super().receive(peer, hello)

    def _dismiss(self, peer: Peer, messages: list[Control], how: str) -> None:
        has_left = any(isinstance(message, control.Leave) for message in messages)
        self._send(peer, control.Stop() if has_left else Fail.of(ServerLost(f"this process {how}")))

    def _take_over(self, recovery: Recovery) -> None:
        (job,), (term,) = recovery.records(JobRecord), recovery.records(Term)
        self._term = term if recovery.has_own_fence else self._term._replace(job=term.job)
        self._first_serial = max(self._first_serial, recovery.serial + _SERIALS_SKIPPED)
        self._has_taken_over = True
        members = _members_in(recovery, job, self.members.servers_wanted)
        self._form(members)
        for tally in recovery.records(Tally):
            self._ledger.set_tally(*tally)
        self._restore_keys(recovery, job)
        self._log(logging.WARNING, "has taken over the running job")
        for peer in recovery.returned.keys() - members.present.keys():
            self._dismiss(
                peer, recovery.returned[peer].messages, "was dropped from the job, which goes on without it"
            )
        self._drop_lost_servers(recovery)
        answers = [
            one
            for peer in members.present
            if peer in recovery.returned
            for one in recovery.returned[peer].messages
            if isinstance(one, Answer)
        ]
        if members.elasticity:
            self._restore_steps(recovery, job, answers)
        for number, worker in enumerate(members.workers):
            if not worker.present:
                self._announce_departure(worker, number)
        self._replay(recovery, answers)
        for member in list(members.present.values()):
            if member.present and member.peer in recovery.lost:
                self._expel(member, recovery.lost[member.peer])
        self._clients.let_in(control.Role.CLIENT, control.Role.READER)

    def _restore_keys(self, recovery: Recovery, job: JobRecord) -> None:
        self._start_messages = StartMessages(self.members, replicas=self.replicas, record=job)
        self._start_messages.adjust(catalog := self._open_store())
        homes, keys = (
            {home.segment: home for home in recovery.records(ReplicaSet)},
            recovery.records(KeyRecord),
        )
        catalog.placer.segments = self._ledger.tallies.get("segments", 0)
        catalog.restore(keys, recovery.records(NeedsRecord), homes)
        self._run()
        assert self._changes is not None
        assert self._store is not None
        for home in homes.values():
            self._changes.homes.set(home)
        self._store.models.restore(recovery.records(ModelRecord), keys)

    def _drop_lost_servers(self, recovery: Recovery) -> None:
        usable = {one.peer for one in recovery.records(ShardRecord) if recovery.is_usable(one)}
        usable -= recovery.lost.keys()
        assert self._changes is not None
        self._changes.add_witnesses(group for one in recovery.records(Witnesses) for group in one.groups)
        lost = [shards for shards in self.members.shards if any(one.peer not in usable for one in shards)]
        idle = {peer for peer, returned in recovery.returned.items() if not returned.hello.entered}
        self._changes.take_over(lost, [shard for shard in self.members.servers if shard.peer in idle])

    def _restore_steps(self, recovery: Recovery, job: JobRecord, answers: list[Answer]) -> None:
        members = self.members
        last = max(
            (one for one in answers if isinstance(one, Roster)), key=lambda one: one.generation, default=None
        )
        listed = set(last.members if last else range(job.first_workers))
        for number, worker in enumerate(members.workers):
            returned = recovery.returned.get(worker.peer)
            if not (returned.hello.entered if returned else number in listed):
                members.active.discard(number)
        self._requests.begin_steps().restore(last, job.first_workers)
        if not members.active:
            raise WorkerLost("all workers that had the job's state were lost with its coordinator")

    def _replay(self, recovery: Recovery, answers: list[Answer]) -> None:
        """Give each request the answer that others have had or, if there is none, take it anew."""
        known = {
            request: answer
            for answer in answers
            for request in zip(
                answer.members if isinstance(answer, Roster) else answer.senders, answer.ids, strict=True
            )
        }
        sent = [
            (member, message)
            for member in self.members.present.values()
            if member.peer in recovery.returned
            for message in recovery.returned[member.peer].messages
            if not isinstance(message, Answer | Books)
        ]
        unanswered = []
        for member, message in sent:
            if isinstance(message, Request) and (answer := known.get((member.number or 0, message.id))):
                self._answer_again(member, message.id, answer)
            else:
                unanswered.append((member, message))
        for member, message in sorted(
            unanswered, key=lambda item: not isinstance(item[1], control.AnnounceSync)
        ):
            if not member.present:
                pass
            elif isinstance(message, Delete) and self._store:
                self._receive_from(member, self._store.without_deleted(message))
            else:
                self._receive_from(member, message)

    def _answer_again(self, member: AnyMember, id: int, answer: Answer) -> None:
        if isinstance(answer, Roster) and self._boundaries:
            self._boundaries.announce(answer, [member.number or 0])
        elif isinstance(answer, Resumed) and member.number in answer.newcomers:
            self._expel(member, "was entering the job when its coordinator was lost")
        else:
            self._send(member.peer, answer._replace(id=id))


_FROM_ANYONE = (control.AskStatus, control.HangUp, JoinWorker, JoinServer)


def _members_in(recovery: Recovery, job: JobRecord, servers: int) -> Membership:
    members = Membership(job.workers_max, servers, Elasticity(job.workers_min) if job.workers_min else None)
    for number, peer, hello, present in sorted(recovery.records(WorkerRecord)):
        members.workers.append(
            worker := Member(peer, hello, number, None if job.workers_min else number, present=present)
        )
        if present:
            members.present[peer] = worker
            members.on_host[hello.host] += 1
        if present or not job.workers_min:
            members.active.add(number)
    records = sorted(recovery.records(ShardRecord))
    for one in records:
        members.present[one.peer] = shard = Member(
            one.peer, one.hello, one.number, None, one.server, late=one.late, leaving=one.leaving
        )
        (members.relays if one.hello.relays else members.servers).append(shard)
    for host in (relay.hello.host for relay in members.relays):
        members.relayed[host] = tuple(
            rank for rank, one in enumerate(members.workers) if one.hello.host == host
        )
    numbers = {one.number for one in records}
    used = max([1 + max(numbers), *(one.used for one in recovery.records(Tally) if one.name == "shards")])
    members.gone_shards = sorted(set(range(used)) - numbers)
    return members
