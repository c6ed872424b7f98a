"""A server's share of the values: takes the workers' batches, and answers in order of priority."""

import itertools
from collections.abc import Callable, Iterable
from typing import Protocol

import numpy as np

from kvserver.core.flow_control import Link, drain, report
from kvserver.core.names import mask_of, ranks_in
from kvserver.core.server.async_segment import AsyncSegment
from kvserver.core.server.borrowed_pushes import BorrowedPush, BorrowedPushes
from kvserver.core.server.dense_values import DenseValues
from kvserver.core.server.elastic_segment import ElasticSegment
from kvserver.core.server.optimizer_state import Updates
from kvserver.core.server.readers import Reader, reader_class
from kvserver.core.server.segment import Segment
from kvserver.core.server.sync_segment import SyncSegment
from kvserver.core.server.table_values import TableValues
from kvserver.core.server.values import Values
from kvserver.core.window import Window
from kvserver.errors import KVStoreError, ProtocolError
from kvserver.limits import CHUNK_VALUES, KEY_VALUES_MAX
from kvserver.wire.control import (
    Admit,
    AskMissing,
    Control,
    Fail,
    Free,
    Left,
    Missing,
    Probe,
    Report,
    Serve,
    Serving,
)
from kvserver.wire.data import INIT_ROUND, Batch, Entry, Match, Open, Promote, Pull, Push, Rejected

_MATCHES_MAX = 4
_READERS_SAMPLED_MAX = 64


class ShardObserver(Protocol):
    """Times the work, with a clock of its own."""

    def working(self) -> None:
        """The shard turns to the pushes that have come in."""

    def added(self, sender: int, push: Push, segment: Open) -> None:
        """It has dealt with the next of them."""


def segment_for(values: Values, job: Serve, everyone: int) -> Segment:
    if job.asynchronous:
        return AsyncSegment(values, everyone, job.max_staleness)
    return (ElasticSegment if job.elastic else SyncSegment)(values, everyone, job.deterministic)


class Shard:
    def __init__(
        self, updates: Updates, new_segment: Callable[[Values, Serve, int], Segment] = segment_for
    ) -> None:
        self._updates = updates
        self._new_segment = new_segment
        self.links: dict[int, Link] = {}
        """By sender: a worker's rank or, counting on from the last rank, a relay."""
        self.segments: dict[int, Segment] = {}
        self.observer: ShardObserver | None = None
        self._ranks: dict[int, int] = {}
        """For each sender, a bit for each rank that it speaks for."""
        self._everyone = 0
        self._gone = 0
        self._near: set[int] = set()
        self._job: Serve | None = None
        self._readers: dict[int, dict[int, Reader]] = {}
        self._pushes: list[tuple[int, Push, tuple[int, float] | None]] = []
        """With the number and arrival of its batch, if a payload is only lent."""
        self.borrowed = BorrowedPushes()
        """While there are any, `drain` must be called again soon."""
        self._recent: dict[int, tuple[float, dict[int, Match]]] = {}
        """For each sender: the priority of its last slice, and how far it has got since that last rose."""

    def receive_control(self, message: Control) -> Control | None:
        """Act on a message from the coordinator, and return the answer if it takes one."""
        match message:
            case Serve():
                self._job = message
                self._add_senders(_senders(message), message.near, message.ring_bytes)
                return Serving()
            case Admit(newcomers, near, ring_bytes):
                self._add_senders({sender: 1 << sender for sender in newcomers}, near, ring_bytes)
                return Serving()
            case Left(rank) if self._job and self._job.elastic:
                self._drop(rank)
            case Left(rank):
                self._gone |= 1 << rank
                for segment in self.segments.values():
                    segment.abandon(self._gone)
            case Free(segments):
                for number in segments:
                    self.segments.pop(number, None)
                self._recent.clear()
            case Probe():
                return self.report()
            case _:
                raise ProtocolError(f"a server does not take {type(message).__name__}")
        return None

    def report(self, other_links: Iterable[Link] = ()) -> Report:
        links = [link for sender, link in self.links.items() if self._ranks[sender] & ~self._gone]
        return report([*links, *other_links], blocked=not self._pushes)._replace(
            awaited=ranks_in(self._awaited())
        )

    def receive(self, sender: int, batch: Batch, now_s: float, owned: bool = False) -> None:
        """Take a batch. Its payloads are the shard's if `owned`, and else lent until it is acknowledged."""
        if sender not in self.links:
            if self._gone >> sender & 1:
                return  # It was dropped, and does not know yet.
            raise ProtocolError(f"sender {sender} is not in the job")
        link = self.links[sender]
        link.receive(batch, now_s)
        lent = None if owned else (link.received, now_s)
        for entry in link.entries(batch):
            self._take(sender, entry, lent)

    def drain(self, now_s: float) -> list[tuple[int, Batch]]:
        """Do the work that has come in, most urgent first, and return what to send to whom."""
        if self._pushes:
            self._work()
        if self.borrowed:
            # Only now, so that slices which came in together are added straight from where they lie.
            with np.errstate(all="ignore"):
                self.borrowed.settle(now_s)
        return drain(self.links, now_s)

    def _awaited(self) -> int:
        """The ranks awaited by those who have done their part, going by a sample of the oldest pulls."""
        waiting = [readers for readers in self._readers.values() if readers][:_READERS_SAMPLED_MAX]
        awaited = 0
        for readers in waiting:
            for reader in itertools.islice(readers.values(), _READERS_SAMPLED_MAX // len(waiting)):
                missing = self.segments[reader.pull.segment].awaited(reader.pull)
                if not missing & self._ranks[reader.sender]:
                    awaited |= missing
        return awaited

    def _add_senders(self, senders: dict[int, int], near: tuple[int, ...], ring_bytes: int) -> None:
        self._ranks |= senders
        self._near.update(near)
        for sender, ranks in senders.items():
            ring = ring_bytes if sender in near else 0
            self.links[sender] = Link(Window(len(self._ranks), ring))
            self._readers[sender] = {}
            self._everyone |= ranks
        self._expect()

    def _drop(self, sender: int) -> None:
        """What it has delivered counts."""
        self._work()
        self._gone |= 1 << sender
        self._everyone &= ~self._gone
        self._near.discard(sender)
        for book in (self.links, self._ranks, self._readers, self._recent):
            book.pop(sender, None)
        self._expect()

    def _expect(self) -> None:
        with np.errstate(all="ignore"):
            for segment in self.segments.values():
                segment.expect(self._everyone)

    def _work(self) -> None:
        pushes, self._pushes = self._pushes, []
        pushes.sort(key=lambda item: -item[1].priority)
        if (observer := self.observer) is not None:
            observer.working()
        # Inf and NaN are values like any other here: a loss scaler relies on getting them back.
        with np.errstate(all="ignore"):
            borrowed: dict[int, list[BorrowedPush]] = {}
            for sender, push, lent in pushes:
                try:
                    segment = self._segment(push.segment)
                    if not abs(push.scale) < 2.0**63 and segment.values.stored.dtype.kind in "iu":
                        raise ProtocolError(f"a scale of {push.scale:g} for integers")
                    segment.contribute(self._ranks[sender], push, owned=not lent)
                    if lent and push.data is not None:
                        borrowed.setdefault(sender, []).append(BorrowedPush(*lent, segment, push.lo, push.hi))
                    if observer is not None:
                        observer.added(sender, push, segment.values.spec)
                except KVStoreError as error:
                    rejection = Rejected(push.id, push.lo, push.hi, *Fail.of(error))
                    self.links[sender].notify(rejection)
        for sender, new in borrowed.items():
            self.borrowed.add(self.links[sender], new)

    def _take(self, sender: int, entry: Entry, lent: tuple[int, float] | None) -> None:
        link, readers = self.links[sender], self._readers[sender]
        match entry:
            case Push():
                self._pushes.append((sender, entry, lent))
                # A link that the server shares with a worker never idles: pushes fill what replies leave.
                if not self._near:
                    self._follow(sender, entry)
            case Pull(id=id) if id in readers:
                raise ProtocolError(f"a second pull with id {id}")
            case Pull():
                segment = self._segment(entry.segment)
                segment.read(reader_class(entry.want)(sender, entry, segment.values, link, readers))
                if self._gone:
                    segment.abandon(self._gone)
            case Open(size=size) if size > KEY_VALUES_MAX:
                raise ProtocolError(f"a segment of {size} values")
            case Open():
                if entry.segment not in self.segments:
                    self.segments[entry.segment] = self._open(entry)
            case Promote():
                if reader := readers.get(entry.id):
                    reader.priority = entry.priority
                    link.enqueue(reader)
                    self.segments[reader.pull.segment].promote(reader, entry.priority)
            case AskMissing():
                self._say_who(link, entry.id, readers.get(entry.id))
            case _:
                raise ProtocolError(f"a server does not take {type(entry).__name__}")

    def _follow(self, sender: int, push: Push) -> None:
        """When a worker turns to a more urgent key, ask the others to match what it sent of the last ones.

        Each is interrupted at a slightly different place. Left at that, only the least of their amounts could
        close, and the links back would idle: time that a full link never makes up for.
        """
        priority, reached = self._recent.get(sender, (push.priority, {}))
        if push.priority > priority:
            for match in reached.values():
                lacking = self.segments[match.segment].missing(match.hi - 1, match.hi, match.round)
                for other, ranks in self._ranks.items():
                    # A sender that has not been heard from may not be connected yet.
                    if other != sender and not ranks & ~lacking and self.links[other].activity:
                        self.links[other].notify(match)
            reached = {}
        if push.round > INIT_ROUND and push.hi - push.lo > CHUNK_VALUES and push.segment in self.segments:
            reached[push.segment] = Match(push.segment, push.round, push.hi)
            if len(reached) > _MATCHES_MAX:
                del reached[next(iter(reached))]
        self._recent[sender] = push.priority, reached

    def _segment(self, number: int) -> Segment:
        if number not in self.segments:
            raise ProtocolError(f"segment {number} was never opened")
        return self.segments[number]

    def _open(self, spec: Open) -> Segment:
        assert self._job is not None
        values = (TableValues if spec.key.sparse else DenseValues)(spec, self._updates)
        return self._new_segment(values, self._job, self._everyone)

    def _say_who(self, link: Link, id: int, reader: Reader | None) -> None:
        def answer(ranks: Iterable[int]) -> None:
            link.notify(Missing(id, tuple(ranks)))

        if reader is None:
            answer(())
        else:
            self.segments[reader.pull.segment].inquire(reader, answer)


def _senders(job: Serve) -> dict[int, int]:
    """For each sender, the ranks that it speaks for. A relay's shard hears only the workers of its host."""
    if job.number >= job.servers:
        return {rank: 1 << rank for rank in job.relays[job.number - job.servers]}
    return dict(enumerate([*(1 << rank for rank in range(job.workers)), *map(mask_of, job.relays)]))
