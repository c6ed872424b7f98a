"""A few bytes per round that say who takes part, and with which parameters."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from kvserver.errors import Mismatch

if TYPE_CHECKING:
    from kvstore import Handle, KVStore

_KEY = "roll call"
_FROZEN = 2**16


class RollCall:
    """One round's count of the workers that train each parameter, and of those that have frozen it.

    Frozen parameters have no rounds. Were one frozen on some workers only, gradients of different steps
    would be averaged in silence. The call leaves ahead of the round's gradients, so it is back before them.
    """

    def __init__(self, kv: KVStore, names: Sequence[str], trained: Sequence[bool] | None) -> None:
        """`trained` has a flag for each name, or is None from a worker that has run out of data."""
        self._names = names
        # Each count stands by itself, since a dying worker may deliver only some.
        self._counts = np.zeros(len(names), np.int32)
        if trained is not None:
            self._counts[:] = np.where(trained, 1, _FROZEN)
        self._handle: Handle = kv.pushpull(_KEY, self._counts, async_op=True)

    def wait(self) -> list[int]:
        """The positions of the parameters that this round trains."""
        self._handle.wait()
        frozen, counts = np.divmod(self._counts, _FROZEN)
        disputed = np.flatnonzero(frozen * counts)
        if disputed.size:
            first = disputed[0]
            raise Mismatch(
                f"parameter {self._names[first]!r} requires a gradient on {counts[first]} of "
                f"{counts[first] + frozen[first]} workers. "
                "Freeze and unfreeze parameters at the same step on every rank."
            )
        return [int(position) for position in np.flatnonzero(counts)]
