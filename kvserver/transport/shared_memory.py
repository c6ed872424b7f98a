"""Sends batches between processes of one host: payloads through shared memory, headers by Unix socket.

The worker creates an anonymous file (memfd) and a socket pair, and passes them to the server over an abstract
Unix socket. The server answers with the file of its common ring (see `rings`). So nothing is left in any file
system, even after SIGKILL; the size of /dev/shm does not matter; and no other user can open the memory. If
any step fails, the two use ZeroMQ, as between hosts.
"""

import contextlib
import logging
import math
import mmap
import os
import socket
import struct
import sys
import weakref
from collections.abc import Callable, Iterator

import msgpack

from kvserver.environment import switch
from kvserver.errors import ProtocolError
from kvserver.limits import FIRST_CLIENT, KIB, WINDOW_BYTES_MAX
from kvserver.transport.auth import Tickets
from kvserver.transport.event_loop import EventLoop
from kvserver.transport.rings import Copies, Ring, Rings, map_file, new_file
from kvserver.wire.data import Batch
from kvserver.wire.framing import encode_batch, load_batch
from kvserver.wire.tickets import Connection

logger = logging.getLogger("kvserver")

_CREDENTIALS = struct.Struct("iII")
_DESCRIPTORS = struct.Struct("ii")
_OFFER_S = 5.0
_READ_BYTES = 64 * KIB


def enabled() -> bool:
    return sys.platform == "linux" and switch("KV_SHM") is not False


def new_mailbox() -> str:
    return f"kvserver-{os.urandom(16).hex()}"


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

    def send(self, batch: Batch, copies: Copies) -> None:
        """Send a batch. A payload that fits in no ring is sent in the header."""
        waiting, write = bool(self._unsent), self._rings.write
        self._unsent += encode_batch(batch, lambda data: write(data, batch.number, copies), self._pack)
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
            # Closing alone frees nothing: a worker that was dropped while frozen may still wake and read.
            self._rings.free(math.inf)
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
                descriptor = new_file(2 * ring_bytes)
                handed_over.callback(os.close, descriptor)
                memory = map_file(descriptor)
                channel = handed_over.enter_context(socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM))
                channel.settimeout(timeout_s)
                channel.connect("\0" + mailbox)
                socket.send_fds(channel, [name + b" " + ticket], [descriptor, theirs.fileno()])
            ours.settimeout(timeout_s)
            _, answer, _, _ = socket.recv_fds(ours, 1, 1)
            if not answer:
                raise OSError("it declined")
            with open(answer[0], "rb", buffering=0):
                common = map_file(answer[0], mmap.ACCESS_READ)
            failure.pop_all()
            return SharedMemoryPeer(loop, ours, Rings(memory, common))
    except (OSError, AttributeError) as error:
        logger.info("no shared memory with a process on this host (%s): using sockets", error)
        return None


class _CommonRing(Ring):
    """It keeps its file open, for the workers that connect later."""

    def __init__(self, size_bytes: int) -> None:
        self.descriptor = new_file(size_bytes)
        weakref.finalize(self, os.close, self.descriptor)
        super().__init__(map_file(self.descriptor))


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
        self._common = weakref.WeakValueDictionary[tuple[int, int], _CommonRing]()
        """One for each job or generation of a host's sum, for as long as that has connections."""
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
                memory, group = map_file(descriptors[0]), (offered.job, offered.attempt)
                common = self._common[group] = self._common.get(group) or _CommonRing(len(memory) // 2)
                rings = Rings(memory, common)
                with socket.socket(fileno=descriptors.pop()) as connection:
                    # `socket.send_fds` ignores its flags.
                    file = socket.SOL_SOCKET, socket.SCM_RIGHTS, struct.pack("i", common.descriptor)
                    connection.sendmsg([b"!"], [file], socket.MSG_NOSIGNAL | socket.MSG_DONTWAIT)
                    self._accept(offered, SharedMemoryPeer(self._loop, connection.dup(), rings))
        except (OSError, ValueError) as error:
            logger.info("no shared memory with a worker on this host (%s): using sockets", error)
        finally:
            for descriptor in descriptors:
                os.close(descriptor)
