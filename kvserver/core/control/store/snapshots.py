"""Tells the process that writes a persistent store's snapshots when to write the next."""

from kvserver.core.control.members import WorkerMember
from kvserver.core.control.store.store import Store
from kvserver.errors import ServerLost
from kvserver.wire.control import AwaitSnapshot, Control, Fail, Leave, SnapshotDue


class SnapshotSchedule:
    def __init__(self, store: Store, every_s: float) -> None:
        self._store = store
        self._every_s = every_s
        self._waited_s = 0.0
        self._writer: WorkerMember | None = None
        self._request: AwaitSnapshot | None = None
        self._has_begun_last = self.has_written_last = False

    def receive(self, writer: WorkerMember, message: Control) -> None:
        store = self._store
        if isinstance(message, Fail):
            raise message.error()
        if isinstance(message, AwaitSnapshot) and store.record is not None:
            if not store.record.is_loaded:
                store.log.append(store.record._replace(is_loaded=True))
                store.requests.has_changes = False
            store.requests.has_changes |= message.last_failed
            self._writer, self._request = writer, message
        self.has_written_last |= isinstance(message, Leave) and self._has_begun_last
        store.clients.receive(writer, message)

    def tick(self, elapsed_s: float) -> None:
        self._waited_s += elapsed_s

    def advance(self, *, has_job: bool, is_closing: bool) -> None:
        """A store that is closing writes a last snapshot, once its job has ended."""
        requests = self._store.requests
        requests.has_changes |= has_job
        if self._writer and not (self._writer.present or self.has_written_last):
            raise ServerLost(f"the process that writes the snapshots ({self._writer.hello.label}) was lost")
        is_last = is_closing and not has_job
        if self._writer and self._request and (is_last or (requests.has_changes and self._is_due)):
            self._store.outbox.send(self._writer.peer, SnapshotDue(self._request.id, is_last))
            self._request, self._waited_s, self._has_begun_last = None, 0.0, is_last
            requests.has_changes = False

    @property
    def _is_due(self) -> bool:
        return self._waited_s >= self._every_s
