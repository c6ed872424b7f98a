"""Rank 0 pushes 50 rounds before any other worker pushes one. The figure is the server's peak memory."""

import time

import numpy as np

import kvstore
from benchmarks.workers.task import Task
from benchmarks.workers.values import Values

ROUNDS = 50
HEAD_START_S = 1.5  # Time for a server that would accept all those rounds to do so.


def run(task: Task) -> None:
    values = Values(task.sizes, task.scenario.workers)
    keys = list(range(len(task.sizes)))
    arrays = [np.zeros(size, np.float32) for size in task.sizes]
    issued = task.folder / "issued"  # A barrier would wait for the pushes themselves.
    with kvstore.create() as kv:
        kv.init(keys, arrays)
        for step in task.steps:
            start = time.perf_counter()
            rounds = range(step * ROUNDS, (step + 1) * ROUNDS)
            if task.rank == 0:
                for index in rounds:
                    kv.push(keys, [values.base(key, task.sizes[key], index) for key in keys], async_op=True)
                time.sleep(HEAD_START_S)
                issued.with_suffix(f".{step}").touch()
            else:
                # The driver's deadline bounds this wait.
                while not issued.with_suffix(f".{step}").exists():
                    time.sleep(0.05)
                for index in rounds:
                    values.fill(arrays, task.rank, index)
                    kv.push(keys, arrays)
            kv.pull(keys, arrays)
            values.check_sums(arrays, rounds[-1])
            task.report(time.perf_counter() - start)
            kv.barrier()
