"""One end of a worker's connection to a server: a priority queue, released against a window.

Both ends use it. Credit returns when a batch has been received, not when its round closes: that would
deadlock workers that push in different orders.
"""

import heapq
import itertools
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from kvserver.core.window import Window
from kvserver.errors import ProtocolError
from kvserver.limits import CHUNK_VALUES
from kvserver.wire.control import Report
from kvserver.wire.data import Batch, Carrier, Entry, Part
from kvserver.wire.dtypes import Buffer

# What an entry counts for besides its payload, so that a batch of tiny ones is bounded too.
_ENTRY_BYTES = 64
_NOTICES_PER_BATCH_MAX = 4096


class Stream(ABC):
    """Something to send, which is cut into slices only when the link has room for them."""

    __slots__ = ("id", "priority")

    def __init__(self, id: int, priority: float) -> None:
        self.id = id
        """Breaks ties between equal priorities."""
        self.priority = priority

    @abstractmethod
    def pending(self) -> bool:
        """Whether there is anything to take."""

    @abstractmethod
    def take(self, room_bytes: int, entries: list[Entry]) -> int:
        """Append the next slice, of about `room_bytes` at most, and return the size of its payload."""


def cut(lo: int, hi: int, room_bytes: int, itemsize: int) -> int:
    """Where a slice of `lo:hi` ends: after as many whole chunks as fit, and at least one."""
    return min(hi, lo + max(1, room_bytes // (itemsize * CHUNK_VALUES)) * CHUNK_VALUES)


class Parcel:
    """Cuts a payload that is only of use whole into `Part` entries. The receiving link puts it together."""

    def __init__(self, id: int, payload: Buffer) -> None:
        self._id = id
        self._rest = memoryview(payload)

    def take(self, room_bytes: int, entries: list[Entry]) -> tuple[int, Buffer | None]:
        """Append a part, or else return the end, for the entry that owns the payload. The size is first."""
        room_bytes = max(room_bytes, CHUNK_VALUES)
        data, self._rest = self._rest[:room_bytes], self._rest[room_bytes:]
        if self._rest:
            entries.append(Part(self._id, data))
        return len(data), None if self._rest else data


class _Flight(NamedTuple):
    size_bytes: int
    sent_s: float
    was_idle: bool
    emptied: list[Stream]


class Link:
    def __init__(self) -> None:
        self.window = Window()
        self.inflight_bytes = 0
        self.sent_bytes = 0
        self.received_bytes = 0
        self._queue: list[tuple[float, int, int, Stream]] = []
        self._serial = itertools.count()
        self._notices: list[Entry] = []
        self._flights: deque[_Flight] = deque()
        self._acknowledged_by_peer = 0
        self._received = 0
        self._acknowledged = 0
        self._parts: dict[int, bytearray] = {}

    @property
    def idle(self) -> bool:
        return not (self._flights or self._queue or self._notices)

    @property
    def activity(self) -> int:
        return self._received + self._acknowledged_by_peer

    def notify(self, entry: Entry) -> None:
        """Send an entry without a payload ahead of the queue, whatever the window."""
        self._notices.append(entry)

    def enqueue(self, stream: Stream) -> None:
        """Call it again when the priority has risen: the old place is skipped once the stream is empty."""
        heapq.heappush(self._queue, (-stream.priority, stream.id, next(self._serial), stream))

    def receive(self, batch: Batch, now_s: float) -> list[Stream]:
        """Book a batch from the peer. Return the streams whose last slice it acknowledges."""
        landed = batch.acknowledged - self._acknowledged_by_peer
        if not 0 <= landed <= len(self._flights):
            raise ProtocolError(f"{landed} batches acknowledged, with {len(self._flights)} under way")
        self._acknowledged_by_peer = batch.acknowledged
        if batch.entries:
            self._received += 1
        delivered: list[Stream] = []
        for _ in range(landed):
            flight = self._flights.popleft()
            self.inflight_bytes -= flight.size_bytes
            self.window.acknowledged(flight.sent_s, now_s, flight.was_idle)
            delivered += flight.emptied
        return delivered

    def entries(self, batch: Batch) -> Iterator[Entry]:
        """The entries of a batch from the peer, with payloads that came in parts made whole."""
        for entry in batch.entries:
            if isinstance(entry, Carrier) and entry.data is not None:
                self.received_bytes += len(entry.data)
                if type(entry) is Part or entry.id in self._parts:
                    self._parts.setdefault(entry.id, bytearray()).extend(entry.data)
                    if type(entry) is Part:
                        continue
                    entry = entry._replace(data=memoryview(self._parts.pop(entry.id)))
            yield entry

    def drain(self, now_s: float) -> list[Batch]:
        """The batches to send now. They acknowledge all that was received, so deal with that first."""
        batches = []
        while self._notices or self._may_send():
            batches.append(self._next_batch(now_s))
        if not batches and self._acknowledged != self._received:
            batches.append(Batch(self._received, []))
        self._acknowledged = self._received
        return batches

    def _may_send(self) -> bool:
        while self._queue and not self._queue[0][-1].pending():
            heapq.heappop(self._queue)
        if self._queue and self.inflight_bytes >= self.window.size_bytes:
            self.window.filled()
            return False
        return bool(self._queue)

    def _next_batch(self, now_s: float) -> Batch:
        entries = self._notices[:_NOTICES_PER_BATCH_MAX]
        del self._notices[:_NOTICES_PER_BATCH_MAX]
        emptied = []
        size_bytes = len(entries) * _ENTRY_BYTES
        # Slices may rely on notices posted before them, so they wait until all of those are out.
        while not self._notices and self._may_send():
            stream = self._queue[0][-1]
            payload_bytes = stream.take(self.window.message_bytes - size_bytes, entries)
            self.sent_bytes += payload_bytes
            size_bytes += payload_bytes + _ENTRY_BYTES
            if stream.pending():
                break
            emptied.append(stream)
            if size_bytes >= self.window.message_bytes:
                break
        self._flights.append(_Flight(size_bytes, now_s, not self._flights, emptied))
        self.inflight_bytes += size_bytes
        return Batch(self._received, entries)


def report(links: Iterable[Link], blocked: bool, calls: int = 0, waiting: str = "") -> Report:
    """Answer a probe for the owner of `links`. `blocked`: it would do nothing of its own accord."""
    links = list(links)
    return Report(
        still=blocked and all(link.idle for link in links),
        activity=calls + sum(link.activity for link in links),
        waiting=waiting,
        sent_bytes=sum(link.sent_bytes for link in links),
        received_bytes=sum(link.received_bytes for link in links),
    )
