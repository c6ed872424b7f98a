"""Serves a shard's clients. They take part in no round, and their replies give way to training's.

A pull is answered with a copy, taken at a moment when all of its range has closed the same round. The reply
names that round, and the client asks again if the pieces of its key name different ones.
"""

from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass, field

from kvserver.core.link.flow_control import Link
from kvserver.core.link.throttle import Throttle
from kvserver.core.link.window import Window
from kvserver.core.shard.readers import (
    Outcome,
    PayloadReader,
    Reader,
    ValueReader,
    reader_class,
    reject_freed,
)
from kvserver.core.shard.replicas.roles import Roles
from kvserver.core.shard.segments import Segments, is_small
from kvserver.errors import ProtocolError
from kvserver.limits import CALLS_MAX, CLIENT_COPY_BYTES
from kvserver.wire import data
from kvserver.wire.codecs import Coding
from kvserver.wire.control import AskMissing, Fail, Missing, Role
from kvserver.wire.data import INIT_ROUND, NO_VALUE, Batch, Entry, Op, Want
from kvserver.wire.pages import ScanRequest, ScanStep

_ROUNDS_OF_A_JOB = 2**32
# A client's later pulls wait behind this many, so that no number of them slows the workers' replies.
_BLOCKED_MAX = 32


@dataclass
class _ClientState:
    role: Role
    link: Link = field(default_factory=lambda: Link(Window()))
    readers: dict[int, Reader] = field(default_factory=dict)
    waiting: deque[data.Pull] = field(default_factory=deque)
    answered_ids_bytes: int = 0
    copied_bytes: int = 0
    """It counts as `link.sent_bytes` does, and is ahead of it by the copies that are queued."""


class ClientService(dict[int, _ClientState]):
    """By number."""

    def __init__(self, segments: Segments, roles: Roles) -> None:
        super().__init__()
        self._roles = roles
        self._throttle = Throttle()
        self._segments = segments

    @property
    def are_held_back(self) -> bool:
        """While they are, `drain` must be called again soon."""
        return bool(self) and self._throttle.holds_back

    def links(self) -> dict[int, Link]:
        return {number: client.link for number, client in self.items()}

    def add(self, number: int, role: Role) -> None:
        self[number] = _ClientState(role)

    def remove(self, number: int) -> None:
        if client := self.pop(number, None):
            self._segments.close_scans(number.__eq__)
            client.readers.clear()
            client.link.discard()

    def receive(self, number: int, batch: Batch, now_s: float) -> None:
        if (client := self.get(number)) is None:
            return
        link = client.link
        link.receive(batch, now_s)
        for entry in link.entries(batch):
            self._take(number, client, entry)
        if client.role is Role.READER and link.received_bytes - client.answered_ids_bytes > CLIENT_COPY_BYTES:
            raise ProtocolError(f"over {CLIENT_COPY_BYTES:,} bytes of row ids are waiting for an answer")

    def drain(self, workers: Iterable[Link], now_s: float) -> list[tuple[int, Batch]]:
        """Call it after the workers' pushes have been added, and before those workers can send more."""
        for number, client in self.items():
            blocked: list[data.Pull] = []
            while client.waiting and len(blocked) < _BLOCKED_MAX:
                if self._answer(number, client, pull := client.waiting.popleft()):
                    client.answered_ids_bytes += len(pull.data or b"")
                else:
                    blocked.append(pull)
            client.waiting.extendleft(reversed(blocked))
        return self._throttle.drain(self.links(), workers, now_s)

    def _take(self, number: int, client: _ClientState, entry: Entry) -> None:
        segments = self._segments
        match entry:
            case data.Pull() if (
                entry.id in client.readers or len(client.waiting) + len(client.readers) > CALLS_MAX
            ):
                raise ProtocolError(f"a second pull with id {entry.id}, or too many")
            case data.Pull(want=Want.SCAN) if client.role is not Role.SNAPSHOTS:
                raise ProtocolError("a client may not scan a key")
            case data.Pull() if not self._roles.leads(entry.segment):
                client.answered_ids_bytes += len(entry.data or b"")
            case data.Pull(round=data.LAST_CLOSED):
                client.waiting.append(entry)
            case data.Pull() if segments.is_freed(entry.segment):
                reject_freed(client.link, entry)
            case data.Pull(want=Want.NOTICE) if not self._roles.accepts(number, entry.segment):
                pass  # Its write has been ignored.
            case data.Pull() if entry.want is Want.NOTICE or segments[entry.segment].rounds is None:
                segments[entry.segment].read(self._reader(number, client, entry))
            case data.Open() if client.role is not Role.READER:
                self._roles.open(number, entry)
            case data.Push() if client.role is not Role.READER:
                if not segments.is_freed(entry.segment) and self._roles.accepts(number, entry.segment):
                    self._write(client, entry)
            case AskMissing(id):
                client.link.notify(Missing(id, ()))
            case data.Promote():
                pass
            case _:
                raise ProtocolError(f"a {client.role.name.lower()} may not send this {type(entry).__name__}")

    def _write(self, client: _ClientState, push: data.Push) -> None:
        segment = self._segments[push.segment]
        if segment.rounds and not (push.op is Op.LOAD and client.role is Role.SNAPSHOTS):
            raise ProtocolError("a client may not push to a key")
        segment.write(0, push, owned=True)

    def _answer(self, number: int, client: _ClientState, pull: data.Pull) -> bool:
        """Return False if the pull has to wait."""
        if not self._roles.leads(pull.segment):
            return True
        client.copied_bytes = max(client.copied_bytes, client.link.sent_bytes)
        if client.copied_bytes - client.link.sent_bytes >= CLIENT_COPY_BYTES:
            return False
        try:
            if (round := self._closed_round(pull)) == NO_VALUE:
                client.link.notify(
                    data.Result(pull.id, pull.lo, pull.hi, NO_VALUE, 0.0, False, Coding.RAW, None)
                )
            elif round is not None:
                self._send(number, client, pull, round)
        except (ProtocolError, MemoryError) as error:
            client.readers.pop(pull.id, None)
            client.link.notify(data.Rejected(pull.id, pull.lo, pull.hi, *Fail.of(error)))
            return True
        return round is not None

    def _closed_round(self, pull: data.Pull) -> int | None:
        """The round to answer with, counted over all jobs. None if there is none yet."""
        if self._segments.is_freed(pull.segment):
            return NO_VALUE
        closed = {NO_VALUE}
        if (segment := self._segments.get(pull.segment)) and (rounds := segment.rounds):
            closed = {round for _, _, round in rounds.closed_rounds(pull.lo, pull.hi)}
            # An open scan has its view, and the small keys of a page need not be at the same round.
            if pull.want is Want.SCAN and closed != {NO_VALUE}:
                is_open = ScanRequest.unpack(pull.data or b"").step is not ScanStep.OPEN
                if is_open or is_small(segment.contents.spec.key):
                    return INIT_ROUND
            if rounds.is_closing(pull.lo, pull.hi):
                return None
        round = closed.pop()
        round += self._segments.job.job * _ROUNDS_OF_A_JOB * (round != NO_VALUE)
        return None if closed or round + 1 < pull.clock else round

    def _send(self, number: int, client: _ClientState, pull: data.Pull, round: int) -> None:
        reader, segment = self._reader(number, client, pull), self._segments[pull.segment]
        if isinstance(reader, PayloadReader) and pull.want is Want.SCAN and segment.rounds:
            closed = segment.rounds.closed_rounds(pull.lo, pull.hi)
            reader.ranges = [(lo, hi) for lo, hi, last in closed if last != NO_VALUE]
        reader.offer(pull.lo, pull.hi, Outcome(round, 0.0, True), stable=False)
        if isinstance(reader, PayloadReader):
            client.copied_bytes += reader.size_bytes
        elif isinstance(reader, ValueReader):
            contents = segment.contents
            whole = [(pull.lo, pull.hi, None)]
            coded = contents.forms(pull.lo, pull.hi) if pull.want is Want.VALUES else whole
            client.copied_bytes += sum(
                len(form.part(lo, hi)) if form else (hi - lo) * contents.stored.itemsize
                for lo, hi, form in coded
            )

    def _reader(self, number: int, client: _ClientState, pull: data.Pull) -> Reader:
        contents = self._segments[pull.segment].contents
        return reader_class(pull.want)(number, pull, contents, client.link, client.readers)
