"""Learns whether the network keeps up with the backward pass.

If it does, the means are back so soon that waiting for them costs less than guarding every parameter does.
The step is then torch's own, with no guard and no estimate of the norm.
"""

import math
import time
from collections import deque

# What it costs to guard one parameter for a step, to look for its aliases, and to put off its update.
_GUARD_S = 20e-6
# No exchange is faster, so a model with few parameters is always guarded.
_ROUND_TRIP_S = 1e-3
_ROUNDS = 4


class Pace:
    def __init__(self) -> None:
        self._lags_s = deque([math.inf], _ROUNDS)
        """For the last rounds, the time from the end of the backward pass until the last mean was back."""
        self._finished_s: float | None = None
        self._arrived_s = 0.0

    def note_finish(self) -> None:
        self._finished_s = time.monotonic()

    def note_arrival(self) -> None:
        """The store's thread calls this."""
        self._arrived_s = time.monotonic()

    def wait_limit_s(self, parameters: int) -> float:
        """How long the round that now begins is worth waiting for, after its backward pass. 0: not at all."""
        if self._finished_s is not None:
            self._lags_s.append(self._arrived_s - self._finished_s)
            self._finished_s = None
        cost_s = parameters * _GUARD_S
        # Use the smallest lag, since guarding delays the exchange, and other workers are sometimes late.
        return 4 * cost_s if max(min(self._lags_s), _ROUND_TRIP_S) < cost_s else 0.0
