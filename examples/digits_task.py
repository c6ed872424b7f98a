"""The data, the network and the progress line that the digits examples share."""

import argparse
import time
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from sklearn.datasets import load_digits
from torch import Tensor, nn

HELD_OUT_IMAGES = 360
BATCH_SIZE = 64  # Over all workers, so that their number does not change what is learnt.
LEARNING_RATE = 1e-2


def parse_arguments(description: str | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument(
        "--epochs", type=int, default=15, help="passes over the images (default: %(default)s)"
    )
    parser.add_argument("--seed", type=int, default=0, help="for the weights and the order of the images")
    arguments = parser.parse_args()
    if arguments.epochs < 1:
        parser.error(f"--epochs must be at least 1, got {arguments.epochs}")
    return arguments


def network() -> nn.Module:
    return nn.Sequential(
        nn.Conv2d(1, 16, 3, padding=1),
        nn.ReLU(),
        nn.Conv2d(16, 32, 3, padding=1),
        nn.ReLU(),
        nn.MaxPool2d(2),
        nn.Flatten(),
        nn.Linear(32 * 4 * 4, 64),
        nn.ReLU(),
        nn.Linear(64, 10),
    )


@dataclass
class Digits:
    """scikit-learn's 1,797 images of 8 by 8 pixels, a fifth of them held out."""

    images: Tensor
    labels: Tensor
    held_out_images: Tensor
    held_out_labels: Tensor

    @classmethod
    def load(cls) -> "Digits":
        digits = load_digits()
        order = torch.randperm(len(digits.target), generator=torch.Generator().manual_seed(0))
        images = torch.tensor(digits.images, dtype=torch.float32)[order, None] / 16
        labels = torch.tensor(digits.target)[order]
        cut = HELD_OUT_IMAGES
        return cls(images[cut:], labels[cut:], images[:cut], labels[:cut])

    @property
    def steps_per_epoch(self) -> int:
        return len(self.labels) // BATCH_SIZE

    def batches(self, seed: int, rank: int, workers: int) -> Iterator[tuple[Tensor, Tensor]]:
        """This worker's share of each batch of one epoch. All workers get the same number of batches."""
        if workers > BATCH_SIZE:
            raise ValueError(f"a batch of {BATCH_SIZE} images cannot be shared among {workers} workers")
        order = torch.randperm(len(self.labels), generator=torch.Generator().manual_seed(seed))
        for batch in order.split(BATCH_SIZE)[: self.steps_per_epoch]:
            share = batch[rank::workers]
            yield self.images[share], self.labels[share]

    @torch.no_grad()
    def accuracy(self, model: nn.Module) -> float:
        return float((model(self.held_out_images).argmax(1) == self.held_out_labels).float().mean())


class Progress:
    def __init__(self, epochs: int) -> None:
        self._epochs = epochs
        self._started = time.monotonic()

    def show(self, epoch: int, loss: float, accuracy: float) -> None:
        print(
            f"epoch {epoch + 1:2}/{self._epochs}  loss {loss:.4f}  held-out accuracy {accuracy:6.1%}"
            f"  {time.monotonic() - self._started:5.1f} s",
            flush=True,
        )
