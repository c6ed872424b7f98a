"""The coordinator's end of the control connections, which `control` describes."""

import functools
from collections.abc import Callable
from dataclasses import dataclass

import zmq

from kvserver.core.link.resumption import Conversation
from kvserver.errors import AuthError, Mismatch, ProtocolError
from kvserver.limits import CONTROL_FRAME_BYTES_MAX, CONTROL_MESSAGE_BYTES_MAX, REDIAL_S, TICK_S
from kvserver.transport.address import Address
from kvserver.transport.auth import READER, CurveKeys
from kvserver.transport.authenticator import Authenticator
from kvserver.transport.control import LIFELINE, LINGER_MS
from kvserver.transport.event_loop import Arrival, EventLoop
from kvserver.wire.control import Control, Fail, HangUp, JobSettings, JoinServer, JoinWorker, Ping, Role
from kvserver.wire.framing import BANNER, decode_control, encode_control

# A peer's two connections, and the `probe_coordinator` that precedes them.
_CONNECTIONS_PER_PEER = 3
# How often to look for peers that have gone, among those that the coordinator does not ping.
_SWEEP_S = 10.0
_PING = encode_control(Ping())
_ONLY_READS = AuthError("this token is read-only. It is for kvstore.connect, and cannot join a job.")


@dataclass
class _ControlPeer:
    conversation: Conversation
    misses: int = 0
    """How many pings in a row found neither of its connections."""
    pinged: bool = True


class Listener:
    def __init__(
        self,
        loop: EventLoop,
        address: Address,
        keys: CurveKeys,
        receive: Callable[[bytes, Control], None],
        may_be_alive: Callable[[bytes], bool],
        job_settings: JobSettings,
        peers: int,
    ) -> None:
        """`peers` is how many may be joining at once. `may_be_alive` judges one that has no connection."""
        socket = loop.socket(loop.context(), zmq.ROUTER)
        socket.linger = LINGER_MS
        socket.router_handover = True
        self._receive = receive
        self._may_be_alive = may_be_alive
        self.job_settings = job_settings
        self._peers: dict[bytes, _ControlPeer] = {}
        keys.serve(socket)
        self._channel = loop.watch(socket, self._read, CONTROL_FRAME_BYTES_MAX)
        self._authenticator = Authenticator(loop, socket, address, keys.identify)
        self.expect(peers)
        self.address = self._authenticator.address
        loop.every(_SWEEP_S, self._sweep)

    def expect(self, peers: int) -> None:
        """Allow `peers` more peers to be joining at once."""
        self._authenticator.expected += peers * _CONNECTIONS_PER_PEER

    def count_clients(self, count: int) -> None:
        self._authenticator.of_clients = 2 * count

    def send(self, identity: bytes, message: Control) -> bool:
        """Return False if the peer is gone, which it takes a `Ping` at every tick to find out."""
        if (peer := self._peers.get(identity)) is None:
            # A member of a job that is being taken over may have only its lifeline here so far.
            return isinstance(message, Ping) and self._channel.send(identity + LIFELINE, _PING)
        if isinstance(message, Ping):
            peer.pinged = True
            return self._ping(identity, peer)
        peer.conversation.send(encode_control(message))
        return True

    def _ping(self, identity: bytes, peer: _ControlPeer) -> bool:
        connected = self._channel.send(identity + LIFELINE, _PING) or self._channel.send(identity, _PING)
        peer.misses = 0 if connected else peer.misses + 1
        if connected or self._may_be_alive(identity):
            return True
        # A handshake that is under way may be this peer's.
        return peer.misses <= REDIAL_S / TICK_S or self._authenticator.has_unproven

    def _sweep(self, _: float) -> None:
        for identity, peer in list(self._peers.items()):
            if not peer.pinged and not self._ping(identity, peer):
                del self._peers[identity]
            peer.pinged = False

    def _read(self) -> None:
        arrival = self._channel.receive_from_peer()
        self._authenticator.prove(arrival.descriptor)
        if arrival.opens:
            return
        try:
            if len(arrival.frames) > 2 or len(arrival.frames[0]) > CONTROL_MESSAGE_BYTES_MAX:
                size_bytes = sum(map(len, arrival.frames))
                raise ProtocolError(f"it has {size_bytes:,} bytes in {len(arrival.frames)} frames")
            message = self._take(arrival, decode_control(bytes(arrival.frames[0])))
        except Mismatch as error:
            self._authenticator.refusals.log(f"a peer: {error}")
            self._channel.send(arrival.identity, BANNER + b"\n")
        except ProtocolError as error:
            self._authenticator.refusals.log(f"a control message: {error}")
        else:
            if message is not None:
                self._receive(arrival.identity.removesuffix(LIFELINE), message)

    def _take(self, arrival: Arrival, message: Control) -> Control | None:
        """Return what the coordinator is to get of a message."""
        identity, peer = arrival.identity, self._peers.get(arrival.identity)
        match message:
            case Ping() if identity.endswith(LIFELINE):
                return message
            case HangUp():
                self._peers.pop(identity, None)
                return message
            case JobSettings():
                answer = self.job_settings._replace(resumes=bool(peer) or not message.resumes)
                self._channel.send(identity, encode_control(answer))
                if peer:
                    peer.conversation.repeat()
                elif not message.resumes:
                    send = functools.partial(self._channel.send, identity)
                    self._peers[identity] = _ControlPeer(Conversation(send))
                return None
            case _ if peer is None or not peer.conversation.is_next(arrival.frames[1:]):
                return None
            case JoinWorker(role=Role.CLIENT) if arrival.user == READER:
                return message._replace(role=Role.READER)
            case JoinWorker() | JoinServer() if arrival.user == READER:
                self.send(identity, Fail.of(_ONLY_READS))
                return None
        return message
