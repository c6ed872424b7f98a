"""`data_parallel_distributed_learner`: the effect of each argument."""

import functools
import math

import pytest
import torch
from torch import nn

import kvstore
from kvstore.distributed import data_parallel_distributed_learner
from tests.distributed.helpers import Weight, all_equal, fresh

parallel = functools.partial(Weight, factory=data_parallel_distributed_learner)


def test_the_gradient_is_weighted_by_sample_counts(kv):
    weight = parallel(kv)
    assert weight.step((4, 8)[kv.rank], torch.tensor((1, 3)[kv.rank])) == -7
    assert (weight.parameter.grad, weight.learner.total_number_of_samples_seen) == (7, 4)


def test_a_worker_without_data_follows_and_its_old_gradient_does_not_count(kv):
    weight = parallel(kv)
    assert (weight.step((math.nan, 2)[kv.rank], samples=kv.rank), weight.goes_on) == (-2, True)
    assert (weight.step(5, samples=0), weight.goes_on) == (-2, False)


def test_one_bit_decodes_to_the_mean_of_each_side_and_keeps_the_rest_for_later(kv):
    weight = parallel(kv, start=[0.0] * 4, num_quantization_bits=1)
    assert weight.step([3, 1, -1, -5]) == [-2, -2, 3, 3]
    # What is left is (1, -1, 2, -2).
    assert weight.step([0, 0, 0, 0]) == [-3.5, -0.5, 1.5, 4.5]


def test_more_bits_are_more_exact(kv):
    gradient = torch.randn(4096, generator=torch.Generator().manual_seed(0))
    errors = []
    for bits in (1, 2, 4, 8, 16, 32):
        weight = parallel(kv, start=[0.0] * 4096, num_quantization_bits=bits)
        assert all_equal(kv, weight.step(gradient.tolist()))
        errors.append(float((weight.parameter.detach() + gradient).norm()))
    assert errors == sorted(set(errors), reverse=True)
    assert errors[-1] == 0


@pytest.mark.parametrize("spelling", ["async_parameter_update", "use_async_parameter_update"])
def test_the_async_update_is_exactly_one_step_late_and_loses_nothing(kv, spelling):
    weight = parallel(kv, **{spelling: True})
    assert [weight.step(-gradient * (1 + 2 * kv.rank)) for gradient in (1, 10, 100)] == [0, 2, 22]
    assert (weight.step(0, samples=0), weight.goes_on) == (222, False)
    assert weight.step(0, samples=0) == 222


@pytest.mark.parametrize("late", [False, True])
@pytest.mark.parametrize("bits", [1, 32])
def test_when_one_worker_overflows_all_skip_that_gradient_and_go_on(kv, late, bits):
    weight = parallel(kv, sgd={"fused": True}, num_quantization_bits=bits, async_parameter_update=late)
    scaler = torch.amp.GradScaler("cpu", init_scale=8)
    scales = []
    for gradient in (-1, (-10, math.inf)[kv.rank], -100):
        weight.step(gradient * scaler.get_scale(), scaler=scaler)
        scaler.update()
        scales.append(scaler.get_scale())
    weight.step(0, samples=0, scaler=scaler)
    scaler.update()
    assert (weight.value, scales) == (101, [8, 4, 4])


@pytest.mark.parametrize("unscaled_by", [None, "sgd", "learner"])
def test_the_unscaled_mean_is_clipped(kv, unscaled_by):
    weight = parallel(kv, start=[0.0, 0.0])
    scaler = torch.amp.GradScaler("cpu", init_scale=8)
    for max_grad_norm, expected in ((10, [-3, -4]), (2.5, [-4.5, -6])):
        weight.learner.zero_grad()
        scaler.scale(weight.parameter[kv.rank] * (6, 8)[kv.rank]).backward()
        if unscaled_by:
            scaler.unscale_(getattr(weight, unscaled_by))
        weight.learner.step(1, scaler, max_grad_norm)
        scaler.update()
        assert weight.value == pytest.approx(expected)


def test_a_scaler_that_is_used_in_another_way_is_refused(kv):
    weight = parallel(kv)
    scaler = torch.amp.GradScaler("cpu")
    scaler.scale(weight.parameter).backward()
    with pytest.raises(kvstore.Mismatch, match=r"not scaler.step\(learner\)"):
        scaler.step(weight.learner, 1)
    assert weight.learner.step(1, scaler)
    assert weight.value == -1
    with pytest.raises(kvstore.Mismatch, match=r"call scaler.update\(\)"):
        weight.learner.step(1, scaler)


def test_buffers_are_those_of_the_first_worker_with_data(kv):
    model = nn.BatchNorm1d(1, momentum=1)
    sgd = torch.optim.SGD(model.parameters())
    learner = data_parallel_distributed_learner(sgd, communicator=fresh(kv), model=model)
    for counts, expected in (((2, 2), 2), ((0, 2), 6)):
        model(torch.full((2, 1), (2.0, 6.0)[kv.rank]))
        learner.step(counts[kv.rank])
        assert model.running_mean == expected


def test_unused_and_frozen_parameters_are_left_alone(kv):
    some, unused, frozen = parameters = [nn.Parameter(torch.ones(())) for _ in range(3)]
    frozen.requires_grad = False
    sgd = torch.optim.SGD(parameters, lr=1, weight_decay=0.5)
    learner = data_parallel_distributed_learner(sgd, communicator=fresh(kv))
    if kv.rank == 1:
        some.grad = torch.tensor(4.0)
    learner.step(1)
    assert (some, unused, frozen) == (-1.5, 1, 1)


def test_sparse_gradients_stay_sparse_also_on_a_worker_without_data(kv):
    table = nn.Embedding.from_pretrained(torch.zeros(3, 1), freeze=False, sparse=True)
    adam = torch.optim.SparseAdam(table.parameters(), lr=1)
    learner = data_parallel_distributed_learner(adam, communicator=fresh(kv), model=table)
    if kv.rank == 1:
        table(torch.tensor([2])).sum().backward()
    learner.step(kv.rank)
    assert table.weight.flatten().tolist() == pytest.approx([0, 0, -1])


@pytest.mark.parametrize("bits", [0, 3, 64, True, "1"])
def test_other_numbers_of_bits_are_refused(kv, bits):
    with pytest.raises(kvstore.Mismatch, match="must be 1, 2, 4, 8, 16 or 32"):
        parallel(kv, num_quantization_bits=bits)
