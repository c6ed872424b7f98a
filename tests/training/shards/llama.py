"""A tiny Llama, and one training script that runs in one process, under torch's HSDP and under kvstore."""

import contextlib
import functools
import tempfile
import time

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.functional import cross_entropy, scaled_dot_product_attention, silu

import kvstore
from tests.training.harness import HOLD_BACK_S, adamw

# The vocabulary gives shards of unequal sizes, which are large enough to travel alone.
WORDS, WIDTH, HEAD, LENGTH, BATCH = 4099, 16, 4, 6, 2
ALONE, HSDP, KVSTORE = "one process", "HSDP", "kvstore"


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.first_norm, self.second_norm = nn.RMSNorm(WIDTH), nn.RMSNorm(WIDTH)
        self.q, self.k, self.v, self.o = (nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(4))
        self.gate, self.up = (nn.Linear(WIDTH, 2 * WIDTH, bias=False) for _ in range(2))
        self.down = nn.Linear(2 * WIDTH, WIDTH, bias=False)

    def forward(self, x, angles):
        def heads(layer):
            return layer(normed).unflatten(-1, (-1, HEAD)).transpose(1, 2)

        def rotated(one):
            first, second = one.chunk(2, -1)
            return one * angles.cos() + torch.cat([-second, first], -1) * angles.sin()

        normed = self.first_norm(x)
        mixed = scaled_dot_product_attention(
            rotated(heads(self.q)), rotated(heads(self.k)), heads(self.v), is_causal=True
        )
        x = x + self.o(mixed.transpose(1, 2).flatten(2))
        normed = self.second_norm(x)
        return x + self.down(silu(self.gate(normed)) * self.up(normed))


class Llama(nn.Module):
    def __init__(self):
        super().__init__()
        self.tokens = nn.Embedding(WORDS, WIDTH)
        self.blocks = nn.ModuleList(Block() for _ in range(2))
        self.norm, self.head = nn.RMSNorm(WIDTH), nn.Linear(WIDTH, WORDS, bias=False)
        self.temperature = nn.Parameter(torch.ones(1))  # One of its shards is empty.
        self.register_buffer("inv_freq", 0.1 ** torch.arange(HEAD // 2), persistent=False)

    def forward(self, ids):
        x = self.tokens(ids[:, :-1])
        angles = torch.arange(LENGTH, device=ids.device).outer(self.inv_freq).repeat(1, 2).to(x.dtype)
        for block in self.blocks:
            x = block(x, angles)
        logits = self.head(self.norm(x)) * self.temperature
        return cross_entropy(logits.flatten(0, 1).float(), ids[:, 1:].flatten())


@functools.cache
def mesh(device="cpu", shards=2):
    shape = dist.get_world_size() // shards, shards
    return init_device_mesh(device, shape, mesh_dim_names=("replicate", "shard"))


def shard(net, over, **options):
    for module in (*net.blocks, net):
        fully_shard(module, mesh=over, **options)
        # In torch 2.8, Gloo's reduce-scatter sums where FSDP asks it for the mean.
        module.set_force_sum_reduction_for_comms(torch.__version__ < "2.13")
    return net


def split(net, over):
    """Tensor parallelism, which leaves the norms and the embedding whole."""
    plan = {name: ColwiseParallel() for name in ("q", "k", "v", "gate", "up")}
    for block in net.blocks:
        parallelize_module(block, over, plan | {"o": RowwiseParallel(), "down": RowwiseParallel()})
    return net


@contextlib.contextmanager
def shared_folder(kv):
    with tempfile.TemporaryDirectory() as own:
        yield kv.broadcast_object(own)
        dist.barrier()


def whole(tensor):
    return (tensor.full_tensor() if isinstance(tensor, DTensor) else tensor).detach().clone()


class Training:
    """`how` is ALONE, HSDP or KVSTORE. All see the same data, and start from the same weights."""

    def __init__(self, how, kv=None, *, by_tensor=False, optimizer=adamw, device="cpu", shards=2, **fsdp):
        self.how, self._device, self._by_tensor, self._shards = how, device, by_tensor, shards
        torch.manual_seed(0)
        self.net = self.model = Llama().to(device)
        if how != ALONE:
            over = mesh(device, shards) if how == HSDP else mesh(device, shards)["shard"]
            split(self.net, over) if by_tensor else shard(self.net, over, **fsdp)
        self.optimizer = optimizer(self.net.parameters())
        self.norms = []
        if kv is not None and how == KVSTORE:
            self.model = kvstore.DistributedDataParallel(self.net, kv)
            kvstore.DistributedOptimizer(self.optimizer, self.model)

    def batch(self, number):
        parts = dist.get_world_size() // (self._shards if self._by_tensor else 1)
        ids = torch.randint(40, (parts * BATCH, LENGTH + 1), generator=torch.Generator().manual_seed(number))
        own = ids if self.how == ALONE else ids.chunk(parts)[dist.get_rank() * parts // dist.get_world_size()]
        return (own * 105).to(self._device)

    def backward(self, number, scale=1.0):
        loss = self.model(self.batch(number)) * scale
        if self.how == KVSTORE and dist.get_rank() >= self._shards:
            time.sleep(HOLD_BACK_S)  # So that the first replica's updates are pending.
        loss.backward()

    def clip(self, max_norm, norm_type=2.0, **options):
        if isinstance(self.model, kvstore.DistributedDataParallel):
            self.norms.append(self.model.clip_grad_norm_(max_norm, norm_type, **options))
        else:
            self.norms.append(whole(nn.utils.clip_grad_norm_(self.net.parameters(), max_norm, norm_type)))

    def train(self, steps, max_norm=None, **options):
        for number in steps:
            self.backward(number)
            if max_norm is not None:
                self.clip(max_norm, **options)
            self.optimizer.step()
            self.optimizer.zero_grad()
        return self

    def outcome(self):
        weights = {name: whole(one) for name, one in self.net.state_dict().items()}
        return weights, [float(norm) for norm in self.norms]


def assert_same(found, expected, atol=1e-5):
    torch.testing.assert_close(found.outcome(), expected.outcome(), rtol=1e-4, atol=atol)
