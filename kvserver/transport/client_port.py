"""The connecting end of the data connections, which `data` describes."""

import time
from dataclasses import dataclass

import zmq

from kvserver.errors import ServerLost
from kvserver.transport import shared_memory
from kvserver.transport.address import Address
from kvserver.transport.cipher import Cipher
from kvserver.transport.control import CONNECTION_EVENTS
from kvserver.transport.data import DataPort
from kvserver.transport.dialer import Dialer
from kvserver.wire.control import Route, Start
from kvserver.wire.tickets import Connection

# The least timeout of a data connection. On a congested link, a live one may retransmit for a while.
_TIMEOUT_S_MIN = 30.0
_REDIAL_PAUSE_S = 0.02
_REDIAL_PAUSE_S_MAX = 0.5


@dataclass
class _Target:
    number: int
    route: Route
    address: Address
    dialled: bool = False
    """Whether a connection exists, or is being made."""
    reached: bool = False
    """Whether anything has ever accepted a connection at that address."""
    worked: bool = False
    down_since_s: float | None = None


class ClientPort(DataPort):
    def connect(self, start: Start, who: str, control: Dialer) -> None:
        """Connect to each route, as peer 0, 1, and so on. A wildcard stands for the coordinator's host."""
        assert control.job_settings is not None
        self._start, self._who, self._patience_s = start, who, control.heartbeat_timeout_s
        self._encrypted = control.job_settings.encrypted
        self._targets: dict[str, _Target] = {}
        self._loop.monitor(self._socket, CONNECTION_EVENTS, self._event)
        self._socket.probe_router = True
        timeout_ms = int(min(max(self._patience_s, _TIMEOUT_S_MIN) * 1000, 2**30))
        self._socket.connect_timeout = self._socket.tcp_maxrt = timeout_ms
        for number, route in enumerate(start.routes):
            address = Address.parse(route.address)
            try:
                address = (
                    address._replace(host=control.address.host) if address.is_wildcard else address.resolve()
                )
            except OSError as error:
                self._fault(number, ServerLost(f"{who} cannot find {route.name} at {address}: {error}"))
                return
            if route.near and route.mailbox and shared_memory.enabled():
                offer = Connection(start.rank, start.job, 0)
                credentials = offer.name, offer.ticket(route.secret)
                if neighbour := shared_memory.offer(
                    self._loop, route.mailbox, *credentials, route.ring_bytes
                ):
                    self._adopt(number, neighbour)
            self._targets[address.endpoint] = target = _Target(number, route, address)
            self._dial(target)

    def _read(self) -> None:
        identity, *frames = self._channel.receive()
        self._take(bytes(identity), frames)

    def _dial(self, target: _Target) -> None:
        peer, secret = self._peers[target.number], target.route.secret
        if peer.ignored:
            return
        peer.attempt, target.dialled = peer.attempt + 1, True
        connection = Connection(self._start.rank, self._start.job, peer.attempt)
        identity = b"%d.%d" % (target.number, peer.attempt)
        cipher = Cipher(connection.cipher_secret(secret), serves=False) if self._encrypted else None
        self._switch(target.number, identity, cipher)
        # Each connection keeps the options as they stand when it is made.
        self._socket.routing_id = self._socket.plain_username = connection.name
        self._socket.plain_password = connection.ticket(secret)
        self._socket.set(zmq.CONNECT_ROUTING_ID, identity)
        self._channel.connect(target.address)
        self._loop.wake()

    def _event(self, event: int, endpoint: str, value: int) -> None:
        target = self._targets[endpoint]
        if not target.dialled or self._peers[target.number].ignored:
            return
        if event == zmq.EVENT_CONNECTED:
            target.reached = True
            self._congestion.adopt(value)
        elif event == zmq.EVENT_HANDSHAKE_SUCCEEDED:
            target.worked, target.down_since_s = True, None
            self._resume(self._peers[target.number])
        else:
            self._redial(target)

    def _redial(self, target: _Target) -> None:
        target.dialled = self._peers[target.number].connected = False
        self._channel.read()
        self._channel.disconnect(target.address)
        if not target.reached:
            self._give_up(target)
            return
        if target.down_since_s is None:
            target.down_since_s = since_s = time.monotonic()
            self._loop.events.call_later(self._patience_s, self._check_healed, target, since_s)
        pause_s = min(_REDIAL_PAUSE_S + (time.monotonic() - target.down_since_s) / 2, _REDIAL_PAUSE_S_MAX)
        self._loop.events.call_later(pause_s, self._dial, target)

    def _check_healed(self, target: _Target, since_s: float) -> None:
        if target.down_since_s == since_s:
            self._give_up(target)

    def _give_up(self, target: _Target) -> None:
        server = f"{target.route.name} at {target.address}"
        if target.worked:
            text = f"lost its connection to {server}, and could not make it again in {self._patience_s:g} s"
        else:
            advice = "Open that port (--data-port sets it), or give its public address with --advertise."
            text = f"cannot connect to {server}. {advice}"
        self.ignore(target.number)
        self._fault(target.number, ServerLost(f"{self._who} {text}"))
        self._loop.wake()
