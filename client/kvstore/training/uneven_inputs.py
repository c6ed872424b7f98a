"""Supports `join()`: a worker that has run out of data takes part in rounds until all have finished."""

import enum
from collections.abc import Callable

import numpy as np

from kvstore.store import KVStore


class NextCall(enum.IntEnum):
    """What the workers that still have data are about to do together."""

    NOTHING = 0
    BUFFERS = 1
    GRADIENTS = 2


class UnevenInputs:
    def __init__(
        self, kv: KVStore, *, weight: float, throw: bool, notify: Callable[[], bool] = lambda: True
    ) -> None:
        """A finished worker counts with `weight`. `notify` tells torch's `Join`, and says if it is on."""
        self.weight = weight
        self.source = 0
        """The highest rank that had data last. DDP chooses the same."""
        self.uneven = False
        self._kv = kv
        self._throw = throw
        self._notify = notify
        self._enabled: bool | None = None  # Known from the first announcement of a step.

    def announce(self, what: NextCall) -> None:
        """On a worker that has data: tell the finished workers which call comes next."""
        if self._enabled is None:
            self._enabled = self._notify()
        if self._enabled:
            self._poll([self._kv.rank, -1, what])
        if what is NextCall.GRADIENTS:
            self._enabled = None

    def listen(self) -> NextCall:
        """On a finished worker: learn which call the others make next."""
        return self._poll([-1, self._kv.rank, NextCall.NOTHING])

    def _poll(self, own: list[int]) -> NextCall:
        with_data, without_data, what = self._kv.all_reduce(np.array(own, np.int64), op="max").tolist()
        if with_data >= 0:
            self.source = with_data
            self.uneven |= without_data >= 0
            if without_data >= 0 and self._throw:
                raise RuntimeError(
                    f"rank {without_data} exhausted its inputs while rank {with_data} had more"
                )
        return NextCall(what)
