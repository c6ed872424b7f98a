"""Train a language model with FSDP2 inside each machine, and kvstore between the machines.

torchrun --nnodes 2 --nproc-per-node 8 --rdzv-endpoint HOST:29500 --rdzv-backend c10d \\
    examples/sharded_language_model.py --checkpoint SHARED_FOLDER

To try it on one machine, as two replicas of two shards:

torchrun --standalone --nproc-per-node 4 examples/sharded_language_model.py --shards 2
"""

import argparse
import os
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from language_model import LanguageModel, load_windows, next_byte_loss, positive
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

import kvstore

CONTEXT, BATCH_SIZE, LOG_EVERY = 32, 8, 10


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    add = parser.add_argument
    add("--text", type=Path, help="the file to learn from; every worker needs a copy")
    add("--shards", type=positive, help="workers that share a replica (default: those of a machine)")
    add("--steps", type=positive, default=100, help="optimizer steps (default: 100)")
    add("--heads", type=positive, default=2, help="attention heads, each 32 wide (default: 2)")
    add("--layers", type=positive, default=2, help="transformer blocks (default: 2)")
    add("--checkpoint", type=Path, help="a folder that all workers see, to resume from and to save to")
    arguments = parser.parse_args()
    if "LOCAL_WORLD_SIZE" not in os.environ:
        parser.error("start it with torchrun")
    arguments.shards = arguments.shards or int(os.environ["LOCAL_WORLD_SIZE"])
    if int(os.environ["WORLD_SIZE"]) % arguments.shards:
        parser.error(f"--shards {arguments.shards} does not divide the {os.environ['WORLD_SIZE']} workers")
    return arguments


def main() -> None:
    arguments = parse_arguments()
    windows, _ = load_windows(arguments.text, CONTEXT)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    shape = int(os.environ["WORLD_SIZE"]) // arguments.shards, arguments.shards
    mesh = init_device_mesh(device, shape, mesh_dim_names=("replicate", "shard"))

    torch.manual_seed(0)
    net = LanguageModel(32 * arguments.heads, arguments.layers, CONTEXT)
    precision = MixedPrecisionPolicy(torch.bfloat16 if device == "cuda" else None, torch.float32)
    for unit in (*net.blocks, net):
        fully_shard(unit, mesh=mesh["shard"], mp_policy=precision)  # HSDP would pass the whole mesh.
    adamw = torch.optim.AdamW(net.parameters(), 5e-3)

    model = kvstore.DistributedDataParallel(net)
    optimizer = kvstore.DistributedOptimizer(adamw, model)

    def state(steps_done: int) -> dict:
        weights, moments = get_state_dict(model, optimizer)
        return {"model": weights, "optimizer": moments, "steps": steps_done}

    done = 0
    if arguments.checkpoint and (arguments.checkpoint / ".metadata").exists():
        dcp.load(saved := state(0), checkpoint_id=arguments.checkpoint)
        set_state_dict(model, optimizer, model_state_dict=saved["model"], optim_state_dict=saved["optimizer"])
        done = saved["steps"]

    for step in range(done + 1, arguments.steps + 1):
        sampler = torch.Generator().manual_seed(hash((step, dist.get_rank())))
        batch = windows[torch.randint(len(windows), (BATCH_SIZE,), generator=sampler)]
        loss = next_byte_loss(model, batch.to(device))
        loss.backward()
        norm = model.clip_grad_norm_(1.0)
        optimizer.step()
        optimizer.zero_grad()
        if step % LOG_EVERY == 0 and dist.get_rank() == 0:
            print(
                f"step {step:4}/{arguments.steps}  loss {loss.item():.3f}  norm {norm.item():.3f}", flush=True
            )

    if arguments.checkpoint:
        dcp.save(state(max(done, arguments.steps)), checkpoint_id=arguments.checkpoint)
    model.synchronize()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
