"""A segment with synchronous rounds: tracks who has pushed to each slice, and who waits for the result.

A slice has at most one open round, because a worker holds back its next push of a key until it has received
all replies for the previous one. For the same reason a stored value cannot change while a reply refers to it:
the next round needs that reader's push.

With copies, a complete round is first sent to them, and closes only when they have it. So whatever a worker
has seen is on every copy, and whatever a copy lacks is still kept by the workers.
"""

import functools
import itertools
import math
from collections.abc import Mapping
from typing import Any

from kvserver.core.names import left_text, ranks_in
from kvserver.core.shard.readers import Outcome, Reader
from kvserver.core.shard.segment import Segment
from kvserver.core.shard.slices import KeptContribution, Slice, Slices
from kvserver.core.shard.sums import Contribution
from kvserver.core.shard.values import Snapshot, Undo, Values
from kvserver.errors import Mismatch, ProtocolError, WorkerLost
from kvserver.wire.data import INIT_ROUND, NO_ROUND, NO_VALUE, Change, ChangeKind, Op, Pull, Push
from kvserver.wire.tables import Page
from kvserver.wire.update_rules import unpack_rule

_FIRST_OUTSIDE_ROUNDS = Op.RESTORE


class SyncSegment(Segment):
    stable = True
    """Whether stored values stay unchanged until all their readers have received them."""

    def __init__(self, values: Values, everyone: int, deterministic: bool) -> None:
        """`everyone` has a bit for each rank that a round needs."""
        self.values = values
        self._everyone = everyone
        self._deterministic = deterministic
        self._slices = Slices(values.stored.size)
        self._keeps_previous = False
        self._previous: tuple[int, Undo] | None = None
        """The newest round that any range has closed, and the values before it."""

    def read(self, reader: Reader) -> None:
        if self.log is not None and reader.pull.round == NO_ROUND:
            self._slices.check_range(reader.pull.lo, reader.pull.hi)
            self.log.then(functools.partial(self._read, reader))
        else:
            self._read(reader)

    def _read(self, reader: Reader) -> None:
        pull = reader.pull
        round = pull.round
        for one in self._slices.cut(pull.lo, pull.hi):
            if not self.stable and self._holds_back(one, reader):
                continue
            last = one.last.round
            if round in (last, NO_ROUND) or (round < last and (pull.id < 0 or self._is_late(one, round))):
                reader.offer(one.lo, one.hi, one.last, self.stable)
            elif one.refusal:
                reader.reject(one.lo, one.hi, *one.refusal)
            else:
                if round != last + 1 and not last < round <= one.closing:
                    _check_next(one, round)
                one.readers += (reader,)

    def contribute(self, ranks: int, push: Push, owned: bool) -> None:
        id, _, lo, hi, round, _, priority, op, rule, weight, _, fresh, _, data = push
        slices = self._slices.cut(lo, hi, merges=True)
        if op >= _FIRST_OUTSIDE_ROUNDS:
            self._restore(push, NO_ROUND if ranks else INIT_ROUND)
            return
        contribution = None if data is None else self.values.decode(push, data, owned)
        needed, kept = self._needed(round), None
        if not self.stable:
            slices = self._take_late(slices, ranks, push, contribution)
        if id < 0:
            slices = [one for one in slices if one.complete < round]
        for one in slices:
            check_push(one, ranks & needed, push)
        if self._deterministic and contribution is not None and needed != ranks:
            kept, contribution = KeptContribution(ranks, contribution.kept()), None
        for one in slices:
            one.ranks |= ranks
            one.op, one.round = op, round
            one.weights += (weight,)
            one.fresh |= fresh
            if data is not None:
                one.rule = rule
            elif unpack_rule(rule).optimizer:
                one.idle_rule = rule
            if kept:
                one.kept += (kept,)
            if not needed & ~one.ranks:
                self._complete(one, priority, contribution)
            elif contribution is not None:
                one.total = self.values.add(one.lo, one.hi, op, contribution, one.total)

    def borrows(self, lo: int, hi: int) -> bool:
        return any(one.total and not one.total.owned for one in self._slices.within(lo, hi))

    def keep(self, lo: int, hi: int) -> None:
        for one in self._slices.within(lo, hi):
            if one.total is not None and not one.total.owned:
                one.total = self.values.keep(one.lo, one.hi, one.total)

    def awaited(self, pull: Pull) -> int:
        return self.missing(pull.lo, pull.hi, pull.round)

    def missing(self, lo: int, hi: int, round: int) -> int:
        ranks = 0
        for one in self._slices.within(lo, hi):
            if one.complete < round:
                ranks |= self._needed(round) & ~one.ranks
        return ranks

    def abandon(self, gone: int) -> None:
        for one in self._slices:
            round = max((reader.pull.round for reader in one.readers), default=NO_VALUE)
            if round > one.complete and (lacking := gone & self._needed(round) & ~one.ranks):
                reject_readers(one, WorkerLost.__name__, left_text(ranks_in(lacking)))

    def closed_rounds(self, lo: int, hi: int) -> list[tuple[int, int, int]]:
        self._slices.check_range(lo, hi)
        by_round = itertools.groupby(self._slices.within(lo, hi), lambda one: one.last.round)
        runs = [(round, list(run)) for round, run in by_round]
        return [(max(lo, run[0].lo), min(hi, run[-1].hi), round) for round, run in runs]

    def mark_initialised(self, lo: int, hi: int) -> None:
        for one in self._slices.cut(lo, hi):
            if one.last.round == NO_VALUE:
                one.last = Outcome(INIT_ROUND, 1.0, True)

    def keep_previous_round(self) -> None:
        self._keeps_previous = True

    def go_back_to(self, round: int | None) -> None:
        previous, self._previous, self._keeps_previous = self._previous, None, False
        if previous is not None:
            (previous[1].put_back if round is not None and previous[0] > round else previous[1].close)()

    def apply(self, change: Change, total: Contribution | None) -> None:
        lo, hi, slices = change.lo, change.hi, self._slices.cut(change.lo, change.hi, merges=True)
        if change.kind is ChangeKind.WRITE:
            self.values.load(lo, hi, change.data or b"")
            if change.round == INIT_ROUND:
                self.mark_initialised(lo, hi)
            return
        if self._keeps_previous:
            self._keep_previous(change.round)
        rule = None if total is None else change.rule
        self._close_values(lo, hi, change.op, rule, change.rule, change.fresh, total, None, change.weight)
        outcome = Outcome(change.round, change.weight, total is not None)
        for one in slices:
            for reader in one.readers:
                if reader.pull.round <= change.round:
                    reader.offer(one.lo, one.hi, outcome, self.stable)
            one.last = outcome
            one.readers = tuple(reader for reader in one.readers if reader.pull.round > change.round)
            if one.closing <= change.round:
                one.closing = NO_VALUE

    def is_closing(self, lo: int, hi: int) -> bool:
        return any(one.closing != NO_VALUE for one in self._slices.within(lo, hi))

    def forget_open(self) -> None:
        for one in self._slices:
            one.clear_round()
            one.readers, one.closing, one.wait = (), NO_VALUE, None
        self.values.forget_open()

    def snapshot(self) -> Snapshot:
        pages, close = self.values.snapshot()
        return Snapshot(itertools.chain(pages, [Page(facts={"segment": self._facts()})]), close)

    def fill(self, page: Page) -> None:
        if "segment" in page.facts:
            self._take_facts(page.facts["segment"])
        else:
            self.values.fill(page)

    def _facts(self) -> dict[str, Any]:
        """What a copy needs besides the values."""
        return {"rounds": [(one.lo, one.hi, *one.last) for one in self._slices]}

    def _take_facts(self, facts: Mapping[str, Any]) -> None:
        for lo, hi, *last in facts["rounds"]:
            for one in self._slices.cut(lo, hi):
                one.last = Outcome(*last)

    def _restore(self, push: Push, round: int) -> None:
        if push.op is not Op.RESTORE:
            raise ProtocolError(f"a {push.op.name.lower()} of a key that is no published model")
        if not (push.id < 0 and self.values.has_loaded(push.data or b"")):
            self._write(push, round)

    def _write(self, push: Push, round: int = NO_ROUND) -> None:
        change = Change(
            0, push.segment, ChangeKind.WRITE, push.lo, push.hi, round, op=push.op, data=push.data
        )
        if self.log is None:
            self.apply(change, None)
        else:
            self.log.add(change._replace(data=bytes(push.data or b"")), None, push.priority)

    def _is_late(self, one: Slice, round: int) -> bool:
        """Whether that round has rightly closed without the sender."""
        return False

    def _holds_back(self, one: Slice, reader: Reader) -> bool:
        """Keep a reader whose own push is late, until that has come. Return whether it is such a one."""
        return False

    def _take_late(
        self, slices: list[Slice], ranks: int, push: Push, contribution: Contribution | None
    ) -> list[Slice]:
        """Deal with the slices for which a push is late, and return the others."""
        return slices

    def _needed(self, round: int) -> int:
        return self._everyone & 1 if round == INIT_ROUND else self._everyone

    def _complete(self, one: Slice, priority: float, last: Contribution | None) -> None:
        """Close a round to which all have contributed. Only the `last` term has yet to be added."""
        lo, hi, op, round, total = one.lo, one.hi, one.op, one.round, one.total
        assert op is not None
        # `fsum` does not depend on the order of arrival, so all slices of a key report the same weight.
        weight = math.fsum(one.weights)
        for kept in sorted(one.kept, key=lambda kept: kept.ranks):
            total = self.values.add(lo, hi, op, kept.contribution, total)
        if self.log is None:
            if self._keeps_previous:
                self._keep_previous(round)
            self._close_values(lo, hi, op, one.rule, one.idle_rule, one.fresh, last, total, weight)
            self._publish(one, Outcome(round, weight, one.rule is not None))
            return
        rule = one.idle_rule if one.rule is None else one.rule
        segment = self.values.spec.segment
        change = Change(0, segment, ChangeKind.CLOSE, lo, hi, round, 0, op, rule, weight, one.fresh)
        total = None if one.rule is None else self.values.combine(lo, hi, op, last, total)
        self.log.add(change, total, max((reader.priority for reader in one.readers), default=priority))
        one.clear_round()
        one.closing = round

    def _keep_previous(self, round: int) -> None:
        if round > (self._previous[0] if self._previous else INIT_ROUND):
            if self._previous:
                self._previous[1].close()
            self._previous = round, self.values.keep_old()

    def _close_values(
        self,
        lo: int,
        hi: int,
        op: Op,
        rule: bytes | None,
        idle_rule: bytes,
        fresh: bool,
        last: Contribution | None,
        so_far: Contribution | None,
        weight: float,
    ) -> None:
        if fresh:
            self.values.drop_residual(lo, hi)
        if rule is not None:
            self.values.close(lo, hi, op, unpack_rule(rule), last, so_far, weight)
        elif op in (Op.SUM, Op.MEAN):
            self.values.close_empty(lo, hi, clears=not idle_rule and (op is Op.SUM or weight > 0))

    def _publish(self, one: Slice, outcome: Outcome) -> None:
        for reader in one.readers:
            reader.offer(one.lo, one.hi, outcome, self.stable)
        one.clear_round()
        one.last, one.readers, one.closing = outcome, (), NO_VALUE


def reject_readers(one: Slice, kind: str, text: str) -> None:
    for reader in one.readers:
        reader.reject(one.lo, one.hi, kind, text)
    one.readers, one.refusal = (), (kind, text)


def check_push(state: Slice, ranks: int, push: Push) -> None:
    if push.round != state.last.round + 1 or state.closing != NO_VALUE:
        _check_next(state, push.round)
    if not ranks or ranks & state.ranks:
        raise ProtocolError(f"round {push.round} expects nothing more from this sender")
    if not 0 <= push.weight < math.inf:
        raise ProtocolError(f"a weight of {push.weight}")
    if state.op is not None and state.op is not push.op:
        raise Mismatch(
            f"rank {ranks_in(ranks)[0]} asked for a {push.op.name.lower()}, "
            f"but rank {ranks_in(state.ranks)[0]} for a {state.op.name.lower()}. "
            "All workers must use the same op in a round."
        )
    if push.data is not None and state.rule is not None and state.rule != push.rule:
        mine, theirs = unpack_rule(push.rule).differences(unpack_rule(state.rule))
        raise Mismatch(
            f"rank {ranks_in(ranks)[0]} pushed with {mine}, "
            f"but rank {ranks_in(state.ranks)[0]} with {theirs}. "
            "All workers must make the same settings, before the same push."
        )


def _check_next(state: Slice, round: int) -> None:
    # A key that did not come from `init` skips the round that `init` fills.
    if round not in ((last := state.complete) + 1, max(last, INIT_ROUND) + 1):
        raise ProtocolError(f"got round {round}, but the last closed round is {last}")
