"""One end of a worker's connection to a server: a priority queue that sends as its window allows.

Both ends use it. A batch frees its part of the window when it has been received. Waiting until its round
closes would deadlock workers that push in different orders.

A worker's links to other hosts share one window, and send in one common order. With a window each they would
drift apart, since TCP does not share a link evenly, and a round closes only as fast as its slowest flow. A
server has a window for each worker, so that a slow worker does not delay the others.
"""

import heapq
import itertools
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import NamedTuple

from kvserver.core.window import Delay, Window
from kvserver.errors import ProtocolError
from kvserver.limits import CHUNK_VALUES, MIB
from kvserver.wire.codecs import CODECS, Coding
from kvserver.wire.control import Report
from kvserver.wire.data import Batch, Change, Entry, Part, Pull, Push, Result
from kvserver.wire.dtypes import Buffer

# The overhead counted for each entry, so that a batch of tiny entries is bounded too.
_ENTRY_BYTES = 64
_NOTICES_PER_BATCH_MAX = 4096
# A batch is sent once it is this full, so that it does not end with a tiny slice.
_FULL = 0.75
# A compressed slice decodes to 1 MiB at most, so that a codec's passes over it stay in the cache.
_CODED_CHUNKS_MAX = MIB // (4 * CHUNK_VALUES)
_CARRIERS = (Result, Push, Pull, Part, Change)


class Stream(ABC):
    """Something to send, which is cut into slices only when the link has room for them."""

    __slots__ = ("id", "priority")

    def __init__(self, id: int, priority: float) -> None:
        self.id = id
        """Breaks ties between equal priorities."""
        self.priority = priority

    def turn(self) -> tuple[float, ...]:
        """The sort key among the streams at the front of a sender's links. The smallest is sent first."""
        return -self.priority, self.id

    def emptied(self) -> "Stream | None":
        """The stream whose last slice `take` has just given, if any."""
        return None if self.pending() else self

    @abstractmethod
    def pending(self) -> bool:
        """Whether there is anything to take."""

    @abstractmethod
    def take(self, room_bytes: int, entries: list[Entry]) -> int:
        """Append the next slice, of about `room_bytes` at most, and return the size of its payload."""


def cut(lo: int, hi: int, room_bytes: int, itemsize: int) -> int:
    """Where a slice of `lo:hi` ends: after as many whole chunks as fit, and at least one."""
    return min(hi, lo + max(1, room_bytes // (itemsize * CHUNK_VALUES)) * CHUNK_VALUES)


def cut_coded(lo: int, hi: int, room_bytes: int, coding: Coding) -> int:
    """As `cut`, for values that travel compressed."""
    chunks = room_bytes // CODECS[coding].size_bytes(CHUNK_VALUES)
    return min(hi, lo + min(max(1, chunks), _CODED_CHUNKS_MAX) * CHUNK_VALUES)


class PayloadSplitter:
    """Cuts a payload that is only usable whole into `Part` entries. The receiving link reassembles it."""

    def __init__(self, id: int, payload: Buffer) -> None:
        self._id = id
        self._rest = memoryview(payload)

    def take(self, room_bytes: int, entries: list[Entry]) -> tuple[int, Buffer | None]:
        """Take the next part of the payload. Return its size and, if it is the last part, its data.

        Earlier parts are appended to `entries`. The caller puts the last in the entry that owns the payload.
        """
        room_bytes = max(room_bytes, CHUNK_VALUES)
        data, self._rest = self._rest[:room_bytes], self._rest[room_bytes:]
        if self._rest:
            entries.append(Part(self._id, data))
        return len(data), None if self._rest else data


class _SentBatch(NamedTuple):
    size_bytes: int
    sent_s: float
    was_idle: bool
    emptied: list[Stream]


class Link:
    def __init__(self, window: Window) -> None:
        self.window = window
        self.sent_bytes = 0
        self.received_bytes = 0
        self._queue: list[tuple[float, int, int, Stream]] = []
        self._serial = itertools.count()
        self._notices: list[Entry] = []
        self._sent: deque[_SentBatch] = deque()
        self._acknowledged_by_peer = 0
        self.received = 0
        """How many batches with entries have come."""
        self.held_from: int | None = None
        """The first batch whose payloads are still in use. Neither it nor later ones may be acknowledged."""
        self._acknowledged = 0
        self._arrivals_s: deque[float] = deque()
        """The arrival times of the batches that have not been acknowledged yet."""
        self._arrived_s = 0.0
        self._delay = Delay()
        self._parts: dict[int, bytearray] = {}

    @property
    def idle(self) -> bool:
        return not (self._sent or self._queue or self._notices)

    @property
    def has_leftovers(self) -> bool:
        return bool(self._notices) or self._acknowledged != self._dealt_with

    @property
    def activity(self) -> int:
        return self.received + self._acknowledged_by_peer

    @property
    def _dealt_with(self) -> int:
        return self.received if self.held_from is None else self.held_from - 1

    def notify(self, entry: Entry) -> None:
        """Send an entry without a payload ahead of the queue, whatever the window."""
        self._notices.append(entry)

    def enqueue(self, stream: Stream) -> None:
        """Queue a stream. Call it again if the priority rises: the old entry is skipped once it is empty."""
        heapq.heappush(self._queue, (-stream.priority, stream.id, next(self._serial), stream))

    def discard(self) -> None:
        """Drop all that is queued or under way. Streams refer to their link, so they would outlive it."""
        self.window.inflight_bytes -= sum(sent.size_bytes for sent in self._sent)
        self._queue.clear()
        self._sent.clear()

    def streams(self) -> list[Stream]:
        """Those that may have something left to send, or to be acknowledged."""
        return [*(item[-1] for item in self._queue), *(one for sent in self._sent for one in sent.emptied)]

    def withdraw(self, is_meant: Callable[[Stream], bool]) -> None:
        """Send no more of these streams, and do not report them as delivered."""
        self._queue[:] = sorted(item for item in self._queue if not is_meant(item[-1]))
        for sent in self._sent:
            sent.emptied[:] = itertools.filterfalse(is_meant, sent.emptied)

    def receive(self, batch: Batch, now_s: float) -> list[Stream]:
        """Record a batch from the peer. Return the streams whose last slice it acknowledges."""
        acknowledged = batch.acknowledged - self._acknowledged_by_peer
        if not 0 <= acknowledged <= len(self._sent):
            raise ProtocolError(f"{acknowledged} batches acknowledged, with {len(self._sent)} under way")
        self._acknowledged_by_peer = batch.acknowledged
        if batch.entries:
            self.received += 1
            self._arrivals_s.append(now_s)
        delivered: list[Stream] = []
        for _ in range(acknowledged):
            sent = self._sent.popleft()
            self.window.inflight_bytes -= sent.size_bytes
            delivered += sent.emptied
        if acknowledged:
            queued_s = self._delay.queued_s(sent.sent_s, batch.arrived_s, sent.was_idle)
            self.window.acknowledged(sent.sent_s, now_s, queued_s)
        return delivered

    def entries(self, batch: Batch) -> Iterator[Entry]:
        """The entries of a batch from the peer, with payloads that came in parts reassembled."""
        for entry in batch.entries:
            if isinstance(entry, _CARRIERS) and entry.data is not None:
                self.received_bytes += len(entry.data)
                if type(entry) is Part or entry.id in self._parts:
                    self._parts.setdefault(entry.id, bytearray()).extend(entry.data)
                    if type(entry) is Part:
                        continue
                    entry = entry._replace(data=memoryview(self._parts.pop(entry.id)))
            yield entry

    def may_send(self) -> bool:
        """A link with nothing unacknowledged may always send, so one stuck peer cannot block the rest."""
        queue = self._queue
        while queue and not queue[0][-1].pending():
            heapq.heappop(queue)
        return bool(queue) and (self.window.has_room() or not self._sent)

    def turn(self) -> tuple[float, ...]:
        return self._queue[0][-1].turn()

    def next_batch(self, now_s: float) -> Batch:
        entries = self._notices[:_NOTICES_PER_BATCH_MAX]
        del self._notices[:_NOTICES_PER_BATCH_MAX]
        emptied = []
        size_bytes, limit_bytes = len(entries) * _ENTRY_BYTES, self.window.message_bytes
        # Slices may depend on notices that were queued before them, so all notices are sent first.
        while not self._notices and self.may_send():
            stream = self._queue[0][-1]
            payload_bytes = stream.take(limit_bytes - size_bytes, entries)
            self.sent_bytes += payload_bytes
            size_bytes += payload_bytes + _ENTRY_BYTES
            if done := stream.emptied():
                emptied.append(done)
            if size_bytes > limit_bytes * _FULL:
                break
        self._sent.append(_SentBatch(size_bytes, now_s, not self._sent, emptied))
        self.window.inflight_bytes += size_bytes
        return self._batch(entries)

    def flush_notices(self, now_s: float) -> Iterator[Batch]:
        """Batches for the notices and the acknowledgement that could not be sent along with data."""
        while self._notices:
            yield self.next_batch(now_s)
        if self._acknowledged != self._dealt_with:
            yield self._batch([])

    def _batch(self, entries: list[Entry]) -> Batch:
        for _ in range(self._dealt_with - self._acknowledged):
            self._acknowledged, self._arrived_s = self._acknowledged + 1, self._arrivals_s.popleft()
        return Batch(self._acknowledged, self._arrived_s, entries)


def drain(links: Mapping[int, Link], now_s: float) -> list[tuple[int, Batch]]:
    """What to send now, and to whom. It acknowledges the received batches, so process those first."""
    batches = []
    ready = [(link.turn(), peer) for peer, link in links.items() if link.may_send()]
    heapq.heapify(ready)
    while ready:
        peer = heapq.heappop(ready)[1]
        if (link := links[peer]).may_send():
            batches.append((peer, link.next_batch(now_s)))
            if link.may_send():
                heapq.heappush(ready, (link.turn(), peer))
    for peer, link in links.items():
        if link.has_leftovers:
            batches += [(peer, batch) for batch in link.flush_notices(now_s)]
    return batches


def report(links: Iterable[Link], blocked: bool, calls: int = 0, waiting: str = "") -> Report:
    """Answer a probe for the owner of `links`. `blocked` means that only a message can wake the owner."""
    links = list(links)
    return Report(
        idle=blocked and all(link.idle for link in links),
        activity=calls + sum(link.activity for link in links),
        waiting=waiting,
        sent_bytes=sum(link.sent_bytes for link in links),
        received_bytes=sum(link.received_bytes for link in links),
    )
