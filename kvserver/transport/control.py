"""Control connections to the coordinator. They are encrypted, and never queue behind data connections.

Each peer opens two. One carries its messages. The other, the lifeline, carries only heartbeats: a thread
inside libzmq echoes the coordinator's pings, so a peer counts as alive even while its Python code holds the
GIL. ZeroMQ's own heartbeats run the other way on the lifeline, and tell the peer when the coordinator
freezes.
"""

import contextlib
import os
import threading
from collections.abc import Callable

import zmq

from kvserver.errors import AuthError, KVStoreError, Mismatch, ProtocolError, ServerLost
from kvserver.limits import CONTROL_FRAME_BYTES_MAX, CONTROL_MESSAGE_BYTES_MAX, TICK_S
from kvserver.transport.address import Address
from kvserver.transport.admission import Admission
from kvserver.transport.auth import CurveKeys
from kvserver.transport.event_loop import EventLoop, Socket, connect, new_socket
from kvserver.transport.reachability import probe_coordinator
from kvserver.wire.control import Control, JobSettings, Ping
from kvserver.wire.framing import BANNER, decode_control, encode_control

_LIFELINE = b"/lifeline"
# A peer's two connections, and the `probe_coordinator` that precedes them.
_CONNECTIONS_PER_PEER = 3
_HANDSHAKE_FAILED = (
    zmq.EVENT_HANDSHAKE_FAILED_NO_DETAIL
    | zmq.EVENT_HANDSHAKE_FAILED_PROTOCOL
    | zmq.EVENT_HANDSHAKE_FAILED_AUTH
)
CONNECTION_EVENTS = (
    zmq.EVENT_HANDSHAKE_SUCCEEDED | zmq.EVENT_DISCONNECTED | zmq.EVENT_CLOSED | _HANDSHAKE_FAILED
)
# How long a closing socket may take to send its last messages.
_LINGER_MS = 200


class Listener:
    """The coordinator's end."""

    def __init__(
        self,
        loop: EventLoop,
        address: Address,
        keys: CurveKeys,
        receive: Callable[[bytes, Control], None],
        job_settings: JobSettings,
        peers: int,
    ) -> None:
        """`peers` is how many may be joining at once."""
        socket = loop.socket(loop.context(), zmq.ROUTER)
        socket.linger = _LINGER_MS
        self._receive = receive
        self._job_settings = job_settings
        keys.serve(socket)
        self._channel = loop.watch(socket, self._read, CONTROL_FRAME_BYTES_MAX)
        self._admission = Admission(loop, socket, address, keys.admits)
        self.expect(peers)
        self.address = self._admission.address

    def expect(self, peers: int) -> None:
        """Allow `peers` more peers to be joining at once."""
        self._admission.expected += peers * _CONNECTIONS_PER_PEER

    def send(self, peer: bytes, message: Control) -> bool:
        """Return False if the peer's connection is gone."""
        identity = peer + _LIFELINE if isinstance(message, Ping) else peer
        return self._channel.send(identity, encode_control(message))

    def _read(self) -> None:
        if not (frames := self._channel.receive(self._admission.prove)):
            return
        identity = bytes(frames[0])
        try:
            if len(frames) != 2 or len(frames[1]) > CONTROL_MESSAGE_BYTES_MAX:
                raise ProtocolError(f"it has {sum(map(len, frames[1:])):,} bytes in {len(frames) - 1} frames")
            message = decode_control(bytes(frames[1]))
        except Mismatch as error:
            self._admission.refusals.log(f"a peer: {error}")
            self._channel.send(identity, BANNER + b"\n")
        except ProtocolError as error:
            self._admission.refusals.log(f"a control message: {error}")
        else:
            if isinstance(message, JobSettings):
                self.send(identity, self._job_settings)
            else:
                self._receive(identity.removesuffix(_LIFELINE), message)


class Dialer:
    """A peer's end. `lost` is called once, with the reason, if the connection fails or ends."""

    def __init__(
        self,
        loop: EventLoop,
        address: Address,
        keys: CurveKeys,
        heartbeat_timeout_s: float,
        receive: Callable[[Control], None],
        lost: Callable[[KVStoreError], None],
        encrypt: bool = False,
    ) -> None:
        """With `encrypt`, refuse a job that does not encrypt values, before sending it any queued message."""
        self.job_settings: JobSettings | None = None
        """The job's settings. They are set before the first call of `receive`."""
        self._required_settings = JobSettings(encrypt)
        self.address = address
        self.heartbeat_timeout_s = heartbeat_timeout_s
        self._receive = receive
        self._lost: Callable[[KVStoreError], None] | None = lost
        self._connected = False
        self._early: list[bytes] = []
        context = loop.context()
        socket, lifeline = loop.socket(context, zmq.DEALER), new_socket(context, zmq.DEALER)
        echo = threading.Thread(target=_echo, args=(lifeline,), name="kvserver-lifeline", daemon=True)
        # Once that thread runs, it alone may touch its socket.
        loop.callback(lambda: None if echo.ident else lifeline.close())
        identity = os.urandom(12).hex().encode()
        socket.routing_id, lifeline.routing_id = identity, identity + _LIFELINE
        socket.linger = _LINGER_MS
        lifeline.heartbeat_ivl = int(TICK_S * 1000)
        lifeline.heartbeat_timeout = int(min(heartbeat_timeout_s * 1000, 2**30))
        for one in (socket, lifeline):
            keys.dial(one)
            one.probe_router = True
            loop.monitor(one, CONNECTION_EVENTS, self._event)
        self._channel = loop.watch(socket, self._read, CONTROL_FRAME_BYTES_MAX)
        connect(lifeline, address)
        echo.start()

    def send(self, message: Control) -> None:
        frame = encode_control(message)
        if len(frame) > CONTROL_MESSAGE_BYTES_MAX:
            raise KVStoreError(
                f"one call lists too many keys: over {CONTROL_MESSAGE_BYTES_MAX:,} bytes of them"
            )
        if self.job_settings is None:
            self._early.append(frame)
        elif self._lost is not None:
            self._channel.send(frame)

    def _read(self) -> None:
        try:
            message = decode_control(bytes(self._channel.receive()[0]))
        except (Mismatch, ProtocolError) as error:
            self._lose(type(error)(f"the coordinator at {self.address}: {error}"))
        else:
            if isinstance(message, JobSettings):
                self._agree(message)
            else:
                self._receive(message)

    def _agree(self, job_settings: JobSettings) -> None:
        if self._required_settings.encrypted and not job_settings.encrypted:
            advice = "Start its coordinator without --no-encrypt or KV_ENCRYPT=0."
            self._lose(
                Mismatch(f"encryption was asked for, but the job at {self.address} has none. {advice}")
            )
            return
        self.job_settings = job_settings
        while self._early:
            self._channel.send(self._early.pop(0))

    def _event(self, event: int, *_: object) -> None:
        if event == zmq.EVENT_HANDSHAKE_SUCCEEDED:
            # The lifeline connects first, so that it is ready when the coordinator hears of this peer.
            if not self._connected:
                self._connected = True
                self._channel.connect(self.address)
                self._channel.send(encode_control(self._required_settings))
        elif self._lost is not None:
            # Read the coordinator's last messages first. They may give a better reason than a disconnect.
            self._channel.read()
            self._lose(self._diagnose())

    def _diagnose(self) -> KVStoreError:
        if not self._connected:
            # CURVE hangs up silently on wrong keys. So if the coordinator still answers, the token is wrong.
            with contextlib.suppress(OSError, ServerLost):
                probe_coordinator(self.address)
                return AuthError(
                    f"the coordinator at {self.address} has a different token. "
                    "Give every process of the job the same KV_TOKEN: the token itself, not a file's path."
                )
        return ServerLost(f"server 0, the coordinator at {self.address}, died, froze or was cut off")

    def _lose(self, error: KVStoreError) -> None:
        lost, self._lost = self._lost, None
        if lost is not None:
            lost(error)


def _echo(lifeline: Socket) -> None:
    try:
        while True:
            # It returns only when a signal interrupts it, and raises when the context ends.
            zmq.proxy(lifeline, lifeline)
    except zmq.ZMQError:
        lifeline.close(0)
