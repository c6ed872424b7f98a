"""Has each publish and delete written to the disk before it takes effect, one at a time."""

from collections import deque
from collections.abc import Callable

from kvserver.core.control.members import AnyMember, Peer
from kvserver.core.control.store.store import Store
from kvserver.errors import CheckpointError, KVStoreError
from kvserver.limits import CALLS_MAX
from kvserver.wire.control import Control, Fail, Refused
from kvserver.wire.keys import Commit, Declare, Delete, Done
from kvserver.wire.persistence import ChangeWritten, DeleteDue, PublishDue


class WriteAhead:
    def __init__(self, store: Store, deliver: Callable[[Peer, Control], None]) -> None:
        self.writer: tuple[Peer, int] | None = None
        """The writer, and the id of its request, while it waits for a change."""
        self._store = store
        self._deliver = deliver
        self._queue: deque[tuple[AnyMember, Commit | Delete]] = deque()
        self._writing: PublishDue | DeleteDue | None = None
        self._is_sent = False
        self._declarations: list[tuple[Peer, Declare]] = []

    @property
    def is_busy(self) -> bool:
        return bool(self._queue)

    @property
    def is_deleting_keys(self) -> bool:
        return isinstance(self._writing, DeleteDue) and bool(self._writing.keys)

    def add(self, member: AnyMember, request: Commit | Delete) -> None:
        if len(self._queue) >= CALLS_MAX:
            self._refuse(member, request, KVStoreError(f"{CALLS_MAX:,} changes are waiting for the disk"))
        elif self._plan(member, request) is None:
            self._serve(member, request)
        else:
            self._queue.append((member, request))

    def postpones(self, member: AnyMember, request: Declare) -> bool:
        """A worker may not begin to use a name while that is being deleted or published."""
        if (change := self._writing) is None or change.scope != request.scope:
            return False
        names = {change.layout.spec.name} if isinstance(change, PublishDue) else set(change.keys)
        if is_affected := any(spec.name in names for spec in request.specs):
            self._declarations.append((member.peer, request))
        return is_affected

    def advance(self, may_delete_keys: bool) -> None:
        while self._queue and self.writer and not self._is_sent:
            member, request = self._queue[0]
            if self._writing is None and isinstance(request, Delete) and not member.present:
                self._queue.popleft()  # Nobody waits for it, and the next job may be using its keys.
            elif (change := self._writing or self._plan(member, request)) is None:
                self._serve(*self._queue.popleft())
            elif isinstance(change, DeleteDue) and change.keys and not may_delete_keys:
                return
            else:
                (peer, id), self.writer = self.writer, None
                self._writing, self._is_sent = change, True
                self._store.outbox.send(peer, change._replace(id=id))

    def note_written(self, writer: Peer, report: ChangeWritten) -> None:
        if self._writing is None:
            return
        (member, request), change = self._queue.popleft(), self._writing
        # A publisher that has gone meanwhile has taken its draft with it.
        takes_effect = not report.problem and (
            isinstance(request, Delete) or self._plan(member, request) == change
        )
        if report.problem:
            what = "deleted" if isinstance(request, Delete) else "published"
            self._refuse(
                member, request, CheckpointError(f"nothing was {what}, since the store {report.problem}")
            )
        else:
            self._serve(
                member,
                self._store.requests.without_deleted(request) if isinstance(request, Delete) else request,
            )
        discarded = Refused(report.id, KVStoreError.__name__, "the change has not taken effect")
        self._store.outbox.send(writer, Done(report.id) if takes_effect else discarded)
        self._end_writing()

    def note_writer_lost(self) -> None:
        """The next writer is sent the same change again, which may be on the disk already."""
        self.writer, self._is_sent = None, False

    def clear(self) -> None:
        """Drop the waiting changes, whose senders are told of a failure."""
        self.writer = None
        self._queue.clear()
        self._declarations.clear()
        self._end_writing()

    def _end_writing(self) -> None:
        self._writing, self._is_sent = None, False
        declarations, self._declarations = self._declarations, []
        for peer, declaration in declarations:
            self._deliver(peer, declaration)

    def _plan(self, member: AnyMember, request: Commit | Delete) -> PublishDue | DeleteDue | None:
        return self._store.requests.change_for(member.peer, member.hello.role, request)

    def _serve(self, member: AnyMember, request: Commit | Delete) -> None:
        self._store.requests.serve(member.peer, member.number or 0, member.hello.role, request)

    def _refuse(self, member: AnyMember, request: Commit | Delete, error: KVStoreError) -> None:
        self._store.outbox.tell([member], Refused(request.id, *Fail.of(error)))
