"""Takes the place of rounds in a `dist_async` job, where a push is applied as it arrives.

Each range counts the pushes of every rank. That count is the rank's clock. A pull carries its sender's clock,
and is answered once that push has been applied and no other rank is more than `max_staleness` behind. `init`,
`broadcast` and `all_reduce` still use rounds.
"""

from typing import NamedTuple

from kvserver.core.names import mask_of
from kvserver.core.ranges import RangeMap
from kvserver.core.shard.readers import Outcome, Reader
from kvserver.errors import ProtocolError
from kvserver.wire.data import NO_ROUND, Pull, Push
from kvserver.wire.pages import Page


class _RangeClocks(NamedTuple):
    counts: tuple[int, ...]
    readers: tuple[Reader, ...] = ()


class Clocks:
    def __init__(self, size: int, workers: int, ranks: int, max_staleness: int | None) -> None:
        """`ranks` has a bit for each of the `workers` that pushes here."""
        self._ranks = ranks
        self._max_staleness = max_staleness
        self._gone = 0
        self._clocks = RangeMap(size, _RangeClocks((0,) * workers))

    def read(self, reader: Reader) -> None:
        span = self._clocks.split(reader.pull.lo, reader.pull.hi)
        for index in span:
            counts, readers = self._clocks.states[index]
            self._answer(index, counts, sorted((*readers, reader), key=lambda one: (one.sender, one.id)))
        self._clocks.join(span)

    def is_new(self, rank: int, push: Push) -> bool:
        """False for a repeated push that has been applied before."""
        counts = {state.counts[rank] for state in self._clocks.within(push.lo, push.hi)}
        if push.id < 0 and min(counts) >= push.clock:
            return False
        if counts != {push.clock - 1}:
            raise ProtocolError(f"push {push.clock} of rank {rank} is out of order")
        return True

    def advance(self, lo: int, hi: int, rank: int, clock: int) -> None:
        for index in (span := self._clocks.split(lo, hi)):
            counts, readers = self._clocks.states[index]
            self._answer(index, (*counts[:rank], clock, *counts[rank + 1 :]), list(readers))
        self._clocks.join(span)

    def drop_readers(self) -> None:
        self._clocks.states[:] = [_RangeClocks(counts) for counts, _ in self._clocks.states]

    def replica_page(self) -> Page:
        ranges = self._clocks.ranges(0, self._clocks.edges[-1])
        return Page(facts={"clocks": [(lo, hi, state.counts) for lo, hi, state in ranges]})

    def load(self, page: Page) -> None:
        for lo, hi, counts in page.facts["clocks"]:
            self._clocks.assign(lo, hi, _RangeClocks(tuple(counts)))

    def awaited(self, pull: Pull) -> int:
        states = self._clocks.within(pull.lo, pull.hi)
        return mask_of({rank for state in states for rank in self._behind(state.counts, pull)})

    def abandon(self, gone: int) -> None:
        """A worker that has left no longer counts towards `max_staleness`."""
        if gone != self._gone:
            self._gone = gone
            for index, (counts, readers) in enumerate(self._clocks.states):
                self._answer(index, counts, list(readers))

    def _behind(self, counts: tuple[int, ...], pull: Pull) -> list[int]:
        least = 0 if self._max_staleness is None else pull.clock - self._max_staleness
        present = self._ranks & ~self._gone
        return [rank for rank, count in enumerate(counts) if count < least and present >> rank & 1]

    def _answer(self, index: int, counts: tuple[int, ...], readers: list[Reader]) -> None:
        waiting = []
        for reader in readers:
            if counts[reader.sender] < reader.pull.clock or self._behind(counts, reader.pull):
                waiting.append(reader)
            else:
                lo, hi = self._clocks.edges[index : index + 2]
                reader.offer(lo, hi, Outcome(NO_ROUND, 0.0, True), stable=False)
        self._clocks.states[index] = _RangeClocks(counts, tuple(waiting))
