"""`block_momentum_distributed_learner`: the reference values, and the effect of each argument."""

import functools
import math

import pytest
import torch
from torch import nn

import kvstore
from kvstore.distributed import block_momentum_distributed_learner
from tests.distributed.helpers import Weight, fresh

block = functools.partial(Weight, factory=block_momentum_distributed_learner, block_size=2)
THREE_QUARTERS = -2 / math.log(0.75)


def torch_nesterov():
    return torch.optim.SGD([torch.zeros(1)], lr=1, momentum=0.5, nesterov=True)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"use_nestrov_momentum": False}, [2, 4, 5]),
        ({"use_nesterov_momentum": False}, [2, 4, 5]),
        ({}, [3, 5.25, 5.4375]),
        ({"block_momentum_as_time_constant": THREE_QUARTERS, "use_nestrov_momentum": False}, [1, 2.5, 4]),
        ({"block_momentum_as_time_constant": THREE_QUARTERS}, [1.75, 4.046875, 5.7490234375]),
        ({"block_momentum_as_time_constant": 0, "block_learning_rate": 0.5}, [2, 3, 3.5]),
        ({"block_learning_rate": 0.5, "use_nestrov_momentum": False}, [1, 2.25, 3.3125]),
        ({"outer_optimizer": torch_nesterov()}, [3, 4.25, 4.4375]),
        ({"outer_optimizer": ("sgd", {"momentum": 0.5, "nesterov": True})}, [3, 4.25, 4.4375]),
        ({"outer_optimizer": "sgd"}, [2, 3, 3.5]),
        ({"outer_optimizer": ("adam", {"lr": 0.5, "betas": (0, 0)})}, [0.5, 1, 1.5]),
    ],
)
def test_each_block_takes_a_worker_halfway_to_its_own_target(kv, options, expected):
    weight = block(kv, **options)
    assert [weight.halfway() for _ in expected] == pytest.approx(expected, abs=1e-6)


def test_the_outer_optimizer_follows_a_schedule(kv):
    outer = torch.optim.SGD([torch.zeros(1)], lr=1)
    weight = block(kv, outer_optimizer=outer)
    assert weight.halfway() == 2
    outer.param_groups[0]["lr"] = 0.5
    assert weight.halfway() == 2.5


def test_each_worker_trains_alone_on_its_share_of_the_block(kv):
    weight = block(kv, block_size=12, outer_optimizer="sgd")
    samples, steps = ((2, 3), (3, 2))[kv.rank]
    if kv.rank == 1:
        kv.barrier()  # Rank 0 has made two steps by now, so it did not wait for this one.
    for step in range(1, steps):
        assert weight.step(-1, samples) == step
        assert (weight.learner.synchronized, weight.learner.total_number_of_samples_seen) == (False, 0)
    if kv.rank == 0:
        kv.barrier()
    assert weight.step(-1, samples) == 2.5
    assert (weight.learner.synchronized, weight.learner.total_number_of_samples_seen) == (True, 12)


def test_a_last_partial_block_counts_and_a_worker_without_data_does_not_dilute_the_mean(kv):
    weight = block(kv, block_size=4, outer_optimizer="sgd")
    for _ in range((1, 5)[kv.rank]):
        weight.step(-1)
    calls = 1
    while weight.learner.step(0):
        calls += 1
    assert (weight.value, weight.learner.total_number_of_samples_seen) == (1.5 + 2 + 1, 6)
    assert calls == (3, 1)[kv.rank]


@pytest.mark.parametrize(("reset", "expected"), [(True, 2), (False, 2.5)])
def test_the_momentum_of_sgd_is_reset(kv, reset, expected):
    weight = block(
        kv, sgd={"momentum": 0.5}, outer_optimizer="sgd", reset_sgd_momentum_after_aggregation=reset
    )
    assert [weight.step(-1), weight.step(-1)] == [1, expected]


def test_the_reset_leaves_adam_alone(kv):
    parameter = nn.Parameter(torch.zeros(()))
    learner = block_momentum_distributed_learner(torch.optim.Adam([parameter]), 2, communicator=fresh(kv))
    parameter.grad = torch.ones(())
    learner.step(1)
    assert learner.state[parameter]["exp_avg"] == pytest.approx(0.1)


def test_buffers_are_averaged_without_momentum(kv):
    model = nn.BatchNorm1d(1, momentum=1)
    sgd = torch.optim.SGD(model.parameters())
    learner = block_momentum_distributed_learner(sgd, 4, communicator=fresh(kv), model=model)
    for blocks in (1, 2):
        for _ in range((1, 3)[kv.rank]):
            model(torch.full((2, 1), (2.0, 6.0)[kv.rank] * blocks))
        learner.step(2)
        assert (model.running_mean, model.num_batches_tracked) == (4 * blocks, 2 * blocks)


def test_each_worker_clips_and_skips_an_overflow_by_itself(kv):
    weight = block(kv, outer_optimizer="sgd")
    scaler = torch.amp.GradScaler("cpu", init_scale=4)
    assert weight.step((-12, math.inf)[kv.rank], scaler=scaler, max_grad_norm=2) == pytest.approx(1)
    scaler.update()
    assert scaler.get_scale() == (4, 2)[kv.rank]
    assert weight.step((-4, -2)[kv.rank], scaler=scaler) == pytest.approx(2)


def test_weights_loaded_after_making_the_learner_are_the_start_and_no_change(kv):
    weight = block(kv, start=100.0)
    weight.parameter.data.zero_()
    assert [weight.halfway() for _ in range(3)] == [3, 5.25, 5.4375]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"block_size": 0}, "block_size must be a whole number, 1 or more"),
        ({"block_size": 2.5}, "block_size must be a whole number"),
        ({"block_momentum_as_time_constant": -1}, "block_momentum_as_time_constant must be"),
        ({"block_learning_rate": math.nan}, "block_learning_rate must be"),
        ({"use_nestrov_momentum": False, "use_nesterov_momentum": True}, "one setting"),
        ({"reset_sgd_momentum_after_aggregation": "no"}, "must be True or False"),
        ({"outer_optimizer": "lion"}, "unknown optimizer 'lion'"),
        ({"outer_optimizer": ("sgd", {"rate": 1})}, "sgd has no setting 'rate'"),
        ({"outer_optimizer": "sgd", "block_learning_rate": 0.5}, "would have no effect"),
    ],
)
def test_bad_arguments_are_named(kv, options, message):
    with pytest.raises(kvstore.Mismatch, match=message):
        block(kv, **options)


def test_workers_that_disagree_about_the_block_size_are_told(kv):
    with pytest.raises(kvstore.Mismatch, match="block_size is 2 on rank 0 and 3 on rank 1"):
        block(kv, block_size=2 + kv.rank)


def test_a_short_block_has_the_momentum_of_the_samples_in_it(kv):
    weight, time_constant = block(kv, block_size=8, block_momentum_as_time_constant=10), 10
    expected = velocity = 0.0
    for samples in (4, 1, 6):
        weight.step(-1, samples)
        if samples < 4:
            weight.step(0, 0)
        beta = math.exp(-2 * samples / time_constant)
        velocity = beta * velocity + (1 - beta) * 2
        expected += (1 + beta) * velocity
        assert weight.value == pytest.approx(expected)


def test_the_momentum_of_every_learner_is_reset(kv):
    kinds = torch.optim.SGD, torch.optim.RMSprop, torch.optim.SGD
    optimizers = [
        kind([{"params": nn.Parameter(torch.ones(1))} for _ in "ab"], momentum=0.9) for kind in kinds
    ]
    for optimizer in optimizers:
        learner = block_momentum_distributed_learner(optimizer, 2, communicator=fresh(kv))
        sum(group["params"][0] for group in optimizer.param_groups).backward()
        learner.step(1)
    assert [state["momentum_buffer"].item() for one in optimizers for state in one.state.values()] == [0] * 6
