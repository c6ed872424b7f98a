"""A segment with synchronous rounds: tracks who has pushed to each range, and who waits for the result.

A range has at most one open round, because a worker holds back its next push of a key until it has received
all replies for the previous one. For the same reason a stored value cannot change while a reply refers to it:
the next round needs that reader's push.

With copies, a complete round is first sent to them, and closes only when they have it. So whatever a worker
has seen is on every copy, and whatever a copy lacks is still kept by the workers.
"""

import functools
import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from kvserver.core.names import left_text, ranks_in
from kvserver.core.ranges import RangeMap
from kvserver.core.server.readers import Outcome, Reader
from kvserver.core.server.segment import Segment
from kvserver.core.server.sums import Contribution
from kvserver.core.server.values import Snapshot, Undo, Values
from kvserver.errors import Mismatch, ProtocolError, WorkerLost
from kvserver.wire.data import INIT_ROUND, NO_ROUND, NO_VALUE, Change, ChangeKind, Op, Pull, Push
from kvserver.wire.tables import Page
from kvserver.wire.update_rules import unpack_rule


@dataclass(eq=False, slots=True)
class KeptContribution:
    """A contribution kept whole, so that it can be added in rank order."""

    ranks: int
    contribution: Contribution


class RoundState(NamedTuple):
    """The state of one range. Its tuples are sorted, so that ranges with the same history can merge."""

    last: Outcome
    readers: tuple[Reader, ...] = ()
    ranks: int = 0
    """A bit for each rank that has contributed to the open round."""
    op: Op | None = None
    rule: bytes | None = None
    """The update rule of the pushes with data. None until there is such a push."""
    weights: tuple[float, ...] = ()
    total: Contribution | None = None
    """The running total of the pushes with data."""
    kept: tuple[KeptContribution, ...] = ()
    refusal: tuple[str, str] | None = None
    """Why the open round can never close: an error's class and text."""
    round: int = INIT_ROUND
    """The open round. Valid only once `op` is set."""
    idle_rule: bytes = b""
    """The update rule of a push without data, if that rule has an optimizer."""
    fresh: bool = False
    """A push has asked for the residual to be dropped."""
    closing: int = NO_VALUE
    """The newest complete round, while it waits for the copies."""

    @property
    def complete(self) -> int:
        """The newest round that takes no more pushes."""
        return max(self.last.round, self.closing)


class SyncSegment(Segment):
    stable = True
    """Whether stored values stay unchanged until all their readers have received them."""

    def __init__(self, values: Values, everyone: int, deterministic: bool) -> None:
        """`everyone` has a bit for each rank that a round needs."""
        self.values = values
        self._everyone = everyone
        self._deterministic = deterministic
        self._ranges = RangeMap(values.stored.size, RoundState(Outcome(NO_VALUE, 0.0, False)))
        self._keeps_previous = False
        self._previous: tuple[int, Undo] | None = None
        """The newest round that any range has closed, and the values before it."""

    def read(self, reader: Reader) -> None:
        self._check_range(reader.pull.lo, reader.pull.hi)
        if self.log is not None and reader.pull.round == NO_ROUND:
            self.log.then(functools.partial(self._read, reader))
        else:
            self._read(reader)

    def _read(self, reader: Reader) -> None:
        pull = reader.pull
        edges, states = self._ranges.edges, self._ranges.states
        span = self._ranges.split(pull.lo, pull.hi)
        for index in span:
            state = states[index]
            if pull.round in (state.last.round, NO_ROUND) or (
                pull.round < state.last.round and (pull.id < 0 or self._is_late(state, pull.round))
            ):
                reader.offer(edges[index], edges[index + 1], state.last, self.stable)
            elif state.refusal:
                reader.reject(edges[index], edges[index + 1], *state.refusal)
            else:
                if not state.last.round < pull.round <= state.closing:
                    _check_next(state, pull.round)
                readers = sorted((*state.readers, reader), key=lambda reader: (reader.sender, reader.id))
                states[index] = RoundState(state.last, tuple(readers), *state[2:])
        self._ranges.join(span)

    def contribute(self, ranks: int, push: Push, owned: bool) -> None:
        self._check_range(push.lo, push.hi)
        if push.op is Op.RESTORE:
            if not (push.id < 0 and self.values.has_loaded(push.data or b"")):
                self._write(push)
            return
        if push.op > Op.RESTORE:
            raise ProtocolError(f"a {push.op.name.lower()} of a key that is no published model")
        contribution = None if push.data is None else self.values.decode(push, push.data, owned)
        edges, states = self._ranges.edges, self._ranges.states
        span = self._ranges.split(push.lo, push.hi)
        needed, kept = self._needed(push.round), None
        if push.id < 0:
            in_time: Sequence[int] = [index for index in span if states[index].complete < push.round]
        else:
            in_time = self._take_late(span, push, contribution)
        for index in in_time:
            check_push(states[index], ranks & needed, push)
        if self._deterministic and contribution is not None and needed != ranks:
            kept, contribution = KeptContribution(ranks, contribution.kept()), None
        for index in in_time:
            lo, hi, old = edges[index], edges[index + 1], states[index]
            complete, total = not needed & ~(old.ranks | ranks), old.total
            if contribution is not None and not complete:
                total = self.values.add(lo, hi, push.op, contribution, total)
            state = RoundState(
                old.last,
                old.readers,
                old.ranks | ranks,
                push.op,
                old.rule if push.data is None else push.rule,
                tuple(sorted((*old.weights, push.weight))),
                total,
                (*old.kept, kept) if kept else old.kept,
                old.refusal,
                push.round,
                push.rule if push.data is None and unpack_rule(push.rule).optimizer else old.idle_rule,
                old.fresh or push.fresh,
                old.closing,
            )
            states[index] = self._complete(lo, hi, state, push, contribution) if complete else state
        self._ranges.join(span)

    def borrows(self, lo: int, hi: int) -> bool:
        return any(state.total and not state.total.owned for state in self._ranges.within(lo, hi))

    def keep(self, lo: int, hi: int) -> None:
        edges, states = self._ranges.edges, self._ranges.states
        for index in self._ranges.overlapping(lo, hi):
            if (total := states[index].total) is not None and not total.owned:
                kept = self.values.keep(edges[index], edges[index + 1], total)
                states[index] = states[index]._replace(total=kept)

    def awaited(self, pull: Pull) -> int:
        return self.missing(pull.lo, pull.hi, pull.round)

    def missing(self, lo: int, hi: int, round: int) -> int:
        ranks = 0
        for state in self._ranges.within(lo, hi):
            if state.complete < round:
                ranks |= self._needed(round) & ~state.ranks
        return ranks

    def abandon(self, gone: int) -> None:
        for index, state in enumerate(self._ranges.states):
            round = state.readers[0].pull.round if state.readers else NO_VALUE
            if round > state.complete and (lacking := gone & self._needed(round) & ~state.ranks):
                self._reject_readers(index, WorkerLost.__name__, left_text(ranks_in(lacking)))

    def closed_rounds(self, lo: int, hi: int) -> list[tuple[int, int, int]]:
        self._check_range(lo, hi)
        return [(start, end, state.last.round) for start, end, state in self._ranges.ranges(lo, hi)]

    def mark_initialised(self, lo: int, hi: int) -> None:
        states = self._ranges.states
        for index in (span := self._split(lo, hi)):
            if states[index].last.round == NO_VALUE:
                states[index] = states[index]._replace(last=Outcome(INIT_ROUND, 1.0, True))
        self._ranges.join(span)

    def keep_previous_round(self) -> None:
        self._keeps_previous = True

    def go_back_to(self, round: int | None) -> None:
        previous, self._previous, self._keeps_previous = self._previous, None, False
        if previous is not None:
            (previous[1].put_back if round is not None and previous[0] > round else previous[1].close)()

    def apply(self, change: Change, total: Contribution | None) -> None:
        lo, hi, states = change.lo, change.hi, self._ranges.states
        self._check_range(lo, hi)
        if change.kind is ChangeKind.WRITE:
            self.values.load(lo, hi, change.data or b"")
            return
        rule = None if total is None else change.rule
        self._close_values(lo, hi, change.op, rule, change.rule, change.fresh, total, None, change.weight)
        outcome = Outcome(change.round, change.weight, total is not None)
        for index in (span := self._ranges.split(lo, hi)):
            state = states[index]
            for reader in state.readers:
                if reader.pull.round <= change.round:
                    reader.offer(
                        self._ranges.edges[index], self._ranges.edges[index + 1], outcome, self.stable
                    )
            states[index] = state._replace(
                last=outcome,
                readers=tuple(one for one in state.readers if one.pull.round > change.round),
                closing=state.closing if state.closing > change.round else NO_VALUE,
            )
        self._ranges.join(span)

    def is_closing(self, lo: int, hi: int) -> bool:
        return any(state.closing != NO_VALUE for state in self._ranges.within(lo, hi))

    def forget_open(self) -> None:
        self._ranges.states[:] = [RoundState(state.last) for state in self._ranges.states]
        self._ranges.join(range(len(self._ranges.states)))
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
        ranges = self._ranges.ranges(0, self.values.stored.size)
        return {"rounds": [(lo, hi, *state.last) for lo, hi, state in ranges]}

    def _take_facts(self, facts: Mapping[str, Any]) -> None:
        for lo, hi, *last in facts["rounds"]:
            self._ranges.assign(lo, hi, RoundState(Outcome(*last)))

    def _write(self, push: Push) -> None:
        change = Change(0, push.segment, ChangeKind.WRITE, push.lo, push.hi, op=push.op, data=push.data)
        if self.log is None:
            self.apply(change, None)
        else:
            self.log.add(change._replace(data=bytes(push.data or b"")), None, push.priority)

    def _is_late(self, state: RoundState, round: int) -> bool:
        """Whether that round has rightly closed without the sender."""
        return False

    def _take_late(self, span: range, push: Push, contribution: Contribution | None) -> Sequence[int]:
        """Deal with the ranges for which a push is late, and return the others."""
        return span

    def _reject_readers(self, index: int, kind: str, text: str) -> None:
        edges, states = self._ranges.edges, self._ranges.states
        for reader in states[index].readers:
            reader.reject(edges[index], edges[index + 1], kind, text)
        states[index] = states[index]._replace(readers=(), refusal=(kind, text))

    def _needed(self, round: int) -> int:
        return self._everyone & 1 if round == INIT_ROUND else self._everyone

    def _check_range(self, lo: int, hi: int) -> None:
        if not 0 <= lo < hi <= self.values.stored.size:
            raise ProtocolError(f"range {lo}:{hi} of a segment of {self.values.stored.size} values")

    def _split(self, lo: int, hi: int) -> range:
        self._check_range(lo, hi)
        return self._ranges.split(lo, hi)

    def _complete(
        self, lo: int, hi: int, state: RoundState, push: Push, last: Contribution | None
    ) -> RoundState:
        """Close a round to which all have contributed. Only the `last` term has yet to be added."""
        if self._keeps_previous and push.round > (self._previous[0] if self._previous else INIT_ROUND):
            if self._previous:
                self._previous[1].close()
            self._previous = push.round, self.values.keep_old()
        # `fsum` does not depend on the order of arrival, so all ranges of a key report the same weight.
        weight, total = math.fsum(state.weights), state.total
        for kept in sorted(state.kept, key=lambda kept: kept.ranks):
            total = self.values.add(lo, hi, push.op, kept.contribution, total)
        if self.log is None:
            self._close_values(lo, hi, push.op, state.rule, state.idle_rule, state.fresh, last, total, weight)
            return self._publish(lo, hi, state, Outcome(push.round, weight, state.rule is not None))
        rule = state.idle_rule if state.rule is None else state.rule
        segment = self.values.spec.segment
        change = Change(
            0, segment, ChangeKind.CLOSE, lo, hi, push.round, 0, push.op, rule, weight, state.fresh
        )
        total = None if state.rule is None else self.values.combine(lo, hi, push.op, last, total)
        self.log.add(change, total, max((reader.priority for reader in state.readers), default=push.priority))
        return RoundState(state.last, state.readers, closing=push.round)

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

    def _publish(self, lo: int, hi: int, state: RoundState, outcome: Outcome) -> RoundState:
        for reader in state.readers:
            reader.offer(lo, hi, outcome, self.stable)
        return RoundState(outcome)


def check_push(state: RoundState, ranks: int, push: Push) -> None:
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


def _check_next(state: RoundState, round: int) -> None:
    # A key that did not come from `init` skips the round that `init` fills.
    if round not in ((last := state.complete) + 1, max(last, INIT_ROUND) + 1):
        raise ProtocolError(f"got round {round}, but the last closed round is {last}")
