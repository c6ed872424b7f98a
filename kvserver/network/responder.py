"""Both ends of a probe: a plain TCP connection that shows who has answered, and can measure the link.

The caller sends the responder's key and one byte for what it wants. The responder answers with a hash of the
key, and the address that the connection came from. To measure, one end then sends until the other has counted
for long enough.
"""

import contextlib
import hashlib
import hmac
import os
import selectors
import socket
import socketserver
import struct
import threading
import time
from collections.abc import Iterator
from typing import Any, NamedTuple

from kvserver.limits import KIB
from kvserver.transport.address import Address

# TCP sends its first packet again after 1 s and after 3 s.
CONNECT_S = 3.5
# The kernel accepts a connection at once, but the answer may wait for a busy process.
ANSWER_S = 10.0

_GREET, _UPLOAD, _DOWNLOAD = b"g", b"u", b"d"
_ANSWER = struct.Struct("32s64s")
_RATE = struct.Struct("!d")
_BLOCK_BYTES = 256 * KIB
_COUNT_S = 0.6
# Counting begins once TCP has found the link's rate, which takes about ten round trips.
_WARM_UP_S, _WARM_UP_ROUND_TRIPS, _WARM_UP_S_MAX = 0.3, 10, 1.5
_POLL_S = 0.01


class OpenProbe(NamedTuple):
    connection: socket.socket
    seen_from: str
    round_trip_s: float


class Responder(socketserver.ThreadingTCPServer):
    """Answers probes during a `with` statement."""

    allow_reuse_address = daemon_threads = True
    request_queue_size = socket.SOMAXCONN

    def __init__(self, address: Address, key: str) -> None:
        self.address_family = socket.AF_INET6 if ":" in address.host else socket.AF_INET
        super().__init__(address, socketserver.BaseRequestHandler)
        self.port: int = self.server_address[1]
        self._key = key.encode()
        threading.Thread(
            target=self.serve_forever, args=[_POLL_S], name="kvstore-probes", daemon=True
        ).start()

    def __exit__(self, *_: object) -> None:
        self.shutdown()
        self.server_close()

    def finish_request(self, request: Any, client_address: Any) -> None:
        with contextlib.suppress(OSError):
            request.settimeout(ANSWER_S)
            greeting = _receive(request, len(self._key) + 1)
            if not hmac.compare_digest(greeting[:-1], self._key):
                return
            origin = client_address[0].removeprefix("::ffff:")
            request.sendall(_ANSWER.pack(hashlib.sha256(self._key).digest(), origin.encode()))
            if greeting.endswith(_DOWNLOAD):
                _send_until_answered(request)
            elif greeting.endswith(_UPLOAD):
                request.sendall(_RATE.pack(_count(request, _RATE.unpack(_receive(request, _RATE.size))[0])))
                # Closing with unread data would reset the connection, and could lose the answer.
                while request.recv(_BLOCK_BYTES):
                    pass


@contextlib.contextmanager
def open_probe(address: Address, key: str, wish: bytes = _GREET) -> Iterator[OpenProbe]:
    """Raises `OSError`, also if something other than the responder with that key answers."""
    resolved = address.resolve()
    began_s = time.monotonic()
    with socket.create_connection(resolved, CONNECT_S) as connection:
        connected_s = time.monotonic()
        # Drop what is unsent at the end, which would otherwise slow the next measurement.
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        connection.settimeout(ANSWER_S)
        connection.sendall(key.encode() + wish)
        proof = origin = b""
        with contextlib.suppress(ConnectionError):
            proof, origin = _ANSWER.unpack(_receive(connection, _ANSWER.size))
        if proof != hashlib.sha256(key.encode()).digest():
            raise ConnectionError("another machine or program answers at that address")
        round_trip_s = min(connected_s - began_s, time.monotonic() - connected_s)
        yield OpenProbe(connection, origin.rstrip(b"\0").decode(), round_trip_s)


def measure_both_ways(address: Address, key: str) -> tuple[float, float]:
    """The bytes per second to a responder and from it, or 0 for a transfer that stalls or breaks."""
    up = down = 0.0
    with contextlib.suppress(OSError), open_probe(address, key, _UPLOAD) as probe:
        probe.connection.sendall(_RATE.pack(probe.round_trip_s))
        _send_until_answered(probe.connection)
        (up,) = _RATE.unpack(_receive(probe.connection, _RATE.size))
    with contextlib.suppress(OSError), open_probe(address, key, _DOWNLOAD) as probe:
        down = _count(probe.connection, probe.round_trip_s)
    return up, down


def _send_until_answered(connection: socket.socket) -> None:
    block = os.urandom(_BLOCK_BYTES)  # A tunnel cannot compress it.
    with selectors.DefaultSelector() as selector:
        selector.register(connection, selectors.EVENT_READ | selectors.EVENT_WRITE)
        while ready := selector.select(ANSWER_S):
            if ready[0][1] & selectors.EVENT_READ:
                return
            connection.send(block)
    raise TimeoutError("timed out")


def _count(connection: socket.socket, round_trip_s: float) -> float:
    """Receive for a while, and return the bytes per second."""
    buffer = bytearray(_BLOCK_BYTES)

    def receive_for(seconds: float) -> float:
        began_s, total = time.monotonic(), 0
        while (spent_s := time.monotonic() - began_s) < seconds:
            if not (size := connection.recv_into(buffer)):
                raise ConnectionError("the connection was closed")
            total += size
        return total / spent_s

    receive_for(min(_WARM_UP_S + _WARM_UP_ROUND_TRIPS * round_trip_s, _WARM_UP_S_MAX))
    return receive_for(_COUNT_S)


def _receive(connection: socket.socket, size: int) -> bytes:
    data = b""
    while len(data) < size:
        if not (more := connection.recv(size - len(data))):
            raise ConnectionError("the connection was closed")
        data += more
    return data
