"""The store's compression reaches the gradients of wrapped models, and nothing else of them."""

import tempfile

import pytest
import torch
from torch import nn

import kvstore
from kvstore.store import lowlevel
from tests.training.harness import Run, assert_same_on_all_ranks, mlp

ONE_BIT = {"type": "1bit"}
GRADIENT, DECODED = torch.tensor([3.0, 1, -1, -5]), torch.tensor([2.0, 2, -3, -3])


@pytest.mark.parametrize("on_servers", [False, True])
@pytest.mark.parametrize("early", [False, True])
def test_it_takes_effect_before_or_after_wrapping_and_can_be_turned_off(kv, early, on_servers):
    kv, net = kv.scope(f"compressed {early} {on_servers}"), nn.Linear(4, 1, bias=False)
    expected = torch.tensor([[0.5, 10, 200, 3000]])
    net.weight.data.copy_(expected + kv.rank)
    if early:
        kv.set_gradient_compression(ONE_BIT)
    model = kvstore.DistributedDataParallel(net, kv)
    optimizer = kvstore.DistributedOptimizer(torch.optim.SGD(net.parameters(), lr=1), model, on_servers)
    if not early:
        model.kv.set_gradient_compression(ONE_BIT)
    for applied in (DECODED, GRADIENT):
        optimizer.zero_grad()
        model(GRADIENT).backward()
        optimizer.step()
        kv.set_gradient_compression(None)
        expected -= applied
        assert torch.equal(net.weight, expected)


def test_it_reaches_the_buckets_of_torchs_ddp(kv):
    kv, model = kv.scope("compressed hook"), nn.parallel.DistributedDataParallel(nn.Linear(4, 1, bias=False))
    model.register_comm_hook(kv, kvstore.ddp_comm_hook)
    kv.set_gradient_compression(ONE_BIT)
    model(GRADIENT).backward()
    assert torch.equal(model.module.weight.grad[0], DECODED)


def test_buffers_and_the_model_that_join_hands_out_stay_exact(kv):
    run = Run(kv.scope("compressed join"), hold_back=False)
    run.kv.set_gradient_compression(ONE_BIT)
    model, optimizer = run.wrap(nn.Sequential(mlp(), nn.BatchNorm1d(8)))
    with model.join():
        last = {name: one.clone() for name, one in run.train(model, optimizer, 1 + 2 * kv.rank).items()}
    assert_same_on_all_ranks(model.state_dict().values())
    if kv.rank == 1:
        torch.testing.assert_close(dict(model.state_dict()), last, rtol=0, atol=0)


@pytest.mark.parametrize("setting", [ONE_BIT, {"type": "qbit", "bits": 4}, {"type": "fp16"}], ids=str)
def test_all_skip_a_step_that_overflowed_on_one_and_it_leaves_no_trace(kv, setting):
    def train(spike):
        run = Run(kv.scope("compressed scaler"), hold_back=False)
        run.kv.set_gradient_compression(setting)
        model, optimizer = run.wrap(mlp())
        scaler = torch.amp.GradScaler("cpu", init_scale=256.0 if spike else 128.0)
        # One layer's gradient overflows. The others' are finite, and far too large for later steps.
        factors = [(1e20, torch.inf) if kv.rank == 1 else (1, 1)] * spike + [(1, 1)] * 3
        for number, (factor, last_factor) in enumerate(factors):
            torch.manual_seed(2 * (len(factors) - number) + kv.rank)
            optimizer.zero_grad()
            with model.module[-1].bias.register_hook(lambda gradient, by=last_factor: gradient * by):
                scaler.scale(run.loss(model) * factor).backward()
            scaler.step(optimizer)
            scaler.update()
        assert scaler.get_scale() == 128
        return dict(model.state_dict())

    torch.testing.assert_close(train(spike=True), train(spike=False), rtol=0, atol=0)


def wrapped_weight(kv, how, compression):
    kv, net = kv.scope(lowlevel.numbered(kv, "compressed weight")), nn.Linear(1, 1, bias=False)
    nn.init.zeros_(net.weight)
    kv.set_gradient_compression(compression)
    optimizer = torch.optim.SGD(net.parameters(), lr=1)
    if how == "hook":
        (model := nn.parallel.DistributedDataParallel(net)).register_comm_hook(kv, kvstore.ddp_comm_hook)
    else:
        model = kvstore.DistributedDataParallel(net, kv)
    if how in ("lazy", "on servers"):
        optimizer = kvstore.DistributedOptimizer(optimizer, model, how == "on servers")
    return kv, model, optimizer


def step(model, optimizer, gradient):
    optimizer.zero_grad()
    model(torch.tensor([gradient])).backward()
    optimizer.step()
    return model.module.weight.item()


@pytest.mark.parametrize("how", ["plain", "lazy", "on servers", "hook"])
def test_a_rollback_drops_what_the_workers_and_the_servers_still_owe(kv, how):
    _, model, optimizer = wrapped_weight(kv, how, {"type": "bf16"})
    # In bfloat16 these are 1000 and 1004. So is their mean, which leaves the server a residual too.
    step(model, optimizer, (1001.0, 1005.0)[kv.rank])
    model.module.load_state_dict({"weight": torch.zeros(1, 1)})
    assert step(model, optimizer, 0.125) == -0.125


@pytest.mark.parametrize(("replaced", "expected"), [(False, -1001.125), (True, -0.125)])
def test_a_checkpoints_residuals_belong_to_its_weights(kv, replaced, expected):
    (first, *saved), (second, model, optimizer) = (
        wrapped_weight(kv, "plain", {"type": "bf16"}) for _ in range(2)
    )
    step(*saved, 1001.0)
    with tempfile.TemporaryDirectory() as folder:
        first.save_checkpoint(folder)
        second.load_checkpoint(folder)
    if replaced:
        model.module.load_state_dict({"weight": torch.zeros(1, 1)})
    assert step(model, optimizer, 0.125) == expected


def test_a_checkpoint_that_is_refused_leaves_the_residuals(kv):
    class Fussy(nn.Identity):
        def load_state_dict(self, state):
            if not refused:
                refused.append(state)
                raise ValueError("not this one")

    (kv, model, optimizer), refused = wrapped_weight(kv, "plain", {"type": "bf16"}), []
    kv.register_state("fussy", Fussy())
    with tempfile.TemporaryDirectory() as folder:
        kv.save_checkpoint(folder)
        assert step(model, optimizer, 1001.0) == -1000
        with pytest.raises(kvstore.Mismatch, match="not this one"):
            kv.load_checkpoint(folder)
    assert step(model, optimizer, 0.0) == -1001


@pytest.mark.parametrize(
    ("how", "kind"),
    [
        *((how, torch.amp.GradScaler) for how in ("plain", "lazy", "hook")),
        *((how, kvstore.GradScaler) for how in ("lazy", "on servers")),
    ],
)
def test_a_fixed_threshold_refuses_a_loss_scale_before_any_weight_changes(kv, how, kind):
    def scaled_step(scaler):
        optimizer.zero_grad()
        scaler.scale(model(torch.ones(1))).backward()
        scaler.step(optimizer)

    _, model, optimizer = wrapped_weight(kv, how, {"type": "2bit"})
    with pytest.raises(kvstore.Mismatch, match='"qbit", "bits": 2'):
        scaled_step(kind("cpu"))
    assert model.module.weight == 0
    _, model, optimizer = wrapped_weight(kv, how, {"type": "2bit"})
    scaled_step(kind("cpu", enabled=False))
    assert model.module.weight == -0.5
