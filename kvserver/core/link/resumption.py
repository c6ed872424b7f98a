"""Carries on over a new connection where a broken one left off, so that nothing is lost or comes twice.

Messages are numbered, and kept until the other end has confirmed them. On each new connection, both ends
send again all that they have kept, and drop what they have had before.
"""

from collections import deque
from collections.abc import Iterator
from typing import Generic, TypeVar

from kvserver.errors import ProtocolError
from kvserver.wire.data import Batch

T = TypeVar("T")


class Resumable(Generic[T]):
    """One end."""

    def __init__(self) -> None:
        self.received = 0
        self._confirmed = 0
        self._kept: deque[T] = deque()

    def keep(self, message: T) -> int:
        """Call it for each message to be sent. Returns its number."""
        self._kept.append(message)
        return self._confirmed + len(self._kept)

    def confirm(self, count: int) -> None:
        while self._kept and self._confirmed < count:
            self._kept.popleft()
            self._confirmed += 1

    def unconfirmed(self) -> Iterator[tuple[int, T]]:
        return enumerate(list(self._kept), self._confirmed + 1)

    def accept(self, number: int) -> bool:
        """Whether this message is the next one. If so, it is counted."""
        if is_next := number == self.received + 1:
            self.received = number
        return is_next


class ResumableBatches:
    """For a `Link`, whose acknowledgements confirm the batches, and whose window bounds what is kept.

    A kept payload may change once the other end has it, since it will then be dropped.
    """

    def __init__(self) -> None:
        self._batches = Resumable[Batch]()
        self._acknowledged = 0, 0.0

    def keep(self, batch: Batch) -> None:
        """Call it for each batch to be sent."""
        self._acknowledged = batch[:2]
        if batch.entries:
            self._batches.keep(batch)

    def incoming(self, batch: Batch) -> bool:
        """Whether to pass it on. Pass nothing from a connection once a newer one is in use."""
        if batch.entries and not self._batches.accept(batch.number):
            if batch.number > self._batches.received:
                raise ProtocolError(f"batch {batch.number} came after batch {self._batches.received}")
            return False
        self._batches.confirm(batch.acknowledged)
        return True

    def again(self) -> list[Batch]:
        """What to send first on a new connection."""
        kept = [batch for _, batch in self._batches.unconfirmed()]
        return [*kept, Batch(*self._acknowledged, [])] if self._acknowledged[0] else kept
