"""The job's token, and the credentials that come from it.

Control connections use CURVE with both key pairs derived from the token, so each end proves that it has the
token and neither sends it. Data connections present a ticket that came over the control connection, and
are encrypted with a secret that came the same way.
"""

import contextlib
import hashlib
import hmac
import os
import secrets
import tempfile
from typing import NamedTuple

import zmq
from zmq.utils import z85

from kvserver.environment import private_folder
from kvserver.errors import AuthError
from kvserver.limits import TOKEN_CHARS_MAX
from kvserver.transport.event_loop import Socket
from kvserver.wire.tickets import ticket

# Slows down guessing a weak token from a recorded handshake. It costs about 20 ms at each start.
_STRETCH_ROUNDS = 50_000


def read_token(path: str | None = None) -> str:
    """The token in the file at `path` or, without a path, in `KV_TOKEN`. Empty if that is not set."""
    if path is None:
        return clean_token(os.environ.get("KV_TOKEN", ""))
    try:
        with open(path, encoding="utf-8-sig") as file:
            data = file.read(TOKEN_CHARS_MAX + 1)
        token = data.strip()
    except OSError as error:
        raise AuthError(f"cannot read the token file {path!r}: {error.strerror}") from None
    except UnicodeError:
        raise AuthError(f"the token file {path!r} is not UTF-8 text. Save it as UTF-8.") from None
    if len(data) > TOKEN_CHARS_MAX or len(token.splitlines()) != 1 or "\0" in token:
        raise AuthError(f"the token file {path!r} must hold one line of 1 to {TOKEN_CHARS_MAX} characters")
    return token


def clean_token(text: str) -> str:
    """Strip the byte order mark and the whitespace that a token copied from a file may have."""
    return text.lstrip("\ufeff").strip()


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
    server_secret: bytes
    client_secret: bytes

    @classmethod
    def derive(cls, token: str) -> "CurveKeys":
        """Derive both keys from `token` or, if it is empty, from `users_token`."""
        secret = (token or users_token()).encode(errors="surrogateescape")
        material = hashlib.pbkdf2_hmac("sha512", secret, b"kvserver", _STRETCH_ROUNDS)
        return cls(z85.encode(material[:32]), z85.encode(material[32:]))

    def serve(self, socket: Socket) -> None:
        socket.curve_secretkey = self.server_secret
        socket.curve_server = True

    def dial(self, socket: Socket) -> None:
        socket.curve_serverkey = zmq.curve_public(self.server_secret)
        socket.curve_publickey = zmq.curve_public(self.client_secret)
        socket.curve_secretkey = self.client_secret

    def admits(self, credentials: list[bytes]) -> bool:
        return hmac.compare_digest(credentials[0], z85.decode(zmq.curve_public(self.client_secret)))


class Tickets:
    """Checks the tickets of a server's data connections. A ticket is sent unencrypted, so it works once."""

    def __init__(self) -> None:
        self.secret = os.urandom(32)
        self._used: set[int] = set()

    def genuine(self, name: bytes, password: bytes) -> bool:
        return name.isdigit() and hmac.compare_digest(password, ticket(self.secret, int(name)))

    def admits(self, credentials: list[bytes]) -> bool:
        if not self.genuine(*credentials) or int(credentials[0]) in self._used:
            return False
        self._used.add(int(credentials[0]))
        return True
