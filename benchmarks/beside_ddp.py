"""Time a transformer's training step under DDP and under kvstore, on this machine's GPUs or else its CPU.

kvserver launch --workers 2 -- python -m benchmarks.beside_ddp

It needs no root and shapes no link, so it shows what kvstore costs where the network is not the limit.
"""

import argparse
import math
import statistics
import tempfile
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn

import kvstore
from benchmarks.workers.real_models import REAL_MODELS

WARM_UP = 4


def train(
    kv: kvstore.KVStore | None, model_name: str, device: torch.device, steps: int
) -> tuple[float, float]:
    """Return the median time of a step, and the last loss. Without `kv` it uses DDP."""
    torch.manual_seed(0)
    net = REAL_MODELS[model_name]().placed(device)
    optimizer = torch.optim.AdamW(net.parameters(), 1e-4, fused=True)
    model: nn.Module
    if kv is None:
        model = nn.parallel.DistributedDataParallel(net, gradient_as_bucket_view=True)
    else:
        model = kvstore.DistributedDataParallel(net, kv)
        kvstore.DistributedOptimizer(optimizer, model)
    torch.manual_seed(1 + dist.get_rank())
    marks, losses = [], []
    for _ in range(WARM_UP + steps + 1):
        with torch.autocast(device.type, torch.bfloat16, enabled=device.type == "cuda"):
            loss = model(net.batch())
        losses.append(loss.item())  # By now, all that the last step put off has been done.
        marks.append(time.perf_counter())
        loss.backward()
        if isinstance(model, kvstore.DistributedDataParallel):
            model.clip_grad_norm_(1.0)
        else:
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
    times_s = [end - start for start, end in zip(marks[WARM_UP:], marks[WARM_UP + 1 :], strict=False)]
    return statistics.median(times_s), losses[-1]


def main() -> None:
    gpus = torch.cuda.device_count()
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument(
        "--model", choices=REAL_MODELS, default="large-transformer" if gpus else "transformer"
    )
    parser.add_argument("--steps", type=int, default=20 if gpus else 4, help="how many are timed")
    arguments = parser.parse_args()
    with kvstore.create() as kv, tempfile.TemporaryDirectory() as own:
        device = torch.device("cuda", kv.local_rank % gpus) if gpus else torch.device("cpu")
        if gpus:
            torch.cuda.set_device(device)
        backend = "nccl" if gpus >= kv.num_workers else "gloo"  # NCCL needs a GPU for each worker.
        meeting_point = Path(kv.broadcast_object(own), "group").as_uri()
        dist.init_process_group(backend, meeting_point, world_size=kv.num_workers, rank=kv.rank)
        ddp_s, expected = train(None, arguments.model, device, arguments.steps)
        our_s, loss = train(kv, arguments.model, device, arguments.steps)
        dist.destroy_process_group()
        kv.barrier()
        if not math.isclose(loss, expected, rel_tol=1e-2):
            raise SystemExit(f"rank {kv.rank}: the last loss is {loss}, but {expected} under DDP")
        if kv.is_main:
            where = torch.cuda.get_device_name(device) if gpus else "the CPU"
            print(
                f"{arguments.model}, {kv.num_workers} workers on {where}: a step takes {1000 * ddp_s:.1f} ms "
                f"under DDP with {backend}, and {1000 * our_s:.1f} ms under kvstore ({ddp_s / our_s:.2f}×)"
            )


if __name__ == "__main__":
    main()
