"""An elastic job's segment, whose rounds close without the slow workers if their pushes name a quorum.

Once enough workers have pushed a slice, the others have a grace time. What one of them pushes after that
counts towards the next round, and it gets the newest values at once.
"""

import math
from collections.abc import Mapping
from typing import Any

from kvserver.core.server.elastic_segment import ElasticSegment
from kvserver.core.server.slices import QuorumWait, Slice
from kvserver.core.server.sums import Contribution
from kvserver.wire.data import INIT_ROUND, Change, Op, Push
from kvserver.wire.update_rules import unpack_rule

# A push that is later than this was computed from weights that are long gone, and is dropped.
_LATE_ROUNDS_MAX = 4


class QuorumSegment(ElasticSegment):
    """Once a push has named a quorum it is not `stable`: a round may close while a slow reply is queued."""

    def contribute(self, ranks: int, push: Push, owned: bool) -> None:
        quorum = unpack_rule(push.rule).quorum
        if quorum is None or push.op not in (Op.SUM, Op.MEAN) or self.values.spec.key.sparse:
            super().contribute(ranks, push, owned)
            return
        self.stable, self.awaits_quorum = False, True
        super().contribute(ranks, push, owned)
        for one in self._slices.within(push.lo, push.hi):
            if one.wait is None or one.wait.round < push.round:
                one.wait = QuorumWait(push.round, quorum, math.inf)

    def apply(self, change: Change, total: Contribution | None) -> None:
        if unpack_rule(change.rule).quorum is not None and not self.values.spec.key.sparse:
            self.stable = False
        super().apply(change, total)

    def _facts(self) -> dict[str, Any]:
        return super()._facts() | {"late": not self.stable}

    def _take_facts(self, facts: Mapping[str, Any]) -> None:
        super()._take_facts(facts)
        self.stable &= not facts["late"]

    def close_overdue(self, now_s: float) -> bool:
        for one in self._slices:
            one.wait = one.wait and self._advance(one, one.wait, now_s)
        waits = [one.wait for one in self._slices if one.wait]
        self.awaits_quorum = bool(waits)
        return any(wait.until_s < math.inf for wait in waits)

    def _advance(self, one: Slice, wait: QuorumWait, now_s: float) -> QuorumWait | None:
        """Begin a slice's grace time or close its round, if that is due. Return what is left to wait for."""
        if one.complete >= wait.round:
            return None
        present = self._everyone.bit_count()
        needed = min(wait.quorum.workers or present // 2 + 1, present)
        if one.op is None or (one.ranks & self._everyone).bit_count() < needed:
            return wait
        if wait.until_s == math.inf:
            wait = wait._replace(until_s=now_s + wait.quorum.grace_s)
        if now_s < wait.until_s:
            return wait
        self._close(one)
        return None

    def _is_late(self, one: Slice, round: int) -> bool:
        return not self.stable and INIT_ROUND <= round <= one.complete

    def _take_late(self, slices: list[Slice], push: Push, contribution: Contribution | None) -> list[Slice]:
        in_time = []
        for one in slices:
            if not self._is_late(one, push.round):
                in_time.append(one)
            elif contribution and one.complete - push.round < _LATE_ROUNDS_MAX and one.op in (None, push.op):
                one.total = self.values.add(one.lo, one.hi, push.op, contribution, one.total)
                one.weights = (math.fsum((*one.weights, push.weight)),)
                one.fresh |= push.fresh
        return in_time
