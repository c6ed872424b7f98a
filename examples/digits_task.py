"""The data, the network and the progress line that the digits examples share."""

import argparse
import time
from dataclasses import dataclass

import resuming
import torch
from sklearn.datasets import load_digits
from torch import Tensor, nn

import kvstore

HELD_OUT_IMAGES = 360
BATCH_SIZE = 64  # Over all workers, so that their number does not change what is learnt.
LEARNING_RATE = 1e-2


def parse_arguments(description: str | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument(
        "--epochs", type=int, default=15, help="passes over the images (default: %(default)s)"
    )
    parser.add_argument("--seed", type=int, default=0, help="for the weights and the order of the images")
    resuming.add_arguments(parser)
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


def schedule(optimizer: torch.optim.Optimizer, done: int, steps: int) -> torch.optim.lr_scheduler.OneCycleLR:
    """It follows from the steps done, so a resumed run may ask for more epochs than the first did."""
    return torch.optim.lr_scheduler.OneCycleLR(
        optimizer, LEARNING_RATE, steps, last_epoch=min(done, steps) - 1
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

    def batch(self, seed: int, step: int, rank: int, workers: int) -> tuple[Tensor, Tensor]:
        """This worker's share of a step's images. Every epoch has them in a new order."""
        if workers > BATCH_SIZE:
            raise ValueError(f"a batch of {BATCH_SIZE} images cannot be shared among {workers} workers")
        epoch, place = divmod(step, self.steps_per_epoch)
        order = torch.randperm(len(self.labels), generator=torch.Generator().manual_seed(seed + epoch))
        share = order.split(BATCH_SIZE)[place][rank::workers]
        return self.images[share], self.labels[share]

    @torch.no_grad()
    def accuracy(self, model: nn.Module) -> float:
        return float((model(self.held_out_images).argmax(1) == self.held_out_labels).float().mean())


class Progress:
    def __init__(self, kv: kvstore.KVStore, digits: Digits, epochs: int) -> None:
        self._kv = kv
        self._digits = digits
        self._epochs = epochs
        self._losses: list[Tensor] = []
        self._started = time.monotonic()

    def note(self, step: int, loss: Tensor, model: nn.Module) -> None:
        """All workers call it after each step. The main one prints a line for each epoch."""
        self._losses.append(loss.detach())
        epoch, place = divmod(step + 1, self._digits.steps_per_epoch)
        if place:
            return
        mean_loss = self._kv.all_reduce(torch.stack(self._losses).mean(), op="mean")
        self._losses.clear()
        if self._kv.is_main:
            print(
                f"epoch {epoch:2}/{self._epochs}  loss {mean_loss:.4f}"
                f"  held-out accuracy {self._digits.accuracy(model):6.1%}"
                f"  {time.monotonic() - self._started:5.1f} s",
                flush=True,
            )
