"""Train a small convolutional network on handwritten digits. Two lines make the loop distributed.

kvserver launch --workers 2 --servers 2 -- python examples/digits.py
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
    net = network()
    adam = torch.optim.Adam(net.parameters())

    model = kvstore.DistributedDataParallel(net)
    optimizer = kvstore.DistributedOptimizer(adam, model)

    kv = model.kv
    run = Run(kv, arguments)
    steps = arguments.epochs * digits.steps_per_epoch
    scheduler = schedule(optimizer, run.steps_done, steps)
    progress = Progress(kv, digits, arguments.epochs)
    for step in run.steps(steps):
        images, labels = digits.batch(arguments.seed, step, kv.rank, kv.num_workers)
        optimizer.zero_grad()
        loss = cross_entropy(model(images), labels)
        loss.backward()
        optimizer.step()
        scheduler.step()
        progress.note(step, loss, model)


if __name__ == "__main__":
    main()
