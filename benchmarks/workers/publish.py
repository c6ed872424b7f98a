"""Rank 0 changes 1% of a bfloat16 model, and the others get it: as clients, or by Gloo's broadcast.

A step runs from a barrier until the slowest reader holds the new bits.
"""

import itertools
import time
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

import kvstore
from benchmarks.workers.gloo import process_group
from benchmarks.workers.task import Task
from benchmarks.workers.values import WrongValues

CHANGED_SHARE = 0.01
TENSORS = 100

Spread = tuple[Callable[[], object], Callable[[], object]]
"""What spreads the weights, and a barrier."""


@contextmanager
def with_kvstore(task: Task, weights: Tensor) -> Iterator[Spread]:
    state, seen = (
        {f"layer{number}": one for number, one in enumerate(weights.chunk(TENSORS))},
        itertools.count(),
    )
    with kvstore.create() as kv, kvstore.connect() as client:
        if task.rank:
            yield lambda: client.fetch("policy", into=state, newer_than=next(seen)), kv.barrier
        else:
            yield lambda: kv.publish("policy", state), kv.barrier


@contextmanager
def with_gloo(task: Task, weights: Tensor) -> Iterator[Spread]:
    with process_group(task):
        yield lambda: dist.broadcast(weights, 0), dist.barrier


def run(task: Task) -> None:
    generator, (size,) = np.random.default_rng(task.rank), task.sizes
    bits = generator.integers(-(2**15), 2**15, size, np.int16)
    join = {"kvstore": with_kvstore, "gloo": with_gloo}[task.contender.library]
    with join(task, torch.from_numpy(bits).view(torch.bfloat16)) as (spread, barrier):
        for step in task.steps:
            digest = task.folder / f"digest{step}"
            if not task.rank:
                bits[generator.choice(size, int(size * CHANGED_SHARE), replace=False)] += 1
                digest.write_text(str(zlib.crc32(bits.data)))
            barrier()
            start = time.perf_counter()
            spread()
            step_s = time.perf_counter() - start
            barrier()
            task.report(step_s)
            if str(zlib.crc32(bits.data)) != digest.read_text():
                raise WrongValues(f"step {step}: the bits differ from rank 0's")
