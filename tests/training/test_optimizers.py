"""Optimizers, schedulers, clipping and loss scaling, each against DDP."""

import copy
import warnings

import pytest
import torch
from torch import nn

from tests.training.harness import adamw, agrees_with_ddp, logged, mlp, sgd

OPTIMIZERS = {
    "SGD fused": {"lr": 0.1, "momentum": 0.9, "fused": True},
    "SGD foreach": {"lr": 0.1, "momentum": 0.9, "nesterov": True, "foreach": True},
    "SGD stateless": {"lr": 0.1},
    "Adam fused": {"fused": True},
    "AdamW foreach": {"foreach": True, "amsgrad": True},
    **{name: {} for name in ("Adadelta", "Adafactor", "Adagrad", "Adamax", "ASGD")},
    **{name: {} for name in ("Muon", "NAdam", "RAdam", "RMSprop", "Rprop")},
}


@pytest.mark.parametrize("name", [name for name in OPTIMIZERS if hasattr(torch.optim, name.split()[0])])
def test_each_of_torchs_optimizers_steps_lazily(kv, name):
    def script(run):
        net = mlp()
        parameters = [p for p in net.parameters() if name != "Muon" or p.dim() == 2]
        model, optimizer = run.wrap(
            net, getattr(torch.optim, name.split()[0])(parameters, **OPTIMIZERS[name])
        )
        return run.train(model, optimizer), optimizer.state_dict()["state"]

    with logged() as messages:
        agrees_with_ddp(kv, script)
    assert not messages


class NormalisedSGD(torch.optim.SGD):
    def step(self):
        gradients = [p.grad for p in self.param_groups[0]["params"]]
        torch._foreach_div_(gradients, nn.utils.get_total_norm(gradients))
        super().step()


def test_an_unknown_optimizer_gets_a_full_step(kv):
    def script(run):
        net = mlp()
        return run.train(*run.wrap(net, NormalisedSGD(net.parameters(), lr=0.1)))

    with logged() as messages:
        agrees_with_ddp(kv, script)
    assert len(messages) == 1
    assert "NormalisedSGD" in messages[0]


@pytest.mark.parametrize("name", ["SGD", "LBFGS"])
def test_a_closure(kv, name):
    def script(run):
        net = mlp()
        inner = (
            sgd(net.parameters()) if name == "SGD" else torch.optim.LBFGS(net.parameters(), 0.1, max_iter=3)
        )
        model, optimizer = run.wrap(net, inner)
        x = torch.randn(4, 8)

        def closure():
            optimizer.zero_grad()
            loss = (model(x) - x).square().mean()
            run.backward(loss)
            return loss

        return [optimizer.step(closure) for _ in range(2)], model.state_dict()

    agrees_with_ddp(kv, script)


@pytest.mark.parametrize("how", ["scheduler before", "scheduler after", "tensor", "by hand", "momentum too"])
def test_each_step_uses_the_rate_it_was_called_with(kv, how):
    def script(run):
        net = mlp()
        inner = adamw(net.parameters(), lr=torch.tensor(0.01) if how == "tensor" else 0.01)
        if how == "scheduler before":
            scheduler = torch.optim.lr_scheduler.ExponentialLR(inner, 0.5)
        model, optimizer = run.wrap(net, inner)
        if how == "momentum too":
            scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.05, total_steps=10)
        elif how != "scheduler before":
            scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
        for step in range(3):
            run.step(model, optimizer)
            if how == "by hand":
                optimizer.param_groups[0]["lr"] = 0.02 * (step + 1)
            else:
                scheduler.step()
        return model.state_dict()

    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*optimizer.step")
        agrees_with_ddp(kv, script)


def test_parameter_groups_old_and_new_and_a_parameter_outside_the_model(kv):
    def script(run):
        net, own = mlp(), nn.Parameter(torch.ones(()))
        groups = [{"params": net[0].parameters(), "lr": 0.3}, {"params": [*net[2].parameters(), own]}]
        model, optimizer = run.wrap(net, sgd(groups))
        for step in range(4):
            if step == 2:
                optimizer.add_param_group({"params": net[4].parameters(), "weight_decay": 0.5})
            model.zero_grad()
            run.backward(run.loss(model) * own)
            optimizer.step()
        return model.state_dict(), own

    agrees_with_ddp(kv, script)


def test_two_optimizers_for_one_model_one_of_them_plain(kv):
    def script(run):
        net = mlp()
        model, first = run.wrap(net, sgd(net[:2].parameters()))
        second = adamw(net[2:].parameters())
        for _ in range(3):
            model.zero_grad()
            run.backward(run.loss(model))
            first.step()
            second.step()
        return model.state_dict()

    agrees_with_ddp(kv, script)


@pytest.mark.parametrize("set_to_none", [True, False])
@pytest.mark.parametrize("order", ["zero after step", "zero after forward", "zero before step", "step twice"])
def test_zero_grad_and_step_in_any_order(kv, order, set_to_none):
    def script(run):
        model, optimizer = run.wrap(mlp())
        for step in range(4):
            loss = run.loss(model)
            if order == "zero after forward":
                model.zero_grad(set_to_none)
            run.backward(loss)
            if order == "zero before step" and step == 1:
                optimizer.zero_grad(set_to_none)
            optimizer.step()
            if order == "step twice":
                optimizer.step()
            if order != "zero after forward":
                optimizer.zero_grad(set_to_none)
        return [parameter.grad for parameter in model.parameters()], model.state_dict()

    agrees_with_ddp(kv, script)


def test_clipping_by_global_norm_is_logged_once(kv):
    def script(run):
        model, optimizer = run.wrap(mlp())
        norms = []
        for _ in range(3):
            optimizer.zero_grad()
            run.backward(run.loss(model))
            norms.append(nn.utils.clip_grad_norm_(model.parameters(), 0.1))
            optimizer.step()
        assert min(norms) > 0.1
        return norms, model.state_dict()

    with logged() as messages:
        agrees_with_ddp(kv, script)
    assert len(messages) == 1
    assert "Use model.clip_grad_norm_" in messages[0]


@pytest.mark.parametrize("clip", [True, False])
@pytest.mark.parametrize("fused", [True, False])
def test_all_skip_the_step_in_which_one_worker_overflows(kv, fused, clip):
    def script(run):
        net = mlp()
        model, optimizer = run.wrap(net, adamw(net.parameters(), fused=fused))
        scaler = torch.amp.GradScaler("cpu", init_scale=1024)
        for step in range(4):
            optimizer.zero_grad()
            with torch.autocast("cpu", torch.float16):
                loss = run.loss(model) * (1e30 if (step, run.rank) == (2, 1) else 1)
            run.backward(scaler.scale(loss))
            if clip:
                scaler.unscale_(optimizer)
                nn.utils.clip_grad_norm_(model.parameters(), 0.1)
            scaler.step(optimizer)
            scaler.update()
        assert scaler.get_scale() == 512
        assert optimizer.state[net[0].weight]["step"] == 3
        return model.state_dict()

    agrees_with_ddp(kv, script)


def test_loading_state_while_an_update_is_pending(kv):
    def script(run):
        net = nn.Sequential(mlp(), nn.BatchNorm1d(8))
        model, optimizer = run.wrap(net, adamw(net.parameters()))
        run.step(model, optimizer)
        with torch.no_grad():
            model.eval()(torch.ones(2, 8))
        saved = copy.deepcopy((model.state_dict(), optimizer.state_dict()))
        run.step(model.train(), optimizer)
        model.load_state_dict(saved[0])
        optimizer.load_state_dict(saved[1])
        optimizer.param_groups[0]["lr"] = 0.03
        return run.train(model, optimizer, steps=1), optimizer.state_dict()["state"]

    agrees_with_ddp(kv, script)
