"""Control connections to the coordinator. They are encrypted, and never queue behind data connections.

Each peer opens two. One carries its messages. The other, the lifeline, carries only heartbeats: a thread
inside libzmq echoes the coordinator's pings, so a peer counts as alive even while its Python code holds the
GIL. ZeroMQ's own heartbeats run the other way on the lifeline, and tell the peer when the coordinator
freezes.

libzmq makes a broken connection again by itself. The peer then sends `JobSettings`, and both ends repeat the
messages that the other has not confirmed. To a coordinator that has been started
again, a peer begins a new conversation. `listener` is the coordinator's end, and `dialer` a peer's.
"""

import struct
from collections.abc import Callable

import zmq

from kvserver.core.link.resumption import Resumable
from kvserver.errors import ProtocolError
from kvserver.wire.dtypes import Buffer

LIFELINE = b"/lifeline"
HANDSHAKE_REFUSED = zmq.EVENT_HANDSHAKE_FAILED_PROTOCOL | zmq.EVENT_HANDSHAKE_FAILED_AUTH
CONNECTION_ENDED = zmq.EVENT_DISCONNECTED | zmq.EVENT_CLOSED
CONNECTION_EVENTS = zmq.EVENT_CONNECTED | zmq.EVENT_HANDSHAKE_SUCCEEDED | CONNECTION_ENDED
# How long a closing socket may take to send its last messages.
LINGER_MS = 200

_COUNTERS = struct.Struct("<QQ")


class Conversation:
    """One end's messages, over any number of connections. Each has a second frame with two counters."""

    def __init__(self, send: Callable[[bytes, bytes], object]) -> None:
        self._send = send
        self._messages = Resumable[bytes]()

    def send(self, frame: bytes, *, now: bool = True) -> None:
        number = self._messages.record(frame)
        if now:
            self._send(frame, _COUNTERS.pack(number, self._messages.received))

    def repeat(self) -> None:
        for number, frame in self._messages.unconfirmed():
            self._send(frame, _COUNTERS.pack(number, self._messages.received))

    def is_next(self, counters: list[Buffer]) -> bool:
        """Whether to act on a message. One that follows a gap is skipped, and will be repeated in order."""
        if list(map(len, counters)) != [_COUNTERS.size]:
            raise ProtocolError("it has no number")
        number, confirmed = _COUNTERS.unpack(counters[0])
        self._messages.confirm(confirmed)
        return self._messages.accept(number)
