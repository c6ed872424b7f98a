"""Encrypts the messages of a data connection, with AES-GCM or AES-OCB3, whichever is faster at both ends.

A message is one frame: a prefix, and then its header and each of its payloads, sealed one by one. So the
cipher reads a payload where it lies and writes it into ZeroMQ's message, and later from there to its target.

Each connection has its own secret, received over the control connection, from which keys are derived for each
direction and each mode. A part's nonce is its sequence number, so a replayed, dropped or reordered part fails
to decrypt, just like a modified one.
"""

import functools
import hmac
import mmap
import struct
import timeit
from collections.abc import Sequence

import numpy as np
import zmq
from cryptography.exceptions import InvalidTag, UnsupportedAlgorithm
from cryptography.hazmat.primitives.ciphers.aead import AESGCM, AESOCB3

from kvserver.errors import ProtocolError
from kvserver.limits import DATA_FRAME_BYTES_MAX, KIB
from kvserver.wire.dtypes import Buffer, Sealed

_TAG_BYTES = 16
_NONCE = struct.Struct(">4xQ")
_KEY_BYTES = 16
# Well below the 2**38.5 bytes after which TLS 1.3 renews a key. Both ends count, so no message is needed.
KEY_LIFE_BYTES = 2**35

_PREFIX = struct.Struct("<??II")
"""Whether the message uses OCB3, whether its sender prefers that, its size, and that of its header."""
_DAMAGED = "a message on a data connection was changed, repeated or reordered on its way"
# pyzmq makes a message only as a copy of something. These all map one page of zeros, so that is cheap.
_ZEROS = memoryview(mmap.mmap(-1, DATA_FRAME_BYTES_MAX, mmap.MAP_PRIVATE, mmap.PROT_READ))
_NOTHING = memoryview(b"")

Mode = AESGCM | AESOCB3


@functools.cache
def prefers_ocb3() -> bool:
    """OCB3 is nearly twice as fast as GCM on some processors, and half as fast on others."""
    data, out = bytes(64 * KIB), bytearray(64 * KIB + _TAG_BYTES)

    def best_s(mode: Mode) -> float:
        encrypt = functools.partial(mode.encrypt_into, _NONCE.pack(0), data, None, out)
        return min(timeit.repeat(encrypt, repeat=8, number=1))

    try:
        return best_s(AESOCB3(bytes(_KEY_BYTES))) < best_s(AESGCM(bytes(_KEY_BYTES)))
    except UnsupportedAlgorithm:  # As in FIPS mode.
        return False


class _Direction:
    """The key for one direction of a connection."""

    __slots__ = ("_secret", "is_ocb3", "key", "left_bytes", "parts")

    def __init__(self, secret: bytes, name: bytes) -> None:
        self._secret = hmac.digest(secret, name, "sha256")
        self.parts = 0
        """How many headers and payloads there have been."""
        self.renew(False)

    def renew(self, is_ocb3: bool) -> None:
        key = hmac.digest(self._secret, b"%d %d" % (self.parts, is_ocb3), "sha256")[:_KEY_BYTES]
        self.key: Mode = AESOCB3(key) if is_ocb3 else AESGCM(key)
        self.left_bytes, self.is_ocb3 = KEY_LIFE_BYTES, is_ocb3


class _Payload(Sealed):
    __slots__ = ("_key", "_nonce", "_sealed")

    def __init__(self, key: Mode, nonce: bytes, sealed: memoryview) -> None:
        self._key, self._nonce, self._sealed = key, nonce, sealed

    def __len__(self) -> int:
        return len(self._sealed) - _TAG_BYTES

    def open(self, into: memoryview | None = None) -> memoryview:
        if into is None:
            into = np.empty(len(self._sealed) - _TAG_BYTES, np.uint8).data
        try:
            self._key.decrypt_into(self._nonce, self._sealed, None, into)
        except InvalidTag:
            raise ProtocolError(_DAMAGED) from None
        return into


class Cipher:
    """One end of a connection."""

    def __init__(self, secret: bytes, *, serves: bool) -> None:
        up, down = _Direction(secret, b"up"), _Direction(secret, b"down")
        self._out, self._in = (down, up) if serves else (up, down)
        self._prefers_ocb3 = prefers_ocb3()
        self._both_prefer_ocb3 = False

    def seal(self, parts: Sequence[Buffer]) -> zmq.Frame | memoryview:
        """The message for a header and its payloads."""
        out, end = self._out, _PREFIX.size
        size_bytes = end + sum(map(len, parts)) + _TAG_BYTES * len(parts)
        if out.left_bytes <= 0 or out.is_ocb3 is not self._both_prefer_ocb3:
            out.renew(self._both_prefer_ocb3)
        out.left_bytes -= size_bytes
        fits = size_bytes < DATA_FRAME_BYTES_MAX
        message = zmq.Frame(_ZEROS[:size_bytes], copy=True) if fits else np.empty(size_bytes, np.uint8).data
        memory = memoryview(message)  # type: ignore[arg-type]
        memory[:end] = prefix = _PREFIX.pack(out.is_ocb3, self._prefers_ocb3, size_bytes, len(parts[0]))
        for part in parts:
            start, end = end, end + len(part) + _TAG_BYTES
            out.key.encrypt_into(_NONCE.pack(out.parts), part, prefix, memory[start:end])
            out.parts, prefix = out.parts + 1, b""  # The header's tag covers the prefix.
        return message

    def open_header(self, message: Buffer) -> bytes:
        """Begin to read a message. Call `next_payload` for each payload that its header names."""
        into, memory = self._in, memoryview(message)
        try:
            is_ocb3, prefers_ocb3, size_bytes, header_bytes = _PREFIX.unpack_from(memory)
            if into.left_bytes <= 0 or into.is_ocb3 is not is_ocb3:
                into.renew(is_ocb3 and self._prefers_ocb3)
            end = _PREFIX.size + header_bytes + _TAG_BYTES
            header = into.key.decrypt(
                _NONCE.pack(into.parts), memory[_PREFIX.size : end], memory[: _PREFIX.size]
            )
        except (InvalidTag, struct.error):
            raise ProtocolError(_DAMAGED) from None
        if size_bytes != len(memory):
            raise ProtocolError(_DAMAGED)
        into.parts, into.left_bytes = into.parts + 1, into.left_bytes - size_bytes
        self._rest, self._both_prefer_ocb3 = memory[end:], prefers_ocb3 and self._prefers_ocb3
        return header

    def next_payload(self, _place: int, size_bytes: int) -> Sealed:
        into, rest, end = self._in, self._rest, size_bytes + _TAG_BYTES
        if not _TAG_BYTES <= end <= len(rest):
            raise ProtocolError(f"a payload of {size_bytes} bytes is missing")
        payload = _Payload(into.key, _NONCE.pack(into.parts), rest[:end])
        into.parts, self._rest = into.parts + 1, rest[end:] if end < len(rest) else _NOTHING
        return payload
