"""Carries on over a new connection where a broken one left off, so that nothing is lost or comes twice.

Messages are numbered. On each new connection, both ends send again all that the other has not confirmed, and
drop what they have had before. A data connection's `Link` holds its unconfirmed batches itself.
"""

from collections import deque
from collections.abc import Iterator
from typing import Generic, TypeVar

from kvserver.errors import ProtocolError
from kvserver.wire.data import Batch

T = TypeVar("T")


class Resumable(Generic[T]):
    """One end of a control connection."""

    def __init__(self) -> None:
        self.received = 0
        self._confirmed = 0
        self._unconfirmed: deque[T] = deque()

    def record(self, message: T) -> int:
        """Call it for each message to be sent. Returns its number."""
        self._unconfirmed.append(message)
        return self._confirmed + len(self._unconfirmed)

    def confirm(self, count: int) -> None:
        while self._unconfirmed and self._confirmed < count:
            self._unconfirmed.popleft()
            self._confirmed += 1

    def unconfirmed(self) -> Iterator[tuple[int, T]]:
        return enumerate(list(self._unconfirmed), self._confirmed + 1)

    def accept(self, number: int) -> bool:
        """Whether this message is the next one. If so, it is counted."""
        if is_next := number == self.received + 1:
            self.received = number
        return is_next


def is_repeated(batch: Batch, received: int) -> bool:
    """For a batch with entries: whether it is among the `received` ones that have come before."""
    if batch.number > received + 1:
        raise ProtocolError(f"batch {batch.number} came after batch {received}")
    return batch.number <= received
