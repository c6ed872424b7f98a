"""A coarse codec converges however far a round goes, and keeps its residuals where the changes are noise."""

import functools

import pytest
import torch
from torch import nn

from kvstore.distributed import block_momentum_distributed_learner, diloco
from kvstore.training.averaging import overshoot
from tests.distributed.helpers import fresh

SIZE = 4096
TOPK = {"type": "topk", "k": 256}
FACTORIES = {
    "diloco": functools.partial(diloco, sync_every=2, overlap_steps=1),
    "local sgd": functools.partial(block_momentum_distributed_learner, block_size=4, outer_optimizer="sgd"),
}


def loss_after(kv, method, share, rounds, noise=0):
    """A round of two steps goes `share` of the way. The loss begins at 1."""
    goal = torch.randn(SIZE, generator=torch.Generator().manual_seed(0))
    weight, own = nn.Parameter(torch.zeros(SIZE)), torch.Generator().manual_seed(1 + kv.rank)
    sgd = torch.optim.SGD([weight], lr=1 - (1 - share) ** 0.5)
    learner = FACTORIES[method](sgd, model=None, compression=TOPK, communicator=fresh(kv))
    for _ in range(2 * rounds):
        weight.grad = weight.detach() - goal + noise * torch.randn(SIZE, generator=own)
        learner.step(1)
    learner.step(0)
    return (weight - goal).square().mean().item()


@pytest.mark.parametrize("method", FACTORIES)
@pytest.mark.parametrize("share", [0.3, 0.9])
def test_topk_converges_where_a_round_goes_much_of_the_way(kv, method, share):
    assert loss_after(kv, method, share, 120) < 0.01


@pytest.mark.parametrize("method", FACTORIES)
def test_noisy_rounds_that_go_little_of_the_way_learn_as_with_all_residuals(kv, method):
    found = loss_after(kv, method, 0.01, 60, noise=3)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(overshoot, "_TAKEN_BACK_MAX", torch.inf)
        assert found == pytest.approx(loss_after(kv, method, 0.01, 60, noise=3), rel=0.1)
