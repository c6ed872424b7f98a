"""Times sums over all workers, and checks the results."""

import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from kvserver.errors import Mismatch
from kvserver.wire.dtypes import Array
from kvstore.cli.model_shapes import Shape
from kvstore.store import KVStore

WARMUP_ROUNDS = 2  # The first declares the keys, and both let the send windows adapt to the link.
# Values repeat with this prime period, so that a misplaced slice gives a wrong sum. Even with the maximum
# number of workers, the sums stay below 2²⁴ and so are exact in float32.
PERIOD = 2039


@dataclass(frozen=True)
class Measurement:
    name: str
    tensors: int
    bytes: int
    median_s: float
    min_s: float
    max_s: float
    bytes_per_s: float  # The rate at which each worker both sends and receives, at the median time.


class Exchange(NamedTuple):
    arrays: list[Array]
    sum_in_place: Callable[[], object]


def through_store(kv: KVStore, name: str, shapes: Sequence[Shape]) -> Exchange:
    arrays = [np.empty(shape, np.float32) for shape in shapes]
    keys = [f"{name}/{index}" for index in range(len(arrays))]
    priorities = [-index for index in range(len(arrays))]
    return Exchange(arrays, lambda: kv.pushpull(keys, arrays, priority=priorities))


def measure(kv: KVStore, name: str, exchange: Exchange, rounds: int) -> Measurement:
    """Sum the exchange's float32 tensors over all workers, `rounds` times. Every worker must call this.

    A round lasts from a barrier until the slowest worker has its sums.
    """
    arrays = exchange.arrays
    ramp = np.resize(np.arange(PERIOD, dtype=np.float32), max(array.size for array in arrays) + PERIOD)
    own_s = []
    for round_number in range(WARMUP_ROUNDS + rounds):
        bases = [
            ramp[(index + round_number) % PERIOD :][: array.size].reshape(array.shape)
            for index, array in enumerate(arrays)
        ]
        for base, array in zip(bases, arrays, strict=True):
            np.add(base, kv.rank, out=array)
        kv.barrier()
        start = time.perf_counter()
        exchange.sum_in_place()
        own_s.append(time.perf_counter() - start)
        kv.barrier()  # Checking must not take the CPU from a worker that is still being timed.
        for index, (base, array) in enumerate(zip(bases, arrays, strict=True)):
            if wrong := np.count_nonzero(array != base * kv.num_workers + sum(range(kv.num_workers))):
                raise Mismatch(
                    f"tensor {index} of {name}, rank {kv.rank}: {wrong} of {array.size} sums are wrong"
                )
    slowest_s = np.max(kv.all_gather_object(own_s[WARMUP_ROUNDS:]), axis=0).tolist()
    median_s, size = statistics.median(slowest_s), sum(array.nbytes for array in arrays)
    return Measurement(name, len(arrays), size, median_s, min(slowest_s), max(slowest_s), size / median_s)
