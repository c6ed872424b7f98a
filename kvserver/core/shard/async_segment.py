"""A segment of a `dist_async` job: a push is applied as it arrives.

Each range counts the pushes of every rank. That count is the rank's clock. A pull carries its sender's clock,
and is answered once that push has been applied and no other rank is more than `max_staleness` behind. `init`,
`broadcast` and `all_reduce` still use synchronous rounds.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

from kvserver.core.names import mask_of
from kvserver.core.ranges import RangeMap
from kvserver.core.shard.readers import Outcome, Reader
from kvserver.core.shard.sums import Contribution
from kvserver.core.shard.sync_segment import SyncSegment
from kvserver.core.shard.values import Values
from kvserver.errors import ProtocolError
from kvserver.wire.data import NO_ROUND, Change, ChangeKind, Op, Pull, Push
from kvserver.wire.update_rules import unpack_rule


class _Clocks(NamedTuple):
    counts: tuple[int, ...]
    readers: tuple[Reader, ...] = ()


class AsyncSegment(SyncSegment):
    stable = False

    def __init__(self, values: Values, everyone: int, max_staleness: int | None) -> None:
        super().__init__(values, everyone, deterministic=False)
        self._max_staleness = max_staleness
        self._gone = 0
        self._clocks = RangeMap(values.stored.size, _Clocks((0,) * everyone.bit_length()))

    def _read(self, reader: Reader) -> None:
        pull = reader.pull
        if pull.round != NO_ROUND:
            super()._read(reader)
            return
        self._slices.check_range(pull.lo, pull.hi)
        span = self._clocks.split(pull.lo, pull.hi)
        for index in span:
            counts, readers = self._clocks.states[index]
            self._answer(index, counts, sorted((*readers, reader), key=lambda one: (one.sender, one.id)))
        self._clocks.join(span)

    def contribute(self, ranks: int, push: Push, owned: bool) -> None:
        if push.round != NO_ROUND or push.op is Op.RESTORE:
            super().contribute(ranks, push, owned)
            return
        self._slices.check_range(push.lo, push.hi)
        rank = ranks.bit_length() - 1
        counts = {state.counts[rank] for state in self._clocks.within(push.lo, push.hi)}
        if push.id < 0 and min(counts) >= push.clock:
            return
        if push.op not in (Op.SUM, Op.MEAN) or counts != {push.clock - 1}:
            raise ProtocolError(f"push {push.clock} of rank {rank} is out of order")
        # The mean of one push is that push, whatever its weight.
        alone = push._replace(scale=1.0) if push.op is Op.MEAN else push
        contribution = None if push.data is None else self.values.decode(alone, push.data, owned)
        change = Change(0, push.segment, ChangeKind.ADD, push.lo, push.hi, push.clock, rank, rule=push.rule)
        if self.log is None:
            self.apply(change, contribution)
        else:
            total = contribution and self.values.combine(push.lo, push.hi, push.op, contribution, None)
            self.log.add(change, total, push.priority)

    def apply(self, change: Change, total: Contribution | None) -> None:
        if change.kind is not ChangeKind.ADD:
            super().apply(change, total)
            return
        lo, hi, rank, clock = change.lo, change.hi, change.rank, change.round
        if clock == 1:
            self.mark_initialised(lo, hi)
        if total is not None:
            self.values.apply_async(lo, hi, unpack_rule(change.rule), total)
        for index in (span := self._clocks.split(lo, hi)):
            counts, readers = self._clocks.states[index]
            self._answer(index, (*counts[:rank], clock, *counts[rank + 1 :]), list(readers))
        self._clocks.join(span)

    def forget_open(self) -> None:
        super().forget_open()
        self._clocks.states[:] = [_Clocks(counts) for counts, _ in self._clocks.states]

    def _facts(self) -> dict[str, Any]:
        ranges = self._clocks.ranges(0, self.values.stored.size)
        clocks = [(lo, hi, state.counts) for lo, hi, state in ranges if any(state.counts)]
        return super()._facts() | {"clocks": clocks}

    def _take_facts(self, facts: Mapping[str, Any]) -> None:
        super()._take_facts(facts)
        for lo, hi, counts in facts.get("clocks", ()):
            self._clocks.assign(lo, hi, _Clocks(tuple(counts)))

    def awaited(self, pull: Pull) -> int:
        if pull.round != NO_ROUND:
            return super().awaited(pull)
        states = self._clocks.within(pull.lo, pull.hi)
        return mask_of({rank for state in states for rank in self._behind(state.counts, pull)})

    def abandon(self, gone: int) -> None:
        """A worker that has left no longer counts towards `max_staleness`."""
        super().abandon(gone)
        if gone != self._gone:
            self._gone = gone
            for index, (counts, readers) in enumerate(self._clocks.states):
                self._answer(index, counts, list(readers))

    def _behind(self, counts: tuple[int, ...], pull: Pull) -> list[int]:
        least = 0 if self._max_staleness is None else pull.clock - self._max_staleness
        return [rank for rank, count in enumerate(counts) if count < least and not self._gone >> rank & 1]

    def _answer(self, index: int, counts: tuple[int, ...], readers: list[Reader]) -> None:
        waiting = []
        for reader in readers:
            if counts[reader.sender] < reader.pull.clock or self._behind(counts, reader.pull):
                waiting.append(reader)
            else:
                lo, hi = self._clocks.edges[index : index + 2]
                reader.offer(lo, hi, Outcome(NO_ROUND, 0.0, True), stable=False)
        self._clocks.states[index] = _Clocks(counts, tuple(waiting))
