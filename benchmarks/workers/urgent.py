"""Small urgent pushpulls, issued while a large one of low priority is under way.

They are spread over the first two thirds of the large one's time on the wire, and a step's worst one counts.
"""

import time

import numpy as np

import kvstore
from benchmarks.workers.task import Task
from benchmarks.workers.values import Values

PROBES = 5
PROBE_VALUES = 256


def run(task: Task) -> None:
    values = Values([*task.sizes, PROBE_VALUES], task.scenario.workers)
    large = [np.empty(size, np.float32) for size in task.sizes]
    small = np.empty(PROBE_VALUES, np.float32)
    with kvstore.create() as kv:
        kv.init("small", np.zeros_like(small))
        for step in task.steps:
            values.fill(large, task.rank, step)
            kv.barrier()
            start = time.perf_counter()
            transfer = kv.pushpull(list(range(len(large))), large, priority=-1, async_op=True)
            worst_s = 0.0
            for probe in range(1, PROBES + 1):
                values.fill([small], task.rank, step * PROBES + probe)
                time.sleep(max(0, start + task.wire_s * 2 / 3 * probe / PROBES - time.perf_counter()))
                issued = time.perf_counter()
                kv.pushpull("small", small, priority=1)
                worst_s = max(worst_s, time.perf_counter() - issued)
                values.check_sums([small], step * PROBES + probe)
            transfer.wait()
            task.report(time.perf_counter() - start, urgent_s=worst_s)
            kv.barrier()
            values.check_sums(large, step)
