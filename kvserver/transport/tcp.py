"""What ZeroMQ has no name for, done to its TCP connections directly."""

import contextlib
import os
import socket
import struct
import sys

_ROUND_TRIP_US = struct.Struct("68xI")
"""`tcpi_rtt` in Linux's `tcp_info`."""
_NEAR_US = 5000


def borrowed(descriptor: int) -> socket.socket:
    """A copy of a descriptor of ZeroMQ's. Raises `OSError` if that is no longer a socket."""
    copy = os.dup(descriptor)
    try:
        connection = socket.socket(fileno=copy)
    except OSError:
        os.close(copy)
        raise
    return connection


def unpace(descriptor: int) -> None:
    """On a short path, replace BBR by Reno, which any user may ask for.

    BBR paces each connection at the rate it last saw, but priorities shift our traffic among connections
    within milliseconds, and the one that is held back stalls a round. Our own window already keeps the queue
    short. On a long path, where packets get lost, BBR is worth more than that, and stays.
    """
    if sys.platform != "linux":
        return
    with contextlib.suppress(OSError), borrowed(descriptor) as connection:
        algorithm = connection.getsockopt(socket.IPPROTO_TCP, socket.TCP_CONGESTION, 16)
        info = connection.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _ROUND_TRIP_US.size)
        if algorithm.startswith(b"bbr") and _ROUND_TRIP_US.unpack(info)[0] < _NEAR_US:
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_CONGESTION, b"reno")
