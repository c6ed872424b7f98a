"""Keeps workers that step at different speeds on one numbered sequence of syncs, as DiLoCo's quorum needs.

The first worker to reach a sync announces it through the coordinator, and the others follow.
"""

from kvserver.wire.control import SyncBarrier, SyncBarrierDone
from kvserver.wire.keys import Scope
from kvstore.connection.engine import Engine


class SyncPoints:
    def __init__(self, engine: Engine, scope: Scope) -> None:
        self.reached = 0
        """The number of this worker's latest sync."""
        self._engine = engine
        self._scope = scope

    @property
    def announced(self) -> int:
        """The highest number that any worker has announced."""
        return self._engine.worker.syncs_announced.get(self._scope, 0)

    @property
    def behind(self) -> int:
        """How many announced syncs this worker has yet to reach."""
        return max(self.announced - self.reached, 0)

    @property
    def boundary_wanted(self) -> bool:
        """Whether the job needs a step boundary, because a worker has joined or left."""
        return self._engine.worker.boundary_wanted

    def advance(self) -> None:
        is_first, self.reached = not self.behind, self.reached + 1
        if is_first:
            self.announce(self.reached)

    def announce(self, number: int) -> None:
        with self._engine.core() as worker:
            worker.announce_sync(self._scope, number)

    def barrier(self, *, required: bool) -> SyncBarrierDone:
        """Wait for all workers. It returns early if another announces a sync, which then needs this worker.

        Unless it is `required`, it also returns early if the others wait in a different collective call.
        """
        answer: SyncBarrierDone = self._engine.request(
            "the other workers to synchronize",
            lambda id: SyncBarrier(id, self._scope, self.reached, required),
        )
        return answer
