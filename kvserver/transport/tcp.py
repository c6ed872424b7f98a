"""Sets TCP options that ZeroMQ does not expose, directly on its connections."""

import contextlib
import logging
import os
import socket
import struct
import sys

from kvserver.transport.event_loop import EventLoop
from kvserver.transport.tcp_buffers import buffer_advice, buffer_bytes_max

logger = logging.getLogger("kvserver")

_TCP_INFO = struct.Struct("68xI4xI")
"""`tcpi_rtt` in microseconds and `tcpi_snd_ssthresh`, in Linux's `tcp_info`."""
_IN_FLIGHT = struct.Struct("16xI4xI120xI")
"""`tcpi_snd_mss`, `tcpi_unacked` in packets and `tcpi_min_rtt` in microseconds."""
_NO_LOSS_YET = 0x7FFFFFFF
_NEAR_US = 5000
_REVIEW_S = 0.25


def borrowed(descriptor: int) -> socket.socket:
    """Duplicate one of ZeroMQ's descriptors as a socket. Raises `OSError` if it is no longer a socket."""
    copy = os.dup(descriptor)
    try:
        connection = socket.socket(fileno=copy)
    except OSError:
        os.close(copy)
        raise
    return connection


class Congestion:
    """Switches connections from BBR to Reno, which needs no privileges, except on long paths with loss.

    BBR paces each connection at the rate it last saw, but priorities shift our traffic among connections
    within milliseconds, and a connection that is held back stalls a round. Our own window already keeps the
    queue short. On a long path, however, Reno takes seconds to recover from each loss, so the first loss
    switches the connection back to BBR.
    """

    def __init__(self, loop: EventLoop) -> None:
        self._loop = loop
        self._reviewing = False
        self._buffers = BufferWatch(loop)
        self._distant: dict[int, tuple[object, bytes]] = {}
        """By descriptor: the connection's peer, and the algorithm that it had."""

    def adopt(self, descriptor: int) -> None:
        if sys.platform != "linux":
            return
        with contextlib.suppress(OSError), borrowed(descriptor) as connection:
            if _info(connection)[0] >= _NEAR_US:
                self._buffers.add(descriptor)
            algorithm = connection.getsockopt(socket.IPPROTO_TCP, socket.TCP_CONGESTION, 16)
            if not algorithm.startswith(b"bbr"):
                return
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_CONGESTION, b"reno")
            if _info(connection)[0] >= _NEAR_US:
                self._distant[descriptor] = connection.getpeername(), algorithm
        if self._distant and not self._reviewing:
            self._reviewing = True
            self._loop.every(_REVIEW_S, self._review)

    def _review(self, _: float) -> None:
        distant, self._distant = self._distant, {}
        for descriptor, (peer, algorithm) in distant.items():
            with contextlib.suppress(OSError), borrowed(descriptor) as connection:
                if connection.getpeername() != peer:
                    continue
                if _info(connection)[1] == _NO_LOSS_YET:
                    self._distant[descriptor] = peer, algorithm
                else:
                    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_CONGESTION, algorithm)


class BufferWatch:
    """Warns once if a connection on a long path has about as much in flight as its buffer allows."""

    def __init__(self, loop: EventLoop) -> None:
        self._loop = loop
        self._buffer_bytes: int | None = None
        self._descriptors: set[int] = set()

    def add(self, descriptor: int) -> None:
        if self._buffer_bytes is None:
            self._buffer_bytes = buffer_bytes_max()
            self._loop.every(_REVIEW_S, self._review)
        self._descriptors.add(descriptor)

    def _review(self, _: float) -> None:
        descriptors, self._descriptors = self._descriptors, set()
        for descriptor in descriptors:
            with contextlib.suppress(OSError, struct.error), borrowed(descriptor) as connection:
                packet_bytes, packets, round_trip_us = _info(connection, _IN_FLIGHT)
                if not self._buffer_bytes or round_trip_us < _NEAR_US:
                    continue
                self._descriptors.add(descriptor)
                if 2 * packets * packet_bytes > self._buffer_bytes:
                    advice = buffer_advice(self._buffer_bytes, round_trip_us / 1e6)
                    logger.warning("TCP may not fill the link to %s. %s", connection.getpeername()[0], advice)
                    self._buffer_bytes = 0


def _info(connection: socket.socket, fields: struct.Struct = _TCP_INFO) -> tuple[int, ...]:
    return fields.unpack(connection.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, fields.size))
