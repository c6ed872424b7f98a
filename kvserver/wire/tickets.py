"""The passwords of data connections. Each is good for one rank on one server, once."""

import hmac


def ticket(server_secret: bytes, rank: int) -> bytes:
    return hmac.new(server_secret, str(rank).encode(), "sha256").hexdigest().encode()


def key_material(server_secret: bytes) -> bytes:
    """Takes the tickets' place in an encrypted job. Each server has its own, and cannot pass for another."""
    return hmac.digest(server_secret, b"curve", "sha512")
