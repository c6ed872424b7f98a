"""A map from ranges to states, so that bookkeeping costs time per message and not per value."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterator
from typing import Generic, TypeVar

T = TypeVar("T")


class RangeMap(Generic[T]):
    """Maps `0:size` to states. Range i is `edges[i]:edges[i + 1]`, and has the state `states[i]`."""

    __slots__ = ("edges", "states")

    def __init__(self, size: int, state: T) -> None:
        self.edges = [0, size]
        self.states = [state]

    def copy(self) -> "RangeMap[T]":
        twin = RangeMap(0, self.states[0])
        twin.edges, twin.states = self.edges.copy(), self.states.copy()
        return twin

    def within(self, lo: int, hi: int) -> list[T]:
        return self.states[bisect_right(self.edges, lo) - 1 : bisect_left(self.edges, hi)]

    def overlapping(self, lo: int, hi: int) -> range:
        return range(bisect_right(self.edges, lo) - 1, bisect_left(self.edges, hi))

    def ranges(self, lo: int, hi: int) -> Iterator[tuple[int, int, T]]:
        """The parts of `lo:hi`, each with its state."""
        for index in self.overlapping(lo, hi):
            yield max(lo, self.edges[index]), min(hi, self.edges[index + 1]), self.states[index]

    def assign(self, lo: int, hi: int, state: T) -> None:
        span = self.split(lo, hi)
        self.states[span.start : span.stop] = [state] * len(span)
        self.join(span)

    def split(self, lo: int, hi: int) -> range:
        """Make `lo` and `hi` edges, and return the indices of the ranges between. Call `join` afterwards."""
        first = self._edge(lo)
        return range(first, self._edge(hi))

    def join(self, ranges: range) -> None:
        """Merge equal neighbours among and beside `ranges`."""
        states = self.states
        for index in range(min(ranges.stop, len(states) - 1), max(ranges.start - 1, 0), -1):
            if states[index] == states[index - 1]:
                del states[index], self.edges[index]

    def _edge(self, position: int) -> int:
        index = bisect_right(self.edges, position)
        if self.edges[index - 1] == position:
            return index - 1
        self.edges.insert(index, position)
        self.states.insert(index, self.states[index - 1])
        return index
