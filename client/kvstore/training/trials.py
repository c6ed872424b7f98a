"""Finds the parameters that are read behind Python's back, by C++ or by compiled code.

No guard can make such a read wait, so the backward pass has to wait for their gradients instead.
"""

import logging
from collections.abc import Callable

from kvstore.training import lazy
from kvstore.training.slot import Slot

logger = logging.getLogger("kvstore.training")


class Trials:
    """It is the `lazy.Owner` of the slots. `land` finishes their transfers and updates."""

    def __init__(self, slots: list[Slot], land: Callable[[list[Slot]], None]) -> None:
        self._slots = slots
        self._land = land
        self._untried = list(slots)
        self._rounds = 0
        self._round_of_last_compile: int | None = None

    def note_round(self) -> None:
        lazy.enlist(self)
        self._rounds += 1

    def begin(self) -> None:
        """Guard each parameter that was never seen in use, with nothing at stake, to learn whether we would
        see it. One that gets its gradient while still on trial is read behind Python's back."""
        if self._untried:
            lazy.enlist(self)
            self._untried = [slot for slot in self._untried if slot.reads_are_seen is None]
            with lazy.unguarded():
                for slot in self._untried:
                    slot.on_trial = slot.parameter.requires_grad
                    slot.adjust_guard()

    def end(self) -> None:
        for slot in self._untried:
            slot.end_trial(None)

    def settle(self) -> None:
        self.end()
        self._land(self._slots)

    def before_compile(self) -> None:
        guarded = [slot for slot in self._slots if lazy.watcher_of(slot.parameter) is slot]
        if not guarded:
            return
        # A lone compilation may concern other code. If it is this model's, our guards make it recur.
        on_trial = any(slot.on_trial for slot in guarded)
        repeated = self._round_of_last_compile not in (None, self._rounds)
        self._round_of_last_compile = self._rounds
        self.settle()
        if on_trial or repeated:
            logger.warning(
                "compiled code takes its parameters all at once, so backward() waits for their gradients"
            )
            # Outside a trial, chance decides which gradients have landed and left their guards by now.
            for slot in guarded if on_trial else self._slots:
                slot.reads_are_seen = False
