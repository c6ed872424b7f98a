"""Noise that differs by tensor, position, worker and step, and whose sums are exact in float32."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

Array = NDArray[np.float32]

PERIOD = 131_101  # A prime, so that a slice put in the wrong place does not match.


class WrongValues(Exception):
    pass


class Values:
    def __init__(self, sizes: Sequence[int], workers: int) -> None:
        self._workers = workers
        most = 2**24 // workers - workers
        noise = np.random.default_rng(0).integers(-most, most, PERIOD).astype(np.float32)
        self._noise = np.resize(noise, max(sizes) + PERIOD)

    def base(self, key: int, size: int, step: int) -> Array:
        """Rank 0's values, as a view that costs no memory."""
        start = (key + 101 * step) % PERIOD
        return self._noise[start : start + size]

    def fill(self, arrays: Sequence[Array], rank: int, step: int) -> None:
        for key, array in enumerate(arrays):
            np.add(self.base(key, array.size, step), rank, out=array)

    def check_sums(self, arrays: Sequence[Array], step: int) -> None:
        for key, array in enumerate(arrays):
            expected = self._sum(self.base(key, array.size, step))
            if not np.array_equal(array, expected):
                at = int(np.argmax(array != expected))
                raise WrongValues(
                    f"step {step}, tensor {key}[{at}]: expected {expected[at]}, got {array[at]}"
                )

    def _sum(self, base: Array) -> Array:
        total = base * self._workers
        total += sum(range(self._workers))
        return total


class Signs(Values):
    """Plus or minus a half at random, the same on every worker. One and two bits carry that without loss."""

    def __init__(self, sizes: Sequence[int], workers: int) -> None:
        super().__init__(sizes, workers)
        signs = np.random.default_rng(0).choice(np.array([-0.5, 0.5], np.float32), PERIOD)
        self._noise = np.resize(signs, self._noise.size)

    def fill(self, arrays: Sequence[Array], rank: int, step: int) -> None:
        super().fill(arrays, 0, step)

    def _sum(self, base: Array) -> Array:
        return base * self._workers
