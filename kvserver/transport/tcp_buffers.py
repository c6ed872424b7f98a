"""Linux's limit on a TCP connection's buffer, which on a long path sets the rate, and how to raise it."""

import contextlib
from pathlib import Path

from kvserver.limits import MIB

_SEND_BUFFERS = Path("/proc/sys/net/ipv4/tcp_wmem")
_ADVISED_BYTES = 64 * MIB


def buffer_bytes_max() -> int:
    """The size to which a connection's send buffer may grow, or 0 if the system does not say."""
    with contextlib.suppress(OSError, ValueError):
        return int(_SEND_BUFFERS.read_text().split()[-1])
    return 0


def buffer_advice(buffer_bytes: int, round_trip_s: float) -> str:
    advised = max(_ADVISED_BYTES, 4 * buffer_bytes)
    return (
        f"With a round trip of {round_trip_s * 1000:.0f} ms, the {buffer_bytes / MIB:.3g} MiB of "
        f"net.ipv4.tcp_wmem hold a connection to at most {buffer_bytes * 8e-6 / round_trip_s:,.0f} Mbit/s. "
        f"On every host, run: sysctl -w net.ipv4.tcp_wmem='4096 16384 {advised}' net.ipv4.tcp_rmem='4096 "
        f"131072 {advised}'"
    )
