"""Ring buffers in shared memory, which one process writes and others read.

A connection has a ring for each direction. A round's result goes to all workers of a host, so their server
also has a *common* ring, into which it copies that once. If one worker is slow to read and so fills the
common ring, the others go on through their own.
"""

import ctypes
import mmap
import os
from collections import deque
from dataclasses import dataclass

import numpy as np

from kvserver.errors import ProtocolError
from kvserver.wire.dtypes import Array, Buffer

# The rings begin in the middle of a page. Large arrays begin just after the start of one, and on some
# processors a copy is four times slower when its target's page offset is a few bytes above its source's.
_LEAD_BYTES = 2112
_ALIGNMENT = 64
_CLOSE_ON_EXEC = 1


def new_file(size_bytes: int) -> int:
    """Create shared memory for rings of this total size, and return its descriptor."""
    # Conda's Python has no `os.memfd_create`.
    descriptor: int = ctypes.CDLL(None, use_errno=True).memfd_create(b"kvserver", _CLOSE_ON_EXEC)
    if descriptor < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    try:
        os.fchmod(descriptor, 0o600)
        # Reserve it now, so that a lack of memory is an error here and not a SIGBUS later.
        os.posix_fallocate(descriptor, 0, _LEAD_BYTES + size_bytes)
    except OSError:
        os.close(descriptor)
        raise
    return descriptor


def map_file(descriptor: int, access: int = mmap.ACCESS_WRITE) -> Array:
    return np.frombuffer(mmap.mmap(descriptor, 0, access=access), np.uint8)[_LEAD_BYTES:]


@dataclass(slots=True)
class Lease:
    """A payload in a ring. It is not overwritten while any reader has yet to acknowledge it."""

    place: int
    end: int
    readers: int = 0


class Ring:
    """The writer's view."""

    def __init__(self, memory: Array) -> None:
        self._memory = memory
        # Positions keep growing, and are taken modulo the ring's size on use.
        self._written = 0
        self._freed = 0
        self._leases: deque[Lease] = deque()

    def write(self, payload: Array) -> Lease | None:
        """Copy in a payload, or return None if the ring is full. Add a reader before the next call."""
        while self._leases and not self._leases[0].readers:
            self._freed = self._leases.popleft().end
        if not self._leases:
            # Starting again from the front keeps light traffic in the cache.
            self._written = self._freed = 0
        size, start, ring_bytes = len(payload), self._written, len(self._memory)
        if start % ring_bytes + size > ring_bytes:
            start += -start % ring_bytes
        if start + size - self._freed > ring_bytes:
            return None
        place = start % ring_bytes
        # NumPy, unlike a memoryview, lets go of the GIL while it copies.
        self._memory[place : place + size] = payload
        self._written = start + size + -size % _ALIGNMENT
        self._leases.append(lease := Lease(place, self._written))
        return lease


Copies = dict[tuple[Ring, int, int], tuple[Lease, Array]]
"""What is in common rings already, by the address and size of its source, which must not have changed."""


class Rings:
    """One end of a connection. Places beyond the end of its own ring are in the common one."""

    def __init__(self, memory: Array, common: Ring | Array) -> None:
        """`common` is a `Ring` for the server, which writes it, and that ring's memory for the worker."""
        rings, is_server = memory.reshape(2, -1), isinstance(common, Ring)
        self._ring_bytes = rings.shape[1]
        self._outgoing = Ring(rings[int(is_server)])
        self._incoming: memoryview = rings[int(not is_server)].data
        self._common_outgoing = common if isinstance(common, Ring) else None
        self._common_incoming: memoryview = common.data if isinstance(common, np.ndarray) else memoryview(b"")
        self._leases: deque[tuple[int, Lease]] = deque()

    def write(self, payload: Buffer, batch: int, copies: Copies) -> int | None:
        """Copy in a payload of batch number `batch`, and return its place, or None if there is no room."""
        source, base = np.frombuffer(payload, np.uint8), self._ring_bytes
        lease = self._write_once(self._common_outgoing, source, copies) if self._common_outgoing else None
        if lease is None:
            lease, base = self._outgoing.write(source), 0
        if lease is None:
            return None
        lease.readers += 1
        self._leases.append((batch, lease))
        return base + lease.place

    def free(self, acknowledged: float) -> None:
        while self._leases and self._leases[0][0] <= acknowledged:
            self._leases.popleft()[1].readers -= 1

    def read(self, place: int, size: int) -> Buffer:
        memory, start = self._incoming, place
        if place >= self._ring_bytes:
            memory, start = self._common_incoming, place - self._ring_bytes
        if not 0 <= start <= start + size <= len(memory):
            raise ProtocolError(f"a payload of {size} bytes at {place} of shared memory")
        return memory[start : start + size]

    @staticmethod
    def _write_once(ring: Ring, source: Array, copies: Copies) -> Lease | None:
        origin = ring, source.ctypes.data, len(source)
        if origin in copies:
            return copies[origin][0]
        if lease := ring.write(source):
            copies[origin] = lease, source  # While the source is kept, no other payload can get its address.
        return lease
