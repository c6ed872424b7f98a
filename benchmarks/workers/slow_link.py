"""One worker of `benchmarks.slow_link`, which trains under each contender in turn.

While the clock runs it only copies the weights now and then. The copies are judged afterwards.
"""

import copy
import importlib
import json
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook
from torch.nn.functional import cross_entropy
from torch.optim import Optimizer

import kvstore
from benchmarks.job import ROOT
from benchmarks.slow_link_plan import ALONE, DDP, HOOKS, THRESHOLD, WORKERS, Plan
from kvstore.distributed import DistributedLearner

sys.path.append(str(ROOT / "examples"))
digits_task, example, language_model = map(
    importlib.import_module, ("digits_task", "digits_slow_link", "language_model")
)

POWER_SGD_RANK = 4


class Problem(NamedTuple):
    model: nn.Module
    optimizer: Optimizer
    scheduler: torch.optim.lr_scheduler.LRScheduler
    loss: Callable[[nn.Module, int], Tensor]
    """Of this worker's batch at a step."""
    judge: Callable[[nn.Module], float]
    """On this worker's share of the held-out data."""
    batch_size: int
    max_grad_norm: float | None
    threshold: float
    """For "2bit": the best of three that were tried, on other seeds."""


def text(plan: Plan, rank: int) -> Problem:
    width, layers, context, batch_size, rate, warm_up = 96, 2, 64, 4, 5e-3, 20
    windows, held_out = language_model.load_windows(None, context)
    model = language_model.LanguageModel(width, layers, context)
    adamw = torch.optim.AdamW(model.parameters(), rate, betas=(0.9, 0.95), fused=True)
    sampler = torch.Generator().manual_seed(WORKERS * plan.seed + rank)
    return Problem(
        model,
        adamw,
        # No decay, which would tie the loss at a given time to the length of the run.
        torch.optim.lr_scheduler.LambdaLR(adamw, lambda step: min(1, (step + 1) / warm_up)),
        lambda net, _: language_model.next_byte_loss(
            net, windows[torch.randint(len(windows), (batch_size,), generator=sampler)]
        ),
        lambda net: float(language_model.next_byte_loss(net, held_out[rank::WORKERS])),
        batch_size,
        max_grad_norm=1.0,
        threshold=0.04,
    )


def digits(plan: Plan, rank: int) -> Problem:
    data, model = digits_task.Digits.load(), digits_task.network()
    adam = torch.optim.Adam(model.parameters())

    def loss(net: nn.Module, step: int) -> Tensor:
        images, labels = data.batch(plan.seed, step, rank, WORKERS)
        return cross_entropy(net(images), labels)

    scheduler, batch_size = digits_task.schedule(adam, 0, plan.steps), digits_task.BATCH_SIZE // WORKERS
    return Problem(model, adam, scheduler, loss, data.accuracy, batch_size, None, threshold=0.1)


def wrap(contender: str, problem: Problem, plan: Plan, kv: kvstore.KVStore) -> tuple[nn.Module, Optimizer]:
    model, optimizer = problem.model, problem.optimizer
    if contender == ALONE:
        return model, optimizer
    if contender == THRESHOLD:
        scope = kv.scope(contender)
        scope.set_gradient_compression({"type": "2bit", "threshold": problem.threshold})
        return kvstore.DistributedDataParallel(model, scope), optimizer
    if contender not in (DDP, *HOOKS):
        return model, example.distribute(
            contender, optimizer, model, plan.block_steps * problem.batch_size * WORKERS
        )
    ddp = nn.parallel.DistributedDataParallel(model, bucket_cap_mb=25, gradient_as_bucket_view=True)
    if contender == "ddp-fp16":
        ddp.register_comm_hook(None, default_hooks.fp16_compress_hook)
    elif contender == "ddp-powersgd":
        state = powerSGD_hook.PowerSGDState(None, POWER_SGD_RANK, start_powerSGD_iter=2)
        ddp.register_comm_hook(state, powerSGD_hook.powerSGD_hook)
    return ddp, optimizer


def train(contender: str, plan: Plan, kv: kvstore.KVStore) -> list[tuple[int, float, float]]:
    """The step, the seconds so far and the verdict on held-out data, at points where workers agree."""
    torch.manual_seed(plan.seed)
    problem = {"text": text, "digits": digits}[plan.problem](plan, kv.rank)
    model, optimizer = wrap(contender, problem, plan, kv)
    steps = plan.steps_of(contender)
    copies = [(0, 0.0, copy.deepcopy(problem.model.state_dict()))]
    kv.barrier()
    started = time.perf_counter()
    for step in range(1, steps + 1):
        optimizer.zero_grad()
        problem.loss(model, step - 1).backward()
        if isinstance(optimizer, DistributedLearner):
            optimizer.step(problem.batch_size, max_grad_norm=problem.max_grad_norm)
            while step == steps and optimizer.step(0):
                pass
        else:
            if problem.max_grad_norm is not None:
                nn.utils.clip_grad_norm_(model.parameters(), problem.max_grad_norm)
            optimizer.step()
        problem.scheduler.step()
        if step == steps or (plan.problem == "text" and step % plan.block_steps == 0):
            weights = {name: tensor.clone() for name, tensor in problem.model.state_dict().items()}
            copies.append((step, time.perf_counter() - started, weights))
    kv.barrier()
    points = []
    with torch.no_grad():
        for step, seconds, weights in copies:
            problem.model.load_state_dict(weights)
            points.append((step, seconds, problem.judge(problem.model)))
    return points


def main(folder: Path) -> None:
    plan = Plan(**json.loads((folder / "plan.json").read_text()))
    curves: dict[str, Any] = {}
    with kvstore.create() as kv:
        dist.init_process_group("gloo", (folder / "gloo").as_uri(), rank=kv.rank, world_size=WORKERS)
        # A server loads torch at its first update, which is not to be timed. This key spans all servers.
        warm_up = kv.scope("warm-up")
        warm_up.set_optimizer("sgd")
        warm_up.init(0, torch.zeros(2**18))
        warm_up.pushpull(0, torch.zeros(2**18))
        for contender in plan.contenders:
            curves[contender] = train(contender, plan, kv)
        (folder / f"curves{kv.rank}.json").write_text(json.dumps(curves))
        dist.destroy_process_group()


if __name__ == "__main__":
    main(Path(sys.argv[1]))
