"""Holds back a worker's pushes between two steps, so that a save finds all keys as they were after one."""

from collections import Counter, deque
from collections.abc import Callable

from kvserver.core.names import ranks_of
from kvserver.core.worker.operations import Call, Operation
from kvserver.core.worker.step_order import StepOrder
from kvserver.wire.data import Op
from kvserver.wire.persistence import PushCount, StepHeld

# A step also ends when nothing is pushed for this many probes: a few if it has all keys of the last, and
# otherwise only if it is the first.
_QUIET_PROBES, _QUIET_PROBES_IN_FIRST_STEP = 2, 10


class StepHold:
    def __init__(self, resume: Callable[[Call], None]) -> None:
        self.order = StepOrder()
        self._resume = resume
        self._open_calls: deque[Call] = deque()
        self._pushes = Counter[tuple[int, ...]]()
        """How many have been let through, by the ranks of their scope."""
        self._is_loading = False
        self._has_ended_step = False
        self._quiet_probes = 0
        self._serial = 0
        """Of the coordinator's request, or 0."""
        self._held: list[tuple[Call, int]] | None = None
        """The calls, each with the number of its pushes."""
        self._reported: StepHeld | None = None

    def request(self, serial: int) -> None:
        """Release what is held and, unless `serial` is 0, hold again at the next chance."""
        is_sent_on = bool(self._serial and serial)
        held, self._held, self._serial = self._held or [], None, serial
        for call, pushes in held:
            self._let_through(call, pushes)
            self._resume(call)
        if held or is_sent_on:
            self._quiet_probes = 0
        if held or not is_sent_on:
            self._hold_if_between_steps()

    def note_step_end(self) -> None:
        self.order.note_end()
        self._has_ended_step = True
        self._begin_holding()

    def note_call(self, call: Call, operations: list[Operation]) -> None:
        """Call it before the operations are queued. It may set `call.is_held`."""
        if not operations or operations[0].key.scratch:
            return
        if not (keys := [operation.key for operation in operations if operation.op is not None]):
            return
        self._quiet_probes, self._has_ended_step = 0, False
        self._is_loading = operations[0].op is Op.LOAD
        sets_values = operations[0].op in (Op.BROADCAST, Op.SEED)
        if not self._is_loading and self.order.note_pushes(keys, sets_values=sets_values):
            self._begin_holding()
        self._drop_finished()
        pushes = 0 if self._is_loading else len(keys)  # Each worker loads a part of its own.
        if self._held is None:
            self._let_through(call, pushes)
        else:
            call.is_held = True
            self._held.append((call, pushes))

    def note_probe(self) -> None:
        self._quiet_probes += 1
        self._hold_if_between_steps()

    def take_report(self) -> StepHeld | None:
        self._drop_finished()
        if not self._serial:
            return None
        pushes, is_held = tuple(PushCount(*one) for one in self._pushes.items()), self._held is not None
        report = StepHeld(self._serial, is_held, is_held and not self._open_calls, pushes)
        if report == self._reported:
            return None
        self._reported = report
        return report

    def _let_through(self, call: Call, pushes: int) -> None:
        self._open_calls.append(call)
        self._pushes[ranks_of(call.scope)] += pushes

    def _hold_if_between_steps(self) -> None:
        if self._serial and (self._has_ended_step or self._seems_to_have_ended_step()):
            self._begin_holding()

    def _seems_to_have_ended_step(self) -> bool:
        probes_min = _QUIET_PROBES_IN_FIRST_STEP if self.order.is_in_first_step else _QUIET_PROBES
        return self._quiet_probes >= probes_min and not self._is_loading and self.order.may_be_complete

    def _begin_holding(self) -> None:
        if self._serial and self._held is None:
            self._held = []

    def _drop_finished(self) -> None:
        while self._open_calls and self._open_calls[0].is_finished:
            self._open_calls.popleft()
