"""Carries on over a new connection where a broken one left off, so that nothing is lost or comes twice.

Messages are numbered. On each new connection, both ends send again all that the other has not confirmed, and
drop what they have had before. A data connection's `Link` holds its unconfirmed batches itself.
"""

import struct
from collections import deque
from collections.abc import Callable

from kvserver.errors import ProtocolError
from kvserver.wire.data import Batch
from kvserver.wire.dtypes import Buffer

_COUNTERS = struct.Struct("<QQ")
"""A control message's second frame: its number, and how many messages its sender has received."""


class Conversation:
    """One end's control messages, over any number of connections."""

    def __init__(self, send: Callable[[bytes, bytes], object]) -> None:
        self.received = 0
        self._send = send
        self._confirmed = 0
        self._unconfirmed: deque[bytes] = deque()

    def send(self, frame: bytes, *, now: bool = True) -> None:
        self._unconfirmed.append(frame)
        if now:
            self._send(frame, _COUNTERS.pack(self._confirmed + len(self._unconfirmed), self.received))

    def repeat(self) -> None:
        for number, frame in enumerate(self._unconfirmed, self._confirmed + 1):
            self._send(frame, _COUNTERS.pack(number, self.received))

    def is_next(self, counters: list[Buffer]) -> bool:
        """Whether to act on a message. One that follows a gap is skipped, and will be repeated in order."""
        if list(map(len, counters)) != [_COUNTERS.size]:
            raise ProtocolError("it has no number")
        number, confirmed = _COUNTERS.unpack(counters[0])
        while self._unconfirmed and self._confirmed < confirmed:
            self._unconfirmed.popleft()
            self._confirmed += 1
        if number != self.received + 1:
            return False
        self.received = number
        return True


def is_repeated(batch: Batch, received: int) -> bool:
    """For a batch with entries: whether it is among the `received` ones that have come before."""
    if batch.number > received + 1:
        raise ProtocolError(f"batch {batch.number} came after batch {received}")
    return batch.number <= received
