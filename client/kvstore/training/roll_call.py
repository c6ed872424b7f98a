"""A few bytes per round that say who takes part, and with which parameters."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from kvserver.errors import Mismatch

if TYPE_CHECKING:
    from kvstore import Handle, KVStore

_KEY = "roll call"


class RollCall:
    """One round's count of workers, and of the workers that train each parameter.

    Frozen parameters have no rounds. Were one frozen on some workers only, gradients of different steps
    would be averaged in silence. The call leaves ahead of the round's gradients, so it is back before them.
    """

    def __init__(self, kv: KVStore, names: Sequence[str], trained: Sequence[bool] | None) -> None:
        """`trained` has a flag for each name, or is None from a worker that has run out of data."""
        self._names = names
        self._counts = np.zeros(1 + len(names), np.int32)
        if trained is not None:
            self._counts[0] = 1
            self._counts[1:] = trained
        self._handle: Handle = kv.pushpull(_KEY, self._counts, async_op=True)

    def wait(self) -> list[int]:
        """The positions of the parameters that this round trains."""
        self._handle.wait()
        workers, counts = self._counts[0], self._counts[1:]
        disputed = np.flatnonzero((counts != 0) & (counts != workers))
        if disputed.size:
            first = disputed[0]
            raise Mismatch(
                f"parameter {self._names[first]!r} requires a gradient on {counts[first]} of {workers} "
                "workers. Freeze and unfreeze parameters at the same step on every rank."
            )
        return [int(position) for position in np.flatnonzero(counts)]
