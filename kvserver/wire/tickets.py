"""The passwords and keys of data connections. Each is good for one sender on one server, once."""

import hmac
from typing import NamedTuple


class Connection(NamedTuple):
    sender: int
    job: int
    """0 for a client, which outlives jobs."""
    attempt: int
    """Counts from 1. Attempt 0 is the offer of shared memory."""

    @property
    def name(self) -> bytes:
        return b"%d.%d.%d" % self

    @classmethod
    def named(cls, name: bytes) -> "Connection | None":
        parts = name.split(b".")
        return cls(*map(int, parts)) if len(parts) == 3 and all(map(bytes.isdigit, parts)) else None

    def ticket(self, secret: bytes) -> bytes:
        return hmac.new(secret, b"ticket " + self.name, "sha256").hexdigest().encode()

    def cipher_secret(self, secret: bytes) -> bytes:
        return hmac.digest(secret, b"cipher " + self.name, "sha256")


def sender_secret(server_secret: bytes, sender: int, job: int) -> bytes:
    """What a sender derives its tickets and keys from. A job never reuses a sender's number."""
    return hmac.digest(server_secret, b"%d.%d" % (sender, job), "sha256")
