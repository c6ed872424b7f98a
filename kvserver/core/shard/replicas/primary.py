"""A shard's work as a primary: it sends its segments' changes to their replicas, and fills new ones."""

from collections.abc import Callable

from kvserver.core.link.flow_control import Link
from kvserver.core.link.window import Window
from kvserver.core.shard.replicas.log import SegmentLog
from kvserver.core.shard.segments import Segments
from kvserver.errors import ProtocolError
from kvserver.wire.control import Control
from kvserver.wire.data import Applied, Batch
from kvserver.wire.replicas import Frozen, ReplicaComplete, ReplicaSet


class Primary:
    def __init__(self, segments: Segments, report: Callable[[Control], None]) -> None:
        self.links: dict[int, Link] = {}
        """To the shards that hold replicas, by their numbers."""
        self._segments = segments
        self._report = report
        self._logs: dict[int, SegmentLog] = {}
        self._busy: dict[SegmentLog, None] = {}
        self._asked: dict[int, dict[int, int]] = {}
        """By segment and shard, the serial of a replica that asked before this shard had heard of it."""
        self._unreported: set[int] = set()
        """The serials of the replicas that the coordinator does not know to be complete."""
        self._freezing: dict[int, int] = {}
        self.holds_fills = False
        """Set between a job's end and the undo of its last round, which a new replica might miss."""

    @property
    def is_drained(self) -> bool:
        """Whether all replicas, except those that have yet to be begun, hold just what this shard does."""
        return all(
            not log.waiting and all(stream.is_drained for stream in log.streams.values())
            for log in self._logs.values()
        )

    def resume_fills(self) -> None:
        self.holds_fills = False
        for number in self._asked.keys() & self._logs.keys():
            self._connect_early_replicas(number)

    def _connect_early_replicas(self, number: int) -> None:
        for shard, serial in self._asked.pop(number, {}).items():
            self._note_applied(shard, Applied(number, serial, 0))

    @property
    def has_work(self) -> bool:
        return bool(self._busy or self._freezing)

    def lead(self, replica_set: ReplicaSet) -> None:
        number = replica_set.segment
        if replica_set.replicas or number in self._logs:
            log = self._logs.setdefault(number, SegmentLog(number, self._segments, self._busy))
            self._unreported.difference_update(log.streams)
            log.set_replicas(replica_set.replicas)
            self._unreported.update(
                replica.serial for replica in replica_set.replicas if not replica.complete
            )
            self.attach(number)
            self._connect_early_replicas(number)
            for stream in log.streams.values():
                self._report_if_complete(number, stream.id)
        if replica_set.frozen:
            self._freezing[number] = replica_set.term

    def attach(self, number: int) -> None:
        """Call it when a segment has been opened."""
        if segment := self._segments.get(number):
            segment.set_log(self._logs.get(number))

    def resign(self, number: int) -> None:
        self._freezing.pop(number, None)
        if log := self._logs.pop(number, None):
            self._unreported.difference_update(log.streams)
            log.close()
            self.attach(number)

    def forget(self, number: int) -> None:
        self.resign(number)
        self._asked.pop(number, None)

    def receive(self, shard: int, batch: Batch, now_s: float) -> None:
        if (link := self.links.get(shard)) is None:
            link = self.links[shard] = Link(Window(self._segments.everyone.bit_count() + 1))
        link.receive(batch, now_s)
        for entry in batch.entries:
            if not isinstance(entry, Applied):
                raise ProtocolError(f"a primary does not take {type(entry).__name__} from a replica")
            self._note_applied(shard, entry)

    def advance(self) -> None:
        """Apply the changes that the replicas have."""
        while self._busy:
            log = next(reversed(self._busy))
            log.advance()  # If a change raises, the log stays busy with those behind it.
            del self._busy[log]
            if not (log.streams or log.waiting) and self._logs.get(log.number) is log:
                del self._logs[log.number]
                self.attach(log.number)
        for number, term in list(self._freezing.items()):
            if not (number in self._logs and self._logs[number].waiting):
                del self._freezing[number]
                if segment := self._segments.get(number):
                    segment.drop_open()
                self._report(Frozen(number, term))

    def _note_applied(self, shard: int, entry: Applied) -> None:
        log = self._logs.get(entry.segment)
        if log is None or (stream := log.streams.get(entry.serial)) is None or stream.shard != shard:
            if not (entry.changes or self._segments.is_freed(entry.segment)):
                self._asked.setdefault(entry.segment, {})[shard] = entry.serial
        elif self.holds_fills and not stream.has_begun:
            self._asked.setdefault(entry.segment, {})[shard] = entry.serial
        elif shard in self.links:
            stream.connect(self.links[shard])
            stream.applied = entry.changes
            self._busy[log] = None
            self._report_if_complete(entry.segment, entry.serial)

    def _report_if_complete(self, number: int, serial: int) -> None:
        if serial in self._unreported and self._logs[number].streams[serial].is_complete:
            self._unreported.remove(serial)
            self._report(ReplicaComplete(number, serial))
