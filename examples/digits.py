"""Train a small convolutional network on handwritten digits. Two lines make the loop distributed.

kvserver launch --workers 2 --servers 2 -- python examples/digits.py
"""

import torch
from digits_task import LEARNING_RATE, Digits, Progress, network, parse_arguments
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
    steps = arguments.epochs * digits.steps_per_epoch
    scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, LEARNING_RATE, total_steps=steps)
    progress = Progress(arguments.epochs)
    for epoch in range(arguments.epochs):
        mean_loss = torch.zeros(())
        for images, labels in digits.batches(arguments.seed + epoch, kv.rank, kv.num_workers):
            optimizer.zero_grad()
            loss = cross_entropy(model(images), labels)
            loss.backward()
            optimizer.step()
            scheduler.step()
            mean_loss += loss.detach() / digits.steps_per_epoch
        kv.all_reduce(mean_loss, op="mean")
        if kv.is_main:
            progress.show(epoch, float(mean_loss), digits.accuracy(model))


if __name__ == "__main__":
    main()
