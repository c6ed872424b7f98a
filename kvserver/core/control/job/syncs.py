"""Holds workers that train at different speeds to one numbered sequence of syncs, as DiLoCo's quorum needs.

A sync is an exchange that needs the workers' pushes. The first worker to reach it announces it to the
others. One that waits at a barrier is released early for each new sync, so that it holds up none of them.
"""

from collections import Counter
from collections.abc import Callable

from kvserver.core.names import taking_part
from kvserver.wire.control import AnnounceSync, Control, SyncAnnounced, SyncBarrier, SyncBarrierDone
from kvserver.wire.keys import Scope


class SyncSchedule:
    def __init__(self, active: set[int], send: Callable[[int, Control], None]) -> None:
        """The caller may change `active` later. `send` takes a worker's number."""
        self._active = active
        self._send = send
        self.announced = Counter[Scope]()
        self._waiting: dict[int, SyncBarrier] = {}

    def announce(self, request: AnnounceSync) -> None:
        if request.number > self.announced[request.scope]:
            self.announced[request.scope] = request.number
            for rank in taking_part(request.scope, self._active):
                self._send(rank, SyncAnnounced(*request))

    def wait(self, rank: int, request: SyncBarrier) -> None:
        self._waiting[rank] = request

    def missing(self, rank: int) -> tuple[int, ...]:
        """The workers that this one waits for."""
        return tuple(sorted(self._absent(self._waiting[rank].scope))) if rank in self._waiting else ()

    def advance(self, others_wait: bool) -> None:
        """Answer whoever can go on. `others_wait`: some workers are in another call that needs everyone."""
        for rank, request in list(self._waiting.items()):
            if rank not in self._active:
                del self._waiting[rank]
            elif request.reached < self.announced[request.scope]:
                self._release_early(rank)
        for scope in {request.scope for request in self._waiting.values()}:
            if not self._absent(scope):
                self._finish({rank: one for rank, one in self._waiting.items() if one.scope == scope})
        if others_wait or len({request.scope for request in self._waiting.values()}) > 1:
            for rank in [rank for rank, request in self._waiting.items() if not request.required]:
                self._release_early(rank)

    def forget_scope(self, outer: Scope) -> None:
        for scope in [scope for scope in self.announced if scope[: len(outer)] == outer]:
            del self.announced[scope]

    def _absent(self, scope: Scope) -> set[int]:
        here = {rank for rank, request in self._waiting.items() if request.scope == scope}
        return taking_part(scope, self._active) - here

    def _finish(self, waiting: dict[int, SyncBarrier]) -> None:
        all_required = all(request.required for request in waiting.values())
        ids = tuple(request.id for request in waiting.values())
        for rank, request in waiting.items():
            del self._waiting[rank]
            self._send(rank, SyncBarrierDone(request.id, True, all_required, tuple(waiting), ids))

    def _release_early(self, rank: int) -> None:
        self._send(rank, SyncBarrierDone(self._waiting.pop(rank).id, everyone=False))
