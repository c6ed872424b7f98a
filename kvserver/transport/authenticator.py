"""Authenticates connections to a listening socket, and limits the memory that unauthenticated ones use.

ZeroMQ's handshake rejects a peer without credentials before it can send a message. But until then each
connection may fill one frame, and ZeroMQ accepts any number of connections. So frames are small, and when too
many connections are unproven, the oldest is closed. A connection is proven by its first message, which the
job's members send on connecting, and which can arrive only after a successful handshake.
"""

import contextlib
import logging
import socket
from collections.abc import Callable

import zmq

from kvserver.limits import UNAUTHENTICATED_MAX
from kvserver.transport.address import Address
from kvserver.transport.event_loop import EventLoop, Socket, bind
from kvserver.transport.tcp import borrowed

logger = logging.getLogger("kvserver")

_EVENTS = (
    zmq.EVENT_ACCEPTED
    | zmq.EVENT_DISCONNECTED
    | zmq.EVENT_HANDSHAKE_SUCCEEDED
    | zmq.EVENT_HANDSHAKE_FAILED_NO_DETAIL
)
# A monitor's queue holds fewer than this.
_EVENTS_QUEUED_MAX = 4096
_REFUSALS_LOGGED_IN_FULL = 10


class Refusals:
    """Logs the first few refusals and then ever fewer, so that a flood cannot fill a disk or a pipe."""

    def __init__(self) -> None:
        self._count = 0

    def log(self, text: str) -> None:
        self._count += 1
        if self._count <= _REFUSALS_LOGGED_IN_FULL:
            logger.warning("refused %s", text)
        elif self._count.bit_count() == 1:
            logger.warning("refused %s (%d refusals so far)", text, self._count)


class Authenticator:
    def __init__(
        self,
        loop: EventLoop,
        listener: Socket,
        address: Address,
        identify: Callable[[list[bytes]], bytes | None],
        accepted: Callable[[int], None] = lambda _: None,
    ) -> None:
        """Bind `listener`, which needs a context to itself. `accepted` gets each connection's descriptor.

        `identify` returns the `Arrival.user` for a peer's credentials, or None to refuse them.
        """
        self.expected = 0
        """How many connections the job's members make. All of them may be in the handshake at once."""
        self.of_clients = 0
        """How many connections are clients'. They must not use up the members' allowance."""
        self.of_shards = 0
        self.refusals = Refusals()
        self._identify = identify
        self._accepted = accepted
        self._unproven: dict[int, Address | None] = {}
        """Where each descriptor's connection comes from, oldest first."""
        self._proven: set[int] = set()
        self._proofs_due = 0
        self._hung_up = False
        listener.zap_domain = b"kvserver"
        handler = loop.socket(listener.context, zmq.REP)
        handler.bind("inproc://zeromq.zap.01")
        self._requests = loop.watch(handler, self._authenticate)
        self._events = loop.monitor(listener, _EVENTS, self._event)
        self.address = bind(listener, address)

    @property
    def has_unproven(self) -> bool:
        """Whether a connection has been accepted, and has yet to prove itself."""
        self._events.read(_EVENTS_QUEUED_MAX)
        return bool(self._unproven)

    def prove(self, descriptor: int) -> None:
        """Mark a connection as authenticated, because a message has arrived on it."""
        # Descriptors are reused, so first handle any queued events of an earlier connection with this one.
        self._events.read(_EVENTS_QUEUED_MAX)
        if descriptor in self._unproven:
            del self._unproven[descriptor]
            self._proven.add(descriptor)
            self._proofs_due -= 1

    def _authenticate(self) -> None:
        version, request, _, host, _, _, *credentials = self._requests.socket.recv_multipart()
        user = self._identify(credentials)
        self._requests.send(version, request, b"200" if user else b"400", b"", user or b"", b"")
        if not user:
            self.refusals.log(f"a connection from {host.decode(errors='replace')}: wrong credentials")

    def _event(self, event: int, _: str, descriptor: int) -> None:
        # When a peer hangs up during the handshake, as `probe_coordinator` does, the handshake failure
        # comes just before the disconnect event, which has the descriptor.
        hung_up, self._hung_up = self._hung_up, event == zmq.EVENT_HANDSHAKE_FAILED_NO_DETAIL
        if event == zmq.EVENT_ACCEPTED:
            self._accepted(descriptor)
            self._unproven[descriptor] = self.origin(descriptor)
            to_come = max(0, self.expected + self.of_clients + self.of_shards - len(self._proven))
            if len(self._unproven) > UNAUTHENTICATED_MAX + to_come:
                self._cut(next(iter(self._unproven)))
        elif event == zmq.EVENT_HANDSHAKE_SUCCEEDED:
            self._proofs_due += 1
        elif event == zmq.EVENT_DISCONNECTED:
            self._proven.discard(descriptor)
            if descriptor in self._unproven:
                origin = self._unproven.pop(descriptor)
                if not hung_up and self._proofs_due > 0:
                    self._proofs_due -= 1
                elif not hung_up:
                    self._refused(origin, "it has another token, or does not speak this protocol")

    def origin(self, descriptor: int) -> Address | None:
        """The peer's address, or None if the connection has ended and its descriptor is closed or reused."""
        with contextlib.suppress(OSError), borrowed(descriptor) as connection:
            if connection.getsockname()[1:2] == (self.address.port,):
                return Address(*connection.getpeername()[:2])
        return None

    def _cut(self, descriptor: int) -> None:
        origin = self._unproven.pop(descriptor)
        with contextlib.suppress(OSError), borrowed(descriptor) as connection:
            if connection.getpeername()[:2] == origin:
                # ZeroMQ closes the connection and frees its buffers when it reads the end of the stream.
                connection.shutdown(socket.SHUT_RDWR)
                self._refused(origin, "too many have connected without showing credentials")

    def _refused(self, origin: Address | None, reason: str) -> None:
        self.refusals.log(f"a connection{f' from {origin.host}' if origin else ''}: {reason}")
