"""The passwords of data connections. Each is good for one rank on one server, once."""

import hmac


def ticket(server_secret: bytes, rank: int) -> bytes:
    return hmac.new(server_secret, str(rank).encode(), "sha256").hexdigest().encode()
