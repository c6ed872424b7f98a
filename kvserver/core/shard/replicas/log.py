"""A primary's log of one segment: each change goes to the replicas, and is applied here once they have it.

A new replica first gets a snapshot, at a low priority, while changes queue behind it and nothing waits for
it. When the snapshot is on its way, or the queue too long, the log waits for that replica as for any other.
"""

import math
from collections import deque
from collections.abc import Callable, Iterator
from typing import NamedTuple

from kvserver.core.link.flow_control import Link, PayloadSplitter, Stream
from kvserver.core.link.window import BACKGROUND_QUEUE_S, SLICE_BYTES_MAX, URGENT_QUEUE_S
from kvserver.core.shard.contents.sums import Contribution
from kvserver.core.shard.contents.view import View
from kvserver.core.shard.segments import Segments
from kvserver.limits import MIB
from kvserver.wire.data import Change, ChangeKind, Entry
from kvserver.wire.replicas import Replica

_BACKLOG_BYTES_MAX = 64 * MIB


class _Waiting(NamedTuple):
    action: Callable[[], None]
    change: Change | None
    needs: list[tuple["ReplicaStream", int]]
    """For each stream, how many changes its replica must have applied."""


class SegmentLog:
    def __init__(self, number: int, segments: Segments, busy: dict["SegmentLog", None]) -> None:
        """It puts itself in `busy` when `advance` must be called."""
        self.number = number
        self.segments = segments
        self.streams: dict[int, ReplicaStream] = {}
        """By the replica's serial."""
        self.waiting: deque[_Waiting] = deque()
        self._busy = busy

    def add(self, change: Change, total: Contribution | None, priority: float) -> None:
        segment = self.segments[self.number]
        if total is not None:
            data = segment.contents.pack(total)
            change = change._replace(scale=total.scale, dtype=total.values.dtype.name, data=data)
        needs = [
            (stream, count) for stream in self.streams.values() if (count := stream.add(change, priority))
        ]
        self.waiting.append(_Waiting(lambda: segment.apply(change, total), change, needs))
        self._busy[self] = None

    def then(self, action: Callable[[], None]) -> None:
        self.waiting.append(_Waiting(action, None, []))
        self._busy[self] = None

    def advance(self) -> None:
        waiting = self.waiting
        while waiting and all(stream.applied >= count for stream, count in waiting[0].needs):
            waiting.popleft().action()

    def set_replicas(self, replicas: tuple[Replica, ...]) -> None:
        wanted = {replica.serial: replica for replica in replicas}
        for serial in self.streams.keys() - wanted.keys():
            self.streams.pop(serial).close()
        for serial in wanted.keys() - self.streams.keys():
            self.streams[serial] = ReplicaStream(self, wanted[serial])
        self._busy[self] = None

    def close(self) -> None:
        self.waiting.clear()
        self.set_replicas(())


class ReplicaStream(Stream):
    """The stream of changes to one replica. Its `id` is the replica's serial."""

    def __init__(self, log: SegmentLog, replica: Replica) -> None:
        super().__init__(replica.serial, -math.inf)
        self.shard = replica.shard
        self.applied: float = 0
        self._log = log
        self._link: Link | None = None
        self.has_begun = replica.complete
        """Until it has, changes are left to the snapshot."""
        self._complete_at: float = 0 if replica.complete else math.inf
        """The log waits for all changes after this many."""
        self._has_opened = False
        self._view: View | None = None
        self._snapshot: Iterator[Change] | None = None
        self._queue: deque[Change] = deque()
        self._count = self._backlog_bytes = 0
        self._sending: tuple[Change, PayloadSplitter] | None = None

    @property
    def is_complete(self) -> bool:
        return self.applied >= self._complete_at

    @property
    def is_drained(self) -> bool:
        return self.applied >= self._count if self.has_begun else self._link is None

    def connect(self, link: Link) -> None:
        if self._link is None:
            self._link = link
            link.enqueue(self)

    def add(self, change: Change, priority: float) -> int:
        """Return how many changes the replica must have applied before the log applies this one, or 0."""
        if not self.has_begun:
            return 0
        if self._backlog_bytes > _BACKLOG_BYTES_MAX:
            self._catch_up()
        if self._complete_at == math.inf:
            self._queue_behind(change)
            return 0
        is_new = priority > self.priority or not self.pending()
        self._queue.append(change)
        self._count += 1
        if is_new:
            self.priority = priority
            if self._link:
                self._link.enqueue(self)
        return self._count

    def close(self) -> None:
        self._end_snapshot()
        self.applied, self.has_begun, self._sending = math.inf, True, None
        self._queue.clear()

    def pending(self) -> bool:
        return bool(self._queue or self._sending) or not self.has_begun

    def take(self, slice_bytes: int, entries: list[Entry]) -> int:
        assert self._link is not None
        self._link.window.target_s = BACKGROUND_QUEUE_S if self.priority == -math.inf else URGENT_QUEUE_S
        if not self.has_begun:
            self._begin()
        if not self._has_opened and (segment := self._log.segments.get(self._log.number)):
            self._has_opened = True
            entries.append(segment.contents.spec._replace(term=self.id))
        if self._sending is None:
            change = self._next()._replace(id=self.id)
            # Cutting costs the replica a pass over the data, and a round's slice is about a message anyway.
            if change.data is None or len(change.data) <= min(4 * slice_bytes, 3 * SLICE_BYTES_MAX // 2):
                entries.append(change)
                return len(change.data or b"")
            self._sending = change, PayloadSplitter(self.id, change.data)
        change, payload = self._sending
        size_bytes, last = payload.take(slice_bytes, entries)
        if last is not None:
            entries.append(change._replace(data=last))
            self._sending = None
        return size_bytes

    def _begin(self) -> None:
        log, self.has_begun = self._log, True
        segment = log.segments.get(log.number)
        self._view, self._snapshot = segment.snapshot() if segment else (None, iter(()))
        self._queue_behind(Change(0, log.number, ChangeKind.FILLED))
        for _, change, _ in log.waiting:
            if change is not None:
                self._queue_behind(change)

    def _queue_behind(self, change: Change) -> None:
        """Applying a change overwrites its data, and does not wait for this."""
        self._queue.append(change if change.data is None else change._replace(data=bytes(change.data)))
        self._count += 1
        self._backlog_bytes += len(change.data or b"")

    def _next(self) -> Change:
        if self._snapshot is not None:
            if (change := next(self._snapshot, None)) is not None:
                return change
            self._end_snapshot()
            self._catch_up()
        return self._queue.popleft()

    def _catch_up(self) -> None:
        self._complete_at = min(self._complete_at, self._count)

    def _end_snapshot(self) -> None:
        if self._view is not None:
            self._view.close()
        self._view = self._snapshot = None
