"""`Handle`, which a call with `async_op=True` returns."""

from collections.abc import Callable
from typing import Any

from kvserver.core.worker.operations import Call
from kvstore.connection.engine import Engine


class Handle:
    """A transfer in progress. Leave its tensors alone until it is completed."""

    __slots__ = ("_call", "_engine", "_result", "_rows")

    def __init__(self, engine: Engine, call: Call, result: Any, rows: list[int] | None) -> None:
        self._engine = engine
        self._call = call
        self._result = result
        self._rows = rows

    @classmethod
    def _of_work(cls, engine: Engine, call: Call, work: Callable[[], Any]) -> "Handle":
        """Run `work` in the background. `wait` returns its result."""
        handle = cls(engine, call, None, None)

        def run() -> None:
            handle._result = work()

        engine.in_background(call, run)
        return handle

    def wait(self) -> Any:
        """Return what the blocking call would have returned, or raise what it would have raised."""
        self._engine.wait(self._call)
        return self._result

    def is_completed(self) -> bool:
        """Whether `wait` would return, or raise, at once."""
        return self._call.done

    def add_done_callback(self, callback: Callable[["Handle"], None]) -> None:
        """Call `callback(handle)` when the transfer completes or fails.

        If it already has, the callback runs at once. Otherwise it may run on the store's thread, so it must
        not block.
        """
        self._engine.add_callback(self._call, lambda: callback(self))

    @property
    def weight(self) -> Any:
        """The round's total weight, or a list of them for a list of keys. Waits for the round to close."""
        return self._outcome("total_weight")

    @property
    def has_data(self) -> Any:
        """Whether any worker sent data in the round (a list for a list of keys). Waits for it to close."""
        return self._outcome("has_data")

    def _outcome(self, field: str) -> Any:
        self._engine.wait(self._call, until_closed=True)
        values = [getattr(operation, field) for operation in self._call.operations]
        return values[0] if self._rows is None else [values[row] for row in self._rows]
