"""Tracks pushes whose payloads are in the sender's memory, and valid only until they are acknowledged.

The first slice of a round has nothing to be added to. Instead of copying it, the server briefly delays its
acknowledgement. The second slice usually arrives soon, and the two are then summed without a copy.
"""

import math
from collections import deque
from typing import NamedTuple

from kvserver.core.link.flow_control import Link
from kvserver.core.shard.rounds.rounds import Rounds
from kvserver.limits import BORROW_S, CHUNK_VALUES

# For fewer values than this, copying is faster than waiting.
_VALUES_MIN = CHUNK_VALUES
# After a wait times out, do not wait for this long, so that a worker which runs ahead is hardly slowed.
_PAUSE_S = 10 * BORROW_S


class BorrowedPush(NamedTuple):
    batch: int
    """The number of its batch on the link."""
    arrived_s: float
    rounds: Rounds
    lo: int
    hi: int


class BorrowedPushes:
    def __init__(self) -> None:
        self._borrowed: dict[Link, deque[BorrowedPush]] = {}
        self._paused_until_s = -math.inf

    def __bool__(self) -> bool:
        return bool(self._borrowed)

    def add(self, link: Link, borrowed: list[BorrowedPush]) -> None:
        self._borrowed.setdefault(link, deque()).extend(sorted(borrowed, key=lambda push: push.batch))

    def release(self, now_s: float) -> None:
        """Copy what is still needed and not worth waiting for, and tell each link what it may acknowledge."""
        for link, borrowed in list(self._borrowed.items()):
            while borrowed:
                push = borrowed[0]
                if push.rounds.borrows(push.lo, push.hi):
                    if self._waits_for(link, push, now_s):
                        break
                    push.rounds.copy_borrowed(push.lo, push.hi)
                borrowed.popleft()
            link.held_from = borrowed[0].batch if borrowed else None
            if not borrowed:
                del self._borrowed[link]

    def _waits_for(self, link: Link, push: BorrowedPush, now_s: float) -> bool:
        is_worth_it = link.window.in_shared_memory and push.hi - push.lo >= _VALUES_MIN
        if not is_worth_it or now_s < self._paused_until_s:
            return False
        if now_s >= push.arrived_s + BORROW_S:
            self._paused_until_s = now_s + _PAUSE_S
        return now_s >= self._paused_until_s
