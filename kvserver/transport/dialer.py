"""A peer's end of the control connections, which `control` describes."""

import contextlib
import functools
import logging
import os
import threading
from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

import zmq

from kvserver.core.link.resumption import Conversation
from kvserver.errors import AuthError, KVStoreError, Mismatch, ProtocolError, ServerLost
from kvserver.limits import CONTROL_FRAME_BYTES_MAX, CONTROL_MESSAGE_BYTES_MAX, REDIAL_S, TICK_S
from kvserver.transport.address import Address
from kvserver.transport.auth import CurveKeys
from kvserver.transport.control import CONNECTION_EVENTS, HANDSHAKE_REFUSED, LIFELINE, LINGER_MS
from kvserver.transport.event_loop import EventLoop, Socket, connect, new_socket
from kvserver.transport.reachability import DataPortProbe, probe_coordinator
from kvserver.wire.control import Control, HangUp, JobSettings, Ping
from kvserver.wire.framing import decode_control, encode_control

logger = logging.getLogger("kvserver")

_REDIAL_PAUSE_MS = 20
# After an outage, TCP's own retries would be too far apart.
_CONNECT_MS = 1500
_WATCH_S = 0.05
# A wrong token looks just like a handshake that was reset. When many peers connect at once, the coordinator
# resets about every second attempt, so only this many failures in a row count as a wrong token.
_FIRST_ATTEMPTS = 20
_CONFIRM_EVERY = 64


@dataclass
class _LinkState:
    timeout_s: float
    down_s: float | None = None
    """For how long it has been down. None while it is up."""
    reached: bool = False
    """Whether TCP is connected, though the handshake may not be done."""


class Rejoiner(Protocol):
    """A member of a job that can outlive its coordinator."""

    def can_rejoin(self) -> bool: ...

    def rejoin(self) -> list[Control]:
        """Return what to send first to the new coordinator. What the old one had not confirmed is dropped."""


class Dialer:
    """`lost` is called once, with the reason, if the connections cannot be made, or made again."""

    def __init__(
        self,
        loop: EventLoop,
        address: Address,
        keys: CurveKeys,
        heartbeat_timeout_s: float,
        receive: Callable[[Control], None],
        lost: Callable[[KVStoreError], None],
        encrypt: bool = False,
        member: Rejoiner | None = None,
    ) -> None:
        """With `encrypt`, refuse a job that does not encrypt values, before sending it any queued message."""
        self.job_settings: JobSettings | None = None
        """The job's settings. They are set before the first call of `receive`."""
        self.address = address
        self.heartbeat_timeout_s = heartbeat_timeout_s
        self._loop = loop
        self._encrypt = encrypt
        self._receive = receive
        self._lost: Callable[[KVStoreError], None] | None = lost
        self._member = member
        self._connected = self._watching = self._awaits_restart = False
        self._is_known = False
        """The coordinator has answered this conversation's first message."""
        self._is_suspect = False
        """The lifeline has broken since the other connection was made."""
        self._failures = 0
        self._probe: DataPortProbe | None = None
        self._unreachable_s = self._lifeline_unreached_s = 0.0
        self._messages = _LinkState(heartbeat_timeout_s)
        # The lifeline has half of the time to notice a silence, and half to be made again.
        self._lifeline = _LinkState(heartbeat_timeout_s / 2)
        context = loop.context()
        socket, lifeline = loop.socket(context, zmq.DEALER), new_socket(context, zmq.DEALER)
        echo = threading.Thread(target=_echo, args=(lifeline,), name="kvserver-lifeline", daemon=True)
        # Once that thread runs, it alone may touch its socket.
        loop.callback(lambda: None if echo.ident else lifeline.close())
        identity = os.urandom(12).hex().encode()
        socket.routing_id, lifeline.routing_id = identity, identity + LIFELINE
        socket.linger = LINGER_MS
        lifeline.probe_router = True
        lifeline.heartbeat_ivl = int(TICK_S * 1000)
        lifeline.heartbeat_timeout = int(min(self._lifeline.timeout_s * 1000, 2**30))
        self._monitors = []
        for one, state in ((socket, self._messages), (lifeline, self._lifeline)):
            keys.dial(one)
            one.reconnect_ivl, one.connect_timeout = _REDIAL_PAUSE_MS, _CONNECT_MS
            report = functools.partial(self._event, state)
            self._monitors.append(loop.monitor(one, CONNECTION_EVENTS | HANDSHAKE_REFUSED, report))
        self._channel = loop.watch(socket, self._read, CONTROL_FRAME_BYTES_MAX)
        self._conversation = Conversation(self._channel.send)
        loop.callback(self._hang_up)
        connect(lifeline, address)
        echo.start()

    def send(self, message: Control) -> None:
        frame = encode_control(message)
        if len(frame) > CONTROL_MESSAGE_BYTES_MAX:
            raise KVStoreError(
                f"one call lists too many keys: over {CONTROL_MESSAGE_BYTES_MAX:,} bytes of them"
            )
        if self._lost is not None:
            self._conversation.send(frame, now=self._is_known)

    def _hang_up(self) -> None:
        if self.job_settings is not None and self._lost is not None:
            self._channel.send(encode_control(HangUp()))

    def _read(self) -> None:
        (frame, *counters), _ = self._channel.receive()
        try:
            message = decode_control(bytes(frame))
            is_next = not isinstance(message, JobSettings | Ping) and self._conversation.is_next(counters)
        except (Mismatch, ProtocolError) as error:
            self._lose(type(error)(f"the coordinator at {self.address}: {error}"))
            return
        if isinstance(message, JobSettings):
            self._agree(message)
        elif is_next:
            # Acknowledgements travel on messages, and an idle server may have none to send.
            if not self._conversation.received % _CONFIRM_EVERY:
                self.send(Ping())
            self._receive(message)

    def _agree(self, job_settings: JobSettings) -> None:
        if self._encrypt and not job_settings.encrypted:
            advice = "Start its coordinator without --no-encrypt or KV_ENCRYPT=0."
            self._lose(
                Mismatch(f"encryption was asked for, but the job at {self.address} has none. {advice}")
            )
        elif job_settings.resumes:
            self.job_settings, self._is_known, self._awaits_restart = job_settings, True, False
            self._conversation.repeat()
        elif self._member and self._takes_over(job_settings):
            self.job_settings, self._is_known = job_settings, False
            self._conversation = Conversation(self._channel.send)
            self._greet()
            for message in self._member.rejoin():
                self.send(message)
        elif self._is_known:
            self._lose(self._diagnose())  # It has given up on this process, or is another job's.

    def _greet(self) -> None:
        self._channel.send(encode_control(JobSettings(self._encrypt, resumes=self._is_known)))

    def _takes_over(self, new: JobSettings) -> bool:
        if (old := self.job_settings) is None or not (self._restart_wait_s and new.restart_wait_s):
            return False
        return new.instance != old.instance and new.encrypted == old.encrypted

    @property
    def _restart_wait_s(self) -> float:
        can_rejoin = self._member is not None and self._member.can_rejoin()
        return self.job_settings.restart_wait_s if self.job_settings and can_rejoin else 0

    def _event(self, connection: _LinkState, event: int, *_: object) -> None:
        connection.reached = event in (zmq.EVENT_CONNECTED, zmq.EVENT_HANDSHAKE_SUCCEEDED)
        if event == zmq.EVENT_HANDSHAKE_SUCCEEDED:
            connection.down_s, self._unreachable_s, self._probe = None, 0.0, None
            if connection is self._messages:
                self._is_suspect = False
                self._greet()
                return
            connection.timeout_s = self.heartbeat_timeout_s / 2
            if self._is_suspect and self._messages.down_s is None and self._restart_wait_s:
                # If the coordinator's host has vanished, an idle TCP connection would never notice.
                self._channel.disconnect(self.address)
                self._channel.connect(self.address)
            elif not self._connected:
                # The lifeline connects first, so that it is ready when the coordinator hears of this peer.
                self._connected = True
                self._channel.connect(self.address)
        elif connection.reached or self._lost is None:
            pass
        elif not self._connected:
            self._failures += 1
            if self._failures == _FIRST_ATTEMPTS or event & HANDSHAKE_REFUSED:
                self._lose(self._diagnose())
        elif connection.down_s is None:
            connection.down_s = 0.0
            self._is_suspect |= connection is self._lifeline
            if not self._watching:
                self._watching = True
                self._loop.events.call_later(_WATCH_S, self._watch)

    def _watch(self) -> None:
        """Runs while a connection is down. It counts its calls, so a pause of this process adds no time."""
        for channel in (*self._monitors, self._channel):
            channel.read()
        both, overdue = (self._messages, self._lifeline), False
        if all(connection.down_s is not None for connection in both):
            self._lifeline.timeout_s = self.heartbeat_timeout_s  # A reset takes no time to notice.
        for connection in both:
            if connection.down_s is not None:
                connection.down_s += _WATCH_S
                overdue |= connection.down_s > connection.timeout_s
        self._unreachable_s += _WATCH_S * (not any(connection.reached for connection in both))
        self._lifeline_unreached_s = 0.0 if self._lifeline.reached else self._lifeline_unreached_s + _WATCH_S
        if (overdue and not self._is_paused()) or (
            self._unreachable_s and not self._may_be_alive() and self._unreachable_s >= REDIAL_S
        ):
            self._await_restart(max(connection.down_s or 0 for connection in both))
        self._watching = self._lost is not None and any(one.down_s is not None for one in both)
        if self._watching:
            self._loop.events.call_later(_WATCH_S, self._watch)
        self._loop.wake()

    def _is_paused(self) -> bool:
        """Whether to wait on for a coordinator whose machine accepts connections that nobody answers."""
        wait_s = self.job_settings.pause_wait_s if self.job_settings else 0
        return self._lifeline_unreached_s < REDIAL_S and 0 < (self._lifeline.down_s or 0) < wait_s

    def _may_be_alive(self) -> bool:
        if self.job_settings is None or self._awaits_restart:
            return False
        self._probe = self._probe or DataPortProbe(self.job_settings.data_address, self.address)
        return self._probe.may_be_alive()

    def _await_restart(self, down_s: float) -> None:
        if not (wait_s := self._restart_wait_s):
            self._lose(self._diagnose())
        elif down_s > wait_s:
            self._lose(ServerLost(f"{self._diagnose()}, and was not started again within {wait_s:g} s"))
        elif not self._awaits_restart:
            self._awaits_restart = True
            logger.warning("%s; waiting up to %g s for it to be started again", self._diagnose(), wait_s)

    def _diagnose(self) -> KVStoreError:
        if not self._connected:
            # CURVE hangs up silently on wrong keys. So if the coordinator still answers, the token is wrong.
            with contextlib.suppress(OSError, ServerLost):
                probe_coordinator(self.address)
                return AuthError(
                    f"the coordinator at {self.address} has a different token, or this process has none. "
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
