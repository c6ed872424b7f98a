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
from typing import cast

import numpy as np
import zmq
from cryptography.exceptions import InvalidTag, UnsupportedAlgorithm
from cryptography.hazmat.primitives.ciphers.aead import AESGCM, AESOCB3

from kvserver.errors import ProtocolError
from kvserver.limits import DATA_FRAME_BYTES_MAX, KIB
from kvserver.wire.dtypes import Buffer, Sealed

_TAG_BYTES = 16
_NONCE_BYTES = 12
_KEY_BYTES = 16
# Well below the 2**38.5 bytes after which TLS 1.3 renews a key. Both ends count, so no message is needed.
KEY_LIFE_BYTES = 2**35

_PREFIX = struct.Struct("<??II")
"""Whether the message uses OCB3, whether its sender prefers that, its size, and that of its header."""
_DAMAGED = "a message on a data connection was changed, repeated or reordered on its way"
# pyzmq makes a message only as a copy of something. These pages are all one, so that is cheap.
_ZEROS = memoryview(mmap.mmap(-1, DATA_FRAME_BYTES_MAX, mmap.MAP_PRIVATE, mmap.PROT_READ))

Mode = AESGCM | AESOCB3


@functools.cache
def prefers_ocb3() -> bool:
    """OCB3 is nearly twice as fast as GCM on some processors, and half as fast on others."""
    data, out = bytes(64 * KIB), bytearray(64 * KIB + _TAG_BYTES)

    def best_s(mode: Mode) -> float:
        encrypt = functools.partial(mode.encrypt_into, bytes(_NONCE_BYTES), data, None, out)
        return min(timeit.repeat(encrypt, repeat=8, number=1))

    try:
        return best_s(AESOCB3(bytes(_KEY_BYTES))) < best_s(AESGCM(bytes(_KEY_BYTES)))
    except UnsupportedAlgorithm:  # As in FIPS mode.
        return False


class _Direction:
    def __init__(self, secret: bytes, name: bytes) -> None:
        self.parts = 0
        """How many headers and payloads there have been."""
        self._secret = hmac.digest(secret, name, "sha256")
        self._left_bytes = 0
        self._is_ocb3 = False

    def key_for(self, message_bytes: int, is_ocb3: bool) -> Mode:
        if self._left_bytes <= 0 or is_ocb3 != self._is_ocb3:
            key = hmac.digest(self._secret, b"%d %d" % (self.parts, is_ocb3), "sha256")[:_KEY_BYTES]
            self._key: Mode = AESOCB3(key) if is_ocb3 else AESGCM(key)
            self._left_bytes, self._is_ocb3 = KEY_LIFE_BYTES, is_ocb3
        self._left_bytes -= message_bytes
        return self._key


class _Part(Sealed):
    __slots__ = ("_key", "_number", "_prefix", "_sealed")

    def __init__(self, key: Mode, number: int, prefix: bytes, sealed: memoryview) -> None:
        self._key, self._number, self._prefix, self._sealed = key, number, prefix, sealed

    def __len__(self) -> int:
        return len(self._sealed) - _TAG_BYTES

    def open(self, into: memoryview | None = None) -> memoryview:
        try:
            if into is None:
                into = np.empty(len(self._sealed) - _TAG_BYTES, np.uint8).data
            self._key.decrypt_into(
                self._number.to_bytes(_NONCE_BYTES, "big"), self._sealed, self._prefix, into
            )
        except (InvalidTag, ValueError):
            raise ProtocolError(_DAMAGED) from None
        return into


class Cipher:
    """One end of a connection."""

    def __init__(self, secret: bytes, *, serves: bool) -> None:
        up, down = _Direction(secret, b"up"), _Direction(secret, b"down")
        self._out, self._in = (down, up) if serves else (up, down)
        self._prefers_ocb3 = prefers_ocb3()
        self._sends_ocb3 = False

    def seal(self, parts: Sequence[Buffer]) -> zmq.Frame | memoryview:
        """The message for a header and its payloads."""
        size_bytes = _PREFIX.size + sum(map(len, parts)) + _TAG_BYTES * len(parts)
        fits = size_bytes < len(_ZEROS)
        message = zmq.Frame(_ZEROS[:size_bytes], copy=True) if fits else np.empty(size_bytes, np.uint8).data
        out, key, end = (
            memoryview(cast(Buffer, message)),
            self._out.key_for(size_bytes, self._sends_ocb3),
            _PREFIX.size,
        )
        out[:end] = prefix = _PREFIX.pack(self._sends_ocb3, self._prefers_ocb3, size_bytes, len(parts[0]))
        for number, part in enumerate(parts, self._out.parts):
            start, end = end, end + len(part) + _TAG_BYTES
            key.encrypt_into(number.to_bytes(_NONCE_BYTES, "big"), part, prefix, out[start:end])
        self._out.parts += len(parts)
        return message

    def open_header(self, message: Buffer) -> Buffer:
        """Begin to read a message. Call `next_payload` for each payload that its header names."""
        self._prefix, self._rest = bytes(message[: _PREFIX.size]), memoryview(message)[_PREFIX.size :]
        is_ocb3, prefers_ocb3, size_bytes, header_bytes = _PREFIX.unpack(self._prefix.ljust(_PREFIX.size))
        if size_bytes != len(message):
            raise ProtocolError(_DAMAGED)
        self._key = self._in.key_for(len(message), is_ocb3 and self._prefers_ocb3)
        header = self.next_payload(0, header_bytes).open()
        self._sends_ocb3 = prefers_ocb3 and self._prefers_ocb3
        return header

    def next_payload(self, _place: int, size_bytes: int) -> Sealed:
        if not 0 <= size_bytes <= len(self._rest) - _TAG_BYTES:
            raise ProtocolError(_DAMAGED)
        sealed, self._rest = self._rest[: size_bytes + _TAG_BYTES], self._rest[size_bytes + _TAG_BYTES :]
        self._in.parts += 1
        return _Part(self._key, self._in.parts - 1, self._prefix, sealed)
