"""A worker of `benchmarks.churn`. It logs each step to the file that it is given."""

import hashlib
import itertools
import sys
import time
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

import kvstore
from benchmarks.slow_worker import WAIT_S, WORKERS, digits_task

COMPUTE_S = 0.1
HEARTBEAT_TIMEOUT_S = 5.0


class Model(nn.Module):
    """The example's network, and a hashed table with a row for each pixel at each brightness."""

    def __init__(self) -> None:
        super().__init__()
        self.network = digits_task.network()
        self.table = kvstore.EmbeddingBag(None, 10, std=0)

    def forward(self, images: Tensor) -> Tensor:
        pixels = (images.flatten(1) * 16).round().long()
        logits: Tensor = self.network(images) + self.table(pixels * 2**32 + torch.arange(pixels.shape[1]))
        return logits


def main(seconds: float, path: Path) -> None:
    """At the end it writes a digest of the model's outputs, and its accuracy."""
    torch.manual_seed(0)
    digits = digits_task.Digits.load()
    torch.optim.Adam(
        digits_task.network().parameters()
    )  # Its imports take seconds, so not while others wait.
    with (
        kvstore.create(timeout=WAIT_S, heartbeat_timeout=HEARTBEAT_TIMEOUT_S) as kv,
        path.open("w", buffering=1) as log,
    ):
        model = kvstore.DistributedDataParallel(Model())
        adam = torch.optim.Adam(model.parameters(), digits_task.LEARNING_RATE)
        optimizer = kvstore.DistributedOptimizer(adam, model, update_on_kvstore=True)
        tables = kvstore.TableOptimizer(model, "adam", lr=digits_task.LEARNING_RATE)
        scheduler = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0.01, int(seconds / COMPUTE_S / 2))
        kv.register_state("scheduler", scheduler)
        timer = kvstore.StopTimer(kv, hours=seconds / 3600)
        sampler = kvstore.ElasticSampler(len(digits.labels), digits_task.BATCH_SIZE // WORKERS)
        kv.enter()
        for indices in itertools.chain.from_iterable(itertools.repeat(sampler)):
            optimizer.zero_grad()
            loss = cross_entropy(model(digits.images[indices]), digits.labels[indices])
            time.sleep(COMPUTE_S)
            loss.backward()
            optimizer.step()
            tables.step()
            scheduler.step()
            print(kv.step, time.monotonic(), file=log)
            if timer.should_stop():
                break
        with torch.no_grad():
            digest = hashlib.sha256(model(digits.images).numpy().tobytes()).hexdigest()
        path.with_suffix(".end").write_text(f"{digest} {digits.accuracy(model)}")


if __name__ == "__main__":
    main(float(sys.argv[1]), Path(sys.argv[2]))
