"""Train the network of digits.py in a job that workers may leave and join. Kill one, and watch.

kvserver launch --workers 2:4 --max-restarts 10 -- python examples/digits_elastic.py
"""

import argparse
import os

import torch
from digits_task import LEARNING_RATE, Digits, network
from torch.nn.functional import cross_entropy

import kvstore

BATCH_SIZE = 16  # For each worker.


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--epochs", type=int, default=60, help="passes over the images (default: 60)")
    epochs = parser.parse_args().epochs
    torch.manual_seed(0)
    digits = Digits.load()

    model = kvstore.DistributedDataParallel(network())
    optimizer = kvstore.DistributedOptimizer(torch.optim.Adam(model.parameters(), LEARNING_RATE), model)
    kv = model.kv
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, epochs)
    kv.register_state("scheduler", scheduler)
    sampler = kvstore.ElasticSampler(len(digits.labels), BATCH_SIZE)
    timer = kvstore.StopTimer(kv, on_sigterm=True)
    kv.enter()
    print(f"process {os.getpid()} is rank {kv.rank} of {kv.num_workers} from step {kv.step}", flush=True)

    while sampler.epoch < epochs:
        for indices in sampler:
            optimizer.zero_grad()
            cross_entropy(model(digits.images[indices]), digits.labels[indices]).backward()
            optimizer.step()
            if timer.should_stop():
                return
        scheduler.step()
        if kv.is_main:
            accuracy = f"held-out accuracy {digits.accuracy(model):6.1%}"
            print(f"epoch {sampler.epoch:2}/{epochs}  {kv.num_workers} workers  {accuracy}", flush=True)


if __name__ == "__main__":
    main()
