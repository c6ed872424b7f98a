"""Sum a list of tensors over all workers, and do nothing else.

A step runs from a barrier until the slowest worker holds every sum. Filling and checking are not timed, and a
second barrier keeps them from taking the CPU from a worker that is still exchanging.
"""

import os
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np

from benchmarks.cpu import servers_threads_s, threads_s, used_since
from benchmarks.workers.task import Task
from benchmarks.workers.values import Array, Signs, Values


class Exchange(NamedTuple):
    arrays: Sequence[Array]  # Views of the tensors, which `sum_in_place` overwrites.
    sum_in_place: Callable[[], object]
    barrier: Callable[[], object]


@contextmanager
def with_kvstore(task: Task) -> Iterator[Exchange]:
    """One pushpull of the whole list."""
    import kvstore

    arrays = [np.empty(size, task.scenario.dtype) for size in task.sizes]
    tensors: list[Any] = arrays
    if not task.scenario.light:
        import torch

        tensors = [torch.from_numpy(array) for array in arrays]
    keys = list(range(len(arrays)))
    priorities = [-key for key in keys]
    with kvstore.create() as kv:
        kv.set_gradient_compression({"type": task.contender.compression})
        yield Exchange(arrays, lambda: kv.pushpull(keys, tensors, priority=priorities), kv.barrier)


@contextmanager
def with_gloo(task: Task) -> Iterator[Exchange]:
    """Asynchronous all-reduces. The tensors are views of the buckets, so that Gloo pays for no copy."""
    import torch
    import torch.distributed as dist

    from benchmarks.workers.gloo import process_group

    flat = torch.empty(sum(task.sizes), dtype=getattr(torch, task.scenario.dtype))
    tensors = flat.split(task.sizes)
    pieces = tensors if task.bucket_mb is None else flat.split(int(task.bucket_mb * 2**20 / flat.itemsize))

    def sum_in_place() -> None:
        for work in [dist.all_reduce(piece, async_op=True) for piece in pieces]:
            work.wait()

    with process_group(task):
        yield Exchange([tensor.numpy() for tensor in tensors], sum_in_place, dist.barrier)


@contextmanager
def with_mxnet(task: Task) -> Iterator[Exchange]:
    """A pushpull for each tensor, at its priority, which is how MXNet's own trainer calls its store."""
    import mxnet  # type: ignore[import-not-found]

    kv = mxnet.kv.create("dist_sync")
    arrays = [np.zeros(size, np.float32) for size in task.sizes]
    # MXNet shares the memory of the views, and marks them as read-only.
    tensors = [mxnet.nd.from_numpy(array.view(), zero_copy=True) for array in arrays]
    keys = list(range(len(arrays)))
    kv.broadcast(keys, tensors, tensors)
    mxnet.nd.waitall()

    def sum_in_place() -> None:
        for key, tensor in enumerate(tensors):
            kv.pushpull(key, tensor, out=tensor, priority=-key)
        mxnet.nd.waitall()

    yield Exchange(arrays, sum_in_place, kv._barrier)


def _spin() -> None:
    while True:
        pass


def _threads_s(task: Task) -> tuple[dict[str, float], dict[str, float]]:
    """This worker's, and the servers'."""
    return (threads_s(str(os.getpid())), servers_threads_s()) if task.scenario.counts_cpu else ({}, {})


def run(task: Task) -> None:
    exact = task.contender.compression == "none" and task.scenario.dtype == "float32"
    kind = Values if exact else Signs
    values = kind(task.sizes, task.scenario.workers)
    join = {"kvstore": with_kvstore, "gloo": with_gloo, "mxnet": with_mxnet}[task.contender.library]
    with join(task) as exchange:
        if task.scenario.busy_thread:
            threading.Thread(target=_spin, daemon=True).start()
        for step in task.steps:
            values.fill(exchange.arrays, task.rank, step)
            own, servers = _threads_s(task)
            exchange.barrier()
            start, start_cpu_s = time.perf_counter(), time.process_time()
            exchange.sum_in_place()
            step_s = time.perf_counter() - start
            exchange.barrier()
            cpu_s = time.process_time() - start_cpu_s
            own_s, servers_s = map(used_since, (own, servers), _threads_s(task))
            busiest = {"thread_s": max(own_s, default=0), "server_thread_s": max(servers_s, default=0)}
            task.report(step_s, cpu_s=cpu_s, servers_cpu_s=sum(servers_s), **busiest)
            values.check_sums(exchange.arrays, step)
