"""Finds where a loop's steps begin, from the order in which it pushes its keys.

A key's second push belongs to a new step, but need not be its first push: the step before may have skipped
a key. So a step is taken to begin only where the loop also goes back in the order of its keys, and comes
from a key that it pushes regularly. The other beginnings pass unnoticed, which only delays a save.
"""

import itertools
from collections.abc import Hashable, Iterable, Sequence

# After this many steps without a certain beginning, the likeliest one is taken.
DOUBTFUL_STEPS_MAX = 32
# A script that pushes a key this often without ending its step is taken to have stopped ending them.
REPEATS_MAX = 1024

_Push = tuple[Hashable, bool]
"""A key, and whether the push sets its value. A script sets up its keys in another order than it trains."""


class StepOrder:
    def __init__(self) -> None:
        self._places: dict[_Push, int] = {}
        """Each one's place in the order of first pushes."""
        self._next_place = 0
        self._pushed: set[_Push] = set()
        self._pushed_before: set[_Push] = set()
        self._last: _Push | None = None
        self._last_place = -1
        self._turns = self._turns_before = 0
        """How often the loop has gone back among those pushes."""
        self._doubtful_steps = 0
        self._is_told = False
        """Whether the script says where its steps end."""

    @property
    def is_in_first_step(self) -> bool:
        return bool(self._pushed) and not self._pushed_before

    @property
    def may_be_complete(self) -> bool:
        """Whether this step has pushed all the keys of the one before."""
        return not self._is_told and self._pushed >= self._pushed_before

    def note_end(self) -> None:
        self._is_told, self._doubtful_steps = True, 0
        self._pushed_before, self._pushed = self._pushed, set()

    def note_pushes(self, keys: Sequence[Hashable], *, sets_values: bool = False) -> bool:
        """Take the keys of one call, and return whether it begins a step."""
        pushes = [(key, sets_values) for key in keys]
        if self._is_told and self._doubtful_steps >= REPEATS_MAX:
            self._is_told = False
        repeats = not self._pushed.isdisjoint(pushes)
        is_overdue = self._doubtful_steps >= DOUBTFUL_STEPS_MAX and not self._is_told
        # A loop that goes back twice in a step has another order by now.
        is_reordered = is_overdue and self._turns_before > 1
        if is_reordered and repeats:
            self._places.clear()
        places = [self._place(push) for push in pushes]
        goes_back = min(places) <= self._last_place
        if is_overdue:
            begins = repeats if is_reordered else goes_back
        else:
            is_regular = self._last in self._pushed_before or not self._pushed_before
            begins = goes_back and repeats and is_regular and not self._is_told
        self._turns += goes_back
        if repeats or begins:
            self._pushed_before, self._pushed = self._pushed, set()
            self._turns_before, self._turns = self._turns, 0
            self._doubtful_steps = 0 if begins else self._doubtful_steps + 1
        self._pushed.update(pushes)
        self._last_place = max(places)
        self._last = pushes[places.index(self._last_place)]
        return begins

    def forget(self, keys: Iterable[Hashable]) -> None:
        for push in itertools.product(keys, (False, True)):
            self._places.pop(push, None)
            self._pushed.discard(push)
            self._pushed_before.discard(push)

    def _place(self, push: _Push) -> int:
        if push not in self._places:
            self._places[push], self._next_place = self._next_place, self._next_place + 1
        return self._places[push]
