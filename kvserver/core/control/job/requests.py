"""Handles workers' requests to the coordinator while the job runs: new keys, collective calls and steps."""

import itertools

from kvserver.core.control.job.collectives import PendingCollective, PendingCollectives
from kvserver.core.control.job.step_boundaries import StepBoundaries
from kvserver.core.control.job.syncs import SyncSchedule
from kvserver.core.control.job.workers import Workers
from kvserver.core.control.members import WorkerMember
from kvserver.core.control.store.catalog import SpecsDiffer
from kvserver.core.control.store.store import Store
from kvserver.core.names import gather_text, key_text, left_text, ranks_text, taking_part
from kvserver.errors import KVStoreError, Mismatch, ProtocolError, WorkerLost
from kvserver.wire import control
from kvserver.wire.control import Control, Fail, Gather, Gathered, Refused
from kvserver.wire.keys import Declare, GiveBack, KeyRequest, Placed, Release, Scope

_CALLS_SAMPLED_MAX = 16


class WorkerRequests:
    """An error that concerns only one request is sent as its reply. A raised error ends the job."""

    def __init__(self, workers: Workers, store: Store) -> None:
        self.collectives = PendingCollectives(workers.active)
        self.boundaries: StepBoundaries | None = None
        """In an elastic job, once it has started."""
        self._syncs = SyncSchedule(workers.active, self._send)
        self._workers = workers
        self._store = store
        self._inits: list[tuple[int, Declare]] = []
        """Declarations that wait for the lowest rank's."""
        self._releasing: dict[Scope, set[int]] = {}
        """For each scope that some workers have released, the workers that still hold it."""

    def begin_steps(self) -> StepBoundaries:
        self.boundaries = StepBoundaries(self._workers, self.collectives, self._store)
        return self.boundaries

    def serve(self, worker: WorkerMember, message: Control, now_s: float) -> None:
        rank = worker.number or 0
        match message:
            case Gather():
                self._gather(rank, message, now_s)
            case control.Step(id) if self.boundaries:
                self.boundaries.step(rank, id)
            case control.Resume() if self.boundaries:
                self.boundaries.resume(rank, message)
            case Declare():
                self._declare(rank, message)
            case control.AnnounceSync():
                self._syncs.announce(message)
            case control.SyncBarrier():
                self._syncs.wait(rank, message)
            case Release(scope):
                self._release(rank, scope)
            case control.AskMissing(id):
                self._send(rank, control.Missing(id, self._missing(rank, id)))
            case _ if isinstance(message, KeyRequest | GiveBack):
                self._store.requests.serve(worker.peer, rank, worker.hello.role, message)
            case _:
                raise ProtocolError(f"{worker} sent {type(message).__name__} to the coordinator")
        self._advance()

    def _advance(self) -> None:
        boundaries = self.boundaries
        self._syncs.advance(any(self.collectives) or bool(boundaries and boundaries.has_waiters))
        if boundaries is None:
            self._check_abandoned()
        elif self._syncs.announced:
            boundaries.announce_if_wanted()

    def _declare(self, rank: int, request: Declare) -> None:
        known = len(catalog := self._store.catalog)
        try:
            layouts = catalog.declare(rank, request, self._first_of(request.scope))
        except SpecsDiffer as conflict:
            raise Mismatch(str(conflict)) from None
        except KVStoreError as error:
            self._send(rank, Refused(request.id, *Fail.of(error)))
            return
        if layouts is None:
            self._inits.append((rank, request))
            return
        self._send(rank, Placed(request.id, layouts))
        if len(catalog) > known:
            self._retry_inits()

    def _release(self, rank: int, scope: Scope) -> None:
        """Free a scope once all workers that are active now have released it. Later ones do not need it."""
        if rank in (active := taking_part(scope, self._workers.active)):
            self._releasing.setdefault(scope, set(active)).discard(rank)
            self._free()

    def _free(self) -> None:
        for scope, users in list(self._releasing.items()):
            if users.isdisjoint(self._workers.active):
                del self._releasing[scope]
                self.collectives.forget_scope(scope)
                self._syncs.forget_scope(scope)
                self._store.catalog.remove(scope)

    def _gather(self, rank: int, request: Gather, now_s: float) -> None:
        if request.drop_after_s is not None and not self._workers.elasticity:
            raise ProtocolError(f"rank {rank} asked to drop workers from a fixed job")
        if call := self.collectives.add(rank, request, now_s):
            self._answer(call)

    def forget(self, rank: int, change_text: str) -> None:
        """A worker has gone. An elastic job answers the requests that were waiting only for it."""
        if self.boundaries:
            for call in self.collectives.forget(rank):
                self._answer(call)
            self._inits = [(other, request) for other, request in self._inits if other != rank]
            self._retry_inits()
            self._free()
            self.boundaries.note_gone(rank, change_text)
        self._advance()

    def _missing(self, rank: int, id: int) -> tuple[int, ...]:
        """The workers that a request is waiting for. Empty if it is not waiting here."""
        for call in self.collectives:
            if rank in call and call[rank].id == id:
                return self.collectives.missing(call)
        for waiter, request in self._inits:
            if (rank, id) == (waiter, request.id):
                return (self._first_of(request.scope),)
        return self._syncs.missing(rank) or (self.boundaries.missing(rank) if self.boundaries else ())

    def awaited(self) -> set[int]:
        """The workers that the oldest collective calls, or a step boundary, are waiting for."""
        calls = itertools.islice(self.collectives, _CALLS_SAMPLED_MAX)
        awaited = {number for call in calls for number in self.collectives.missing(call)}
        if self.boundaries:
            awaited.update(next(filter(None, map(self.boundaries.missing, self._workers.active)), ()))
        return awaited

    def _check_abandoned(self) -> None:
        """In a fixed job: raise if a call waits for a worker that has left."""
        gone = {rank for rank, worker in enumerate(self._workers) if not worker.present}
        if not gone:
            return
        for call in self.collectives:
            if lacking := gone.intersection(self.collectives.missing(call)):
                raise WorkerLost(f"{gather_text(next(iter(call.values())))}: {left_text(lacking)}")
        if any(lacking := gone.intersection(self._syncs.missing(rank)) for rank in self._workers.active):
            raise WorkerLost(
                f"{ranks_text(lacking)} left the job without synchronizing. All workers must call it."
            )
        for _, request in self._inits:
            if (first := self._first_of(request.scope)) in gone:
                key = key_text(request.scope, request.specs[0].name)
                raise WorkerLost(f"init of {key}: {left_text([first])}")

    def _first_of(self, scope: Scope) -> int:
        return min(taking_part(scope, self._workers.active))

    def _retry_inits(self) -> None:
        waiting, self._inits = self._inits, []
        for rank, request in waiting:
            self._declare(rank, request)

    def _answer(self, call: PendingCollective) -> None:
        senders = tuple(sorted(call))
        payloads = tuple(call[rank].payload for rank in senders)
        ids = tuple(call[rank].id for rank in senders)
        for rank, id in zip(senders, ids, strict=True):
            self._send(rank, Gathered(id, senders, payloads, ids))

    def _send(self, rank: int, message: Control) -> None:
        if (worker := self._workers[rank]).present:
            self._store.outbox.send(worker.peer, message)
