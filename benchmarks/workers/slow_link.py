"""One worker of `benchmarks.slow_link`, which does each of the runs that it is given.

While the clock runs it only copies the weights now and then. The copies are judged afterwards.
"""

import contextlib
import importlib
import json
import os
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.algorithms.ddp_comm_hooks import powerSGD_hook
from torch.optim import Optimizer

import kvstore
from benchmarks.job import ROOT
from benchmarks.network import read_counters
from benchmarks.slow_link_plan import IN_LOCKSTEP, POWER_SGD, TORCHFT, WORKERS, Outcome, Point, Run
from kvstore.distributed import DiLoCo, diloco

sys.path.append(str(ROOT / "examples"))
language_model = importlib.import_module("language_model")

WIDTH, LAYERS, CONTEXT, BATCH_SIZE, WARM_UP = 128, 5, 64, 4, 30


def distribute(
    run: Run, model: nn.Module, adamw: Optimizer, cleanup: contextlib.ExitStack
) -> tuple[nn.Module, Optimizer]:
    if run.contender == TORCHFT:
        from benchmarks.workers.torchft_diloco import torchft_diloco

        cleanup.enter_context(torchft_diloco(model, adamw, **run.setting))
        return model, adamw
    if run.contender not in IN_LOCKSTEP:
        return model, diloco(adamw, model, **run.setting)
    ddp = nn.parallel.DistributedDataParallel(model, bucket_cap_mb=25, gradient_as_bucket_view=True)
    if run.contender == POWER_SGD:
        state = powerSGD_hook.PowerSGDState(None, run.setting["rank"], start_powerSGD_iter=2)
        ddp.register_comm_hook(state, powerSGD_hook.powerSGD_hook)
    return ddp, adamw


class Stopwatch:
    def __init__(self) -> None:
        self.seconds = 0.0

    def start(self, *_: object) -> None:
        self.seconds -= time.perf_counter()

    def stop(self, *_: object) -> None:
        self.seconds += time.perf_counter()


def train(run: Run, kv: kvstore.KVStore, windows: Tensor, held_out: Tensor) -> Outcome:
    torch.manual_seed(run.seed)
    net = language_model.LanguageModel(WIDTH, LAYERS, CONTEXT)
    adamw = torch.optim.AdamW(net.parameters(), run.rate, betas=(0.9, 0.95), fused=True)
    scheduler = torch.optim.lr_scheduler.LambdaLR(
        adamw, lambda step: language_model.rate_factor(step, WARM_UP, run.steps)
    )
    sampler, computing = torch.Generator().manual_seed(WORKERS * run.seed + kv.rank), Stopwatch()
    adamw.register_step_post_hook(computing.stop)
    judged = {run.steps * number // run.evaluations for number in range(1, run.evaluations + 1)}
    copies = []
    with contextlib.ExitStack() as cleanup:
        model, optimizer = distribute(run, net, adamw, cleanup)
        kv.barrier()
        bytes_before, started = sum(read_counters(os.getpid())), time.perf_counter()
        for step in range(1, run.steps + 1):
            computing.start()
            optimizer.zero_grad()
            batch = windows[torch.randint(len(windows), (BATCH_SIZE,), generator=sampler)]
            language_model.next_byte_loss(model, batch).backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            scheduler.step()
            if step == run.steps and isinstance(optimizer, DiLoCo):
                optimizer.synchronize()
            if step in judged:
                weights = {name: tensor.clone() for name, tensor in net.state_dict().items()}
                copies.append((step, time.perf_counter() - started, weights))
        kv.barrier()
        link_bytes = sum(read_counters(os.getpid())) - bytes_before
    curve = []
    with torch.no_grad():
        for step, seconds, weights in copies:
            net.load_state_dict(weights)
            curve.append(Point(step, seconds, float(language_model.next_byte_loss(net, held_out))))
    return Outcome(curve, computing.seconds / curve[-1].seconds, link_bytes / run.steps)


def main(folder: Path) -> None:
    runs = [Run(*run) for run in json.loads((folder / "runs.json").read_text())]
    windows, held_out = language_model.load_windows(None, CONTEXT, held_out_windows=256)
    with kvstore.create() as kv:
        dist.init_process_group("gloo", (folder / "gloo").as_uri(), rank=kv.rank, world_size=WORKERS)
        # A server loads torch at its first update, which is not to be timed. This key spans all servers.
        warm_up = kv.scope("warm-up")
        warm_up.set_optimizer("sgd")
        warm_up.init(0, torch.zeros(2**18))
        warm_up.pushpull(0, torch.zeros(2**18))
        outcomes = [train(run, kv, windows, held_out[kv.rank :: WORKERS]) for run in runs]
        (folder / f"outcomes{kv.rank}.json").write_text(json.dumps(outcomes))
        dist.destroy_process_group()


if __name__ == "__main__":
    main(Path(sys.argv[1]))
