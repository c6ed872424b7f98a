"""Sends a share's sums to the servers, through the worker's own `Transfers`.

A share works without the worker's lock. So what it asks for here is queued, until `hand_over` has the lock.
"""

from collections import deque
from collections.abc import Callable, Iterable

from kvserver.core.worker.operations import Call, Operation
from kvserver.core.worker.transfers import Transfers

Answer = Callable[[Iterable[int]], None]


class Upstream:
    def __init__(self, transfers: Transfers) -> None:
        self._transfers = transfers
        self._wanted: list[Callable[[], None]] = []
        self._changed: deque[Call] = deque()
        self._on_finished: dict[Call, Callable[[Call], None]] = {}
        self._inquiries: dict[Call, list[Answer]] = {}

    @property
    def has_work(self) -> bool:
        return bool(self._wanted or self._changed)

    def send(self, operation: Operation, on_finished: Callable[[Call], None]) -> Call:
        call = Call((), private=True)
        self._on_finished[call] = on_finished
        operation.undelivered = int(operation.op is not None)
        self._wanted.append(lambda: self._transfers.submit_sum(call, operation))
        return call

    def promote(self, call: Call, priority: float) -> None:
        self._wanted.append(lambda: self._transfers.promote(call.operations[0].key, priority))

    def inquire(self, call: Call, answer: Answer) -> None:
        """Ask the servers which ranks `call` waits for."""

        def ask() -> None:
            if not call.asked:
                call.missing = set()
                self._transfers.inquire(call)
            self._changed.append(call)

        self._inquiries.setdefault(call, []).append(answer)
        self._wanted.append(ask)

    def report_changes(self) -> None:
        while self._changed:
            call = self._changed.popleft()
            if not call.asked or call.is_finished:
                for answer in self._inquiries.pop(call, ()):
                    answer(call.missing)
            if call.is_finished and (on_finished := self._on_finished.pop(call, None)):
                on_finished(call)

    # These need the lock.

    def hand_over(self) -> None:
        wanted, self._wanted = self._wanted, []
        for action in wanted:
            action()

    def note_changes(self, calls: list[Call]) -> None:
        self._changed.extend(call for call in calls if call in self._on_finished)

    def cancel(self) -> None:
        """Take back the sums that have no result yet."""
        self._wanted.clear()
        self._transfers.cancel_sums()
