"""Optimizers that are not torch's own step lazily if they leave `step` alone, or are declared to."""

import contextlib

import pytest
import torch

import kvstore
from tests.training.harness import Run, agrees_with_ddp, is_pending, logged, mlp, rank_0_first


class Preset(torch.optim.AdamW):
    def __init__(self, parameters):
        super().__init__(parameters, lr=0.01, eps=1e-3)


class Halving(torch.optim.SGD):
    """It calls the step of its base class."""

    def step(self, closure=None):
        loss = closure and closure()
        for group in self.param_groups:
            for parameter in group["params"]:
                parameter.grad.mul_(0.5)
        super().step()
        return loss


class Squashing(torch.optim.Optimizer):
    """As optimizers are often written by hand: it takes no closure, and keeps a function."""

    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 0.01})
        self.squash, self.steps = torch.tanh, 0
        self.slow = {id(self.param_groups[0]["params"][0])}

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            factor = self.factor(group)
            for parameter in group["params"]:
                mean = self.state[parameter].setdefault("mean", torch.zeros_like(parameter))
                mean.lerp_(parameter.grad * factor * self.own_factor(parameter), 0.5)
                parameter.sub_(self.squash(mean), alpha=group["lr"])

    def factor(self, group):
        return 1

    def own_factor(self, parameter):
        return 1


def adafactor(parameters):
    from transformers.optimization import Adafactor

    return Adafactor(parameters, lr=0.01, relative_step=False, eps=(1e-6, 1e-3))


def declared(run, make, per_parameter=True):
    model, optimizer = run.wrap(net := mlp(), make(net.parameters()))
    if run.ours:
        kvstore.DistributedOptimizer(optimizer, model, per_parameter=per_parameter)
    return model, optimizer


@pytest.mark.parametrize("make", [Preset, Halving, Squashing, adafactor])
def test_it_steps_lazily_with_ddps_numbers(kv, make):
    def script(run):
        model, optimizer = declared(run, make, make is not Preset)
        run.train(model, optimizer, steps=0 if make is Preset else 2)
        for _ in range(3):
            optimizer.zero_grad()
            loss = run.loss(model)
            with rank_0_first() if run.ours else contextlib.nullcontext():
                loss.backward()
                optimizer.step()
                assert not run.ours or run.rank or all(map(is_pending, model.parameters()))
        return model.state_dict(), optimizer.state_dict()["state"]

    torch.optim.SGD(mlp().parameters())  # From now on, the step of the base class runs hooks too.
    with logged() as messages:
        agrees_with_ddp(kv, script, lazy=False)
    assert not messages


def test_a_declared_optimizer_takes_a_closure(kv):
    def script(run):
        model, optimizer = declared(run, Halving)

        def closure():
            optimizer.zero_grad()
            run.backward(loss := run.loss(model))
            return loss

        return [optimizer.step(closure) for _ in range(4)], model.state_dict()

    agrees_with_ddp(kv, script, lazy=False)


class ClipsRarely(Squashing):
    def factor(self, group):
        return min(1, 100 / torch.nn.utils.get_total_norm([one.grad for one in group["params"]]))


class CountsInGroup(Squashing):
    def factor(self, group):
        group["step"] = group.get("step", 0) + 1
        return 1


class CountsInItself(Squashing):
    def factor(self, group):
        self.steps += 1
        return 1


class KnowsItsParameters(Squashing):
    def own_factor(self, parameter):
        return 0.5 if id(parameter) in self.slow else 1


class Noisy(Squashing):
    def own_factor(self, parameter):
        return torch.rand(())


WRONG = {
    ClipsRarely: "depends on other parameters",
    CountsInGroup: "changes 'step' in group 0",
    CountsInItself: "changes its attribute 'steps'",
    KnowsItsParameters: "which object that parameter is",
    Noisy: "on chance",
    torch.optim.LBFGS: "raises TypeError",
}


@pytest.mark.parametrize("kind", WRONG)
def test_a_wrong_declaration_is_caught_at_the_first_step(kv, kind):
    run = Run(kv, lazy=False)
    with pytest.raises(ValueError, match=f"per_parameter=True is wrong for {kind.__name__}: .*{WRONG[kind]}"):
        run.step(*declared(run, kind))
