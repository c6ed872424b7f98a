"""A segment's table of slices. Each slice has its own round: who has pushed it, their sum, and who waits.

The table learns its edges from the pushes. Workers cut a key in the same places at every step, so from the
second step on a push finds its slice as it is, and nothing is split, merged or allocated.
"""

import dataclasses
import operator
from bisect import bisect_left, bisect_right
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from kvserver.core.shard.contents.sums import Contribution
from kvserver.core.shard.readers import Outcome, Reader
from kvserver.errors import ProtocolError
from kvserver.wire.data import INIT_ROUND, NO_VALUE, Op
from kvserver.wire.update_rules import Quorum

_NEVER_CLOSED = Outcome(NO_VALUE, 0.0, False)


@dataclass(eq=False, slots=True)
class Summand:
    """One push that is stored by itself, so that it can be added in rank order."""

    ranks: int
    contribution: Contribution


class QuorumWait(NamedTuple):
    round: int
    quorum: Quorum
    until_s: float
    """The end of the grace time. It is infinite until that has begun."""


class Lateness(NamedTuple):
    """The workers that a slice's last rounds have closed without, and their late pushes."""

    missed: tuple[tuple[int, int], ...] = ()
    """The last such rounds, each with the ranks whose pushes have yet to come."""
    readers: tuple[Reader, ...] = ()
    """They are answered once those pushes have come."""
    total: Contribution | None = None
    """The sum of the late pushes that count towards `round`."""
    round: int = NO_VALUE
    weight: float = 0.0
    fresh: bool = False

    def lacks(self, rank: int, round: int) -> bool:
        return any(number == round and ranks >> rank & 1 for number, ranks in self.missed)


NOBODY_LATE = Lateness()


@dataclass(eq=False, slots=True)
class Slice:
    """The values `lo:hi`. No field is changed in place, so the halves of a split slice can share them."""

    lo: int
    hi: int
    last: Outcome = _NEVER_CLOSED
    readers: tuple[Reader, ...] = ()
    closing: int = NO_VALUE
    """The newest complete round, while it waits for the replicas."""
    wait: QuorumWait | None = None
    late: Lateness = NOBODY_LATE

    # The open round:
    ranks: int = 0
    """A bit for each rank that has contributed."""
    op: Op | None = None
    round: int = INIT_ROUND
    """Valid only once `op` is set."""
    rule: bytes | None = None
    """The update rule of the pushes with data. None until there is such a push."""
    idle_rule: bytes = b""
    """The update rule of a push without data, if that rule has an optimizer."""
    weights: tuple[float, ...] = ()
    total: Contribution | None = None
    """The running total of the pushes with data."""
    summands: tuple[Summand, ...] = ()
    fresh: bool = False
    """A push has asked for the residual to be dropped."""
    refusal: tuple[str, str] | None = None
    """Why it can never close: an error's class and text."""

    @property
    def complete(self) -> int:
        """The newest round that takes no more pushes."""
        return max(self.last.round, self.closing)

    def clear_round(self) -> None:
        self.ranks, self.round, self.idle_rule, self.fresh = 0, INIT_ROUND, b"", False
        self.op = self.rule = self.total = self.refusal = None
        self.weights = self.summands = ()


_state = operator.attrgetter(*(field.name for field in dataclasses.fields(Slice)[2:]))


class Slices:
    def __init__(self, size: int) -> None:
        self._edges = [0, size]
        self._slices = [Slice(0, size)]

    def __iter__(self) -> Iterator[Slice]:
        return iter(self._slices)

    def within(self, lo: int, hi: int) -> list[Slice]:
        """The slices that overlap `lo:hi`."""
        return self._slices[bisect_right(self._edges, lo) - 1 : bisect_left(self._edges, hi)]

    def cut(self, lo: int, hi: int, *, merges: bool = False) -> list[Slice]:
        """The slices that make up `lo:hi`. With `merges`, neighbours in the same state become one."""
        edges = self._edges
        if not 0 <= lo < hi <= edges[-1]:
            self.check_range(lo, hi)
        first, end = bisect_left(edges, lo), bisect_left(edges, hi)
        if edges[first] != lo or edges[end] != hi:
            first, end = self._split(lo), self._split(hi)
        if merges and end > first + 1:
            end = self._merge(first, end)
        return self._slices[first:end]

    def delete(self, lo: int, hi: int) -> None:
        """From now on the range has no value, and takes one slice together with its like on either side."""
        for one in self.cut(lo, hi):
            one.last = _NEVER_CLOSED
        first, end = bisect_left(self._edges, lo), bisect_left(self._edges, hi)
        self._merge(max(first - 1, 0), min(end + 1, len(self._slices)))

    def check_range(self, lo: int, hi: int) -> None:
        if not 0 <= lo < hi <= self._edges[-1]:
            raise ProtocolError(f"range {lo}:{hi} of a segment of {self._edges[-1]} values")

    def _split(self, position: int) -> int:
        index = bisect_left(self._edges, position)
        if self._edges[index] != position:
            left = self._slices[index - 1]
            right, left.hi = Slice(position, left.hi, *_state(left)), position
            self._edges.insert(index, position)
            self._slices.insert(index, right)
        return index

    def _merge(self, first: int, end: int) -> int:
        merged = [self._slices[first]]
        for one in self._slices[first + 1 : end]:
            if _state(one) == _state(merged[-1]):
                merged[-1].hi = one.hi
            else:
                merged.append(one)
        self._slices[first:end], self._edges[first:end] = merged, [one.lo for one in merged]
        return first + len(merged)
