"""The connecting end of the data connections, which `data` describes."""

import time
from collections.abc import Collection
from dataclasses import dataclass

import zmq

from kvserver.errors import ServerLost
from kvserver.transport import shared_memory
from kvserver.transport.address import Address
from kvserver.transport.cipher import Cipher
from kvserver.transport.control import CONNECTION_EVENTS
from kvserver.transport.data import DataPort
from kvserver.transport.dialer import Dialer
from kvserver.wire.replicas import Route
from kvserver.wire.tickets import Connection

# The least timeout of a data connection. On a congested link, a live one may retransmit for a while.
_TIMEOUT_S_MIN = 30.0
_REDIAL_PAUSE_S = 0.02
_REDIAL_PAUSE_S_MAX = 0.5


@dataclass
class _Target:
    route: Route
    address: Address
    dialled: bool = False
    """Whether a connection exists, or is being made."""
    reached: bool = False
    """Whether anything has ever accepted a connection at that address."""
    worked: bool = False
    down_since_s: float | None = None


class ClientPort(DataPort):
    def open(self, sender: int, job: int, who: str, control: Dialer) -> None:
        assert control.job_settings is not None
        self._sender, self._job, self._who = sender, job, who
        self._coordinator, self._timeout_s = control.address, control.heartbeat_timeout_s
        self._encrypted = control.job_settings.encrypted
        self._targets: dict[int, _Target] = {}
        self._by_endpoint: dict[str, _Target] = {}
        self._loop.monitor(self._socket, CONNECTION_EVENTS, self._event)
        self._socket.probe_router = True
        timeout_ms = int(min(max(self._timeout_s, _TIMEOUT_S_MIN) * 1000, 2**30))
        self._socket.connect_timeout = self._socket.tcp_maxrt = timeout_ms

    def route(self, routes: Collection[Route]) -> None:
        """Connect to these routes, and disconnect from all others. A route's number names its peer."""
        for number in self._targets.keys() - {route.number for route in routes}:
            self.ignore(number)
            self._channel.disconnect(self._targets.pop(number).address)
        for route in routes:
            if route.number not in self._targets and not self._peers[route.number].ignored:
                self._add(route)

    def _add(self, route: Route) -> None:
        address = Address.parse(route.address)
        try:
            address = address.beside(self._coordinator)
        except OSError as error:
            self.ignore(route.number)
            text = f"{self._who} cannot find {route.name} at {address}: {error}"
            self._fault(route.number, ServerLost(text))
            return
        if route.near and route.mailbox and shared_memory.enabled():
            offer = Connection(self._sender, self._job, 0)
            credentials = offer.name, offer.ticket(route.secret)
            if shared := shared_memory.offer(self._loop, route.mailbox, *credentials, route.ring_bytes):
                self._adopt(route.number, shared)
        is_reused = address.endpoint in self._by_endpoint
        target = _Target(route, address)
        self._targets[route.number] = self._by_endpoint[address.endpoint] = target
        if is_reused:  # Let the events of the last server at that address pass first.
            self._loop.events.call_later(2 * _REDIAL_PAUSE_S, self._dial, target)
        else:
            self._dial(target)

    def _read(self) -> None:
        identity, frames, _ = self._channel.receive_from_peer()
        self._take(identity, frames)

    def _dial(self, target: _Target) -> None:
        peer, secret = self._peers[target.route.number], target.route.secret
        if peer.ignored:
            return
        peer.attempt, target.dialled = peer.attempt + 1, True
        connection = Connection(self._sender, self._job, peer.attempt)
        identity = b"%d.%d" % (target.route.number, peer.attempt)
        cipher = Cipher(connection.cipher_secret(secret), serves=False) if self._encrypted else None
        self._switch(target.route.number, identity, cipher)
        # Each connection keeps the options as they stand when it is made.
        self._socket.routing_id = self._socket.plain_username = connection.name
        self._socket.plain_password = connection.ticket(secret)
        self._socket.set(zmq.CONNECT_ROUTING_ID, identity)
        self._channel.connect(target.address)
        self._loop.wake()

    def _event(self, event: int, endpoint: str, value: int) -> None:
        target = self._by_endpoint[endpoint]
        if not target.dialled or self._peers[target.route.number].ignored:
            return
        if event == zmq.EVENT_CONNECTED:
            target.reached = True
            self._congestion.adopt(value)
        elif event == zmq.EVENT_HANDSHAKE_SUCCEEDED:
            target.worked, target.down_since_s = True, None
            self._resume(target.route.number)
        else:
            self._redial(target)

    def _redial(self, target: _Target) -> None:
        target.dialled = self._peers[target.route.number].connected = False
        self._channel.read()
        self._channel.disconnect(target.address)
        if not target.reached:
            self._give_up(target)
            return
        if target.down_since_s is None:
            target.down_since_s = since_s = time.monotonic()
            self._loop.events.call_later(self._timeout_s, self._check_healed, target, since_s)
        pause_s = min(_REDIAL_PAUSE_S + (time.monotonic() - target.down_since_s) / 2, _REDIAL_PAUSE_S_MAX)
        self._loop.events.call_later(pause_s, self._dial, target)

    def _check_healed(self, target: _Target, since_s: float) -> None:
        if target.down_since_s == since_s and not self._peers[target.route.number].ignored:
            self._give_up(target)

    def _give_up(self, target: _Target) -> None:
        server = f"{target.route.name} at {target.address}"
        if target.worked:
            text = f"lost its connection to {server}, and could not make it again in {self._timeout_s:g} s"
        else:
            advice = "Open that port (--data-port sets it), or give its public address with --advertise."
            text = f"cannot connect to {server}. {advice}"
        self.ignore(target.route.number)
        self._fault(target.route.number, ServerLost(f"{self._who} {text}"))
        self._loop.wake()
