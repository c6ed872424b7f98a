"""One end of a worker's connection to a server: a priority queue that sends as its window allows.

Both ends use it. A batch frees its part of the window when it is acknowledged. In a training step, replies
acknowledge pushes and pushes acknowledge replies. An acknowledgement travels alone only if no batch has taken
it along for a while: waiting until a round closes would deadlock workers that push in different orders.

A worker's links to other hosts share one window, and send in one common order. With a window each they would
drift apart, since TCP does not share a link evenly, and a round closes only as fast as its slowest flow. A
server has a window for each worker, so that a slow worker does not delay the others.
"""

import heapq
import itertools
import math
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import TypeVar

from kvserver.core.link.window import SLICE_BYTES_MAX, Delay, Window
from kvserver.errors import ProtocolError
from kvserver.limits import ACKNOWLEDGE_S, CHUNK_VALUES, MIB
from kvserver.wire.codecs import CODECS, Coding
from kvserver.wire.control import Report
from kvserver.wire.data import CARRIERS, Batch, Entry, Part
from kvserver.wire.dtypes import Buffer, opened

# The overhead counted for each entry, so that a batch of tiny entries is bounded too.
_ENTRY_BYTES = 64
_NOTICES_PER_BATCH_MAX = 4096
_HINTS_MAX = 8
# This many batches are acknowledged without delay, so that a fast link never waits for the timer.
_UNACKNOWLEDGED_MAX = 4
# A compressed slice decodes to 1 MiB at most, so that a codec's passes over it stay in the cache.
_CODED_CHUNKS_MAX = MIB // (4 * CHUNK_VALUES)
_serials = itertools.count()

Peer = TypeVar("Peer")


class Stream(ABC):
    """Something to send, which is cut into slices only when the link has room for them."""

    __slots__ = ("id", "priority")

    awaits_acknowledgement = True
    """Whether somebody waits to hear that it has arrived."""

    def __init__(self, id: int, priority: float) -> None:
        self.id = id
        self.priority = priority

    def order(self) -> tuple[float, ...]:
        """Breaks ties between equal priorities, also across a sender's links. The smallest is sent first."""
        return (self.id,)

    def emptied(self) -> "Stream | None":
        """Once nothing is pending: the stream whose last slice `take` has just given, if any."""
        return self

    @abstractmethod
    def pending(self) -> bool:
        """Whether there is anything to take."""

    @abstractmethod
    def take(self, slice_bytes: int, entries: list[Entry]) -> int:
        """Append the next slice, of about `slice_bytes` at most, and return the size of its payload."""


def cut(lo: int, hi: int, slice_bytes: int, itemsize: int) -> int:
    """Where the first slice of `lo:hi` ends: after whole chunks, unless that would leave a short rest."""
    values = (slice_bytes // (itemsize * CHUNK_VALUES) or 1) * CHUNK_VALUES
    return lo + values if lo + values + values // 2 <= hi else hi


def cut_coded(lo: int, hi: int, slice_bytes: int, coding: Coding) -> int:
    """As `cut`, for values that travel compressed."""
    chunks = slice_bytes // CODECS[coding].size_bytes(CHUNK_VALUES)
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


class Link:
    def __init__(self, window: Window) -> None:
        self.window = window
        self.sent_bytes = 0
        self.received_bytes = 0
        self._saved_sending_bytes = self._saved_receiving_bytes = 0
        self._queue: list[tuple[float, tuple[float, ...], int, Stream]] = []
        self._notices: list[Entry] = []
        self._hints: deque[Entry] = deque(maxlen=_HINTS_MAX)
        self._sent: deque[tuple[int, float, bool, Batch, list[Stream]]] = deque()
        """For each batch under way: its size, when it left, whether alone, the batch, and what it emptied."""
        self._acknowledged_by_peer = 0
        self.received = 0
        """How many batches with entries have come."""
        self.held_from: int | None = None
        """The first batch whose payloads are still in use. Neither it nor later ones may be acknowledged."""
        self._acknowledged = 0
        self._acknowledge_at_s = math.inf
        self._arrivals_s: deque[float] = deque()
        """The arrival times of the batches that have not been acknowledged yet."""
        self._arrived_s = 0.0
        self._delay = Delay()
        self._parts: dict[int, bytearray] = {}

    @property
    def idle(self) -> bool:
        return not (self._sent or self._queue or self._notices)

    @property
    def saved_bytes(self) -> int:
        """How much of `sent_bytes` and `received_bytes` packing has kept off the network."""
        return self._saved_sending_bytes + self._saved_receiving_bytes

    @property
    def activity(self) -> int:
        return self.received + self._acknowledged_by_peer

    def notify(self, entry: Entry) -> None:
        """Send an entry without a payload ahead of the queue, whatever the window."""
        self._notices.append(entry)

    def hint(self, entry: Entry) -> None:
        """Send an entry with the next batch. It is not worth a batch of its own, and may be dropped."""
        self._hints.append(entry)

    def enqueue(self, stream: Stream) -> None:
        """Queue a stream. Call it again if the priority rises: the old entry is skipped once it is empty."""
        heapq.heappush(self._queue, (-stream.priority, stream.order(), next(_serials), stream))

    def discard(self) -> None:
        """Drop all that is queued or under way. Streams refer to their link, so they would outlive it."""
        self.window.inflight_bytes -= sum(size_bytes for size_bytes, *_ in self._sent)
        self._queue.clear()
        self._sent.clear()

    def add_totals(self, other: "Link") -> None:
        """Take over the byte counts of a link that is gone."""
        self.sent_bytes += other.sent_bytes
        self.received_bytes += other.received_bytes
        self._saved_receiving_bytes += other.saved_bytes

    def streams(self) -> list[Stream]:
        """Those that may have something left to send, or to be acknowledged."""
        return [*(item[-1] for item in self._queue), *(one for *_, emptied in self._sent for one in emptied)]

    def unacknowledged(self) -> list[Batch]:
        """What to send first on a new connection. A payload changes only once the peer has it."""
        batches = [batch for *_, batch, _ in self._sent]
        return [*batches, Batch(self._acknowledged, self._arrived_s, [])] if self._acknowledged else batches

    def withdraw(self, is_meant: Callable[[Stream], bool]) -> None:
        """Send no more of these streams, and do not report them as delivered."""
        self._queue[:] = sorted(item for item in self._queue if not is_meant(item[-1]))
        for *_, emptied in self._sent:
            emptied[:] = itertools.filterfalse(is_meant, emptied)

    def receive(self, batch: Batch, now_s: float) -> list[Stream]:
        """Record a batch from the peer. Return the streams whose last slice it acknowledges."""
        acknowledged, arrived_s, entries, slice_bytes, patient, _, _, saved_so_far, _, saved_bytes = batch
        count, window = acknowledged - self._acknowledged_by_peer, self.window
        if not 0 <= count <= len(self._sent):
            raise ProtocolError(f"{count} batches acknowledged, with {len(self._sent)} under way")
        self._acknowledged_by_peer, window.peers_slice_bytes = acknowledged, min(slice_bytes, SLICE_BYTES_MAX)
        if entries:
            self.received += 1
            self._saved_receiving_bytes += saved_bytes
            self._arrivals_s.append(now_s)
            if not patient or len(self._arrivals_s) >= _UNACKNOWLEDGED_MAX:
                self._acknowledge_at_s = -math.inf
            elif self._acknowledge_at_s == math.inf:
                self._acknowledge_at_s = now_s + ACKNOWLEDGE_S
        delivered: list[Stream] = []
        if count:
            carried = []
            for _ in range(count):
                size_bytes, sent_s, was_idle, _, emptied = self._sent.popleft()
                window.inflight_bytes -= size_bytes
                delivered += emptied
                carried.append((sent_s, size_bytes))
            window.acknowledged(sent_s, now_s, self._delay.queued_s(sent_s, arrived_s, was_idle))
            newly_saved_bytes = max(saved_so_far - self._saved_sending_bytes, 0)
            self._saved_sending_bytes += newly_saved_bytes
            if not window.in_shared_memory:
                window.byte_time.carried(carried, newly_saved_bytes, window.queued_s)
        return delivered

    def entries(self, batch: Batch) -> list[Entry]:
        """The entries of a batch from the peer, with payloads that came in parts reassembled."""
        entries: list[Entry] = []
        for entry in batch.entries:
            if isinstance(entry, CARRIERS) and entry.data is not None:
                self.received_bytes += len(entry.data)
                if type(entry) is Part or entry.id in self._parts:
                    self._parts.setdefault(entry.id, bytearray()).extend(opened(entry.data))
                    if type(entry) is Part:
                        continue
                    entry = entry._replace(data=memoryview(self._parts.pop(entry.id)))
            entries.append(entry)
        return entries

    def may_send(self) -> bool:
        """A link with nothing unacknowledged may always send, so one stuck peer cannot block the rest."""
        queue, window = self._queue, self.window
        if queue and window.inflight_bytes >= window.size_bytes:
            window.was_full = True
            if self._sent:
                return False
        while queue and not queue[0][-1].pending():
            heapq.heappop(queue)
        return bool(queue)

    def next_batch(self, now_s: float) -> Batch:
        """Call it if there are notices, or the link `may_send`."""
        queue, window = self._queue, self.window
        slice_bytes = max(window.slice_bytes, window.peers_slice_bytes)
        entries: list[Entry] = []
        emptied: list[Stream] = []
        if self._notices or self._hints:
            entries = [*self._notices[:_NOTICES_PER_BATCH_MAX], *self._hints]
            del self._notices[:_NOTICES_PER_BATCH_MAX]
            self._hints.clear()
        size_bytes, patient = len(entries) * _ENTRY_BYTES, True
        # Slices may depend on notices that were queued before them, so all notices are sent first.
        while 2 * size_bytes < slice_bytes and not self._notices and self.may_send():
            urgency, _, serial, stream = queue[0]
            payload_bytes = stream.take(slice_bytes, entries)
            self.sent_bytes += payload_bytes
            size_bytes += payload_bytes + _ENTRY_BYTES
            patient &= not stream.awaits_acknowledgement
            if stream.pending():
                heapq.heapreplace(queue, (urgency, stream.order(), serial, stream))
            else:
                heapq.heappop(queue)
                if done := stream.emptied():
                    emptied.append(done)
        window.inflight_bytes += size_bytes
        # A ring is small, and acknowledgements within a host are cheap.
        if window.in_shared_memory and 2 * window.inflight_bytes > window.size_bytes:
            patient = False
        batch = self._batch(entries, patient, self._acknowledged_by_peer + len(self._sent) + 1)
        self._sent.append((size_bytes, now_s, not self._sent, batch, emptied))
        return batch

    def flush_notices(self, now_s: float) -> Iterator[Batch]:
        """Batches for the notices and the acknowledgement that could not be sent along with data."""
        while self._notices:
            yield self.next_batch(now_s)
        if self._acknowledge_at_s <= now_s and self.held_from != self._acknowledged + 1:
            yield self._batch([], True, 0)

    def _batch(self, entries: list[Entry], patient: bool, number: int) -> Batch:
        dealt_with = self.received if self.held_from is None else self.held_from - 1
        while self._acknowledged < dealt_with:
            self._acknowledged, self._arrived_s = self._acknowledged + 1, self._arrivals_s.popleft()
        if not self._arrivals_s:
            self._acknowledge_at_s = math.inf
        window = self.window
        return Batch(
            self._acknowledged, self._arrived_s, entries, window.slice_bytes, patient, number,
            window.byte_time.seconds, self._saved_receiving_bytes,
        )  # fmt: skip


def drain(links: Mapping[Peer, Link], now_s: float) -> list[tuple[Peer, Batch]]:
    """What to send now, and to whom. It acknowledges the received batches, so process those first."""
    batches = []
    ready, owing = [], []
    for peer, link in links.items():
        if link._queue:
            ready.append((link._queue[0], peer, link))
        if link._notices or link._acknowledge_at_s <= now_s:
            owing.append((peer, link))
    heapq.heapify(ready)
    while ready:
        _, peer, link = heapq.heappop(ready)
        window = link.window
        if link._sent and window.inflight_bytes >= window.size_bytes:  # Nearly all are, so spare them a call.
            window.was_full = True
        elif link.may_send():
            batches.append((peer, link.next_batch(now_s)))
            if link._queue:
                heapq.heappush(ready, (link._queue[0], peer, link))
    for peer, link in owing:
        batches += [(peer, batch) for batch in link.flush_notices(now_s)]
    return batches


def owe_acknowledgements(links: Iterable[Link]) -> bool:
    """While they do, `drain` must be called again soon."""
    return any(link._arrivals_s for link in links)


def report(links: Iterable[Link], blocked: bool, calls: int = 0, waiting: str = "") -> Report:
    """Answer a probe for the owner of `links`. `blocked` means that only a message can wake the owner."""
    links = list(links)
    return Report(
        idle=blocked and all(link.idle for link in links),
        activity=calls + sum(link.activity for link in links),
        waiting=waiting,
        sent_bytes=sum(link.sent_bytes for link in links),
        received_bytes=sum(link.received_bytes for link in links),
        saved_bytes=sum(link.saved_bytes for link in links),
    )
