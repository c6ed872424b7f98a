"""Mistakes get an error that names the cause, on every rank."""

import pytest
import torch
from torch import nn

import kvstore
from tests.training.harness import Run, assert_same_on_all_ranks, mlp, sgd

DIFFERENCES = {
    "shape": (
        lambda net: net.__setitem__(4, nn.Linear(192, 9)),
        r"'4.weight' of shape \(8, 192\).*\(9, 192\)",
    ),
    "dtype": (lambda net: net[2].double(), "'2.weight'.*float32.*rank 1.*float64"),
    "longer": (lambda net: net.append(nn.Linear(8, 8)), "nothing more where rank 1 has parameter '5.weight'"),
    "frozen": (lambda net: net[2].bias.requires_grad_(False), "rank 1 has parameter '2.bias'.*frozen"),
    "buffer": (lambda net: net.register_buffer("extra", torch.ones(1)), "rank 1 has buffer 'extra'"),
}


@pytest.mark.parametrize("difference", DIFFERENCES)
def test_models_that_differ_are_refused_on_every_rank(kv, difference):
    change, message = DIFFERENCES[difference]
    net = mlp()
    if kv.rank == 1:
        change(net)
    with pytest.raises(kvstore.Mismatch, match=message):
        kvstore.DistributedDataParallel(net, kv)


def test_freezing_on_one_rank_only_is_an_error_on_both(kv):
    run = Run(kv)
    model, optimizer = run.wrap(mlp())
    model.module[2].weight.requires_grad_(run.rank == 0)
    with pytest.raises(kvstore.Mismatch, match=r"'2.weight' requires a gradient on 1 of 2 workers"):
        run.train(model, optimizer)
    if run.rank == 1:  # Closes rank 0's round, so that the job can go on to other tests.
        exchange = model._synchronizer.exchange
        exchange.kv.push(exchange.slots[2].layout.key, None, op="mean")


@pytest.mark.parametrize("change", ["parameter", "layer", "addition"])
def test_a_parameter_newer_than_the_wrapper_is_an_error(kv, change):
    run = Run(kv)
    model, optimizer = run.wrap(net := mlp())
    net[1] = nn.ReLU()  # Harmless.
    run.step(model, optimizer)
    if change == "parameter":
        net[4].weight = nn.Parameter(torch.zeros(8, 192))
    elif change == "layer":
        net[4] = nn.Linear(192, 8)
    else:
        net.append(nn.Linear(8, 8))
    with pytest.raises(RuntimeError, match=r"'[45].weight' is newer than the wrapper"):
        run.step(model, optimizer)


def test_torchs_keywords_are_taken(kv):
    model = kvstore.DistributedDataParallel(
        mlp(),
        kv,
        device_ids=["cpu"],
        output_device=None,
        find_unused_parameters=True,
        bucket_cap_mb=25,
        static_graph=False,
        gradient_as_bucket_view=True,
        process_group=torch.distributed.group.WORLD,
    )
    assert model.kv is kv
    assert next(iter(model.state_dict())) == "module.0.weight"
    assert_same_on_all_ranks(Run(kv).train(model, sgd(model.parameters())).values())


def test_without_init_sync_each_keeps_its_weights(kv):
    net = nn.Linear(1, 1, bias=False)
    nn.init.constant_(net.weight, kv.rank)
    model = kvstore.DistributedDataParallel(net, kv, init_sync=False)
    model(torch.tensor([kv.rank + 1.0])).backward()
    assert (net.weight.item(), net.weight.grad.item()) == (kv.rank, 1.5)


def test_bad_arguments(kv):
    wrap = kvstore.DistributedDataParallel
    model = wrap(mlp(), kv)
    for call, error, message in [
        (lambda: wrap(mlp, kv), TypeError, "expected a torch.nn.Module, got function"),
        (lambda: wrap(mlp(), [0]), TypeError, r"device_ids=\[0\]"),
        (lambda: wrap(mlp(), kv, device_ids=[0, 1]), ValueError, "one device"),
        (lambda: wrap(mlp(), kv, find_unused=True), TypeError, "find_unused"),
        (lambda: wrap(mlp(), kv, process_group=object()), ValueError, "process_group must be a group"),
        (lambda: wrap(nn.ReLU(), kv), ValueError, "no parameters"),
        (lambda: wrap(nn.LazyLinear(3), kv), ValueError, "'weight' has no values"),
        (lambda: kvstore.DistributedOptimizer(model, model), TypeError, "plain torch.optim.Optimizer"),
        (
            lambda: kvstore.DistributedOptimizer(sgd(model.parameters()), model.module),
            TypeError,
            "wrapped in",
        ),
        (
            lambda: kvstore.DistributedOptimizer(sgd(mlp().parameters()), model),
            ValueError,
            "none of this model",
        ),
    ]:
        with pytest.raises(error, match=message):
            call()
