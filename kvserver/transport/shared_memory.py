"""Payloads between processes of one host, through memory that both map. Headers still go by socket.

The worker makes a nameless file and hands its descriptor to the server, over an abstract Unix socket. So
nothing exists in any file system, not even after SIGKILL; the size of /dev/shm does not matter; and no other
user can open it. If any step fails, or a ring is full, payloads simply travel as frames.
"""

import contextlib
import logging
import mmap
import os
import socket
import struct
import sys
from collections import deque
from collections.abc import Callable

import numpy as np

from kvserver.errors import ProtocolError
from kvserver.transport.auth import Tickets
from kvserver.transport.loop import Loop
from kvserver.wire.dtypes import Buffer

logger = logging.getLogger("kvserver")

# The first byte says whether the server has mapped the file. The worker's ring follows, then the server's.
_HEAD_BYTES = mmap.PAGESIZE
_ALIGNMENT = 64
_CREDENTIALS = struct.Struct("iII")
_DESCRIPTOR = struct.Struct("i")
_OFFER_S = 1.0


def enabled() -> bool:
    return sys.platform == "linux" and os.environ.get("KV_SHM", "").strip() != "0"


class Rings:
    """One end's view: a ring that it writes, and one that it reads."""

    def __init__(self, descriptor: int, is_server: bool) -> None:
        memory = np.frombuffer(mmap.mmap(descriptor, 0), np.uint8)
        rings = memory[_HEAD_BYTES:].reshape(2, -1)
        self._ring_bytes = rings.shape[1]
        self._head = memory[:1]
        self._outgoing = rings[int(is_server)]
        self._incoming: memoryview = rings[int(not is_server)].data
        self._head |= is_server
        # Positions count on for ever, and wrap only when used.
        self._written = 0
        self._freed = 0
        self._leases: deque[tuple[int, int]] = deque()

    def write(self, payload: Buffer, batch: int) -> int | None:
        """Copy a payload of the `batch`-th batch in, and return its place. None if that cannot be done."""
        size, start = len(payload), self._written
        if start % self._ring_bytes + size > self._ring_bytes:
            start += -start % self._ring_bytes
        if start + size - self._freed > self._ring_bytes or not self._head[0]:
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


def offer(mailbox: str, rank: int, ticket: bytes, ring_bytes: int) -> Rings | None:
    """The worker's side. The rings start to take payloads once the server has mapped them."""
    try:
        with contextlib.ExitStack() as stack:
            descriptor = os.memfd_create("kvserver")
            stack.callback(os.close, descriptor)
            os.fchmod(descriptor, 0o600)
            # Reserved now, a lack of memory is an error here and not a SIGBUS later.
            os.posix_fallocate(descriptor, 0, _HEAD_BYTES + 2 * ring_bytes)
            rings = Rings(descriptor, is_server=False)
            channel = stack.enter_context(socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM))
            channel.settimeout(_OFFER_S)
            channel.connect("\0" + mailbox)
            socket.send_fds(channel, [b"%d %b" % (rank, ticket)], [descriptor])
            return rings
    except (OSError, AttributeError) as error:
        logger.info("no shared memory with a server on this host (%s): using sockets", error)
        return None


class Mailbox:
    """The server's side: takes the files of workers that run as the same user and have a ticket."""

    def __init__(self, loop: Loop, tickets: Tickets, accept: Callable[[int, Rings], None]) -> None:
        self.name = f"kvserver-{os.urandom(16).hex()}"
        self._tickets = tickets
        self._accept = accept
        self._socket = loop.enter_context(socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM))
        self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_PASSCRED, 1)
        self._socket.setblocking(False)
        self._socket.bind("\0" + self.name)
        loop.events.add_reader(self._socket.fileno(), self._read)

    def _read(self) -> None:
        room = socket.CMSG_SPACE(_CREDENTIALS.size) + socket.CMSG_LEN(_DESCRIPTOR.size)
        text, ancillary, _, _ = self._socket.recvmsg(256, room)
        attached = {kind: data for _, kind, data in ancillary}
        if len(attached.get(socket.SCM_RIGHTS, b"")) != _DESCRIPTOR.size:
            return
        (descriptor,) = _DESCRIPTOR.unpack(attached[socket.SCM_RIGHTS])
        try:
            name, _, ticket = text.partition(b" ")
            user = _CREDENTIALS.unpack(attached[socket.SCM_CREDENTIALS])[1]
            if user == os.getuid() and self._tickets.genuine(name, ticket):
                self._accept(int(name), Rings(descriptor, is_server=True))
        except (OSError, ValueError) as error:
            logger.info("no shared memory with a worker on this host (%s): using sockets", error)
        finally:
            os.close(descriptor)
