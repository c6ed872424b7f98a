"""The job's token, and the credentials that come from it.

Control connections use CURVE with both key pairs derived from the token, so each end proves that it has the
token and neither sends it. Data connections present a ticket that came over the control connection, and
are encrypted with a secret that came the same way.

The read-only token holds the coordinator's public key and a third secret key, so it reveals neither pair.
"""

import contextlib
import hashlib
import hmac
import os
import re
import secrets
import tempfile
from collections.abc import Iterable
from typing import NamedTuple

import zmq
from zmq.utils import z85

from kvserver.environment import private_folder
from kvserver.errors import AuthError, Mismatch
from kvserver.limits import FIRST_CLIENT, FIRST_SHARD, TOKEN_CHARS_MAX
from kvserver.transport.event_loop import Socket
from kvserver.wire.tickets import Connection, sender_secret

# Slows down guessing a weak token from a recorded handshake. It costs about 20 ms at each start.
_STRETCH_ROUNDS = 50_000
_READ_ONLY = "read-only-"
_READ_ONLY_TOKEN = re.compile(_READ_ONLY + "([0-9a-f]{64})([0-9a-f]{64})")
READER = b"reader"


def read_token(path: str | None = None) -> str:
    """The token in the file at `path` or, without a path, in `KV_TOKEN`. Empty if that is not set."""
    if path is None:
        return clean_token(os.environ.get("KV_TOKEN", ""))
    try:
        with open(os.path.expanduser(path), encoding="utf-8-sig") as file:
            data = file.read(TOKEN_CHARS_MAX + 1)
        token = clean_token(data)
    except OSError as error:
        raise AuthError(f"cannot read the token file {path!r}: {error.strerror}") from None
    except UnicodeError:
        raise AuthError(f"the token file {path!r} is not UTF-8 text. Save it as UTF-8.") from None
    if len(data) > TOKEN_CHARS_MAX or len(token.splitlines()) != 1 or "\0" in token:
        raise AuthError(f"the token file {path!r} must hold one line of 1 to {TOKEN_CHARS_MAX} characters")
    return token


def chosen_token(token: str | None) -> str:
    """A `token=` argument as people paste it. With None, `KV_TOKEN`."""
    if not isinstance(token, str | None):
        raise Mismatch(f"a token is a str, not a {type(token).__name__}")
    return read_token() if token is None else clean_token(token)


def clean_token(text: str) -> str:
    """Strip the byte order mark and whitespace of a token from a file, and the quotes that Docker leaves."""
    token = text.lstrip("\ufeff").strip()
    while len(token) > 1 and token[0] == token[-1] and token[0] in "\"'":
        token = token[1:-1].strip()
    return token


def users_token() -> str:
    """A secret that all processes of this user on this machine can read, and nobody else."""
    try:
        path = private_folder() / "token"
        if not path.exists():
            with tempfile.NamedTemporaryFile("w", dir=path.parent) as draft:
                draft.write(secrets.token_hex())
                draft.flush()
                # If two processes start together, the first link wins, and neither sees a partial file.
                with contextlib.suppress(FileExistsError):
                    os.link(draft.name, path)
    except OSError as error:
        raise AuthError(f"cannot store a token for this user: {error}. Set KV_TOKEN, or TMPDIR.") from None
    return read_token(str(path))


class CurveKeys(NamedTuple):
    server_public: bytes
    client_secret: bytes
    server_secret: bytes | None = None
    """None with the read-only token."""

    @classmethod
    def derive(cls, token: str) -> "CurveKeys":
        """Derive the keys from `token` or, if it is empty, from `users_token`."""
        if found := _READ_ONLY_TOKEN.fullmatch(token):
            return cls(z85.encode(bytes.fromhex(found[1])), z85.encode(bytes.fromhex(found[2])))
        secret = (token or users_token()).encode(errors="surrogateescape")
        material = hashlib.pbkdf2_hmac("sha512", secret, b"kvserver", _STRETCH_ROUNDS)
        server_secret = z85.encode(material[:32])
        return cls(zmq.curve_public(server_secret), z85.encode(material[32:]), server_secret)

    def read_only_token(self) -> str:
        return _READ_ONLY + z85.decode(self.server_public).hex() + z85.decode(self._reader_secret()).hex()

    def serve(self, socket: Socket) -> None:
        if self.server_secret is None:
            raise AuthError("a server needs the job's own token, and this is the read-only one")
        socket.curve_secretkey = self.server_secret
        socket.curve_server = True

    def dial(self, socket: Socket) -> None:
        socket.curve_serverkey = self.server_public
        socket.curve_publickey = zmq.curve_public(self.client_secret)
        socket.curve_secretkey = self.client_secret

    def identify(self, credentials: list[bytes]) -> bytes | None:
        for user, secret in ((b"member", self.client_secret), (READER, self._reader_secret())):
            if hmac.compare_digest(credentials[0], z85.decode(zmq.curve_public(secret))):
                return user
        return None

    def _reader_secret(self) -> bytes:
        if self.server_secret is None:
            return self.client_secret
        secret: bytes = z85.encode(hmac.digest(self.client_secret, READER, "sha256"))
        return secret


def read_only_token(token: str | None = None) -> str:
    """The token with which a client can only read the store of `token`, which is by default `KV_TOKEN`."""
    return CurveKeys.derive(chosen_token(token)).read_only_token()


class Tickets:
    """Checks the tickets of a server's data connections. A ticket is sent unencrypted, so it works once."""

    def __init__(self) -> None:
        self.secret = os.urandom(32)
        self._job: int | None = None
        self._has_served = False
        self._attempts: dict[int, int] = {}
        """The last attempt of each client that may connect, and of each worker that has."""

    def set_job(self, job: int | None) -> None:
        self._job = job
        self._attempts = {sender: last for sender, last in self._attempts.items() if sender >= FIRST_SHARD}
        self._has_served = True

    def set_clients(self, numbers: Iterable[int]) -> None:
        members = {sender: last for sender, last in self._attempts.items() if sender < FIRST_CLIENT}
        self._attempts = members | {number: self._attempts.get(number, 0) for number in numbers}

    def secret_for(self, connection: Connection) -> bytes | None:
        """None unless the sender belongs to the running job, or is a known client."""
        sender, job, _ = connection
        if sender < FIRST_SHARD:
            expected = job == self._job
        else:  # Clients and other shards stay connected from one job to the next.
            expected = not job and (sender in self._attempts if sender >= FIRST_CLIENT else self._has_served)
        return sender_secret(self.secret, sender, job) if expected else None

    def genuine(self, name: bytes, password: bytes) -> Connection | None:
        if (connection := Connection.named(name)) and (secret := self.secret_for(connection)):
            return connection if hmac.compare_digest(password, connection.ticket(secret)) else None
        return None

    def identify(self, credentials: list[bytes]) -> bytes | None:
        connection = self.genuine(*credentials)
        if connection is None or connection.attempt <= self._attempts.get(connection.sender, 0):
            return None
        self._attempts[connection.sender] = connection.attempt
        return connection.name
