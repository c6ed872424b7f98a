"""`SharedModel`: push the change, pull the model."""

import pytest
import torch
from torch import nn

from kvstore.training.averaging.models import ModuleBuffers, SharedModel, block_momentum_settings


def test_parameters_and_buffers_of_every_kind_become_the_weighted_mean(kv):
    model = nn.Linear(2, 2, bias=False)
    nn.init.constant_(model.weight, kv.rank)
    constants = {
        "seed": torch.tensor([2**62 + 1, -(2**62) - 1]),
        "mask": torch.tensor([-torch.inf, 0.1]),
        "flags": torch.tensor([True, False]),
    }
    for name, value in {**constants, "count": torch.tensor(0), "level": torch.tensor(torch.inf)}.items():
        model.register_buffer(name, value.clone())
    model.register_buffer("cache", torch.tensor(kv.rank), persistent=False)
    shared = SharedModel(kv.scope("kinds"), dict(model.named_parameters()), ModuleBuffers(model))
    shared.broadcast()
    assert not model.weight.any()

    model.weight.data += (4, 8)[kv.rank]
    model.count += (-3, 10)[kv.rank]
    model.level = torch.tensor((1.0, 5.0)[kv.rank])

    assert shared.pushpull(weight=(1, 3)[kv.rank]) == 4
    assert model.weight.eq(7).all()
    assert (model.count, model.level, model.cache) == (7, 4, kv.rank)
    assert all(torch.equal(getattr(model, name), value) for name, value in constants.items())


def test_push_and_pull_work_apart_and_a_weight_of_zero_moves_nothing(kv):
    weight, count = torch.full((3,), 1.0 + kv.rank), torch.tensor(kv.rank)
    shared = SharedModel(kv.scope("apart"), {"weight": weight}, {"count": count})
    shared.init()
    shared.pull()
    assert (weight.tolist(), count) == ([1, 1, 1], 0)

    for weights, expected in (((0, 5), 3), ((0, 0), 3)):
        weight += 1 + kv.rank
        count += 2 + kv.rank
        handle = shared.push(weights[kv.rank])
        shared.pull()
        assert (weight.tolist(), count, handle.weight) == ([expected] * 3, expected, [sum(weights)])


def test_the_optimizer_leaves_buffers_and_frozen_parameters_alone(kv):
    parameters = {"trained": nn.Parameter(torch.ones(1)), "frozen": nn.Parameter(torch.ones(1), False)}
    buffer = torch.ones(1)
    shared = SharedModel(kv.scope("alone"), parameters, {"buffer": buffer})
    shared.kv.set_optimizer("sgd", lr=1, weight_decay=0.5)
    shared.broadcast()
    shared.pushpull()
    assert (parameters["trained"], parameters["frozen"], buffer) == (0.5, 1, 1)


@pytest.mark.parametrize(("nesterov", "expected"), [(False, [2, 4, 5]), (True, [3, 5.25, 5.4375])])
def test_block_momentum_is_sgd_on_the_sum(kv, nesterov, expected):
    weight = torch.zeros(())
    shared = SharedModel(kv.scope(f"sum {nesterov}"), {"weight": weight}, op="sum")
    shared.kv.set_optimizer("sgd", **block_momentum_settings(0.5, 1, nesterov=nesterov))
    shared.broadcast()
    for value in expected:
        weight += ((2, 6)[kv.rank] - weight) / 2
        shared.pushpull()
        assert weight == value
