"""An elastic job's segment, whose rounds close without the slow workers if their pushes name a quorum.

Once enough workers have pushed a slice, the others have a grace time. What one of them pushes after that
counts towards the next round, and its answer is the newest values.

A worker keeps a push only until it is answered, and a new primary begins the open round anew. So each slice
has a `Lateness`, which its copies share: who has yet to push the last rounds, and the sum of the late pushes.
A late push is answered once that has it.
"""

import itertools
import math
from collections.abc import Mapping
from typing import Any

from kvserver.core.names import mask_of, ranks_in
from kvserver.core.shard.elastic_segment import ElasticSegment
from kvserver.core.shard.readers import Reader
from kvserver.core.shard.slices import PUNCTUAL, Lateness, QuorumWait, Slice
from kvserver.core.shard.sums import Contribution
from kvserver.core.shard.values import Snapshot
from kvserver.wire.data import INIT_ROUND, NO_VALUE, Change, ChangeKind, Op, Push
from kvserver.wire.tables import Page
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
        if change.kind is ChangeKind.MISSED:
            self._note_missed(change)
        elif change.kind is ChangeKind.LATE:
            self._note_late(change, total)
        else:
            if unpack_rule(change.rule).quorum is not None and not self.values.spec.key.sparse:
                self.stable = False
            super().apply(change, total)
            for one in () if self.stable else self._slices.within(change.lo, change.hi):
                _drop_counted(one)

    def forget_open(self) -> None:
        super().forget_open()
        for one in self._slices:
            _drop_counted(one)
            missed = tuple(pair for pair in one.late.missed if pair[0] <= one.last.round)
            one.late = late = one.late._replace(missed=missed, readers=())
            if late.total is not None:
                one.total, one.weights, one.fresh = self._copy(one, late.total), (late.weight,), late.fresh

    def snapshot(self) -> Snapshot:
        pages, close = super().snapshot()
        late = [self._page(one) for one in self._slices if one.late != PUNCTUAL]
        return Snapshot(itertools.chain(pages, late), close)

    def fill(self, page: Page) -> None:
        if "lateness" not in page.facts:
            super().fill(page)
            return
        lo, hi, missed, round, weight, fresh = page.facts["lateness"]
        total = Contribution(lo, page.arrays["total"].copy(), 1.0, True) if page.arrays else None
        masks = tuple((number, mask_of(ranks)) for number, ranks in missed)
        for one in self._slices.cut(lo, hi):
            one.late = Lateness(masks, (), total, round, weight, fresh)

    def _page(self, one: Slice) -> Page:
        missed, _, total, *rest = one.late
        facts = one.lo, one.hi, [(round, ranks_in(ranks)) for round, ranks in missed], *rest
        return Page({} if total is None else {"total": self._copy(one, total).values}, {"lateness": facts})

    def _facts(self) -> dict[str, Any]:
        return super()._facts() | {"late": not self.stable}

    def _take_facts(self, facts: Mapping[str, Any]) -> None:
        super()._take_facts(facts)
        self.stable &= not facts.get("late")

    def close_overdue(self, now_s: float) -> bool:
        for one in self._slices:
            one.wait = one.wait and self._advance(one, one.wait, now_s)
            _drop_counted(one)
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
        self._close_without_the_slow(one)
        return None

    def _close_without_the_slow(self, one: Slice) -> None:
        slow = self._everyone & ~one.ranks
        data = slow.to_bytes(slow.bit_length() // 8 + 1, "little")
        change = Change(0, self.values.spec.segment, ChangeKind.MISSED, one.lo, one.hi, one.round, data=data)
        self._note_missed(change)  # At once, since their pushes may come before the copies have it.
        if self.log is not None:
            self.log.add(change, None, max((reader.priority for reader in one.readers), default=0))
        one.readers = tuple(reader for reader in one.readers if not self._holds_back(one, reader))
        self._close(one)

    def _note_missed(self, change: Change) -> None:
        self.stable, slow = False, int.from_bytes(change.data or b"", "little")
        for one in self._slices.cut(change.lo, change.hi):
            missed = dict(one.late.missed) | {change.round: slow}
            one.late = one.late._replace(
                missed=tuple(pair for pair in missed.items() if pair[0] > max(missed) - _LATE_ROUNDS_MAX),
                readers=tuple(reader for reader in one.late.readers if self._everyone >> reader.sender & 1),
            )

    def _holds_back(self, one: Slice, reader: Reader) -> bool:
        if is_owed := one.late.lacks(reader.sender, reader.pull.round):
            one.late = one.late._replace(readers=(*one.late.readers, reader))
        return is_owed

    def _is_late(self, one: Slice, round: int) -> bool:
        return not self.stable and INIT_ROUND <= round <= one.complete

    def _take_late(
        self, slices: list[Slice], ranks: int, push: Push, contribution: Contribution | None
    ) -> list[Slice]:
        in_time = [one for one in slices if not self._is_late(one, push.round)]
        rank, segment = ranks.bit_length() - 1, self.values.spec.segment
        for one in [one for one in slices if self._is_late(one, push.round)]:
            change = Change(0, segment, ChangeKind.LATE, one.lo, one.hi, push.round, rank, push.op)
            total = None
            # A push that is repeated after a move may have counted before.
            counts = one.late.lacks(rank, push.round) and one.complete - push.round < _LATE_ROUNDS_MAX
            if contribution and counts and one.op in (None, push.op):
                change = change._replace(weight=push.weight, fresh=push.fresh)
                total = self._copy(one, contribution)
                one.total = self.values.add(one.lo, one.hi, push.op, contribution, one.total)
                one.weights = (math.fsum((*one.weights, push.weight)),)
                one.fresh |= push.fresh
            if self.log is None:
                self._note_late(change, total)
            else:
                self.log.add(change, total, push.priority)
        return in_time

    def _note_late(self, change: Change, total: Contribution | None) -> None:
        rank, round = change.rank, change.round
        for one in self._slices.cut(change.lo, change.hi):
            _drop_counted(one)
            late = one.late
            if total is not None:
                late = late._replace(
                    total=self.values.add(one.lo, one.hi, change.op, total.kept(), late.total),
                    round=one.last.round + 1,
                    weight=late.weight + change.weight,
                    fresh=late.fresh or change.fresh,
                )
            masks = ((number, ranks & ~((number == round) << rank)) for number, ranks in late.missed)
            answered = [own for own in late.readers if (own.sender, own.pull.round) == (rank, round)]
            one.late = late._replace(
                missed=tuple(pair for pair in masks if pair[1]),
                readers=tuple(reader for reader in late.readers if reader not in answered),
            )
            for reader in answered:
                reader.offer(one.lo, one.hi, one.last, self.stable)

    def _copy(self, one: Slice, total: Contribution) -> Contribution:
        own = Contribution(one.lo, total.view(one.lo, one.hi).copy(), total.scale, True)
        return self.values.keep(one.lo, one.hi, own)


def _drop_counted(one: Slice) -> None:
    """Forget the sum of the late pushes once their round has closed."""
    if NO_VALUE < one.late.round <= one.last.round:
        one.late = Lateness(one.late.missed, one.late.readers)
