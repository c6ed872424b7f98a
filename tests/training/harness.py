"""Runs one training script under torch's DDP on Gloo and under kvstore, and compares what it saw."""

import contextlib
import logging
import time
from types import SimpleNamespace

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.functional import mse_loss

import kvstore
from kvstore.training import lazy

# Long enough for the other worker to reach its next read. No result depends on it.
HOLD_BACK_S = 0.02


def mlp():
    # The middle weight travels alone and the rest in batches.
    return nn.Sequential(nn.Linear(8, 192), nn.Tanh(), nn.Linear(192, 192), nn.Tanh(), nn.Linear(192, 8))


def bucket_of(first, others, values):
    return f"{first} and {others} more, of {values} values"


MLP_KEYS = [bucket_of("0.weight", 4, 2 * 8 * 192 + 2 * 192 + 8), "2.weight"]


class LanguageModel(nn.Module):
    """It takes token ids, or makes them from floats, so that it fits wherever `mlp` does."""

    WORDS, WIDTH = 5000, 32

    def __init__(self, tied=True):
        super().__init__()
        self.tokens = nn.Embedding(self.WORDS, self.WIDTH, padding_idx=0)
        self.middle = nn.Linear(self.WIDTH, self.WIDTH)
        self.head = nn.Linear(self.WIDTH, self.WORDS if tied else 8, bias=False)
        if tied:
            self.head.weight = self.tokens.weight

    def forward(self, x):
        ids = (x.abs() * 1000).long() % self.WORDS if x.is_floating_point() else x
        return self.head(self.middle(self.tokens(ids)).tanh()).log_softmax(-1)[..., 1] / 10


def tied():
    net = nn.Sequential(nn.Linear(8, 8), nn.Tanh(), mlp(), nn.Linear(8, 8))
    net[3].weight = net[0].weight
    return net


def with_statistics():
    return nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.BatchNorm1d(8, eps=0.1), mlp())


def with_odd_layouts():
    net = nn.Sequential(nn.Unflatten(1, (2, 2, 2)), nn.Conv2d(2, 2, 3, padding=1), nn.Flatten(), mlp())
    net[3][2].weight.data = net[3][2].weight.data.t()
    return net.to(memory_format=torch.channels_last)


def sgd(parameters):
    return torch.optim.SGD(parameters, lr=0.1, momentum=0.9, weight_decay=0.01)


def adamw(parameters, **options):
    # A small epsilon would blow the rounding of a gradient near zero up to a whole step.
    return torch.optim.AdamW(parameters, **{"lr": 0.01, "eps": 1e-3, **options})


class Run:
    """What a script needs to run under either library. Ranks start from different weights and data."""

    def __init__(self, kv=None, hold_back=True, lazy=True, on_servers=False, **options):
        self.kv, self.rank = kv, dist.get_rank()
        self.ours = kv is not None
        self._hold_back, self._lazy, self._options = hold_back, lazy, options
        self.on_servers = on_servers
        torch.manual_seed(self.rank)

    def wrap(self, net, optimizer=None, **options):
        optimizer = sgd(net.parameters()) if optimizer is None else optimizer
        if not self.ours:
            return nn.parallel.DistributedDataParallel(net, **options), optimizer
        model = kvstore.DistributedDataParallel(net, self.kv, **options, **self._options)
        return model, kvstore.DistributedOptimizer(
            optimizer, model, self.on_servers
        ) if self._lazy else optimizer

    def loss(self, model):
        return mse_loss(model(torch.randn(4, 8)).float(), torch.randn(4, 8))

    def backward(self, loss, **options):
        if self.ours and self._hold_back and self.rank == 1:
            time.sleep(HOLD_BACK_S)
        loss.backward(**options)

    @staticmethod
    def clip(model, max_norm, norm_type=2.0, **options):
        if isinstance(model, kvstore.DistributedDataParallel):
            return model.clip_grad_norm_(max_norm, norm_type, **options)
        return nn.utils.clip_grad_norm_(model.parameters(), max_norm, norm_type)

    def step(self, model, optimizer):
        optimizer.zero_grad()
        self.backward(self.loss(model))
        optimizer.step()

    def train(self, model, optimizer, steps=3):
        for _ in range(steps):
            self.step(model, optimizer)
        return model.state_dict()


def agrees_with_ddp(kv, script, atol=1e-6, **options):
    """`script(run)` returns tensors or numbers, nested at will. Returns what it saw under kvstore."""
    expected = script(Run())
    found = script(Run(kv, **options))
    torch.testing.assert_close(found, expected, rtol=1e-5, atol=atol)
    return found


def is_pending(parameter):
    return lazy.watcher_of(parameter) is not None


def assert_same_on_all_ranks(tensors):
    flat = torch.cat([tensor.detach().flatten().double() for tensor in tensors])
    copies = [torch.empty_like(flat) for _ in range(dist.get_world_size())]
    dist.all_gather(copies, flat)
    assert all(torch.equal(copy, flat) for copy in copies)


@contextlib.contextmanager
def rank_0_first():
    """Rank 1 enters only once rank 0 has left. If rank 0 waits for rank 1 inside, Gloo times out."""
    if dist.get_rank() != 0:
        dist.barrier()
    yield
    if dist.get_rank() == 0:
        dist.barrier()


@contextlib.contextmanager
def logged():
    messages = []
    handler = logging.Handler()
    handler.emit = lambda record: messages.append(record.getMessage())
    logger = logging.getLogger("kvstore.training")
    logger.addHandler(handler)
    try:
        yield messages
    finally:
        logger.removeHandler(handler)


class Spy:
    """A real store that notes each `pushpull` of its scopes, and each broadcast of buffers that it awaits."""

    def __init__(self, kv, calls=None):
        self._kv = kv
        self.calls = [] if calls is None else calls

    def __getattr__(self, name):
        return getattr(self._kv, name)

    def scope(self, name, **options):
        return Spy(self._kv.scope(f"spied {name}", **options), self.calls)

    def pushpull(self, key, value, out=None, priority=0, **options):
        addresses = [
            each.data_ptr() if isinstance(each, torch.Tensor) and not each.is_sparse else None
            for each in (out if isinstance(key, list) else [])
        ]
        self.calls.append((key, priority, addresses))
        return self._kv.pushpull(key, value, out, priority, **options)

    @property
    def _calls(self):
        """What `lowlevel.broadcast_from` uses."""

        def exchange(rows, *rest):
            if rows.rows is None:
                self.calls.append((rows.names[0], 0, []))
            return self._kv._calls.exchange(rows, *rest)

        return SimpleNamespace(push=self._kv._calls.push, exchange=exchange)

    def gradients(self):
        """(name, priority, address) of each gradient that was sent, in order."""
        return [
            (key.removeprefix("parameter "), priority, address)
            for keys, priority, addresses in self.calls
            if isinstance(keys, list)
            for key, address in zip(keys, addresses, strict=True)
        ]
