"""A server's share of the values: takes the workers' batches, and answers in order of priority."""

import numpy as np

from kvserver.core.flow import Link, report
from kvserver.core.names import mask_of, ranks_in
from kvserver.core.rounds import Reader, Segment
from kvserver.errors import Mismatch, ProtocolError
from kvserver.wire.control import Control, Left, Missing, Probe, Serve, Serving, Who
from kvserver.wire.data import Batch, Entry, Open, Promote, Pull, Push, Rejected


class Shard:
    def __init__(self) -> None:
        self.links: dict[int, Link] = {}
        """By sender: a worker's rank or, counting on from the last rank, a relay."""
        self.segments: dict[int, Segment] = {}
        self._ranks: dict[int, int] = {}
        """For each sender, a bit for each rank that it speaks for."""
        self._everyone = 0
        self._gone = 0
        self._deterministic = False
        self._readers: dict[int, dict[int, Reader]] = {}
        self._pushes: list[tuple[int, Push]] = []

    def receive_control(self, message: Control) -> Control | None:
        """Act on a message from the coordinator, and return the answer if it takes one."""
        match message:
            case Serve():
                self._deterministic = message.deterministic
                self._ranks = self._senders(message)
                for sender, ranks in self._ranks.items():
                    self.links[sender], self._readers[sender] = Link(), {}
                    self._everyone |= ranks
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

    def receive(self, sender: int, batch: Batch, now_s: float) -> None:
        """Take a batch. Its payloads must stay as they are until `drain` has returned."""
        if sender not in self.links:
            raise ProtocolError(f"sender {sender} is not in the job")
        self.links[sender].receive(batch, now_s)
        for entry in batch.entries:
            self._take(sender, entry)

    def drain(self, now_s: float) -> list[tuple[int, Batch]]:
        """Do the work that has come in, most urgent first, and return what to send to whom."""
        if self._pushes:
            self._work()
        return [(sender, batch) for sender, link in self.links.items() for batch in link.drain(now_s)]

    def _work(self) -> None:
        pushes, self._pushes = self._pushes, []
        pushes.sort(key=lambda item: -item[1].priority)
        # Inf and NaN are values like any other here: a loss scaler relies on getting them back.
        with np.errstate(all="ignore"):
            for sender, push in pushes:
                try:
                    self._segment(push.segment).contribute(self._ranks[sender], push)
                except (Mismatch, ProtocolError) as error:
                    rejection = Rejected(push.id, push.lo, push.hi, type(error).__name__, str(error))
                    self.links[sender].notify(rejection)

    def _take(self, sender: int, entry: Entry) -> None:
        link, readers = self.links[sender], self._readers[sender]
        match entry:
            case Push():
                link.received_bytes += len(entry.data or b"")
                self._pushes.append((sender, entry))
            case Pull():
                segment = self._segment(entry.segment)
                segment.read(Reader(sender, entry, segment.values.stored, link, readers))
                if self._gone:
                    segment.abandon(self._gone)
            case Open():
                if entry.segment not in self.segments:
                    self.segments[entry.segment] = self._open(entry)
            case Promote():
                if reader := readers.get(entry.id):
                    self._promote(link, reader, entry.priority)
            case Who():
                self._explain(link, entry.id, readers.get(entry.id))
            case _:
                raise ProtocolError(f"a server does not take {type(entry).__name__}")

    def _segment(self, number: int) -> Segment:
        if number not in self.segments:
            raise ProtocolError(f"segment {number} was never opened")
        return self.segments[number]

    # A relay differs in what follows.

    def _senders(self, job: Serve) -> dict[int, int]:
        return dict(enumerate([*(1 << rank for rank in range(job.workers)), *map(mask_of, job.relays)]))

    def _open(self, spec: Open) -> Segment:
        return Segment(spec, self._everyone, self._deterministic)

    def _present(self) -> list[Link]:
        return [link for sender, link in self.links.items() if self._ranks[sender] & ~self._gone]

    def _promote(self, link: Link, reader: Reader, priority: float) -> None:
        reader.priority = priority
        link.enqueue(reader)

    def _explain(self, link: Link, id: int, reader: Reader | None) -> None:
        missing = self.segments[reader.pull.segment].missing(reader.pull) if reader else 0
        link.notify(Missing(id, ranks_in(missing)))
