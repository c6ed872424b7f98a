"""Handles workers' requests to the coordinator while the job runs: new keys, collective calls and steps."""

import itertools
from collections.abc import Callable

from kvserver.core.control.collectives import PendingCollective, PendingCollectives
from kvserver.core.control.key_catalog import Catalog, Conflict
from kvserver.core.control.membership import Membership, Peer
from kvserver.core.control.step_boundaries import StepBoundaries
from kvserver.core.control.turns import Turns
from kvserver.core.names import gather_text, key_text, left_text, ranks_text
from kvserver.core.placement import Placer
from kvserver.errors import KVStoreError, Mismatch, ProtocolError, WorkerLost
from kvserver.wire.control import (
    AnnounceSync,
    AskMissing,
    Control,
    Fail,
    Gather,
    Gathered,
    Missing,
    Refused,
    Resume,
    Step,
    SyncBarrier,
)
from kvserver.wire.keys import Declare, Placed, Release, Scope

_CALLS_SAMPLED_MAX = 16


class WorkerRequests:
    """An error that concerns only one request is sent as its reply. A raised error ends the job."""

    def __init__(
        self,
        members: Membership,
        send: Callable[[Peer, Control], None],
        free: Callable[[tuple[int, ...]], None],
    ) -> None:
        self.catalog = Catalog(Placer([1 / members.servers_wanted] * members.servers_wanted))
        """An empty placeholder, which the coordinator replaces when the job starts."""
        self._free_segments = free
        self.collectives = PendingCollectives(members.active)
        self.boundaries: StepBoundaries | None = None
        """In an elastic job, once it has started."""
        self.turns = Turns(members.active, self._send_if_present)
        self._members = members
        self._send = send
        self._inits: list[tuple[int, Declare]] = []
        """Declarations that wait for the lowest rank's."""
        self._releasing: dict[Scope, set[int]] = {}
        """For each scope that some workers have released, the workers that still hold it."""

    def begin_steps(self) -> StepBoundaries:
        self.boundaries = StepBoundaries(self._members, self.collectives, self._send)
        return self.boundaries

    def serve(self, rank: int, message: Control, now_s: float) -> None:
        match message:
            case Step(id) if self.boundaries:
                self.boundaries.step(rank, id)
            case Resume() if self.boundaries:
                self.boundaries.resume(rank, message)
            case Declare():
                self._declare(rank, message)
            case AnnounceSync():
                self.turns.call(message)
            case SyncBarrier():
                self.turns.meet(rank, message)
            case Release(scope):
                self._release(rank, scope)
            case Gather():
                self._gather(rank, message, now_s)
            case AskMissing(id):
                self._send_if_present(rank, Missing(id, self._missing(rank, id)))
            case _:
                raise ProtocolError(
                    f"{self._members.workers[rank]} sent {type(message).__name__} to the coordinator"
                )

    def advance(self) -> None:
        """Call it after each request."""
        boundaries = self.boundaries
        self.turns.advance(any(self.collectives) or bool(boundaries and boundaries.has_waiters))
        if boundaries is None:
            self._check_abandoned()
        elif self.turns.called:
            boundaries.announce_if_wanted()

    def _declare(self, rank: int, request: Declare) -> None:
        peer, known = self._members.workers[rank].peer, len(self.catalog)
        try:
            layouts = self.catalog.declare(rank, request, min(self._members.active))
        except Conflict as conflict:
            raise Mismatch(str(conflict)) from None
        except KVStoreError as error:
            self._send(peer, Refused(request.id, *Fail.of(error)))
            return
        if layouts is None:
            self._inits.append((rank, request))
            return
        self._send(peer, Placed(request.id, layouts))
        if len(self.catalog) > known:
            self._retry_inits()

    def _release(self, rank: int, scope: Scope) -> None:
        """Free a scope once all workers that are active now have released it. Later ones do not need it."""
        if rank in (active := self._members.active):
            self._releasing.setdefault(scope, set(active)).discard(rank)
            self._free()

    def _free(self) -> None:
        for scope, holders in list(self._releasing.items()):
            if holders.isdisjoint(self._members.active):
                del self._releasing[scope]
                self.collectives.forget_scope(scope)
                self.turns.forget_scope(scope)
                self._free_segments(self.catalog.remove(scope))

    def _gather(self, rank: int, request: Gather, now_s: float) -> None:
        if request.drop_after_s is not None and not self._members.elasticity:
            raise ProtocolError(f"rank {rank} asked to drop workers from a fixed job")
        if call := self.collectives.add(rank, request, now_s):
            self._answer(call)

    def forget(self, rank: int, change_text: str) -> None:
        """Answer the requests that were waiting only for `rank`, which is no longer active."""
        for call in self.collectives.forget(rank):
            self._answer(call)
        self._inits = [(other, request) for other, request in self._inits if other != rank]
        self._retry_inits()
        self._free()
        if self.boundaries:
            self.boundaries.note_gone(rank, change_text)
            self.advance()

    def _missing(self, rank: int, id: int) -> tuple[int, ...]:
        """The workers that a request is waiting for. Empty if it is not waiting here."""
        for call in self.collectives:
            if rank in call and call[rank].id == id:
                return self.collectives.missing(call)
        if any((rank, id) == (waiter, request.id) for waiter, request in self._inits):
            return (min(self._members.active),)
        return self.turns.missing(rank) or (self.boundaries.missing(rank) if self.boundaries else ())

    def awaited(self) -> set[int]:
        """The workers that the oldest collective calls, or a step boundary, are waiting for."""
        calls = itertools.islice(self.collectives, _CALLS_SAMPLED_MAX)
        awaited = {number for call in calls for number in self.collectives.missing(call)}
        if self.boundaries:
            awaited.update(next(filter(None, map(self.boundaries.missing, self._members.active)), ()))
        return awaited

    def _check_abandoned(self) -> None:
        """In a fixed job: raise if a call waits for a worker that has left."""
        gone = {rank for rank, worker in enumerate(self._members.workers) if not worker.present}
        if not gone:
            return
        for call in self.collectives:
            if lacking := gone - call.keys():
                raise WorkerLost(f"{gather_text(next(iter(call.values())))}: {left_text(lacking)}")
        if any(lacking := gone.intersection(self.turns.missing(rank)) for rank in self._members.active):
            raise WorkerLost(
                f"{ranks_text(lacking)} left the job without synchronizing. All workers must call it."
            )
        if self._inits and 0 in gone:
            request = self._inits[0][1]
            raise WorkerLost(f"init of {key_text(request.scope, request.specs[0].name)}: {left_text([0])}")

    def _retry_inits(self) -> None:
        waiting, self._inits = self._inits, []
        for rank, request in waiting:
            self._declare(rank, request)

    def _answer(self, call: PendingCollective) -> None:
        senders = tuple(sorted(call))
        payloads = tuple(call[rank].payload for rank in senders)
        ids = tuple(call[rank].id for rank in senders)
        for rank, id in zip(senders, ids, strict=True):
            self._send_if_present(rank, Gathered(id, senders, payloads, ids))

    def _send_if_present(self, rank: int, message: Control) -> None:
        if (worker := self._members.workers[rank]).present:
            self._send(worker.peer, message)
