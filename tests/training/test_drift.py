"""Whatever stops the averaging, or parts the replicas in another way, ends in an error."""

import copy
import gc

import pytest
import torch
from torch import nn
from torch.distributed.optim import _apply_optimizer_in_backward

import kvstore
from kvstore.training.digests import differ, digests
from tests.training.harness import Run, agrees_with_ddp, assert_same_on_all_ranks, logged, mlp, sgd


def test_a_write_on_one_rank_is_named_on_all(kv):
    run = Run(kv, hold_back=False, compare_every=3)
    model, optimizer = run.wrap(net := mlp())
    run.train(model, optimizer, steps=5)
    if run.rank:
        net[2].weight.data[5, 7] += 1e-6
    with pytest.raises(kvstore.Mismatch, match=r"copies of parameter '2\.weight' have drifted apart"):
        run.train(model, optimizer, steps=1)


@pytest.mark.parametrize("compare_every", [64, None])
def test_ranks_with_different_rates_are_found_out_unless_that_is_meant(kv, compare_every):
    run = Run(kv, hold_back=False, **({} if compare_every else {"compare_every": None}))
    net = mlp()
    model, optimizer = run.wrap(net, torch.optim.SGD(net.parameters(), 0.01 * (1 + run.rank)))
    if compare_every:
        with pytest.raises(kvstore.Mismatch, match="and 5 more have drifted apart"):
            run.train(model, optimizer, steps=10)
    else:
        weights = kv.all_gather_object(run.train(model, optimizer, steps=10)["module.0.bias"].tolist())
        assert weights[0] != weights[1]


def test_after_an_uneven_join_the_drift_is_ddps_and_is_logged(kv):
    run = Run(kv, hold_back=False, compare_every=1)
    model, optimizer = run.wrap(mlp())
    with model.join():
        run.train(model, optimizer, steps=1 + 2 * run.rank)
    with logged() as messages:
        run.train(model, optimizer)
    assert ["join() leaves each worker its own optimizer state" in message for message in messages] == [True]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64, torch.complex64])
def test_a_digest_sees_signs_scales_places_and_single_bits(dtype):
    values = torch.randn(1024, 512, generator=torch.Generator().manual_seed(0)).to(dtype)
    one_changed = values.clone()
    one_changed[-1, -1] *= 1.01
    others = [-values, values * 2, values.flip(0), values.roll(512, 0), one_changed]
    assert len(set(digests([values, *others], 18))) == 6
    assert digests([values.t().contiguous().t()], 18) == digests([values], 18)
    assert differ([values] * 5, others) == [True] * 5
    assert differ([values / 0 * 0], [values / 0 * 0]) == [False]


@pytest.mark.parametrize("lazy", [True, False])
def test_after_a_round_trip_through_another_dtype_the_averaging_goes_on(kv, lazy):
    run = Run(kv, lazy=lazy)
    model, optimizer = run.wrap(mlp())
    run.train(model, optimizer)
    model.half().float()
    assert_same_on_all_ranks(run.train(model, optimizer).values())
    assert_same_on_all_ranks(run.train(model.module, optimizer).values())


@pytest.mark.parametrize("lazy", [True, False])
def test_behind_the_wrappers_back_it_is_an_error(kv, lazy):
    run = Run(kv, lazy=lazy)
    model, optimizer = run.wrap(mlp())
    run.train(model, optimizer)
    model.half().float()
    with pytest.raises(
        RuntimeError, match=r"'0\.weight' was not averaged, since the parameter has been converted"
    ):
        run.step(model.module, optimizer)


@pytest.mark.parametrize("called", ["wrapper", "module"])
def test_assigned_parameters_are_an_error(kv, called):
    run = Run(kv, lazy=False)
    model, _ = run.wrap(net := mlp())
    net.load_state_dict(copy.deepcopy(net.state_dict()), assign=True)
    with pytest.raises(RuntimeError, match="is newer than the wrapper"):
        run.step(model if called == "wrapper" else net, sgd(net.parameters()))


def test_a_model_whose_wrapper_is_gone_does_not_train_alone(kv):
    run = Run(kv)
    net = kvstore.DistributedDataParallel(mlp(), kv).module
    gc.collect()
    with pytest.raises(RuntimeError, match="has been deleted"):
        run.step(net, sgd(net.parameters()))
    run.train(own := copy.deepcopy(net), sgd(own.parameters()))
    assert_same_on_all_ranks(run.train(*run.wrap(net)).values())


@pytest.mark.parametrize("second", ["dropped", "kept"])
def test_a_model_that_is_wrapped_twice_trains_through_either_wrapper(kv, second):
    def script(run):
        model, optimizer = run.wrap(net := mlp())
        run.step(model, optimizer)
        if run.ours:
            other = kvstore.DistributedDataParallel(net, kv)
        run.step(other if run.ours else model, optimizer)
        if run.ours and second == "dropped":
            del other
        with model.no_sync():
            run.loss(model).backward()
        return net[0].bias.grad.clone(), run.train(model, optimizer)

    agrees_with_ddp(kv, script)


def test_clipping_counts_a_part_that_another_wrapper_sends(kv):
    def script(run):
        model, optimizer = run.wrap(net := mlp())
        kept = run.wrap(net[2]) if run.ours else None
        for _ in range(2):
            optimizer.zero_grad()
            run.backward(run.loss(net if kept else model))
            norm = run.clip(model, 0.01)
            optimizer.step()
        return norm, model.state_dict()

    agrees_with_ddp(kv, script)


def test_after_a_parameter_is_replaced_a_new_wrapper_trains_while_the_old_one_lives(kv):
    run = Run(kv)
    old = run.wrap(net := mlp())
    run.step(*old)
    net[4] = nn.Linear(192, 8)
    new = run.wrap(net)
    new[1].step()
    assert_same_on_all_ranks(run.train(*new).values())


@pytest.mark.parametrize("when", ["before wrapping", "after wrapping"])
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_step_inside_backward_is_refused(kv, when):
    net = mlp()
    model = kvstore.DistributedDataParallel(net, kv) if when == "after wrapping" else None
    _apply_optimizer_in_backward(torch.optim.SGD, net.parameters(), {"lr": 0.1})
    model = model or kvstore.DistributedDataParallel(net, kv)
    with pytest.raises(RuntimeError, match="stepped inside backward"):
        Run(kv).loss(model).backward()


def test_steps_without_a_round_are_as_under_ddp(kv):
    def script(run):
        model, optimizer = run.wrap(mlp())
        other = nn.Linear(8, 8)
        run.step(model, optimizer)
        optimizer.step()
        run.step(other, sgd(other.parameters()))
        with model.no_sync():
            run.step(model, optimizer)
        return model.state_dict(), other.state_dict()

    agrees_with_ddp(kv, script)
