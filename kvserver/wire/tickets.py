"""The passwords and keys of data connections. Each is good for one rank on one server, once."""

import hmac


def ticket(server_secret: bytes, rank: int) -> bytes:
    return hmac.new(server_secret, str(rank).encode(), "sha256").hexdigest().encode()


def connection_secret(server_secret: bytes, rank: int) -> bytes:
    """The secret that encrypts that rank's connection. A job never reuses a rank's number."""
    return hmac.digest(server_secret, b"cipher %d" % rank, "sha256")
