"""Holds a request's pushes until they are answered, so that it can resend them if its segment moves."""

from collections import deque

from kvserver.core.ranges import RangeMap
from kvserver.wire.data import Entry, Push


class ResendBuffer:
    """Slices stay as they were sent, so a compressed one moves its residual only once.

    The result of an in-place call overwrites parts of them. The round has closed there, so they are skipped.
    """

    def __init__(self, lo: int, hi: int, copies: bool) -> None:
        self.asked = lo, hi
        """The range of the request's pull."""
        self.copies = copies
        """Its source is lent only until the push is delivered, or is on an accelerator."""
        self.to_repeat: deque[Push] = deque()
        self._sent: list[tuple[list[Entry], int]] = []
        self._written = RangeMap(hi, False)

    def note_push(self, entries: list[Entry]) -> None:
        """The last of these is a push. Its payload may be filled in later."""
        self._sent.append((entries, len(entries) - 1))

    def note_written(self, lo: int, hi: int) -> list[tuple[int, int]]:
        """Return the parts of a result's range that no earlier result has covered."""
        new = self._unwritten(lo, hi)
        self._written.assign(lo, hi, True)
        return new

    def rewind(self) -> tuple[int, int]:
        """Queue the slices again that may be needed, and return the range to ask for."""
        pushes = (entries[place] for entries, place in self._sent)
        self.to_repeat = deque(one for one in pushes if type(one) is Push and self._unwritten(one.lo, one.hi))
        lacking = self._unwritten(*self.asked)
        self.asked = (lacking[0][0], lacking[-1][1]) if lacking else (0, 0)
        return self.asked

    def _unwritten(self, lo: int, hi: int) -> list[tuple[int, int]]:
        return [(start, end) for start, end, written in self._written.ranges(lo, hi) if not written]
