"""A worker's side of `kvserver.core.control.turns`."""

from kvserver.wire.control import Meet, Met
from kvserver.wire.keys import Scope
from kvstore.connection.engine import Engine


class Turns:
    def __init__(self, engine: Engine, scope: Scope) -> None:
        self.taken = 0
        self._engine = engine
        self._scope = scope

    @property
    def called(self) -> int:
        """The highest number that any worker has called."""
        return self._engine.worker.turns_called.get(self._scope, 0)

    @property
    def behind(self) -> int:
        """How many turns others have called that this worker has yet to take."""
        return max(self.called - self.taken, 0)

    @property
    def boundary_wanted(self) -> bool:
        return self._engine.worker.boundary_wanted

    def take(self) -> None:
        is_first, self.taken = not self.behind, self.taken + 1
        if is_first:
            self.call(self.taken)

    def call(self, number: int) -> None:
        with self._engine.core() as worker:
            worker.call_turn(self._scope, number)

    def meet(self, *, insists: bool) -> Met:
        """Wait for all other workers, or for a reason not to."""
        met: Met = self._engine.request(
            "the other workers to synchronize", lambda id: Meet(id, self._scope, self.taken, insists)
        )
        return met
