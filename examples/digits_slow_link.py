"""Train on the digits with one of the methods for slow links. docs/slow-links.md says which suits what.

kvserver launch --workers 2 --servers 2 -- python examples/digits_slow_link.py --method diloco
"""

import argparse
from typing import Any

import resuming
import torch
from digits_task import BATCH_SIZE, Digits, Progress, network, schedule
from language_model import positive
from torch import nn
from torch.nn.functional import cross_entropy

from kvstore.distributed import (
    DistributedLearner,
    block_momentum_distributed_learner,
    data_parallel_distributed_learner,
    diloco,
)

EVERY_STEP: dict[str, dict[str, Any]] = {
    **{f"{bits}bit": {"num_quantization_bits": bits} for bits in (32, 16, 8, 4, 2, 1)},
    **{
        f"{bits}bit-async": {"num_quantization_bits": bits, "async_parameter_update": True} for bits in (4, 1)
    },
}
EVERY_BLOCK: dict[str, dict[str, Any]] = {
    "block-momentum": {},
    "local-sgd": {"outer_optimizer": "sgd"},
}
STREAMING: dict[str, dict[str, Any]] = {
    "diloco": {},
    "diloco-4bit": {"compression": {"type": "qbit", "bits": 4}},
    "diloco-topk": {"compression": {"type": "topk"}},
}


def distribute(
    method: str, optimizer: torch.optim.Optimizer, model: nn.Module, block_steps: int
) -> DistributedLearner:
    if method in EVERY_STEP:
        return data_parallel_distributed_learner(optimizer, model=model, **EVERY_STEP[method])
    if method in STREAMING:
        return diloco(optimizer, model, sync_every=block_steps, **STREAMING[method])
    return block_momentum_distributed_learner(
        optimizer, block_steps * BATCH_SIZE, model=model, **EVERY_BLOCK[method]
    )


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    add = parser.add_argument
    add(
        "--method",
        choices=[*EVERY_STEP, *EVERY_BLOCK, *STREAMING],
        default="4bit",
        help="default: %(default)s",
    )
    add("--block-steps", type=positive, default=11, help="steps that a worker takes alone (default: 11)")
    add("--epochs", type=positive, default=15, help="passes over the images (default: %(default)s)")
    add("--seed", type=int, default=0, help="for the weights and the order of the images")
    resuming.add_arguments(parser)
    return parser.parse_args()


def main() -> None:
    arguments = parse_arguments()
    torch.manual_seed(arguments.seed)
    digits, model = Digits.load(), network()
    adam = torch.optim.Adam(model.parameters())

    learner = distribute(arguments.method, adam, model, arguments.block_steps)

    kv = learner.communicator().kv
    run = resuming.Run(kv, arguments)
    steps = arguments.epochs * digits.steps_per_epoch
    scheduler = schedule(learner, run.steps_done, steps)
    progress = Progress(kv, digits, arguments.epochs)
    for step in run.steps(steps):
        images, labels = digits.batch(arguments.seed, step, kv.rank, kv.num_workers)
        # Equal shares end their blocks at the same steps, so workers may ask the time or save at any step.
        share = BATCH_SIZE // kv.num_workers
        learner.zero_grad()
        loss = cross_entropy(model(images[:share]), labels[:share])
        loss.backward()
        learner.step(share)
        while step + 1 == steps and learner.step(0):  # Out of data. This merges a block that is under way.
            pass
        scheduler.step()
        progress.note(step, loss, model)


if __name__ == "__main__":
    main()
