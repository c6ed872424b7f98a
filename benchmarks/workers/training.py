"""Train one model with one optimizer and one loop, under DDP or under kvstore.

A step runs from the end of one forward pass to the end of the next. A forward pass reads every parameter, so
all that `optimizer.step()` put off has been done by then, and is counted. No barrier separates the steps.
"""

import math
import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

import numpy as np
import torch
from torch import Tensor, nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import fp16_compress_hook
from torch.optim import Optimizer

import kvstore
from benchmarks.shapes import MODELS
from benchmarks.workers.emulated import EmulatedModel, Noise
from benchmarks.workers.gloo import process_group
from benchmarks.workers.real_models import REAL_MODELS, RealModel
from benchmarks.workers.task import Task
from benchmarks.workers.values import WrongValues

# Times the norm of the mean. The higher one is below each worker's own norm, so kvstore pays for an estimate.
MAX_NORMS = {"never": 1.4, "always": 0.5}
REAL_MAX_NORMS = {"never": 1e6, "always": 1e-3}


@contextmanager
def with_ddp(task: Task, module: nn.Module, optimizer: Optimizer) -> Iterator[tuple[nn.Module, Optimizer]]:
    with process_group(task):
        model = nn.parallel.DistributedDataParallel(
            module, init_sync=False, bucket_cap_mb=task.bucket_mb, gradient_as_bucket_view=True
        )
        if task.contender.hook:
            model.register_comm_hook(None, fp16_compress_hook)
        yield model, optimizer


@contextmanager
def with_kvstore(
    task: Task, module: nn.Module, optimizer: Optimizer
) -> Iterator[tuple[nn.Module, Optimizer]]:
    with kvstore.create() as kv:
        model = kvstore.DistributedDataParallel(
            module, kv=kv, init_sync=False, prioritize=task.contender.priority
        )
        if task.contender.lazy_step:
            optimizer = kvstore.DistributedOptimizer(optimizer, model, task.contender.server_adam)
        yield model, optimizer


@contextmanager
def with_shards(task: Task, module: EmulatedModel) -> Iterator[tuple[nn.Module, Optimizer]]:
    """FSDP2 within each host. Between the hosts is kvstore, or else torch's HSDP."""
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    is_ours = task.contender.library == "kvstore"
    with process_group(task):
        shape = task.scenario.hosts, task.scenario.workers_per_host
        mesh = init_device_mesh("cpu", shape, mesh_dim_names=("replicate", "shard"))
        for unit in (*module.layers, module):
            fully_shard(unit, mesh=mesh["shard"] if is_ours else mesh)
        optimizer = module.optimizer()
        with with_kvstore(task, module, optimizer) if is_ours else nullcontext((module, optimizer)) as both:
            yield both
            module.gather()


WRAPPERS = {"kvstore": with_kvstore, "gloo": with_ddp}


def build(task: Task) -> EmulatedModel | RealModel:
    """The same weights on every rank, which saves broadcasting them over a slow link."""
    if not task.scenario.real_compute:
        layers, noise = (
            MODELS[task.scenario.model](),
            Noise(task.scenario.autocast, task.scenario.accumulated),
        )
        adam = task.contender.server_adam or task.scenario.sharded  # DTensor has no fused SGD.
        return EmulatedModel(layers, task.compute_s, task.rank, adam, noise)
    torch.manual_seed(0)
    module = REAL_MODELS[task.scenario.model]()
    if task.scenario.device == "cuda":
        torch.cuda.set_device(task.rank % torch.cuda.device_count())
        module.placed(torch.device("cuda"))
    torch.manual_seed(1 + task.rank)
    return module


def clip(task: Task, model: nn.Module, max_norm: float) -> Tensor:
    if isinstance(model, kvstore.DistributedDataParallel):
        return model.clip_grad_norm_(max_norm, approximate=task.contender.approximate)
    return nn.utils.clip_grad_norm_(model.parameters(), max_norm)


def check(task: Task, module: EmulatedModel, max_norm: float | None, norms: list[float]) -> None:
    scales = [min(1, max_norm / norm) for norm in norms] if max_norm else [1] * len(task.steps)
    true_norms = module.check(task.scenario.workers, scales, 1e-2 if task.contender.hook else 1e-4)
    if max_norm and any((scale < 1) != (task.scenario.clip == "always") for scale in scales):
        raise WrongValues(
            f"clipping at {max_norm} should fire {task.scenario.clip}, but the norms are {norms}"
        )
    if task.contender.approximate and not np.allclose(norms, true_norms, rtol=0.01, atol=0):
        raise WrongValues(f"the norms are {true_norms}, but were estimated as {norms}")


def run(task: Task) -> None:
    module = build(task)
    model_bytes = sum(parameter.nbytes for parameter in module.parameters())
    max_norm, norms = None, []
    if task.scenario.clip and isinstance(module, EmulatedModel):
        max_norm = module.unit_norm / math.sqrt(task.scenario.workers) * MAX_NORMS[task.scenario.clip]
    elif task.scenario.clip:
        max_norm = REAL_MAX_NORMS[task.scenario.clip]
    if task.scenario.sharded and isinstance(module, EmulatedModel):
        wrapped = with_shards(task, module)
    else:
        wrapped = WRAPPERS[task.contender.library](task, module, module.optimizer())
    with wrapped as (model, optimizer):
        loss = model(module.batch())
        mark = time.perf_counter()
        for _ in task.steps:
            loss.backward()
            if max_norm:
                norms.append(clip(task, model, max_norm))
            optimizer.step()
            optimizer.zero_grad()
            loss = model(module.batch())
            figures = {"loss": loss.item(), "model_bytes": model_bytes}
            previous, mark = mark, time.perf_counter()
            if loss.is_cuda:
                figures["gpu_peak_bytes"] = torch.cuda.max_memory_allocated()
            task.report(mark - previous, **figures)
    if isinstance(module, EmulatedModel):
        check(task, module, max_norm, [norm.item() for norm in norms])
