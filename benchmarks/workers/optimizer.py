"""What AdamW's step costs the training thread: in one piece under DDP, and as gradients arrive under kvstore.

A step is the thread's CPU time for `step()` and for then reading each parameter in the order of the forward
pass, on the worker where that is most. The last worker starts late, so that the others' steps have to wait.
"""

import time

import torch

from benchmarks.workers.task import Task
from benchmarks.workers.training import WRAPPERS, build

LATE_S = 0.1


def run(task: Task) -> None:
    module = build(task)
    parameters = list(module.parameters())
    plain = torch.optim.AdamW(parameters, lr=1e-4, foreach=True)
    with WRAPPERS[task.contender.library](task, module, plain) as (model, optimizer):
        for _ in task.steps:
            optimizer.zero_grad()
            loss = model(module.batch())
            time.sleep(LATE_S * (task.rank == task.scenario.workers - 1))
            loss.backward()
            start_s = time.thread_time()
            optimizer.step()
            for parameter in parameters:
                parameter.data_ptr()
            step_s = time.thread_time() - start_s
            task.report(step_s, loss=loss.item(), model_bytes=sum(one.nbytes for one in parameters))
