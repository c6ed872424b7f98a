"""An elastic job's segment, whose rounds close without the slow workers if their pushes name a quorum.

Once enough workers have pushed a range, the others have a grace time. What one of them pushes after that
counts towards the next round, and it gets the newest values at once.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from kvserver.core.ranges import RangeMap
from kvserver.core.server.elastic_segment import ElasticSegment
from kvserver.core.server.sums import Contribution
from kvserver.core.server.sync_segment import RoundState
from kvserver.wire.data import INIT_ROUND, Change, Op, Push
from kvserver.wire.update_rules import Quorum, unpack_rule

# A push that is later than this was computed from weights that are long gone, and is dropped.
_LATE_ROUNDS_MAX = 4


class _Wait(NamedTuple):
    round: int
    quorum: Quorum
    until_s: float = math.inf
    """The end of the grace time, once that has begun."""


class QuorumSegment(ElasticSegment):
    _waits: RangeMap[_Wait | None] | None = None
    """None until a push has named a quorum."""

    def contribute(self, ranks: int, push: Push, owned: bool) -> None:
        quorum = unpack_rule(push.rule).quorum
        if quorum is None or push.op not in (Op.SUM, Op.MEAN) or self.values.spec.key.sparse:
            super().contribute(ranks, push, owned)
            return
        waits, self.awaits_quorum = self._allow_late(), True
        super().contribute(ranks, push, owned)
        for lo, hi, wait in list(waits.ranges(push.lo, push.hi)):
            if wait is None or wait.round < push.round:
                waits.assign(lo, hi, _Wait(push.round, quorum))

    def apply(self, change: Change, total: Contribution | None) -> None:
        if unpack_rule(change.rule).quorum is not None and not self.values.spec.key.sparse:
            self._allow_late()
        super().apply(change, total)

    def forget_open(self) -> None:
        super().forget_open()
        if self._waits is not None:
            self._waits = RangeMap(self.values.stored.size, None)

    def _facts(self) -> dict[str, Any]:
        return super()._facts() | {"late": self._waits is not None}

    def _take_facts(self, facts: Mapping[str, Any]) -> None:
        super()._take_facts(facts)
        if facts["late"]:
            self._allow_late()

    def _allow_late(self) -> RangeMap[_Wait | None]:
        # The next round may close while a slow worker's reply is still queued.
        self._waits, self.stable = self._waits or RangeMap(self.values.stored.size, None), False
        return self._waits

    def close_overdue(self, now_s: float) -> bool:
        assert self._waits is not None
        in_grace = self.awaits_quorum = False
        for lo, hi, wait in list(self._waits.ranges(0, self.values.stored.size)):
            if wait is None:
                continue
            for index in (span := self._ranges.split(lo, hi)):
                if (left := self._advance(index, wait, now_s)) is not wait:
                    self._waits.assign(self._ranges.edges[index], self._ranges.edges[index + 1], left)
                self.awaits_quorum |= left is not None
                in_grace |= left is not None and left.until_s < math.inf
            self._ranges.join(span)
        return in_grace

    def _advance(self, index: int, wait: _Wait, now_s: float) -> _Wait | None:
        """Begin a range's grace time or close its round, if that is due. Return what is left to wait for."""
        state, present = self._ranges.states[index], self._everyone.bit_count()
        if state.complete >= wait.round:
            return None
        needed = min(wait.quorum.workers or present // 2 + 1, present)
        if state.op is None or (state.ranks & self._everyone).bit_count() < needed:
            return wait
        if wait.until_s == math.inf:
            wait = wait._replace(until_s=now_s + wait.quorum.grace_s)
        if now_s < wait.until_s:
            return wait
        self._close(index)
        return None

    def _is_late(self, state: RoundState, round: int) -> bool:
        return self._waits is not None and INIT_ROUND <= round <= state.complete

    def _take_late(self, span: range, push: Push, contribution: Contribution | None) -> Sequence[int]:
        edges, states = self._ranges.edges, self._ranges.states
        late = {index for index in span if self._is_late(states[index], push.round)}
        for index in late:
            state = states[index]
            if (
                contribution
                and state.complete - push.round < _LATE_ROUNDS_MAX
                and state.op in (None, push.op)
            ):
                total = self.values.add(edges[index], edges[index + 1], push.op, contribution, state.total)
                states[index] = state._replace(
                    total=total,
                    weights=(math.fsum((*state.weights, push.weight)),),
                    fresh=state.fresh or push.fresh,
                )
        return [index for index in span if index not in late]
