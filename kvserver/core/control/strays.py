"""Workers that lost their connections while they waited for their job to start.

They have no data connection by which to tell a reset from a death. So their places are free at once, and they
join again if they are heard from within their `heartbeat_timeout`.
"""

from collections.abc import Callable
from typing import NamedTuple

from kvserver.core.control.membership import Peer
from kvserver.errors import KVStoreError
from kvserver.limits import WORKERS_MAX
from kvserver.wire.control import Control, Fail, JoinWorker, Leave, Ping


class _Stray(NamedTuple):
    hello: JoinWorker
    error: KVStoreError
    due_s: float


class Strays:
    def __init__(self, send: Callable[[Peer, Control], None]) -> None:
        self._send = send
        self._strays: dict[Peer, _Stray] = {}

    def add(self, peer: Peer, hello: JoinWorker, error: KVStoreError, now_s: float) -> None:
        """It gets `error` if it comes back too late."""
        self._strays[peer] = _Stray(hello, error, now_s + hello.heartbeat_timeout_s)
        if len(self._strays) > WORKERS_MAX:
            self.give_up(next(iter(self._strays)))

    def take_back(self, peer: Peer, message: Control) -> JoinWorker | None:
        """The hello of a stray that has sent `message`, unless it no longer wants to join."""
        if isinstance(message, Fail | Leave):
            self.give_up(peer)
        return stray.hello if (stray := self._strays.pop(peer, None)) else None

    def give_up(self, peer: Peer) -> None:
        if stray := self._strays.pop(peer, None):
            self._send(peer, Fail.of(stray.error))

    def tick(self, now_s: float) -> None:
        for peer, stray in list(self._strays.items()):
            if now_s < stray.due_s:
                self._send(peer, Ping())
            else:
                self.give_up(peer)
