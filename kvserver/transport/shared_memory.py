"""Sends batches between processes of one host: payloads through shared memory, headers by Unix socket.

The worker creates an anonymous file (memfd) and a socket pair, and passes them to the server over an abstract
Unix socket. So nothing is left in any file system, even after SIGKILL; the size of /dev/shm does not matter;
and no other user can open the memory. If any step fails, the two use ZeroMQ, as between hosts.
"""

import contextlib
import ctypes
import logging
import mmap
import os
import socket
import struct
import sys
from collections import deque
from collections.abc import Callable, Iterator

import msgpack
import numpy as np

from kvserver.environment import switch
from kvserver.errors import ProtocolError
from kvserver.limits import FIRST_CLIENT, KIB, WINDOW_BYTES_MAX
from kvserver.transport.auth import Tickets
from kvserver.transport.event_loop import EventLoop
from kvserver.wire.data import Batch
from kvserver.wire.dtypes import Buffer
from kvserver.wire.framing import encode_batch, load_batch
from kvserver.wire.tickets import Connection

logger = logging.getLogger("kvserver")

# The rings begin in the middle of a page. Large arrays begin just after the start of one, and on some
# processors a copy is four times slower when its target's page offset is a few bytes above its source's.
_LEAD_BYTES = 2112
_ALIGNMENT = 64
_CREDENTIALS = struct.Struct("iII")
_DESCRIPTORS = struct.Struct("ii")
_CLOSE_ON_EXEC = 1
_OFFER_S = 5.0
_READ_BYTES = 64 * KIB


def enabled() -> bool:
    return sys.platform == "linux" and switch("KV_SHM") is not False


def new_mailbox() -> str:
    return f"kvserver-{os.urandom(16).hex()}"


def new_file(ring_bytes: int) -> int:
    """Create the shared memory for the worker's ring and then the server's, and return its descriptor."""
    # Conda's Python has no `os.memfd_create`.
    descriptor: int = ctypes.CDLL(None, use_errno=True).memfd_create(b"kvserver", _CLOSE_ON_EXEC)
    if descriptor < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    try:
        os.fchmod(descriptor, 0o600)
        # Reserve it now, so that a lack of memory is an error here and not a SIGBUS later.
        os.posix_fallocate(descriptor, 0, _LEAD_BYTES + 2 * ring_bytes)
    except OSError:
        os.close(descriptor)
        raise
    return descriptor


class Rings:
    """One end's view: a ring that it writes, and one that it reads."""

    def __init__(self, descriptor: int, is_server: bool) -> None:
        rings = np.frombuffer(mmap.mmap(descriptor, 0), np.uint8)[_LEAD_BYTES:].reshape(2, -1)
        self._ring_bytes = rings.shape[1]
        self._outgoing = rings[int(is_server)]
        self._incoming: memoryview = rings[int(not is_server)].data
        # Positions keep growing, and are taken modulo the ring's size on use.
        self._written = 0
        self._freed = 0
        self._leases: deque[tuple[int, int]] = deque()

    def write(self, payload: Buffer, batch: int) -> int | None:
        """Copy in a payload of batch number `batch`, and return its offset, or None if the ring is full."""
        size, start = len(payload), self._written
        if start % self._ring_bytes + size > self._ring_bytes:
            start += -start % self._ring_bytes
        if start + size - self._freed > self._ring_bytes:
            return None
        place = start % self._ring_bytes
        # NumPy, unlike a memoryview, lets go of the GIL while it copies.
        self._outgoing[place : place + size] = np.frombuffer(payload, np.uint8)
        self._written = start + size + -size % _ALIGNMENT
        self._leases.append((batch, self._written))
        return place

    def free(self, acknowledged: int) -> None:
        while self._leases and self._leases[0][0] <= acknowledged:
            self._freed = self._leases.popleft()[1]
        if not self._leases:
            # Starting again from the front keeps light traffic in the cache.
            self._written = self._freed = 0

    def read(self, place: int, size: int) -> Buffer:
        if not 0 <= place <= place + size <= self._ring_bytes:
            raise ProtocolError(f"a payload of {size} bytes at {place} of shared memory")
        return self._incoming[place : place + size]


class SharedMemoryPeer:
    """A shared-memory connection to a process on this host. The ZeroMQ connection reports disconnects."""

    def __init__(self, loop: EventLoop, connection: socket.socket, rings: Rings) -> None:
        connection.setblocking(False)
        self._loop = loop
        self._connection = connection
        self._rings = rings
        self._unsent = bytearray()
        """What the socket had no room for. The link's window bounds it."""
        self._pack = msgpack.Packer().pack
        self._headers = msgpack.Unpacker(use_list=False, max_buffer_size=WINDOW_BYTES_MAX)

    @property
    def is_closed(self) -> bool:
        return self._connection.fileno() < 0

    def watch(self, read: Callable[[], None]) -> None:
        self._loop.on_readable(self._connection.fileno(), read)

    def send(self, batch: Batch) -> None:
        """Send a batch. A payload that does not fit in the ring is sent in the header."""
        waiting = bool(self._unsent)
        self._unsent += encode_batch(batch, lambda data: self._rings.write(data, batch.number), self._pack)
        if not waiting and not self._flush():
            self._loop.events.add_writer(self._connection.fileno(), self._resume)

    def receive(self) -> Iterator[Batch]:
        """The batches that have arrived. Their payloads are valid until they are acknowledged."""
        try:
            data = self._connection.recv(_READ_BYTES)
        except BlockingIOError:
            return
        except OSError:
            data = b""
        if not data:
            self.close()
        try:
            self._headers.feed(data)
            headers = list(self._headers)
        except (ValueError, TypeError, msgpack.UnpackException) as error:
            raise ProtocolError(f"malformed msgpack: {type(error).__name__}") from None
        for header in headers:
            batch = load_batch(header, self._rings.read)
            self._rings.free(batch.acknowledged)
            yield batch

    def close(self) -> None:
        if (descriptor := self._connection.fileno()) >= 0:
            self._loop.events.remove_reader(descriptor)
            self._loop.events.remove_writer(descriptor)
            self.close_socket()

    def close_socket(self) -> None:
        """The other end hears of it even if a forked child has a copy of the socket."""
        with contextlib.suppress(OSError):
            self._connection.shutdown(socket.SHUT_RDWR)
        self._connection.close()

    def _flush(self) -> bool:
        """Send as much as the socket takes, and return whether everything has been sent."""
        try:
            del self._unsent[: self._connection.send(self._unsent, socket.MSG_NOSIGNAL)]
        except BlockingIOError:
            pass
        except OSError:
            self._unsent.clear()
        return not self._unsent

    def _resume(self) -> None:
        if self._flush():
            self._loop.events.remove_writer(self._connection.fileno())


def offer(
    loop: EventLoop, mailbox: str, name: bytes, ticket: bytes, ring_bytes: int, timeout_s: float = _OFFER_S
) -> SharedMemoryPeer | None:
    """Offer shared memory to a process, and wait until it has mapped it. Return None if that fails."""
    try:
        with contextlib.ExitStack() as failure:
            with contextlib.ExitStack() as handed_over:
                ours, theirs = socket.socketpair()
                failure.enter_context(ours)
                handed_over.enter_context(theirs)
                descriptor = new_file(ring_bytes)
                handed_over.callback(os.close, descriptor)
                rings = Rings(descriptor, is_server=False)
                channel = handed_over.enter_context(socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM))
                channel.settimeout(timeout_s)
                channel.connect("\0" + mailbox)
                socket.send_fds(channel, [name + b" " + ticket], [descriptor, theirs.fileno()])
            ours.settimeout(timeout_s)
            if not ours.recv(1):
                raise OSError("it declined")
            failure.pop_all()
            return SharedMemoryPeer(loop, ours, rings)
    except (OSError, AttributeError) as error:
        logger.info("no shared memory with a process on this host (%s): using sockets", error)
        return None


class SharedMemoryListener:
    """Accepts shared memory, from workers that run as the same user and have a ticket."""

    def __init__(
        self,
        loop: EventLoop,
        name: str,
        tickets: Tickets,
        accept: Callable[[Connection, SharedMemoryPeer], None],
    ) -> None:
        self._loop = loop
        self._tickets = tickets
        self._accept = accept
        self._socket = loop.enter_context(socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM))
        self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_PASSCRED, 1)
        self._socket.setblocking(False)
        self._socket.bind("\0" + name)
        loop.events.add_reader(self._socket.fileno(), self._read)

    def _read(self) -> None:
        room = socket.CMSG_SPACE(_CREDENTIALS.size) + socket.CMSG_LEN(_DESCRIPTORS.size)
        text, ancillary, _, _ = self._socket.recvmsg(256, room, socket.MSG_CMSG_CLOEXEC)
        attached = {kind: data for _, kind, data in ancillary}
        descriptors = memoryview(attached.get(socket.SCM_RIGHTS, b"")).cast("i").tolist()
        try:
            name, _, ticket = text.partition(b" ")
            user = _CREDENTIALS.unpack(attached[socket.SCM_CREDENTIALS])[1]
            offered = self._tickets.genuine(name, ticket)
            if len(descriptors) == 2 and user == os.getuid() and offered and offered.sender < FIRST_CLIENT:
                rings = Rings(descriptors[0], is_server=True)
                with socket.socket(fileno=descriptors.pop()) as connection:
                    connection.send(b"!", socket.MSG_NOSIGNAL | socket.MSG_DONTWAIT)
                    self._accept(offered, SharedMemoryPeer(self._loop, connection.dup(), rings))
        except (OSError, ValueError) as error:
            logger.info("no shared memory with a worker on this host (%s): using sockets", error)
        finally:
            for descriptor in descriptors:
                os.close(descriptor)
