"""A script with nanoGPT's habits: a compiled model, accumulation, a scaler and clipping.

It is written for torch's DDP, and runs as it is or under `kvstore run`. Otherwise it has our lines in it.
"""

import time

import torch
from torch import nn

import kvstore
from benchmarks.workers.gloo import process_group
from benchmarks.workers.task import Task
from benchmarks.workers.training import REAL_MAX_NORMS, build


def run(task: Task) -> None:
    has_our_lines = task.contender.library == "kvstore" and not task.contender.unchanged
    module, max_norm = build(task), REAL_MAX_NORMS["never"]
    optimizer, compiled = module.optimizer(), torch.compile(module)
    assert isinstance(compiled, nn.Module)
    model: nn.parallel.DistributedDataParallel
    with process_group(task):
        if has_our_lines:
            model = kvstore.DistributedDataParallel(compiled)
            kvstore.DistributedOptimizer(optimizer, model)
        else:
            model = nn.parallel.DistributedDataParallel(compiled, bucket_cap_mb=task.bucket_mb)
        scaler = (kvstore.GradScaler if has_our_lines else torch.amp.GradScaler)("cpu")
        mark, model_bytes = time.perf_counter(), sum(parameter.nbytes for parameter in module.parameters())
        for _ in task.steps:
            for left in reversed(range(task.scenario.accumulated)):
                model.require_backward_grad_sync = not left
                loss = model(module.batch())
                scaler.scale(loss / task.scenario.accumulated).backward()
            scaler.unscale_(optimizer)
            if has_our_lines and isinstance(model, kvstore.DistributedDataParallel):
                model.clip_grad_norm_(max_norm)
            else:
                nn.utils.clip_grad_norm_(model.parameters(), max_norm)
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
            previous, mark = mark, time.perf_counter()
            task.report(mark - previous, loss=loss.item(), model_bytes=model_bytes)
