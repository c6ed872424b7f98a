"""Train the network of digits.py with nothing but the store's push and pull.

kvserver launch --workers 2 --servers 2 -- python examples/digits_push_pull.py
"""

import torch
from digits_task import Digits, Progress, network, parse_arguments, schedule
from resuming import Run
from torch.nn.functional import cross_entropy

import kvstore


def main() -> None:
    arguments = parse_arguments(__doc__)
    torch.manual_seed(arguments.seed)
    digits = Digits.load()
    model = network()
    optimizer = torch.optim.Adam(model.parameters())

    keys = [name for name, _ in model.named_parameters()]
    weights = list(model.parameters())
    priorities = [-layer for layer in range(len(keys))]  # Larger goes first.

    with kvstore.create("dist_sync") as kv:
        kv.init(keys, weights)  # Rank 0's values win,
        kv.pull(keys, out=weights)  # and everyone starts from them.

        run = Run(kv, arguments, model=model, optimizer=optimizer)
        steps = arguments.epochs * digits.steps_per_epoch
        scheduler = schedule(optimizer, run.steps_done, steps)
        progress = Progress(kv, digits, arguments.epochs)
        for step in run.steps(steps):
            images, labels = digits.batch(arguments.seed, step, kv.rank, kv.num_workers)
            optimizer.zero_grad()
            loss = cross_entropy(model(images), labels)
            loss.backward()

            gradients = [weight.grad for weight in weights]
            kv.push(keys, gradients, priorities, op="mean", weight=len(labels))
            kv.pull(keys, gradients, priorities)  # Returns once all workers have pushed.

            optimizer.step()
            scheduler.step()
            progress.note(step, loss, model)


if __name__ == "__main__":
    main()
