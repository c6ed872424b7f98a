"""Finds where a loop's steps begin, from the order in which it pushes its keys.

A key's second push belongs to a new step, but need not be its first push: the step before may have skipped
a key. So a step is taken to begin only where the loop also goes back in the order of its keys, and comes
from a key that it pushes regularly. The other beginnings pass unnoticed, which only delays a save.
"""

from collections.abc import Hashable, Iterable, Sequence

# After this many steps without a certain beginning, it is enough that the loop goes back.
DOUBTFUL_STEPS_MAX = 32


class StepOrder:
    def __init__(self) -> None:
        self._places: dict[Hashable, int] = {}
        """Each key's place in the order of first pushes."""
        self._next_place = 0
        self._pushed: set[Hashable] = set()
        self._pushed_before: set[Hashable] = set()
        self._last: Hashable = None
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

    def note_pushes(self, keys: Sequence[Hashable]) -> bool:
        """Take the keys of one call, and return whether it begins a step."""
        for key in keys:
            if key not in self._places:
                self._places[key], self._next_place = self._next_place, self._next_place + 1
        repeats = not self._pushed.isdisjoint(keys)
        goes_back = self._places[keys[0]] <= self._places.get(self._last, -1)
        is_regular = self._last in self._pushed_before or not self._pushed_before
        is_certain = repeats and is_regular and not self._is_told
        begins = goes_back and (is_certain or self._doubtful_steps >= DOUBTFUL_STEPS_MAX)
        if repeats or begins:
            self._pushed_before, self._pushed = self._pushed, set()
            self._doubtful_steps = 0 if begins else self._doubtful_steps + 1
        self._pushed.update(keys)
        self._last = keys[-1]
        return begins

    def forget(self, keys: Iterable[Hashable]) -> None:
        for key in keys:
            self._places.pop(key, None)
            self._pushed.discard(key)
            self._pushed_before.discard(key)
