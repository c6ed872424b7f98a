"""The clients that are connected. Whatever becomes of one, only that client is affected."""

from collections.abc import Callable
from dataclasses import dataclass

from kvserver.core.control.membership import Peer
from kvserver.errors import KVStoreError, ServerLost
from kvserver.limits import CLIENTS_MAX
from kvserver.wire.control import AdmitClient, Control, Fail, JoinWorker, Left, Pending, Ping, Role


@dataclass
class Client:
    peer: Peer
    hello: JoinWorker
    number: int
    unconfirmed: set[Peer] | None = None
    """The shards that have yet to admit it. None until they are asked."""
    silent_s: float = 0.0


class Clients:
    def __init__(
        self,
        send: Callable[[Peer, Control], None],
        tell_servers: Callable[[Control], set[Peer]],
        on_start: Callable[[Client], None],
        on_removal: Callable[[Client], None],
    ) -> None:
        """`tell_servers` returns the shards that it told."""
        self.present: dict[Peer, Client] = {}
        self._by_number: dict[int, Client] = {}
        self._send = send
        self._tell_servers = tell_servers
        self._on_removal = on_removal
        self._on_start = on_start
        self._roles: tuple[Role, ...] = ()

    def add(self, peer: Peer, hello: JoinWorker, number: int, waiting_for: str) -> None:
        if len(self.present) >= CLIENTS_MAX:
            raise KVStoreError(f"the store is full: it takes {CLIENTS_MAX:,} clients at a time")
        client = Client(peer, hello, number)
        self.present[peer] = self._by_number[client.number] = client
        if hello.role in self._roles:
            self._announce(client)
        elif waiting_for:
            self._send(peer, Pending(waiting_for))

    def let_in(self, *roles: Role) -> None:
        """Serve the clients with these roles from now on, and those that have been waiting."""
        self._roles = roles
        for client in self.present.values():
            if client.unconfirmed is None and client.hello.role in roles:
                self._announce(client)

    def take_waiting(self) -> dict[Peer, JoinWorker]:
        """Forget the clients of a job that has not started, and return them."""
        waiting, self.present, self._by_number = self.present, {}, {}
        return {peer: client.hello for peer, client in waiting.items()}

    def started(self) -> list[Client]:
        return [client for client in self.present.values() if client.unconfirmed == set()]

    def admissions(self) -> list[AdmitClient]:
        """For a late shard."""
        known = [client for client in self.present.values() if client.unconfirmed is not None]
        return [AdmitClient(client.number, client.hello.role) for client in known]

    def confirm(self, shard: Peer, number: int | None = None) -> None:
        """A shard has admitted this client or, if it is gone, need admit none."""
        for client in list(self.present.values()) if number is None else [self._by_number.get(number)]:
            if client and client.unconfirmed and shard in client.unconfirmed:
                client.unconfirmed.remove(shard)
                if not client.unconfirmed:
                    self._on_start(client)

    def remove(self, client: Client, last_words: Control) -> None:
        del self.present[client.peer], self._by_number[client.number]
        self._send(client.peer, last_words)
        if client.unconfirmed is not None:
            self._tell_servers(Left(client.number))
        self._on_removal(client)

    def drop(self, number: int, how: str) -> None:
        if client := self._by_number.get(number):
            error = ServerLost(
                f"this client ({client.hello.label}) was dropped, since it {how}. Connect again."
            )
            self.remove(client, Fail.of(error))

    def tick(self, elapsed_s: float) -> None:
        for client in list(self.present.values()):
            if client.silent_s > (patience_s := client.hello.heartbeat_timeout_s):
                self.drop(client.number, f"was silent for {patience_s:g} s")
            else:
                client.silent_s += elapsed_s
                self._send(client.peer, Ping())

    def _announce(self, client: Client) -> None:
        client.unconfirmed = self._tell_servers(AdmitClient(client.number, client.hello.role))
