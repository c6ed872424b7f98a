"""Messages between a launcher and an agent, over ssh's pipes or, encrypted, over a socket of their own.

Each message is a list in msgpack, which begins with its kind.

launcher                                        agent
call, serial, method, arguments, options  ->
                                          <-    result, serial, value; or: error, serial, kind, text
                                          <-    exit, number, status
                                          <-    output, descriptor, lines
printed                                   ->
alive                                    <->    alive
goodbye                                   ->
"""

import contextlib
import itertools
import os
import select
import struct
import threading
import time
from typing import Any

import msgpack
from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM

from kvserver.limits import KIB, MIB

# Either end gives up on the other after so long a silence. The agent then ends all that it has started.
SILENCE_S = 20.0

_HEARTBEAT_S = 1.0
_LENGTH = struct.Struct("!I")
_NONCE = struct.Struct("!?3xQ")
_MESSAGE_BYTES_MAX = 16 * MIB
_READ_BYTES = 64 * KIB


class AgentChannel:
    """Any thread may send, and one receives. Every failure is an `OSError`."""

    def __init__(self, incoming: int, outgoing: int, key: bytes = b"", is_agent: bool = False) -> None:
        """The descriptors stay the caller's. A `key` must serve only one connection."""
        self._incoming, self._outgoing = incoming, outgoing
        self._cipher = AESGCM(key) if key else None
        self._is_agent = is_agent
        self._sent, self._received = itertools.count(), itertools.count()
        self._buffer = bytearray()
        self._lock = threading.Lock()
        self._is_closed = False

    def send(self, *message: Any) -> None:
        # Arguments and variables need not be UTF-8.
        data = msgpack.packb(message, unicode_errors="surrogateescape")
        with self._lock:
            if self._cipher:
                data = self._cipher.encrypt(_NONCE.pack(self._is_agent, next(self._sent)), data, None)
            self.write(_LENGTH.pack(len(data)) + data)

    def write(self, data: bytes) -> None:
        """Write bare bytes, before the first message."""
        if self._is_closed:
            raise ConnectionError("the connection was closed")
        while data:
            data = data[os.write(self._outgoing, data) :]

    def receive(self, silence_s: float) -> list[Any]:
        (length,) = _LENGTH.unpack(self._take(_LENGTH.size, silence_s))
        try:
            if length > _MESSAGE_BYTES_MAX:
                raise ValueError
            data = self._take(length, silence_s)
            if self._cipher:
                data = self._cipher.decrypt(_NONCE.pack(not self._is_agent, next(self._received)), data, None)
            return list(msgpack.unpackb(data, unicode_errors="surrogateescape"))
        except (InvalidTag, TypeError, ValueError):
            raise ConnectionError("it sent something that is no message") from None

    def line_after(self, marker: bytes, timeout_s: float) -> bytes:
        """Skip what a login prints, and return the rest of the line that has `marker`."""
        deadline_s = time.monotonic() + timeout_s
        while b"\n" not in self._buffer.partition(marker)[2]:
            del self._buffer[:-_READ_BYTES]
            if time.monotonic() > deadline_s:
                raise TimeoutError
            self._fill(deadline_s - time.monotonic())
        line, _, self._buffer = self._buffer.partition(marker)[2].partition(b"\n")
        return bytes(line)

    def start_heartbeats(self) -> None:
        def beat() -> None:
            with contextlib.suppress(OSError):
                while True:
                    self.send("alive")
                    time.sleep(_HEARTBEAT_S)

        threading.Thread(target=beat, daemon=True).start()

    def stop_sending(self) -> None:
        """Call it before closing the descriptors, once no write can block."""
        with self._lock:
            self._is_closed = True

    def _take(self, size: int, silence_s: float) -> bytes:
        while len(self._buffer) < size:
            self._fill(silence_s)
        data = bytes(self._buffer[:size])
        del self._buffer[:size]
        return data

    def _fill(self, timeout_s: float) -> None:
        readable = select.poll()
        readable.register(self._incoming, select.POLLIN)
        if not readable.poll(max(timeout_s, 0) * 1000):
            raise TimeoutError(f"it was silent for {timeout_s:g} s")
        if not (data := os.read(self._incoming, _READ_BYTES)):
            raise ConnectionError("the connection was closed")
        self._buffer += data
