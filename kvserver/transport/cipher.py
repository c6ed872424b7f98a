"""AES-GCM for the frames of a data connection.

Each connection has its own secret, received over the control connection, from which a key is derived for each
direction. A frame's nonce is its sequence number, so a replayed, dropped or reordered frame fails to decrypt,
just like a modified one.
"""

import hmac
from collections.abc import Sequence

import numpy as np
from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM

from kvserver.errors import ProtocolError
from kvserver.wire.dtypes import Buffer

_TAG_BYTES = 16
_NONCE_BYTES = 12
_KEY_BYTES = 16
# Well below the 2**38.5 bytes after which TLS 1.3 renews a key. Both ends count, so no message is needed.
KEY_LIFE_BYTES = 2**35


class _Direction:
    def __init__(self, secret: bytes, name: bytes) -> None:
        self._secret = hmac.digest(secret, name, "sha256")
        self._frames = 0
        self._left_bytes = 0

    def next(self, size_bytes: int) -> tuple[AESGCM, bytes]:
        """The key and the nonce for a frame."""
        nonce = self._frames.to_bytes(_NONCE_BYTES, "big")
        if self._left_bytes <= 0:
            self._key = AESGCM(hmac.digest(self._secret, nonce, "sha256")[:_KEY_BYTES])
            self._left_bytes = KEY_LIFE_BYTES
        self._frames += 1
        self._left_bytes -= size_bytes + _TAG_BYTES
        return self._key, nonce


class Cipher:
    """One end of a connection."""

    def __init__(self, secret: bytes, *, serves: bool) -> None:
        up, down = _Direction(secret, b"up"), _Direction(secret, b"down")
        self._out, self._in = (down, up) if serves else (up, down)

    def encrypt(self, frames: Sequence[Buffer]) -> list[Buffer]:
        encrypted: list[Buffer] = []
        for frame in frames:
            key, nonce = self._out.next(len(frame))
            encrypted.append(out := np.empty(len(frame) + _TAG_BYTES, np.uint8).data)
            key.encrypt_into(nonce, frame, b"%d" % len(frames), out)
        return encrypted

    def decrypt(self, frames: Sequence[Buffer]) -> list[Buffer]:
        """Decrypt into new buffers, which the caller may write to."""
        plain: list[Buffer] = []
        for frame in frames:
            size_bytes = max(len(frame) - _TAG_BYTES, 0)
            key, nonce = self._in.next(size_bytes)
            plain.append(out := np.empty(size_bytes, np.uint8).data)
            try:
                key.decrypt_into(nonce, frame, b"%d" % len(frames), out)
            except (InvalidTag, ValueError):
                raise ProtocolError("it was changed, repeated or reordered on its way") from None
        return plain
