"""The rounds of one segment: who has contributed to each stretch, and who waits for its outcome.

A stretch has one open round at most, because a worker keeps its next push of a key until it has received
all that it asked of the last. For the same reason a stored value cannot change while a reply refers to it:
the next round needs that reader's push.
"""

import math
from collections import deque
from dataclasses import dataclass
from typing import NamedTuple

from kvserver.core.flow import Link, Stream, cut
from kvserver.core.names import left_text, ranks_in
from kvserver.core.ranges import RangeMap
from kvserver.core.values import Term, Values
from kvserver.errors import Mismatch, ProtocolError, WorkerLost
from kvserver.wire.data import INIT_ROUND, Entry, Op, Open, Pull, Push, Rejected, Result
from kvserver.wire.dtypes import Array, dtype_named, from_bytes, to_bytes


class Outcome(NamedTuple):
    round: int
    weight: float
    has_data: bool


class Reader(Stream):
    """A pull on a server. As its range closes, part by part, it becomes a reply in its link's queue."""

    __slots__ = ("_link", "_open", "_ready", "_stored", "_unanswered", "pull", "sender")

    def __init__(self, sender: int, pull: Pull, stored: Array, link: Link, open: dict[int, "Reader"]) -> None:
        """The reader keeps itself in `open`, under its id, until it has answered its whole range."""
        super().__init__(pull.id, pull.priority)
        self.sender = sender
        self.pull = pull
        self._stored = stored
        self._link = link
        self._ready: deque[tuple[int, int, Outcome]] = deque()
        self._unanswered = pull.hi - pull.lo
        self._open = open
        open[pull.id] = self

    def offer(self, lo: int, hi: int, outcome: Outcome) -> None:
        if not self.pull.wants_data:
            self._link.notify(Result(self.id, lo, hi, outcome.weight, outcome.has_data, None))
            self._answered(hi - lo)
            return
        if not self._ready:
            self._link.enqueue(self)
        elif self._ready[-1][1:] == (lo, outcome):
            lo = self._ready.pop()[0]
        self._ready.append((lo, hi, outcome))

    def reject(self, lo: int, hi: int, kind: str, text: str) -> None:
        self._link.notify(Rejected(self.id, lo, hi, kind, text))
        self._answered(hi - lo)

    def pending(self) -> bool:
        return bool(self._ready)

    def take(self, room_bytes: int, entries: list[Entry]) -> int:
        lo, end, outcome = self._ready.popleft()
        hi = cut(lo, end, room_bytes, self._stored.itemsize)
        if hi < end:
            self._ready.appendleft((hi, end, outcome))
        data = to_bytes(self._stored[lo:hi])
        entries.append(Result(self.id, lo, hi, outcome.weight, outcome.has_data, data))
        self._answered(hi - lo)
        return len(data)

    def _answered(self, count: int) -> None:
        self._unanswered -= count
        if not self._unanswered:
            del self._open[self.id]


@dataclass(eq=False, slots=True)
class _Kept:
    """A contribution kept whole, so that it can be added in rank order. `values[0]` belongs at `lo`."""

    ranks: int
    lo: int
    values: Array
    scale: float


class Stretch(NamedTuple):
    """The tuples are sorted, so that stretches with the same history compare equal and merge."""

    last: Outcome
    readers: tuple[Reader, ...] = ()
    ranks: int = 0
    """A bit for each rank that has contributed to the open round."""
    op: Op | None = None
    weights: tuple[float, ...] = ()
    has_data: bool = False
    """Whether the running total holds a term."""
    kept: tuple[_Kept, ...] = ()
    refusal: tuple[str, str] | None = None
    """Why the open round can never close: an error's class and text."""


class Segment:
    def __init__(self, spec: Open, everyone: int, deterministic: bool) -> None:
        """`everyone` has a bit for each rank that a round needs."""
        if spec.size < 1:
            raise ProtocolError(f"a segment of {spec.size} values")
        self.values = Values(dtype_named(spec.dtype), spec.size)
        self._everyone = everyone
        self._deterministic = deterministic
        self._stretches = RangeMap(spec.size, Stretch(Outcome(INIT_ROUND - 1, 0.0, False)))

    def read(self, reader: Reader) -> None:
        pull = reader.pull
        edges, states = self._stretches.edges, self._stretches.states
        span = self._split(pull.lo, pull.hi)
        for index in span:
            state = states[index]
            if state.last.round == pull.round:
                reader.offer(edges[index], edges[index + 1], state.last)
            elif state.refusal:
                reader.reject(edges[index], edges[index + 1], *state.refusal)
            else:
                _check_next(state, pull.round)
                readers = sorted((*state.readers, reader), key=lambda reader: (reader.sender, reader.id))
                states[index] = Stretch(state.last, tuple(readers), *state[2:])
        self._stretches.join(span)

    def contribute(self, ranks: int, push: Push) -> None:
        """Raises `Mismatch` if the round was opened with another op. A refused push changes no value."""
        data = kept = None
        if push.data is not None:
            data = from_bytes(push.data, self.values.stored.dtype, push.hi - push.lo)
        edges, states = self._stretches.edges, self._stretches.states
        span = self._split(push.lo, push.hi)
        needed = self._needed(push.round)
        for index in span:
            _check_push(states[index], ranks & needed, push)
        if self._deterministic and data is not None:
            # A copy, since the transport may use the message's memory again once it is acknowledged.
            data, kept = None, _Kept(ranks, push.lo, data.copy(), push.scale)
        for index in span:
            lo, hi, old = edges[index], edges[index + 1], states[index]
            term = None if data is None else Term(data[lo - push.lo : hi - push.lo], push.scale)
            complete = not needed & ~(old.ranks | ranks)
            if term is not None and not complete:
                self.values.add(lo, hi, push.op, term, old.has_data)
            state = Stretch(
                old.last,
                old.readers,
                old.ranks | ranks,
                push.op,
                tuple(sorted((*old.weights, push.weight))),
                old.has_data or (term is not None and not complete),
                (*old.kept, kept) if kept else old.kept,
                old.refusal,
            )
            states[index] = self._complete(lo, hi, state, push, term) if complete else state
        self._stretches.join(span)

    def missing(self, pull: Pull) -> int:
        """The ranks that keep a pull waiting."""
        states = self._stretches.states
        span = self._split(pull.lo, pull.hi)
        ranks = 0
        for index in span:
            if states[index].last.round < pull.round:
                ranks |= self._needed(pull.round) & ~states[index].ranks
        self._stretches.join(span)
        return ranks

    def abandon(self, gone: int) -> None:
        """Turn away the readers of rounds that lack one of the ranks in `gone`."""
        for index, state in enumerate(self._stretches.states):
            if state.readers and (lacking := gone & self._needed(state.readers[0].pull.round) & ~state.ranks):
                self._turn_away(index, WorkerLost.__name__, left_text(ranks_in(lacking)))

    def _turn_away(self, index: int, kind: str, text: str) -> None:
        edges, states = self._stretches.edges, self._stretches.states
        for reader in states[index].readers:
            reader.reject(edges[index], edges[index + 1], kind, text)
        states[index] = states[index]._replace(readers=(), refusal=(kind, text))

    def _needed(self, round: int) -> int:
        return self._everyone & 1 if round == INIT_ROUND else self._everyone

    def _split(self, lo: int, hi: int) -> range:
        if not 0 <= lo < hi <= self.values.stored.size:
            raise ProtocolError(f"range {lo}:{hi} of a segment of {self.values.stored.size} values")
        return self._stretches.split(lo, hi)

    def _complete(self, lo: int, hi: int, state: Stretch, push: Push, last: Term | None) -> Stretch:
        """Close a round to which all have contributed. Only the `last` term has yet to be added."""
        begun = state.has_data
        for kept in sorted(state.kept, key=lambda kept: kept.ranks):
            self.values.add(
                lo, hi, push.op, Term(kept.values[lo - kept.lo : hi - kept.lo], kept.scale), begun
            )
            begun = True
        # `fsum` does not depend on the order of arrival, so all stretches of a key report the same weight.
        weight = math.fsum(state.weights)
        has_data = self.values.close(lo, hi, push.op, last, begun, weight)
        return self._publish(lo, hi, state, Outcome(push.round, weight, has_data))

    def _publish(self, lo: int, hi: int, state: Stretch, outcome: Outcome) -> Stretch:
        for reader in state.readers:
            reader.offer(lo, hi, outcome)
        return Stretch(outcome)


def _check_push(state: Stretch, ranks: int, push: Push) -> None:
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


def _check_next(state: Stretch, round: int) -> None:
    # A key that did not come from `init` skips the round that `init` fills.
    if round not in (state.last.round + 1, max(state.last.round, INIT_ROUND) + 1):
        raise ProtocolError(f"round {round} named, but the last one closed is {state.last.round}")
