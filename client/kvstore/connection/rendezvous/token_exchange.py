"""Encrypts the job's token for one worker, so that it can pass through a store that anyone can read."""

import hashlib

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey
from cryptography.hazmat.primitives.ciphers.aead import AESGCM

from kvserver.errors import AuthError

_KEY_BYTES = 32
# A fixed nonce is safe, because each token is sealed with a new key.
_NONCE = bytes(12)


class TokenRecipient:
    def __init__(self) -> None:
        self._private = X25519PrivateKey.generate()
        self.public_key = self._private.public_key().public_bytes_raw().hex()

    def open(self, envelope: str) -> str:
        try:
            data = bytes.fromhex(envelope)
            return _cipher(self._private, data[:_KEY_BYTES]).decrypt(_NONCE, data[_KEY_BYTES:], None).decode()
        except (InvalidTag, ValueError):
            raise AuthError("the token from rank 0 was changed on its way. Set KV_TOKEN.") from None


def seal(token: str, public_key: str) -> str:
    private = X25519PrivateKey.generate()
    sealed = _cipher(private, bytes.fromhex(public_key)).encrypt(_NONCE, token.encode(), None)
    return (private.public_key().public_bytes_raw() + sealed).hex()


def _cipher(private: X25519PrivateKey, public: bytes) -> AESGCM:
    return AESGCM(hashlib.sha256(private.exchange(X25519PublicKey.from_public_bytes(public))).digest())
