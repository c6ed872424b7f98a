"""The clients that are connected. Whatever becomes of one, only that client is affected."""

from kvserver.core.control.log import RecordLog
from kvserver.core.control.members import Peer, PresentMembers, WorkerMember
from kvserver.core.control.outbox import Outbox
from kvserver.core.control.store.bulk_reads import BulkReads
from kvserver.core.control.store.requests import StoreRequests
from kvserver.errors import KVStoreError, ServerLost
from kvserver.limits import CLIENTS_MAX, FIRST_CLIENT
from kvserver.wire.control import AskMissing, Control, Fail, JoinWorker, Leave, Left, Missing, Role, Stop
from kvserver.wire.keys import GiveBack, KeyRequest


class ClientRegistry(dict[int, WorkerMember]):
    """By number."""

    def __init__(
        self,
        members: PresentMembers,
        log: RecordLog,
        outbox: Outbox,
        requests: StoreRequests,
        to_shards: list[Control],
    ) -> None:
        super().__init__()
        self.bulk = BulkReads(requests, outbox.send)
        self._members = members
        self._log = log
        self._outbox = outbox
        self._requests = requests
        self._to_shards = to_shards

    @property
    def user_count(self) -> int:
        return sum(client.hello.role is not Role.SNAPSHOTS for client in self.values())

    def admit(self, peer: Peer, hello: JoinWorker) -> None:
        if len(self) >= CLIENTS_MAX and hello.role is not Role.SNAPSHOTS:
            raise KVStoreError(f"the store is full: it takes {CLIENTS_MAX:,} clients at a time")
        client = self._members.add(peer, hello)
        client.number = FIRST_CLIENT - 1 + self._log.next_number("clients")
        self[client.number] = client

    def receive(self, client: WorkerMember, message: Control) -> None:
        if isinstance(message, Fail | Leave):
            self.remove(client, message if isinstance(message, Fail) else Stop())
        elif isinstance(message, AskMissing):
            self._outbox.send(client.peer, Missing(message.id, ()))
        elif client.job is None or self.bulk.takes(client, message):
            pass
        elif isinstance(message, KeyRequest | GiveBack):
            self._requests.serve(client.peer, client.number or 0, client.hello.role, message)

    def remove(self, client: WorkerMember, last_message: Control) -> None:
        del self[number := client.number or 0]
        self._members.remove(client)
        self._outbox.send(client.peer, last_message)
        self._requests.models.forget(client.peer)
        self.bulk.forget(client.peer)
        if client.job is not None:
            self._to_shards.append(Left(number))

    def drop(self, client: WorkerMember, how: str) -> None:
        text = f"this client ({client.hello.label}) was dropped, since it {how}. Connect again."
        self.remove(client, Fail.of(ServerLost(text)))
