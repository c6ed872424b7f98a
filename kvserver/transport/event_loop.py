"""The event loop: reads the messages waiting on its sockets, then calls its owner once to act on them."""

import asyncio
import contextlib
import os
import signal
import sys
import time
from collections.abc import Callable
from typing import Any, Final, NamedTuple

import uvloop
import zmq
import zmq.backend
from zmq.utils.monitor import recv_monitor_message

from kvserver.errors import KVStoreError
from kvserver.limits import KIB
from kvserver.transport.address import Address
from kvserver.wire.dtypes import Buffer
from kvserver.wire.framing import cut_frames, join_frames

Socket = zmq.SyncSocket
Context = zmq.Context[Socket]

# Plain integers, because pyzmq's enums cost a microsecond each time they are combined.
_POLLIN = int(zmq.POLLIN)
_EVENTS: Final = zmq.EVENTS
_SRCFD: Final = zmq.SRCFD
_LAST, _MORE = int(zmq.DONTWAIT), int(zmq.DONTWAIT | zmq.SNDMORE)
# Without the wrapper in Python, whose options are for other kinds of socket.
_send = zmq.backend.Socket.send
_READS_PER_ITERATION_MAX = 256
_TIMER_SLACK_S = 0.002
# What CURVE adds to a frame, and some more.
_ENVELOPE_BYTES = 64
# A socket reconnects only if its owner says so. ZeroMQ's own "never", -1, would also discard the
# messages that arrived before the break.
_RECONNECT_NEVER_MS = 2**30
# Below this size, copying is cheaper than a zero-copy send, which wakes a pyzmq thread to release the buffer.
_COPY_BYTES_MAX = 512 * KIB


def new_socket(context: Context, kind: int) -> Socket:
    socket = context.socket(kind)
    # Our flow control bounds the queues. At its own high-water mark, ZeroMQ would drop messages silently.
    socket.sndhwm = socket.rcvhwm = 0
    socket.linger = 0
    socket.copy_threshold = _COPY_BYTES_MAX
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


class Arrival(NamedTuple):
    identity: bytes
    """What the peer calls itself."""
    frames: list[Buffer]
    last: zmq.Frame

    @property
    def user(self) -> bytes:
        """What the peer has proved to be, if the socket has an `Authenticator`."""
        return str(self.last.get("User-Id")).encode()

    @property
    def descriptor(self) -> int:
        return self.last.get(_SRCFD)

    @property
    def opens(self) -> bool:
        """Whether it is the empty message with which a peer begins a connection."""
        return not self.frames[0] and len(self.frames) == 1


class Channel:
    """A socket whose messages a loop reads. `EventLoop.watch` makes it.

    ZeroMQ's descriptor is edge-triggered, and sending or connecting can consume the edge. So both go through
    this class, and the loop polls the socket again at the end of the iteration.
    """

    def __init__(
        self, socket: Socket, read: Callable[[], None], used: set["Channel"], frame_bytes_max: int
    ) -> None:
        self.socket = socket
        self._read = read
        self._used = used
        self._frame_bytes_max = frame_bytes_max

    def send(self, *frames: Buffer | zmq.Frame) -> bool:
        """Send one message. Return False if there is no connection for it."""
        *first, last = cut_frames(frames, self._frame_bytes_max)
        self._used.add(self)
        try:
            for frame in first:
                _send(self.socket, frame, _MORE, False)
            _send(self.socket, last, _LAST, False)
        except zmq.ZMQError as error:
            if error.errno not in (zmq.EHOSTUNREACH, zmq.EAGAIN):
                raise
            return False
        return True

    def receive_from_peer(self) -> Arrival:
        """The next message of a ROUTER socket."""
        return Arrival(self.socket.recv(), *self.receive())

    def receive(self) -> tuple[list[Buffer], zmq.Frame]:
        """The frames of the next message, and ZeroMQ's object for the last, which knows its connection."""
        frame: Any = self.socket.recv(copy=False)
        frames: list[Buffer] = [memoryview(frame)]
        if not frame.more:
            return frames, frame
        while frame.more:
            frame = self.socket.recv(copy=False)
            frames.append(memoryview(frame))
        return join_frames(frames, self._frame_bytes_max), frame

    def disconnect(self, address: Address) -> None:
        self._used.add(self)
        with contextlib.suppress(zmq.ZMQError):  # After a refused handshake, ZeroMQ has done so itself.
            self.socket.disconnect(address.endpoint)

    def connect(self, address: Address) -> None:
        self._used.add(self)
        connect(self.socket, address)

    def readable(self) -> bool:
        return self.socket.get(_EVENTS) & _POLLIN != 0  # type: ignore[operator]

    def read(self, limit: int = sys.maxsize) -> int:
        """Deal with the messages that have arrived, up to `limit`, and return their number."""
        reads = 0
        while reads < limit and self.readable():
            self._read()
            reads += 1
        if reads == limit:
            self._used.add(self)
        return reads


class EventLoop(contextlib.ExitStack):
    """An event loop that owns its sockets. It must be closed, even if it never runs.

    Otherwise the garbage collector ends a ZeroMQ context, which blocks that thread for ever, waiting for the
    sockets to close.
    """

    def __init__(self, act: Callable[[], None]) -> None:
        """`act` runs after messages have been read, and after `wake`. An exception anywhere ends `run`."""
        super().__init__()
        self.events = uvloop.new_event_loop()
        self.callback(self.events.close)
        self.events.set_exception_handler(self._crashed)
        self._act = act
        self._used: set[Channel] = set()
        self._error: BaseException | None = None
        self._until: Callable[[], bool] | None = None
        self._woken = False
        self.has_timer = False
        self._acted_s = 0.0

    def context(self) -> Context:
        context: Context = zmq.Context()
        self.callback(context.term)
        return context

    def socket(self, context: Context, kind: int) -> Socket:
        return self.enter_context(new_socket(context, kind))

    def watch(self, socket: Socket, read: Callable[[], None], frame_bytes_max: int = 2**30) -> Channel:
        """Call `read` for each message. Both ends must agree on the frames' size, before they connect."""
        socket.maxmsgsize = frame_bytes_max + _ENVELOPE_BYTES
        channel = Channel(socket, read, self._used, frame_bytes_max)
        self.events.add_reader(socket.fileno(), self._read_channel, channel)
        self.events.call_soon(self._read_channel, channel)
        return channel

    def monitor(self, socket: Socket, events: int, report: Callable[[int, str, int], None]) -> Channel:
        """Report each connection event, its endpoint and its value."""
        monitor = self.enter_context(socket.get_monitor_socket(events))

        def read() -> None:
            event = recv_monitor_message(monitor)
            report(event["event"], event["endpoint"].decode(), event["value"])

        return self.watch(monitor, read)

    def on_readable(self, descriptor: int, read: Callable[[], None]) -> None:
        """As `watch`, for a socket that is not ZeroMQ's. One call of `act` follows all that are readable."""

        def read_and_act() -> None:
            read()
            self.act_soon()

        self.events.add_reader(descriptor, read_and_act)

    def on_signal(self, number: signal.Signals, handle: Callable[[signal.Signals], None]) -> None:
        """Until the loop is closed, have it call `handle` for this signal. Only the main thread may ask.

        uvloop's own `add_signal_handler` loses a signal that comes before the loop runs.
        """
        previous = signal.signal(number, lambda *_: self.events.call_soon_threadsafe(handle, number))
        self.callback(signal.signal, number, signal.SIG_DFL if previous is None else previous)
        signal.siginterrupt(number, False)

    def every(self, interval_s: float, tick: Callable[[float], None]) -> None:
        """Every `interval_s`, call `tick` with the time that has really passed, and then call `act`."""

        def fire(last_s: float) -> None:
            now_s = time.monotonic()
            self.events.call_later(interval_s, fire, now_s)
            tick(now_s - last_s)
            self._end_iteration()

        self.events.call_later(interval_s, fire, time.monotonic())

    def wake(self) -> None:
        """Have `act` called soon. Any thread may call this, even after the loop has ended."""
        if not self._woken:
            self._woken = True
            with contextlib.suppress(RuntimeError):
                self.events.call_soon_threadsafe(self._wake_up)

    def act_soon(self) -> None:
        """As `wake`, for the loop's own thread. It needs no system call."""
        if not self._woken:
            self._woken = True
            self.events.call_soon(self._wake_up)

    def wake_after(self, delay_s: float) -> None:
        """Have `act` called once it has not been for `delay_s`. Does nothing while `has_timer` is set."""
        if not self.has_timer:
            self.has_timer = True
            self.events.call_later(delay_s, self._timer_fired, delay_s)

    def run(self, until: Callable[[], bool] | None = None) -> None:
        """Run until `stop` is called, or `until` holds after an iteration."""
        self._until = until
        self.events.run_forever()
        if self._error is not None:
            raise self._error

    def stop(self) -> None:
        self.events.stop()

    def _wake_up(self) -> None:
        if self._woken:
            self._end_iteration()

    def _timer_fired(self, delay_s: float) -> None:
        if (left_s := self._acted_s + delay_s - time.monotonic()) > _TIMER_SLACK_S:
            self.events.call_later(left_s, self._timer_fired, delay_s)
        else:
            self.has_timer = False
            self._end_iteration()

    def _read_channel(self, channel: Channel) -> None:
        if channel.read(_READS_PER_ITERATION_MAX):
            self._end_iteration()

    def _end_iteration(self) -> None:
        self._woken, self._acted_s = False, time.monotonic()
        self._act()
        if self._until is not None and self._until():
            self.stop()
        while self._used:
            if (channel := self._used.pop()).readable():
                self.events.call_soon(self._read_channel, channel)

    def _crashed(self, _: asyncio.AbstractEventLoop, context: dict[str, object]) -> None:
        error = context.get("exception")
        self._error = self._error or (error if isinstance(error, BaseException) else RuntimeError(context))
        self.events.stop()
