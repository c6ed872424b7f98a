"""A segment's rounds: who has pushed to each slice, when that is enough, and who waits for the result.

A slice has at most one open round, because a worker holds back its next push of a key until it has received
all replies for the previous one. For the same reason a stored value cannot change while a reply refers to it:
the next round needs that reader's push. Sets of ranks are bit masks.

With replicas, a complete round is first sent to them, and closes only when they have it. So whatever a worker
has seen is on every replica, and whatever a replica lacks can still be resent by the workers.
"""

import itertools
import math
from collections.abc import Callable, Iterable
from enum import Enum
from typing import Protocol

from kvserver.core.names import left_text, ranks_in
from kvserver.core.shard.contents.contents import Contents
from kvserver.core.shard.contents.sums import Contribution
from kvserver.core.shard.readers import Outcome, Reader
from kvserver.core.shard.rounds import quorum
from kvserver.core.shard.rounds.slices import NOBODY_LATE, QuorumWait, Slice, Slices, Summand
from kvserver.core.shard.rounds.undo import Undo
from kvserver.errors import Mismatch, ProtocolError, WorkerLost
from kvserver.wire.data import INIT_ROUND, NO_VALUE, Change, ChangeKind, Op, Push
from kvserver.wire.pages import Page
from kvserver.wire.update_rules import Quorum, unpack_rule

_FIRST_OUTSIDE_ROUNDS = Op.LOAD


class ClosingRule(Enum):
    ALL = "all"
    """A round needs every worker, and fails if one has left."""
    SURVIVORS = "survivors"
    """In an elastic job: it needs those that remain. A slice closes once, so they all get the same bytes."""
    QUORUM = "quorum"
    """As `SURVIVORS`, until a grace time has passed. It applies from the first push that names a quorum."""


_ALL, _QUORUM = ClosingRule.ALL, ClosingRule.QUORUM


class ChangeLog(Protocol):
    """Holds back each change until all replicas have it. It calls nothing from within these methods."""

    def add(self, change: Change, total: Contribution | None, priority: float) -> None:
        """Send a change, and later call the segment's `apply`."""

    def then(self, action: Callable[[], None]) -> None:
        """Call `action` once the changes so far have been applied."""


class Rounds:
    def __init__(self, contents: Contents, everyone: int, closing: ClosingRule, deterministic: bool) -> None:
        self.contents = contents
        self.slices = Slices(contents.stored.size)
        self.log: ChangeLog | None = None
        self.undo: Undo | None = None
        self.stable = True
        """Whether stored values stay unchanged until all their readers have received them."""
        self.awaits_quorum = False
        """While it is set, the shard calls `close_overdue`."""
        self._everyone = everyone
        self._closing = closing
        self._deterministic = deterministic

    def read(self, reader: Reader) -> None:
        """Offer or reject each part of the reader's range exactly once: now, or when it is ready."""
        pull, has_quorum = reader.pull, self._closing is _QUORUM
        round = pull.round
        for one in self.slices.cut(pull.lo, pull.hi):
            if has_quorum and quorum.defer(one, reader):
                continue
            last = one.last.round
            if round == last or (round < last and (pull.id < 0 or (has_quorum and round >= INIT_ROUND))):
                reader.offer(one.lo, one.hi, one.last, self.stable)
            elif one.refusal:
                reader.reject(one.lo, one.hi, *one.refusal)
            else:
                if round != last + 1 and not last < round <= one.closing:
                    _check_next(one, round)
                one.readers += (reader,)

    def contribute(self, ranks: int, push: Push, owned: bool) -> None:
        """Take a push that counts for `ranks`, and answer the readers that were waiting for it.

        Raises `Mismatch` if the round began with another op or rule, and then changes no value. Unless the
        payload is `owned`, the shard calls `copy_borrowed` before it acknowledges the push.
        """
        id, _, lo, hi, round, _, priority, op, rule, weight, _, fresh, summed, _, data = push
        slices = self.slices.cut(lo, hi, merges=True)
        if id < 0 or summed:
            # Once one worker repeats its part of a host's sum, all do. So whichever comes second is skipped.
            slices = [one for one in slices if not (one.round == round and one.ranks & ranks)]
        if op >= _FIRST_OUTSIDE_ROUNDS:
            raise ProtocolError(f"a {op.name.lower()} in a round")
        contribution = None if data is None else self.contents.decode(push, data, owned)
        if self._closing is not _ALL:
            if op in (Op.BROADCAST, Op.SEED):
                self._offer_value(slices, ranks, push, contribution)
                return
            if unpack_rule(rule).quorum is not None or self._closing is _QUORUM:
                slices = self._admit_under_quorum(slices, ranks, push, contribution)
        needed, summand = self._needed(round), None
        if id < 0:
            slices = [one for one in slices if one.complete < round]
        for one in slices:
            _check_push(one, ranks & needed, push)
        if self._deterministic and contribution is not None and needed != ranks:
            summand, contribution = Summand(ranks, contribution.retained()), None
        for one in slices:
            one.ranks |= ranks
            one.op, one.round = op, round
            one.weights += (weight,)
            one.fresh |= fresh
            if data is not None:
                one.rule = rule
            elif unpack_rule(rule).optimizer:
                one.idle_rule = rule
            if summand:
                one.summands += (summand,)
            if not needed & ~one.ranks:
                self._complete(one, priority, contribution)
            elif contribution is not None:
                one.total = self.contents.add(one.lo, one.hi, op, contribution, one.total)

    def borrows(self, lo: int, hi: int) -> bool:
        return any(one.total and not one.total.owned for one in self.slices.within(lo, hi))

    def copy_borrowed(self, lo: int, hi: int) -> None:
        for one in self.slices.within(lo, hi):
            if one.total is not None and not one.total.owned:
                one.total = self.contents.own_copy(one.lo, one.hi, one.total)

    def missing(self, lo: int, hi: int, round: int) -> int:
        """The ranks that have yet to push some of `lo:hi` in a round."""
        ranks = 0
        for one in self.slices.within(lo, hi):
            if one.complete < round:
                ranks |= self._needed(round) & ~one.ranks
        return ranks

    def inquire(self, reader: Reader, answer: Callable[[Iterable[int]], None]) -> None:
        """Call `answer` with the ranks that a reader waits for: now, or once that is known."""
        answer(ranks_in(self.missing(reader.pull.lo, reader.pull.hi, reader.pull.round)))

    def promote(self, reader: Reader, priority: float) -> None:
        """A waiting reader has become more urgent, which matters only to a host's share."""

    def expect(self, everyone: int) -> None:
        """In an elastic job: set the ranks that rounds need from now on, including open rounds."""
        self._everyone = everyone
        for one in self.slices if everyone else ():
            self._close_if_complete(one)

    def abandon(self, gone: int) -> None:
        """Reject the readers that wait for ranks which have left."""
        for one in self.slices:
            round = max((reader.pull.round for reader in one.readers), default=NO_VALUE)
            if round > one.complete and (lacking := gone & self._needed(round) & ~one.ranks):
                reject_readers(one, WorkerLost.__name__, left_text(ranks_in(lacking)))

    def closed_rounds(self, lo: int, hi: int) -> list[tuple[int, int, int]]:
        """The parts of a range, each with the last round that it has closed."""
        self.slices.check_range(lo, hi)
        by_round = itertools.groupby(self.slices.within(lo, hi), lambda one: one.last.round)
        runs = [(round, list(run)) for round, run in by_round]
        return [(max(lo, run[0].lo), min(hi, run[-1].hi), round) for round, run in runs]

    def mark_initialised(self, lo: int, hi: int) -> None:
        for one in self.slices.cut(lo, hi):
            if one.last.round == NO_VALUE:
                one.last = Outcome(INIT_ROUND, 1.0, True)

    def close_overdue(self, now_s: float) -> bool:
        """Close the rounds whose grace time has run out. Return whether that of any other is running."""
        for one in self.slices:
            if quorum.is_overdue(one, self._everyone, now_s):
                self._close_without_the_slow(one)
            quorum.drop_counted(one)
        waits = [one.wait for one in self.slices if one.wait]
        self.awaits_quorum = bool(waits)
        return any(wait.until_s < math.inf for wait in waits)

    # Replicas

    def apply(self, change: Change, total: Contribution | None) -> None:
        """Make a change that has gone through a log, on the primary or on a replica."""
        lo, hi, kind = change.lo, change.hi, change.kind
        slices = self.slices.cut(lo, hi, merges=kind is ChangeKind.CLOSE)
        if kind is not ChangeKind.CLOSE:
            self._closing, self.stable = _QUORUM, False
            for one in slices:
                if kind is ChangeKind.LATE:
                    quorum.note_late_push(self.contents, one, change, total)
                else:
                    slow = int.from_bytes(change.data or b"", "little")
                    quorum.note_missed(one, change.round, slow, self._everyone)
            return
        if self._closing is not _ALL:
            self._note_rule(change.op, change.rule)
        if self.undo is not None:
            self.undo.begin(change.round)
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
            if self._closing is _QUORUM:
                quorum.drop_counted(one)

    def is_closing(self, lo: int, hi: int) -> bool:
        """Whether a round of the range is complete, and waits for the replicas."""
        return any(one.closing != NO_VALUE for one in self.slices.within(lo, hi))

    def drop_open(self) -> None:
        """Drop the readers, and the pushes that their senders will repeat. The log must be empty."""
        self.contents.drop_open_round()
        for one in self.slices:
            one.clear_round()
            one.readers, one.closing, one.wait = (), NO_VALUE, None
            quorum.restart_round(self.contents, one)

    def replica_pages(self) -> list[Page]:
        closed = [(one.lo, one.hi, *one.last) for one in self.slices]
        late = [quorum.lateness_page(self.contents, one) for one in self.slices if one.late != NOBODY_LATE]
        return [Page(facts={"closed": closed, "quorum": self._closing is _QUORUM}), *late]

    def load(self, page: Page) -> None:
        if "late" in page.facts:
            for one in self.slices.cut(*page.facts["range"]):
                one.late = quorum.lateness_in(page)
            return
        if page.facts["quorum"]:
            self._closing, self.stable = _QUORUM, False
        for lo, hi, *last in page.facts["closed"]:
            for one in self.slices.cut(lo, hi):
                one.last = Outcome(*last)

    # Closing on the survivors, or on a quorum

    def _offer_value(self, slices: list[Slice], ranks: int, push: Push, value: Contribution | None) -> None:
        """Any worker may be lost, so all send a value to `init` or `broadcast`. The lowest rank's wins."""
        offer = () if value is None else (Summand(ranks, value.retained()),)
        # An `init` closes on the lowest rank's push, so the other ranks' pushes may arrive after it closed.
        if push.round == INIT_ROUND or push.id < 0:
            slices = [one for one in slices if one.complete < push.round]
        for one in slices:
            _check_push(one, ranks, push)
        for one in slices:
            one.ranks |= ranks
            one.op, one.round = push.op, push.round
            one.rule = push.rule if offer else one.rule
            one.weights += (push.weight,)
            one.summands = tuple(
                sorted(one.summands + offer, key=lambda summand: summand.ranks & -summand.ranks)[:1]
            )
            self._close_if_complete(one)

    def _close_if_complete(self, one: Slice) -> None:
        if one.op is not None and not self._needed(one.round) & ~one.ranks:
            chosen = None
            if one.op in (Op.BROADCAST, Op.SEED) and one.summands:
                chosen, one.summands, one.total = one.summands[0].contribution, (), None
            self._complete(one, 0.0, chosen)

    def _note_rule(self, op: Op, rule: bytes) -> Quorum | None:
        """Return the quorum that a rule names, if that applies here."""
        named = unpack_rule(rule).quorum
        if named is None or op not in (Op.SUM, Op.MEAN) or self.contents.spec.key.sparse:
            return None
        self._closing, self.stable = _QUORUM, False  # A round may close while a slow reply is queued.
        return named

    def _admit_under_quorum(
        self, slices: list[Slice], ranks: int, push: Push, contribution: Contribution | None
    ) -> list[Slice]:
        """Deal with the slices for which a push is late, and return the others."""
        named, in_time = self._note_rule(push.op, push.rule), []
        for one in slices:
            if named and (one.wait is None or one.wait.round < push.round):
                one.wait, self.awaits_quorum = QuorumWait(push.round, named, math.inf), True
            if self._closing is not _QUORUM or not INIT_ROUND <= push.round <= one.complete:
                in_time.append(one)
                continue
            rank = ranks.bit_length() - 1
            change, total = quorum.add_late_push(self.contents, one, rank, push, contribution)
            if self.log is None:
                self.apply(change, total)
            else:
                self.log.add(change, total, push.priority)
        return in_time

    def _close_without_the_slow(self, one: Slice) -> None:
        slow = self._everyone & ~one.ranks
        # At once, since their pushes may come before the replicas have this change.
        quorum.note_missed(one, one.round, slow, self._everyone)
        if self.log is not None:
            segment, data = self.contents.spec.segment, slow.to_bytes(slow.bit_length() // 8 + 1, "little")
            change = Change(0, segment, ChangeKind.MISSED, one.lo, one.hi, one.round, data=data)
            self.log.add(change, None, max((reader.priority for reader in one.readers), default=0))
        one.readers = tuple(reader for reader in one.readers if not quorum.defer(one, reader))
        self._complete(one, 0.0, None)

    # Closing

    def _needed(self, round: int) -> int:
        """An `init` needs only the lowest rank."""
        return self._everyone & -self._everyone if round == INIT_ROUND else self._everyone

    def _complete(self, one: Slice, priority: float, last: Contribution | None) -> None:
        """Close a round that needs no more pushes. Only the `last` of them has yet to be added."""
        lo, hi, op, round, total = one.lo, one.hi, one.op, one.round, one.total
        assert op is not None
        # `fsum` does not depend on the order of arrival, so all slices of a key report the same weight.
        weight = math.fsum(one.weights)
        for summand in sorted(one.summands, key=lambda summand: summand.ranks):
            total = self.contents.add(lo, hi, op, summand.contribution, total)
        if self.log is None:
            if self.undo is not None:
                self.undo.begin(round)
            self._close_values(lo, hi, op, one.rule, one.idle_rule, one.fresh, last, total, weight)
            self._publish(one, Outcome(round, weight, one.rule is not None))
            return
        rule = one.idle_rule if one.rule is None else one.rule
        segment = self.contents.spec.segment
        change = Change(0, segment, ChangeKind.CLOSE, lo, hi, round, 0, op, rule, weight, one.fresh)
        total = None if one.rule is None else self.contents.combine(lo, hi, op, last, total)
        self.log.add(change, total, max((reader.priority for reader in one.readers), default=priority))
        one.clear_round()
        one.closing = round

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
            self.contents.drop_residual(lo, hi)
        if rule is not None:
            self.contents.close(lo, hi, op, unpack_rule(rule), last, so_far, weight)
        elif op in (Op.SUM, Op.MEAN):
            self.contents.close_empty(lo, hi, clears=not idle_rule and (op is Op.SUM or weight > 0))

    def _publish(self, one: Slice, outcome: Outcome) -> None:
        for reader in one.readers:
            reader.offer(one.lo, one.hi, outcome, self.stable)
        one.clear_round()
        one.last, one.readers, one.closing = outcome, (), NO_VALUE


def reject_readers(one: Slice, kind: str, text: str) -> None:
    for reader in one.readers:
        reader.reject(one.lo, one.hi, kind, text)
    one.readers, one.refusal = (), (kind, text)


def _check_push(state: Slice, ranks: int, push: Push) -> None:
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
