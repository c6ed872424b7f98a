"""Times sums over all workers, and checks the results."""

import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from kvserver.errors import Mismatch
from kvserver.wire.dtypes import Array, dtype_named
from kvstore.cli.model_shapes import Shape
from kvstore.store import KVStore

WARMUP_ROUNDS = 2  # The first declares the keys, and both let the send windows adapt to the link.
# Values repeat with this prime period, so that a misplaced slice gives a wrong sum.
PERIOD = 131_101
_RANK_SHIFT = 7919
GRADIENTS = {"autocast": "bfloat16", "float32": "float32"}
"""For each kind of float32 gradient, the type to which its values are rounded."""


@dataclass(frozen=True)
class Measurement:
    name: str
    tensors: int
    bytes: int
    median_s: float
    min_s: float
    max_s: float
    bytes_per_s: float  # The rate at which each worker both sends and receives, at the median time.
    packing_ratio: float  # The share of those bytes that crossed the network.


class Exchange(NamedTuple):
    arrays: list[Array]
    sum_in_place: Callable[[], object]


def through_store(kv: KVStore, name: str, shapes: Sequence[Shape]) -> Exchange:
    arrays = [np.empty(shape, np.float32) for shape in shapes]
    keys = [f"{name}/{index}" for index in range(len(arrays))]
    priorities = [-index for index in range(len(arrays))]
    return Exchange(arrays, lambda: kv.pushpull(keys, arrays, priority=priorities))


def measure(
    kv: KVStore, name: str, exchange: Exchange, rounds: int, gradients: str = "autocast"
) -> Measurement:
    """Sum the exchange's float32 tensors over all workers, `rounds` times. Every worker must call this.

    A round lasts from a barrier until the slowest worker has its sums.
    """
    arrays, own_s = exchange.arrays, []
    own, sums = _noise(kv, gradients, max(array.size for array in arrays))
    # Adding in another order rounds differently.
    tolerance = 1e-5 * kv.num_workers
    for round_number in range(WARMUP_ROUNDS + rounds):
        if round_number == WARMUP_ROUNDS:
            kv.stats(reset=True)
        starts = [(index + round_number) % PERIOD for index in range(len(arrays))]
        for start, array in zip(starts, arrays, strict=True):
            array.ravel()[:] = own[start:][: array.size]
        kv.barrier()
        began_s = time.perf_counter()
        exchange.sum_in_place()
        own_s.append(time.perf_counter() - began_s)
        kv.barrier()  # Checking must not take the CPU from a worker that is still being timed.
        for index, (start, array) in enumerate(zip(starts, arrays, strict=True)):
            errors = array.ravel() - sums[start:][: array.size]
            if wrong := array.size - np.count_nonzero(np.abs(errors, out=errors) < tolerance):
                raise Mismatch(
                    f"tensor {index} of {name}, rank {kv.rank}: {wrong} of {array.size} sums are wrong"
                )
    packed = kv.stats().packing_ratio
    slowest_s = np.max(kv.all_gather_object(own_s[WARMUP_ROUNDS:]), axis=0).tolist()
    median_s, size = statistics.median(slowest_s), sum(array.nbytes for array in arrays)
    return Measurement(
        name, len(arrays), size, median_s, min(slowest_s), max(slowest_s), size / median_s, packed
    )


def _noise(kv: KVStore, gradients: str, size: int) -> tuple[Array, Array]:
    """This worker's values and the sums of all workers', each a period longer than `size`."""
    # Unlike NumPy's newer generators, this one gives the same values in every version.
    noise = np.random.RandomState(0).standard_normal(PERIOD).astype(dtype_named(GRADIENTS[gradients]))
    noise = noise.astype(np.float64)
    sums = sum((np.roll(noise, rank * _RANK_SHIFT) for rank in range(1, kv.num_workers)), noise)
    own = np.roll(noise, kv.rank * _RANK_SHIFT)
    return np.resize(own.astype(np.float32), size + PERIOD), np.resize(sums.astype(np.float32), size + PERIOD)
