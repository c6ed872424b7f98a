"""Pushes that lie in their senders' memory, and are only lent until they are acknowledged.

The first slice of a round has nothing to be added to. Rather than copy it, a server holds its acknowledgement
back for a moment: the second is usually close behind, and the two are then summed from where they lie.
"""

import math
from collections import deque
from typing import NamedTuple

from kvserver.core.flow import Link
from kvserver.core.server.rounds import Segment
from kvserver.limits import CHUNK_VALUES, LOAN_S

# Less than this is copied sooner than it is waited for.
_VALUES_MIN = CHUNK_VALUES
# After a wait in vain there is none for this long, so that a worker which runs ahead is hardly slowed.
_PAUSE_S = 10 * LOAN_S


class Loan(NamedTuple):
    batch: int
    """Its number on the link."""
    arrived_s: float
    segment: Segment
    lo: int
    hi: int


class Loans:
    def __init__(self) -> None:
        self._loans: dict[Link, deque[Loan]] = {}
        self._paused_until_s = -math.inf

    def __bool__(self) -> bool:
        return bool(self._loans)

    def add(self, link: Link, loans: list[Loan]) -> None:
        self._loans.setdefault(link, deque()).extend(sorted(loans, key=lambda loan: loan.batch))

    def settle(self, now_s: float) -> None:
        """Copy what is still needed and not worth waiting for, and tell each link what it may acknowledge."""
        for link, loans in list(self._loans.items()):
            while loans:
                loan = loans[0]
                if loan.segment.borrows(loan.lo, loan.hi):
                    if self._waits_for(link, loan, now_s):
                        break
                    loan.segment.keep(loan.lo, loan.hi)
                loans.popleft()
            link.held_from = loans[0].batch if loans else None
            if not loans:
                del self._loans[link]

    def _waits_for(self, link: Link, loan: Loan, now_s: float) -> bool:
        if (
            not link.window.in_shared_memory
            or loan.hi - loan.lo < _VALUES_MIN
            or now_s < self._paused_until_s
        ):
            return False
        if now_s >= loan.arrived_s + LOAN_S:
            self._paused_until_s = now_s + _PAUSE_S
        return now_s >= self._paused_until_s
