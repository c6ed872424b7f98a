"""Data connections, which carry values. Each end has one ROUTER socket, and identifies peers by number.

A peer on the same host is connected too, but its batches go through shared memory.
"""

import contextlib
from collections.abc import Callable

import msgpack
import zmq

# Imported early so that its exit handler runs after ours, which may still have zero-copy sends to do.
import zmq.utils.garbage

from kvserver.errors import KVStoreError, ProtocolError, ServerLost
from kvserver.limits import DATA_FRAME_BYTES_MAX
from kvserver.transport import shared_memory
from kvserver.transport.address import Address
from kvserver.transport.admission import Admission
from kvserver.transport.auth import Tickets
from kvserver.transport.cipher import Cipher
from kvserver.transport.control import CONNECTION_EVENTS, Dialer
from kvserver.transport.event_loop import EventLoop
from kvserver.transport.shared_memory import SharedMemoryPeer
from kvserver.transport.tcp import Congestion
from kvserver.wire.control import Route
from kvserver.wire.data import Batch
from kvserver.wire.dtypes import Buffer
from kvserver.wire.framing import decode_batch, encode_batch
from kvserver.wire.tickets import connection_secret

# The least timeout of a data connection. On a congested link, a live one may retransmit for a while.
_TIMEOUT_S_MIN = 30.0


class DataPort:
    def __init__(
        self,
        loop: EventLoop,
        receive: Callable[[int, Batch, bool], None],
        fault: Callable[[KVStoreError], None],
    ) -> None:
        """Call `receive(peer, batch, owned)` for each batch, and `fault` when a peer or a link breaks.

        With `owned`, `receive` may keep the payloads. Otherwise they are valid until they are acknowledged.
        """
        self._loop = loop
        self._receive = receive
        self._fault = fault
        self._socket = loop.socket(loop.context(), zmq.ROUTER)
        # TCP keepalive detects a broken link while it is idle. ZeroMQ's heartbeats would queue behind data.
        self._socket.tcp_keepalive = 1
        self._socket.tcp_keepalive_idle = self._socket.tcp_keepalive_intvl = 5
        self._socket.tcp_keepalive_cnt = 6
        self._arrived: Callable[[int], None] | None = None
        self._congestion = Congestion(loop)
        self._pack = msgpack.Packer().pack
        self._neighbours: dict[int, SharedMemoryPeer] = {}
        self._forgotten: set[int] = set()
        self._ciphers: dict[int, Cipher] = {}
        loop.callback(self._close)
        self._channel = loop.watch(self._socket, self._read, DATA_FRAME_BYTES_MAX)

    def send(self, peer: int, batch: Batch) -> None:
        """Send a batch. Large payloads may not be copied, so they must not change until acknowledged."""
        if neighbour := self._neighbours.get(peer):
            neighbour.send(batch)
            return
        frames: list[Buffer] = []

        def attach(payload: Buffer) -> int:
            frames.append(payload)
            return len(frames) - 1

        frames.insert(0, encode_batch(batch, attach, self._pack))
        if cipher := self._cipher(peer):
            frames = cipher.encrypt(frames)
        # If this fails, the connecting end reports a broken connection, and the coordinator a dead peer.
        self._channel.send(b"%d" % peer, *frames)

    def forget(self, peer: int) -> None:
        """Free the shared memory of a peer that was dropped, and ignore what it still sends."""
        self._close_neighbour(peer)
        self._forgotten.add(peer)

    def _cipher(self, peer: int) -> Cipher | None:
        """None in a job without encryption."""
        return self._ciphers.get(peer)

    def _adopt(self, peer: int, neighbour: SharedMemoryPeer) -> None:
        def read() -> None:
            try:
                for batch in neighbour.receive():
                    self._receive(peer, batch, False)
            except ProtocolError as error:
                self._refuse(peer, error)

        self._close_neighbour(peer)
        if peer in self._forgotten:
            neighbour.close()
        else:
            self._neighbours[peer] = neighbour
            neighbour.watch(read)

    def _close_neighbour(self, peer: int) -> None:
        if neighbour := self._neighbours.pop(peer, None):
            neighbour.close()

    def _close(self) -> None:
        for peer in list(self._neighbours):
            self._close_neighbour(peer)

    def _read(self) -> None:
        if not (frames := self._channel.receive(self._arrived)):
            return
        identity = bytes(frames.pop(0))
        if not identity.isdigit() or not frames:
            self._fault(ProtocolError("refused a message on a data connection without a rank"))
            return
        if (peer := int(identity)) in self._forgotten:
            return

        def fetch(place: int, size: int) -> Buffer:
            if not 0 <= place < len(frames) - 1 or len(frames[place + 1]) != size:
                raise ProtocolError(f"a payload of {size} bytes is missing, or has another size")
            return frames[place + 1]

        try:
            if cipher := self._cipher(peer):
                frames = cipher.decrypt(frames)
            # A peer with shared memory sends here only if its offer timed out just as we accepted it.
            self._close_neighbour(peer)
            self._receive(peer, decode_batch(frames[0], fetch), True)
        except ProtocolError as error:
            self._refuse(peer, error)

    def _refuse(self, peer: int, error: ProtocolError) -> None:
        # Ignore the peer from now on, since its later messages may depend on this one.
        self.forget(peer)
        self._fault(ProtocolError(f"refused a message on data connection {peer}: {error}"))


class ServerPort(DataPort):
    mailbox = ""
    """The name of the Unix socket at which workers on this host offer shared memory."""

    def listen(self, address: Address, tickets: Tickets, encrypted: bool) -> Address:
        self._secret = tickets.secret if encrypted else None
        self._socket.plain_server = True
        self._admission = Admission(self._loop, self._socket, address, tickets.admits, self._congestion.adopt)
        self._arrived = self._admission.prove
        if shared_memory.enabled():
            with contextlib.suppress(OSError):
                self.mailbox = shared_memory.SharedMemoryListener(self._loop, tickets, self._adopt).name
        return self._admission.address

    def disable_zero_copy(self) -> None:
        """Copy every payload as it is sent.

        An elastic job's rounds go on while replies to a frozen worker are still queued. Without a copy, later
        rounds would overwrite those replies, and the worker would get a mix of rounds.
        """
        if self._secret is None:  # Encrypting makes a copy.
            self._socket.copy_threshold = 2**30

    def expect(self, senders: int) -> None:
        self._admission.expected = senders

    def _cipher(self, peer: int) -> Cipher | None:
        if self._secret is not None and peer not in self._ciphers:
            self._ciphers[peer] = Cipher(connection_secret(self._secret, peer), serves=True)
        return self._ciphers.get(peer)


class ClientPort(DataPort):
    def connect(self, sender: int, who: str, routes: tuple[Route, ...], control: Dialer) -> None:
        """Connect to each route, as peer 0, 1, and so on. A wildcard stands for the coordinator's host."""
        assert control.job_settings is not None
        names: dict[str, str] = {}
        connected = set()

        def event(event: int, endpoint: str, value: int) -> None:
            if event == zmq.EVENT_CONNECTED:
                self._congestion.adopt(value)
            elif event == zmq.EVENT_HANDSHAKE_SUCCEEDED:
                connected.add(endpoint)
            elif endpoint in connected:
                self._fault(ServerLost(f"{who} lost its connection to {names[endpoint]}"))
            else:
                advice = "Open that port (--data-port sets it), or give its public address with --advertise."
                self._fault(ServerLost(f"{who} cannot connect to {names[endpoint]}. {advice}"))

        self._loop.monitor(self._socket, CONNECTION_EVENTS | zmq.EVENT_CONNECTED, event)
        self._socket.routing_id = b"%d" % sender
        self._socket.probe_router = True
        timeout_ms = int(min(max(control.heartbeat_timeout_s, _TIMEOUT_S_MIN) * 1000, 2**30))
        self._socket.connect_timeout = self._socket.tcp_maxrt = timeout_ms
        for peer, route in enumerate(routes):
            address = Address.parse(route.address)
            try:
                address = (
                    address._replace(host=control.address.host) if address.is_wildcard else address.resolve()
                )
            except OSError as error:
                self._fault(ServerLost(f"{who} cannot find {route.name} at {address}: {error}"))
                return
            names[address.endpoint] = f"{route.name} at {address}"
            if route.near and route.mailbox and shared_memory.enabled():
                offer = self._loop, route.mailbox, sender, route.ticket, route.ring_bytes
                if neighbour := shared_memory.offer(*offer):
                    self._adopt(peer, neighbour)
            if control.job_settings.encrypted:
                self._ciphers[peer] = Cipher(route.secret, serves=False)
            # Each connection keeps the options as they stand when it is made.
            self._socket.plain_username, self._socket.plain_password = b"%d" % sender, route.ticket
            self._socket.set(zmq.CONNECT_ROUTING_ID, b"%d" % peer)
            self._channel.connect(address)
