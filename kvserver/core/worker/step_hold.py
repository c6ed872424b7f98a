"""Holds back a worker's pushes between two steps, so that a save finds all keys as they were after one step.

A script need not say where its steps end. A new one begins when it pushes a key for the second time.
"""

from collections import deque
from collections.abc import Callable, Iterable

from kvserver.core.worker.operations import Call, Key, Operation
from kvserver.wire.data import Op
from kvserver.wire.persistence import StepHeld

# A step also ends when nothing is pushed for this many probes: a few if it has all keys of the last, and
# otherwise only if it is the first.
_QUIET_PROBES, _QUIET_PROBES_IN_FIRST_STEP = 2, 10


class StepHold:
    def __init__(self, resume: Callable[[Call], None]) -> None:
        self._resume = resume
        self._pushed: set[Key] = set()
        self._pushed_before: set[Key] = set()
        self._open_calls: deque[Call] = deque()
        self._is_loading = False
        self._quiet_probes = 0
        self._serial = 0
        """Of the coordinator's request, or 0."""
        self._held: list[Call] | None = None
        self._reported: StepHeld | None = None

    def request(self, serial: int) -> None:
        """A serial of 0 only releases what is held."""
        held, self._held, self._serial = self._held or [], None, serial
        for call in held:
            self._open_calls.append(call)
            self._resume(call)

    def note_call(self, call: Call, operations: list[Operation]) -> None:
        """Call it before the operations are queued. It may set `call.is_held`."""
        if not operations or operations[0].key.scratch:
            return
        if not (keys := [operation.key for operation in operations if operation.op is not None]):
            return
        self._quiet_probes, self._is_loading = 0, operations[0].op is Op.LOAD
        if not (self._is_loading or self._pushed.isdisjoint(keys)):
            self._pushed_before, self._pushed = self._pushed, set()
            self._begin_holding()
        self._pushed.update(() if self._is_loading else keys)
        self._drop_finished()
        call.is_held = self._held is not None
        (self._open_calls if self._held is None else self._held).append(call)

    def note_probe(self) -> None:
        self._quiet_probes += 1
        is_first = bool(self._pushed) and not self._pushed_before
        is_due = self._quiet_probes >= (_QUIET_PROBES_IN_FIRST_STEP if is_first else _QUIET_PROBES)
        if self._serial and is_due and not self._is_loading and self._pushed >= self._pushed_before:
            self._begin_holding()

    def forget(self, keys: Iterable[Key]) -> None:
        for key in keys:
            self._pushed.discard(key)
            self._pushed_before.discard(key)

    def take_report(self) -> StepHeld | None:
        self._drop_finished()
        if self._held is None or (report := StepHeld(self._serial, not self._open_calls)) == self._reported:
            return None
        self._reported = report
        return report

    def _begin_holding(self) -> None:
        if self._serial and self._held is None:
            self._held = []

    def _drop_finished(self) -> None:
        while self._open_calls and self._open_calls[0].is_finished:
            self._open_calls.popleft()
