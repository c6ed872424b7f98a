"""The values that a hashed table's row starts with. They follow from the seed and the id alone."""

import functools
import statistics

import numpy as np

from kvserver.wire.dtypes import Array
from kvserver.wire.tables import mixed

_GOLDEN_RATIO = np.uint64(0x9E3779B97F4A7C15)


@functools.cache
def _quantiles() -> Array:
    """A normal value for each 16 bits. NumPy's logarithm and cosine would differ from one CPU to the next."""
    normal = statistics.NormalDist()
    return np.array([normal.inv_cdf((place + 0.5) / 2**16) for place in range(2**16)], np.float32)


def first_values(ids: Array, width: int, seed: int, std: float) -> Array:
    if not std:
        return np.zeros((ids.size, width), np.float32)
    starts = mixed(mixed(ids) ^ mixed(np.array([seed], np.uint64) + _GOLDEN_RATIO))
    words = mixed(starts[:, None] + np.arange(-(-width // 4), dtype=np.uint64) * _GOLDEN_RATIO)
    rows = _quantiles().take(words.view(np.uint16)[:, :width])
    rows *= np.float32(std)
    return rows
