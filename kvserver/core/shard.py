"""A server's share of the values: takes the workers' batches, and answers in order of priority."""

import numpy as np

from kvserver.core.flow import Link, report
from kvserver.core.names import ranks_in
from kvserver.core.rounds import Reader, Segment
from kvserver.errors import Mismatch, ProtocolError
from kvserver.wire.control import Control, Left, Missing, Probe, Serve, Serving, Who
from kvserver.wire.data import Batch, Entry, Open, Promote, Pull, Push, Rejected


class Shard:
    def __init__(self) -> None:
        self.links: dict[int, Link] = {}
        self.segments: dict[int, Segment] = {}
        self._readers: dict[int, dict[int, Reader]] = {}
        self._pushes: list[tuple[int, Push]] = []
        self._deterministic = False
        self._gone = 0

    def receive_control(self, message: Control) -> Control | None:
        """Act on a message from the coordinator, and return the answer if it takes one."""
        match message:
            case Serve(workers=workers, deterministic=self._deterministic):
                self.links = {rank: Link() for rank in range(workers)}
                self._readers = {rank: {} for rank in range(workers)}
                return Serving()
            case Left(rank):
                self._gone |= 1 << rank
                for segment in self.segments.values():
                    segment.abandon(self._gone)
            case Probe():
                return report(self._present(), blocked=not self._pushes)
            case _:
                raise ProtocolError(f"a server does not take {type(message).__name__}")
        return None

    def receive(self, rank: int, batch: Batch, now_s: float) -> None:
        """Take a worker's batch. Its payloads must stay as they are until `drain` has returned."""
        if rank not in self.links:
            raise ProtocolError(f"rank {rank} is not in the job")
        self.links[rank].receive(batch, now_s)
        for entry in batch.entries:
            self._take(rank, entry)

    def drain(self, now_s: float) -> list[tuple[int, Batch]]:
        """Do the work that has come in, most urgent first, and return what to send to whom."""
        pushes, self._pushes = self._pushes, []
        pushes.sort(key=lambda item: -item[1].priority)
        # Inf and NaN are values like any other here: a loss scaler relies on getting them back.
        with np.errstate(all="ignore"):
            for rank, push in pushes:
                try:
                    self._segment(push.segment).contribute(rank, push)
                except (Mismatch, ProtocolError) as error:
                    self.links[rank].notify(
                        Rejected(push.id, push.lo, push.hi, type(error).__name__, str(error))
                    )
        return [(rank, batch) for rank, link in self.links.items() for batch in link.drain(now_s)]

    def _take(self, rank: int, entry: Entry) -> None:
        link, readers = self.links[rank], self._readers[rank]
        match entry:
            case Push():
                link.received_bytes += len(entry.data or b"")
                self._pushes.append((rank, entry))
            case Pull():
                segment = self._segment(entry.segment)
                segment.read(Reader(rank, entry, segment.values.stored, link, readers))
                if self._gone:
                    segment.abandon(self._gone)
            case Open():
                if entry.segment not in self.segments:
                    everyone = (1 << len(self.links)) - 1
                    self.segments[entry.segment] = Segment(entry, everyone, self._deterministic)
            case Promote():
                if reader := readers.get(entry.id):
                    reader.priority = entry.priority
                    link.enqueue(reader)
            case Who():
                reader = readers.get(entry.id)
                missing = self.segments[reader.pull.segment].missing(reader.pull) if reader else 0
                link.notify(Missing(entry.id, ranks_in(missing)))
            case _:
                raise ProtocolError(f"a server does not take {type(entry).__name__}")

    def _present(self) -> list[Link]:
        return [link for rank, link in self.links.items() if not self._gone >> rank & 1]

    def _segment(self, number: int) -> Segment:
        if number not in self.segments:
            raise ProtocolError(f"segment {number} was never opened")
        return self.segments[number]
