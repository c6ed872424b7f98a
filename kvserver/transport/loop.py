"""The event loop: reads whatever its sockets hold, then lets its owner act on all of it at once."""

import asyncio
import contextlib
import functools
import os
import time
from collections.abc import Callable

import zmq
from zmq.utils.monitor import recv_monitor_message

from kvserver.errors import KVStoreError
from kvserver.transport.address import Address

try:
    from uvloop import new_event_loop
except ImportError:
    from asyncio import new_event_loop  # type: ignore[assignment]

Socket = zmq.SyncSocket
Context = zmq.Context[Socket]

# Plain integers, because pyzmq's enums cost a microsecond each time they are combined.
_EVENTS, _POLLIN = int(zmq.EVENTS), int(zmq.POLLIN)
_READS_PER_TURN_MAX = 256
# A connection that breaks is reported and never made again. ZeroMQ's own "never", -1, would also discard
# the messages that had arrived before the break.
_RECONNECT_NEVER_MS = 2**30


def new_socket(context: Context, kind: int) -> Socket:
    socket = context.socket(kind)
    # Our windows bound the queues. At its own bound, ZeroMQ would drop messages in silence.
    socket.sndhwm = socket.rcvhwm = 0
    socket.linger = 0
    socket.reconnect_ivl = _RECONNECT_NEVER_MS
    if kind == zmq.ROUTER:
        socket.router_mandatory = True
    return socket


def bind(socket: Socket, address: Address) -> Address:
    """Bind to a resolved address, and return it with the port that it got."""
    socket.ipv6 = ":" in address.host
    socket.backlog = 4096
    try:
        socket.bind(address.endpoint)
    except zmq.ZMQError as error:
        raise KVStoreError(f"cannot listen on {address}: {os.strerror(error.errno or 0)}") from None
    return Address(address.host, int(socket.get_string(zmq.LAST_ENDPOINT).rpartition(":")[2]))


def connect(socket: Socket, address: Address) -> None:
    socket.ipv6 = ":" in address.host
    socket.connect(address.endpoint)


class Loop:
    def __init__(self, act: Callable[[], None]) -> None:
        """`act` runs after messages have been read, and after `wake`. An exception anywhere ends `run`."""
        self.events = new_event_loop()
        self.events.set_exception_handler(self._crashed)
        self._act = act
        self._sent_on: dict[Socket, Callable[[], None]] = {}
        self._error: BaseException | None = None
        self._woken = False

    def watch(self, socket: Socket, read: Callable[[], None]) -> Callable[[], None]:
        """Call `read` for each message. Return a function to call whenever the socket is sent on.

        ZeroMQ's descriptor signals changes only, and sending can swallow the signal, so such a socket is
        asked again after the turn.
        """
        self.events.add_reader(socket.fileno(), self._turn, socket, read)
        self.events.call_soon(self._turn, socket, read)
        return functools.partial(self._sent_on.__setitem__, socket, read)

    def monitor(self, socket: Socket, events: int, report: Callable[[int, str, int], None]) -> Socket:
        """Report each connection event, its endpoint and its value. Return the monitor, for closing."""
        monitor = socket.get_monitor_socket(events)

        def read() -> None:
            event = recv_monitor_message(monitor)
            report(event["event"], event["endpoint"].decode(), event["value"])

        self.watch(monitor, read)
        return monitor

    def every(self, interval_s: float, tick: Callable[[float], None]) -> None:
        """Call `tick` with the time that has really passed, and then act."""

        def fire(last_s: float) -> None:
            now_s = time.monotonic()
            self.events.call_later(interval_s, fire, now_s)
            tick(now_s - last_s)
            self._finish_turn()

        self.events.call_later(interval_s, fire, time.monotonic())

    def wake(self) -> None:
        """Act soon. Any thread may call it, also after the loop has ended."""
        if not self._woken:
            self._woken = True
            with contextlib.suppress(RuntimeError):
                self.events.call_soon_threadsafe(self._wake_up)

    def run(self) -> None:
        try:
            self.events.run_forever()
        finally:
            self.events.close()
        if self._error is not None:
            raise self._error

    def stop(self) -> None:
        self.events.stop()

    def _wake_up(self) -> None:
        self._woken = False
        self._finish_turn()

    def _turn(self, socket: Socket, read: Callable[[], None]) -> None:
        reads = 0
        while socket.get(_EVENTS) & _POLLIN:  # type: ignore[operator]
            if reads == _READS_PER_TURN_MAX:
                self.events.call_soon(self._turn, socket, read)
                break
            read()
            reads += 1
        if reads:
            self._finish_turn()

    def _finish_turn(self) -> None:
        self._act()
        while self._sent_on:
            socket, read = self._sent_on.popitem()
            if socket.get(_EVENTS) & _POLLIN:  # type: ignore[operator]
                self.events.call_soon(self._turn, socket, read)

    def _crashed(self, _: asyncio.AbstractEventLoop, context: dict[str, object]) -> None:
        error = context.get("exception")
        self._error = self._error or (error if isinstance(error, BaseException) else RuntimeError(context))
        self.events.stop()
