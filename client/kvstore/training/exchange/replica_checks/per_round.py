"""Checks in each round that all workers train the same parameters, and periodically compares their values."""

from collections.abc import Callable, Mapping, Sequence

import numpy as np

from kvserver.errors import Mismatch
from kvstore.store import Handle, KVStore
from kvstore.training.exchange.background import Background

_KEY = "replica check"
_FROZEN, _MEASURES = 2**16, 2**32


class ReplicaCheck:
    """One round's count of the workers that train each parameter, and of those that have frozen it.

    Frozen parameters take no part in rounds. If one were frozen on only some workers, gradients of different
    steps would be averaged without an error. The call is sent before the round's gradients, so it returns
    before them.
    """

    def __init__(
        self,
        kv: KVStore,
        names: Sequence[str],
        trained: Sequence[bool] | None,
        *,
        measures: bool = False,
    ) -> None:
        """`trained` has a flag for each name, or is None from a worker that has run out of data.

        `measures` says that this worker measures its gradients for clipping.
        """
        self._kv = kv
        self._names = names
        # Each row is self-contained, since a dying worker may deliver only some.
        self._rows = np.zeros((len(names), 4), np.int64)
        if trained is not None:
            self._rows[:, 0] = np.where(trained, 1, _FROZEN) + measures * _MEASURES
        self._handle: Handle | None = None

    def send_with(self, digests: Callable[[], Mapping[int, int]], background: Background) -> None:
        """Send it once the digests of some parameters' values, by position, have been computed."""

        def send() -> list[Handle]:
            for position, digest in digests().items():
                self._rows[position, 1:] = 1, digest, digest**2
            return [self._kv.pushpull(_KEY, self._rows, async_op=True)]

        self._handle = background.start(f"the {_KEY}", send)

    def send(self) -> Handle:
        """Call it before the first gradient leaves, so that the two share a message."""
        if self._handle is None:
            self._handle = self._kv.pushpull(_KEY, self._rows, async_op=True)
        return self._handle

    def anyone_measures(self) -> bool:
        self.send().wait()
        return bool(self._rows[0, 0] >= _MEASURES)

    def wait(self) -> list[int]:
        """The positions of the parameters that this round trains."""
        self.send().wait()
        frozen, counts = np.divmod(self._rows[:, 0] % _MEASURES, _FROZEN)
        disputed = np.flatnonzero(frozen * counts)
        if disputed.size:
            first = disputed[0]
            raise Mismatch(
                f"parameter {self._names[first]!r} requires a gradient on {counts[first]} of "
                f"{counts[first] + frozen[first]} workers. "
                "Freeze and unfreeze parameters at the same step on every rank."
            )
        positions: list[int] = np.flatnonzero(counts).tolist()
        return positions

    def differing(self) -> list[str]:
        """After `wait`: the parameters whose digests differ between workers (their variance is not zero)."""
        _, count, total, squares = self._rows.T
        return [self._names[position] for position in np.flatnonzero(count * squares != total**2).tolist()]
