"""Learners on one weight, whose values a test can work out by hand, and on a small network."""

import io
import itertools

import torch
from torch import nn
from torch.nn.functional import mse_loss

from kvstore.distributed import (
    Communicator,
    block_momentum_distributed_learner,
    data_parallel_distributed_learner,
    diloco,
)

TARGETS = (2, 6)

METHODS = {
    "data parallel": (data_parallel_distributed_learner, {}),
    "late": (data_parallel_distributed_learner, {"async_parameter_update": True}),
    "block momentum": (block_momentum_distributed_learner, {"block_size": 24}),
    "outer adam": (block_momentum_distributed_learner, {"block_size": 24, "outer_optimizer": "adam"}),
}
# Its workers have the same model only when they synchronize.
STREAMING = {"diloco": (diloco, {"sync_every": 3, "fragments": 2, "overlap_steps": 2})}

CODECS = [
    {"type": "topk", "k": 1024},
    {"type": "qbit", "bits": 4},
    {"type": "1bit"},
    {"type": "2bit", "threshold": 0.01},
    {"type": "bf16"},
]

_scopes = itertools.count()


def fresh(kv):
    """A communicator whose checkpoints hold nothing of other tests."""
    return Communicator(kv.scope(f"test {next(_scopes)}"))


class Weight:
    """One parameter under SGD, wrapped by `factory`."""

    def __init__(self, kv, factory, *arguments, start=0.0, sgd=None, **options):
        self.kv = kv
        self.parameter = nn.Parameter(torch.tensor(start))
        self.sgd = torch.optim.SGD([self.parameter], **{"lr": 1, **(sgd or {})})
        self.learner = factory(self.sgd, *arguments, communicator=fresh(kv), **options)

    @property
    def value(self):
        return self.parameter.tolist()

    def step(self, gradient, samples=1, **options):
        self.parameter.grad = torch.tensor(gradient, dtype=torch.float32)
        self.goes_on = self.learner.step(samples, **options)
        return self.value

    def halfway(self):
        """To this worker's own target."""
        return self.step((self.value - TARGETS[self.kv.rank]) / 2)


class Network:
    """BatchNorm, a frozen layer and Adam. Every rank starts from other weights."""

    def __init__(self, communicator, method, seed=0, **options):
        self.kv = communicator.kv
        torch.manual_seed(10 * seed + self.kv.rank)
        self.model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 40), nn.BatchNorm1d(40), nn.Linear(40, 1))
        self.model[0].requires_grad_(False)
        adam = torch.optim.Adam(self.model[1:].parameters(), lr=0.01)
        factory, own = (METHODS | STREAMING)[method]
        self.learner = factory(adam, communicator=communicator, model=self.model, **{**own, **options})

    def step(self, number, samples=4):
        self.learner.zero_grad()
        if samples:
            inputs = torch.randn(
                samples, 4, generator=torch.Generator().manual_seed(10 * number + self.kv.rank)
            )
            mse_loss(self.model(inputs), inputs.sum(1, keepdim=True)).backward()
        return self.learner.step(samples)

    def train(self, numbers):
        for number in numbers:
            self.step(number)
        return self.snapshot()

    def snapshot(self):
        tensors = {name: tensor.tolist() for name, tensor in self.model.state_dict().items()}
        return {**tensors, "samples": self.learner.total_number_of_samples_seen}


def all_equal(kv, value):
    return all(other == value for other in kv.all_gather_object(value))


def through_a_file(state):
    file = io.BytesIO()
    torch.save(state, file)
    file.seek(0)
    return torch.load(file, weights_only=True)
