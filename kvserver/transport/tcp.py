"""Sets TCP options that ZeroMQ does not expose, directly on its connections."""

import contextlib
import os
import socket
import struct
import sys

from kvserver.transport.event_loop import EventLoop

_TCP_INFO = struct.Struct("68xI4xI")
"""`tcpi_rtt` in microseconds and `tcpi_snd_ssthresh`, in Linux's `tcp_info`."""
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
        self._distant: dict[int, tuple[object, bytes]] = {}
        """By descriptor: the connection's peer, and the algorithm that it had."""

    def adopt(self, descriptor: int) -> None:
        if sys.platform != "linux":
            return
        with contextlib.suppress(OSError), borrowed(descriptor) as connection:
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


def _info(connection: socket.socket) -> tuple[int, ...]:
    return _TCP_INFO.unpack(connection.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _TCP_INFO.size))
