"""A relay's connection to the servers. They treat it as one worker that pushes for several ranks."""

from collections.abc import Callable, Iterable

from kvserver.core.worker.operations import Call, Operation
from kvserver.core.worker.replies import Reply
from kvserver.core.worker.transfers import Transfers
from kvserver.wire.data import Batch


class Upstream:
    def __init__(self) -> None:
        self._changed: list[Call] = []
        self.transfers = Transfers(self._changed)
        self._on_finished: dict[Call, Callable[[Call], None]] = {}
        self._inquiries: dict[Call, list[Callable[[Iterable[int]], None]]] = {}

    @property
    def has_undelivered(self) -> bool:
        return any(call.undelivered for call in self._on_finished)

    def send(self, operation: Operation, on_finished: Callable[[Call], None]) -> Call:
        call = Call(())
        self._on_finished[call] = on_finished
        operation.undelivered = int(operation.op is not None)
        self.transfers.submit(call, [operation], advance_round=False)
        return call

    def inquire(self, call: Call, answer: Callable[[Iterable[int]], None]) -> bool:
        """Ask the servers which ranks `call` waits for. Return False if `call` has not been sent yet."""
        call.asked, call.missing = 0, set()
        self.transfers.inquire(call)
        if call.asked:
            self._inquiries.setdefault(call, []).append(answer)
        return bool(call.asked)

    def receive(self, server: int, batch: Batch, now_s: float) -> None:
        replies = [Reply(server, batch, now_s)]
        self.transfers.write(replies)
        self.transfers.record_replies(replies)
        self.report_changes()

    def report_changes(self) -> None:
        changed, self._changed[:] = self._changed[:], []
        for call in changed:
            if not call.asked or call.is_finished:
                for answer in self._inquiries.pop(call, ()):
                    answer(call.missing)
            if call.is_finished and (on_finished := self._on_finished.pop(call, None)):
                on_finished(call)

    def drain(self, now_s: float) -> list[tuple[int, Batch]]:
        """What to send now, and to which server."""
        batches = self.transfers.schedule(now_s)
        self.transfers.load()
        return batches
