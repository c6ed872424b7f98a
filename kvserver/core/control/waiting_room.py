"""The processes that have asked to join, and can be neither admitted nor refused yet.

They have no data connection by which to tell a reset from a death. So one that loses its connection stays
here for its heartbeat timeout, and is tried again if it is heard from.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

from kvserver.core.control.members import Peer
from kvserver.core.control.outbox import Outbox
from kvserver.errors import KVStoreError, ServerLost, WorkerLost
from kvserver.limits import CLIENTS_MAX, HEARTBEAT_TIMEOUT_S, SERVERS_MAX, WORKERS_MAX
from kvserver.wire.control import Control, Fail, JoinServer, JoinWorker, Leave, Pending, Ping, Stop

_WAITING_MAX = 2 * WORKERS_MAX + SERVERS_MAX + CLIENTS_MAX

AdmitOrRefuse = Callable[[Peer, JoinWorker | JoinServer, float], str]
"""Takes the seconds that a process has waited. It admits it, raises, or returns what it has to wait for."""


@dataclass
class _Waiter:
    hello: JoinWorker | JoinServer
    waited_s: float = 0.0
    waits_for: str = ""
    disconnected_s: float | None = None


class WaitingRoom(dict[Peer, _Waiter]):
    def __init__(self, outbox: Outbox, admit: AdmitOrRefuse) -> None:
        super().__init__()
        self._outbox = outbox
        self._admit = admit

    @property
    def hellos(self) -> Iterator[JoinWorker | JoinServer]:
        """Of those that are connected."""
        return (waiter.hello for waiter in self.values() if waiter.disconnected_s is None)

    def add(self, peer: Peer, hello: JoinWorker | JoinServer, *, is_connected: bool = True) -> None:
        self[peer] = _Waiter(hello, disconnected_s=None if is_connected else 0.0)
        self._try(peer)
        if len(self) > _WAITING_MAX:
            self._refuse(peer, KVStoreError(f"{_WAITING_MAX:,} processes are already waiting to join"))

    def receive(self, peer: Peer, message: Control) -> None:
        if isinstance(message, Fail | Leave):
            del self[peer]
            self._outbox.send(peer, message if isinstance(message, Fail) else Stop())
        elif self[peer].disconnected_s is not None:
            self[peer].disconnected_s = None
            self._try(peer)

    def disconnected(self, peer: Peer) -> None:
        if waiter := self.get(peer):
            waiter.disconnected_s = waiter.disconnected_s or 0.0

    def retry(self) -> None:
        for peer in list(self):
            self._try(peer)

    def tick(self, elapsed_s: float) -> None:
        for peer, waiter in list(self.items()):
            hello = waiter.hello
            waiter.waited_s += elapsed_s
            self._outbox.send(peer, Ping())
            if waiter.disconnected_s is not None:
                waiter.disconnected_s += elapsed_s
                is_worker = isinstance(hello, JoinWorker)
                if waiter.disconnected_s > getattr(hello, "heartbeat_timeout_s", HEARTBEAT_TIMEOUT_S):
                    text = f"this process ({hello.label}) lost its connection while it was waiting to join"
                    self._refuse(peer, (WorkerLost if is_worker else ServerLost)(text))
        self.retry()

    def _try(self, peer: Peer) -> None:
        if (waiter := self[peer]).disconnected_s is not None:
            return
        try:
            waits_for = self._admit(peer, waiter.hello, waiter.waited_s)
        except KVStoreError as error:
            self._refuse(peer, error)
            return
        if not waits_for:
            del self[peer]
        elif waits_for != waiter.waits_for and isinstance(waiter.hello, JoinWorker):
            waiter.waits_for = waits_for
            self._outbox.send(peer, Pending(waits_for))

    def _refuse(self, peer: Peer, error: KVStoreError) -> None:
        del self[peer]
        self._outbox.send(peer, Fail.of(error))
