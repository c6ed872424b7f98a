"""Data connections. Each end has one ROUTER socket, on which a peer is a rank or a server's index."""

import logging
from collections.abc import Callable

import zmq

from kvserver.errors import ProtocolError
from kvserver.limits import MESSAGE_BYTES_MAX
from kvserver.transport.address import Address
from kvserver.transport.auth import Tickets, guard
from kvserver.transport.control import CONNECTION_EVENTS
from kvserver.transport.loop import Context, Loop, bind, connect, new_socket
from kvserver.wire.data import Batch
from kvserver.wire.dtypes import Buffer
from kvserver.wire.framing import decode_batch, encode_batch

logger = logging.getLogger("kvserver")

_MORE = int(zmq.SNDMORE)
# A message may exceed its link's size by one chunk or run, and by its header.
_FRAME_BYTES_MAX = 2 * MESSAGE_BYTES_MAX


class DataPort:
    def __init__(
        self, loop: Loop, receive: Callable[[int, Batch], None], refuse: Callable[[int, ProtocolError], None]
    ) -> None:
        """A `ProtocolError` from decoding a peer's batch, or from `receive`, goes to `refuse`."""
        self._loop = loop
        self._receive = receive
        self._refuse = refuse
        self._context: Context = zmq.Context()
        self._socket = new_socket(self._context, zmq.ROUTER)
        self._socket.maxmsgsize = _FRAME_BYTES_MAX
        # The kernel's probes find a cut link while nothing is being sent. Heartbeats would queue behind data.
        self._socket.tcp_keepalive = 1
        self._socket.tcp_keepalive_idle = self._socket.tcp_keepalive_intvl = 5
        self._socket.tcp_keepalive_cnt = 6
        self._helpers: list[object] = []
        loop.watch(self._socket, self._read, sends=True)

    def listen(self, address: Address, tickets: Tickets) -> Address:
        self._socket.plain_server = True
        self._helpers.append(guard(self._loop, self._socket, tickets.admits))
        return bind(self._socket, address)

    def connect(
        self,
        rank: int,
        routes: list[tuple[Address, bytes]],
        timeout_s: float,
        report: Callable[[int, bool], None],
    ) -> None:
        """`report` gets a server's index, and whether its connection is now up or for ever down."""
        servers = {address.endpoint: server for server, (address, _) in enumerate(routes)}

        def event(event: int, endpoint: str) -> None:
            report(servers[endpoint], event == zmq.EVENT_HANDSHAKE_SUCCEEDED)

        self._helpers.append(self._loop.monitor(self._socket, CONNECTION_EVENTS, event))
        self._socket.routing_id = self._socket.plain_username = b"%d" % rank
        self._socket.connect_timeout = self._socket.tcp_maxrt = int(min(timeout_s * 1000, 2**30))
        for server, (address, ticket) in enumerate(routes):
            # Each connection keeps the options as they stand when it is made.
            self._socket.plain_password = ticket
            self._socket.set(zmq.CONNECT_ROUTING_ID, b"%d" % server)
            connect(self._socket, address)

    def send(self, peer: int, batch: Batch) -> None:
        """Large payloads are sent from where they lie, so they must not change until acknowledged."""
        payloads: list[Buffer] = []

        def attach(payload: Buffer) -> int:
            payloads.append(payload)
            return len(payloads) - 1

        frame: Buffer = encode_batch(batch, attach)
        send = self._socket.send
        try:
            send(b"%d" % peer, _MORE)
        except zmq.ZMQError as error:
            # The worker reports a broken connection, and the coordinator a dead peer.
            if error.errno != zmq.EHOSTUNREACH:
                raise
            return
        for payload in payloads:
            send(frame, _MORE, copy=False)
            frame = payload
        send(frame, 0, copy=False)

    def close(self) -> None:
        self._context.destroy(0)

    def _read(self) -> None:
        recv = self._socket.recv
        identity = recv()
        header = frame = recv(copy=False)
        payloads = []
        while frame.more:
            frame = recv(copy=False)
            payloads.append(frame.buffer)
        if not identity.isdigit():
            logger.warning("dropped a message from a connection without a rank")
            return
        peer = int(identity)
        try:
            self._receive(peer, decode_batch(header.buffer, lambda place, _: payloads[place]))
        except ProtocolError as error:
            self._refuse(peer, error)
