"""Training loops and models of unusual shape."""

import contextlib
import copy
import time

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.checkpoint import checkpoint

from tests.training.harness import (
    HOLD_BACK_S,
    MLP_KEYS,
    Run,
    Spy,
    agrees_with_ddp,
    assert_same_on_all_ranks,
    mlp,
    sgd,
)


def agrees_with_a_plain_mean(kv, build, backward, steps=4):
    """For loops that DDP refuses. The reference averages each gradient by hand after `backward`."""

    def script(run):
        net = build()
        if run.ours:
            model, optimizer = run.wrap(net)
        else:
            model, optimizer = net, sgd(net.parameters())
            for parameter in net.parameters():
                # Gloo cannot broadcast complex numbers in torch 2.8.
                dist.broadcast(
                    torch.view_as_real(parameter.data) if parameter.is_complex() else parameter.data, 0
                )
        for step in range(steps):
            optimizer.zero_grad()
            backward(run, model, net, step)
            for parameter in [] if run.ours else net.parameters():
                dist.all_reduce(users := torch.tensor(int(parameter.grad is not None)))
                if users:
                    total = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad.clone()
                    dist.all_reduce(total)
                    parameter.grad = total / dist.get_world_size()
            optimizer.step()
        return [parameter.grad for parameter in net.parameters()], net.state_dict()

    return agrees_with_ddp(kv, script)


class Routed(nn.Module):
    """Runs the layers that `route` names. A capital letter runs its layer under activation checkpointing."""

    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleDict({name: nn.Linear(192, 192) for name in "abc"})

    def forward(self, x, route, reentrant=False):
        x = x.repeat(1, 24).requires_grad_()
        for name in route:
            layer = nn.Sequential(self.layers[name.lower()], nn.Tanh())
            x = checkpoint(layer, x, use_reentrant=reentrant) if name.isupper() else layer(x)
        return x[:, :8]


ROUTES = {  # By rank, then by step.
    "unused on all workers": [["ab"] * 4] * 2,
    "unused on some": [["ab", "a", "abc", "c"], ["a", "ab", "c", "c"]],
    "a worker uses none": [["ab", "", "ab", "ab"], ["", "ab", "", "ab"]],
    "opposite orders": [["abc"] * 4, ["cba"] * 4],
    "called twice": [["aba"] * 4] * 2,
    "checkpointed": [["ABC"] * 4] * 2,
    "shared between checkpoints": [["AbA", "AbA", "ABAA", "A"], ["Ab", "AbA", "BA", "cAA"]],
    "inside and outside a checkpoint": [["Aba"] * 4, ["abA"] * 4],
}


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("routes", ROUTES)
@pytest.mark.parametrize("called", ["wrapper", "module"])
def test_every_route_gives_the_full_gradient_once(kv, called, routes, reentrant):
    def backward(run, model, net, step):
        route = ROUTES[routes][run.rank][step]
        # A pass that reaches no parameter can only be noticed at the wrapper's output.
        target = net if called == "module" and route else model
        run.backward(run.loss(lambda x: target(x, route, reentrant)))

    gradients, _ = agrees_with_a_plain_mean(kv, Routed, backward)
    assert (gradients[-1] is None) == all("c" not in by_step[-1].lower() for by_step in ROUTES[routes])


def test_nested_reentrant_checkpoints_make_one_round(kv):
    def backward(run, model, net, step):
        def twice(x):
            return checkpoint(net, checkpoint(net, x, use_reentrant=True), use_reentrant=True)

        run.backward(run.loss(lambda x: checkpoint(twice, x.requires_grad_(), use_reentrant=True)))

    agrees_with_a_plain_mean(kv, mlp, backward)
    spy = Spy(kv.scope("nested"))
    run = Run(spy)
    model, _ = run.wrap(mlp())
    backward(run, model, model, 0)
    assert sorted(name for name, *_ in spy.gradients()) == MLP_KEYS


def test_a_gradient_that_comes_after_its_round_is_an_error(kv):
    run = Run(kv)
    model, _ = run.wrap(Routed())
    run.loss(lambda x: model(x, "aba")).backward()
    with pytest.raises(RuntimeError, match="more gradient after it was sent"):
        run.loss(lambda x: model(x, "Aba", reentrant=True)).backward()
    with pytest.raises(RuntimeError, match="out of step"):
        model(torch.ones(1, 8), "a")


@pytest.mark.parametrize("pattern", ["two forwards", "two backwards", "one graph twice", "gradient penalty"])
def test_forward_and_backward_passes_need_not_alternate(kv, pattern):
    def backward(run, model, net, step):
        first, second = run.loss(model), run.loss(model)
        if pattern == "two forwards":
            run.backward(first + second)
        elif pattern == "gradient penalty":
            x = torch.randn(4, 8, requires_grad=True)
            (slope,) = torch.autograd.grad(model(x).sum(), x, create_graph=True)
            run.backward(first + slope.square().mean())
        else:
            run.backward(first, retain_graph=True)
            run.backward(second if pattern == "two backwards" else first)

    agrees_with_a_plain_mean(kv, mlp, backward)


def test_one_rank_alone_may_call_autograd_grad(kv):
    def backward(run, model, net, step):
        if run.rank == 0:
            torch.autograd.grad(run.loss(model), list(net.parameters()))
        run.backward(run.loss(model))

    agrees_with_a_plain_mean(kv, mlp, backward)


def test_a_graph_from_before_the_step_is_refused_as_in_torch(kv):
    run = Run(kv)
    model, optimizer = run.wrap(mlp())
    old = run.loss(model.module)
    run.step(model, optimizer)
    with model.no_sync(), pytest.raises(RuntimeError, match=r"modified by an inplace operation|values older"):
        old.backward()


def test_freezing_and_unfreezing_take_effect_at_the_next_step(kv):
    def build():
        net = mlp()
        net[0].requires_grad_(False)
        return net

    def backward(run, model, net, step):
        net[0].requires_grad_(step in (1, 3))
        net[2].requires_grad_(step != 2)
        run.backward(run.loss(model))

    agrees_with_a_plain_mean(kv, build, backward)


class Shifted(nn.Module):
    """With a batch of one, autograd gives both shifts and the body one and the same piece of memory."""

    def __init__(self):
        super().__init__()
        self.body = nn.Linear(8, 40_000)
        self.shifts = nn.ParameterList(torch.zeros(40_000) for _ in range(2))

    def forward(self, x):
        hidden = self.body(x[:1])
        hidden.register_hook(lambda _: time.sleep(3 * HOLD_BACK_S))  # Lets the shifts' means arrive first.
        return (hidden + self.shifts[0][None] + self.shifts[1][None]).square().view(4, -1, 8).mean(1)


def test_a_gradient_that_backward_still_needs_is_not_overwritten(kv):
    def backward(run, model, net, step):
        run.backward(run.loss(model) * 1000)

    agrees_with_a_plain_mean(kv, Shifted, backward)


@pytest.mark.parametrize("how", ["no_sync", "no_sync around forward only", "flag", "neither"])
def test_accumulation(kv, how):
    def script(run):
        model, optimizer = run.wrap(nn.Sequential(mlp(), nn.BatchNorm1d(8)))
        for _ in range(2):
            optimizer.zero_grad()
            for last in (False, False, True):
                if how == "flag":
                    model.require_backward_grad_sync = last
                with model.no_sync() if "no_sync" in how and not last else contextlib.nullcontext():
                    loss = run.loss(model)
                    if how == "no_sync":
                        run.backward(loss)
                if how != "no_sync":
                    run.backward(loss)
            optimizer.step()
        return model.state_dict()

    agrees_with_ddp(kv, script, atol=1e-5)


@pytest.mark.parametrize("options", [{}, {"broadcast_buffers": False}])
@pytest.mark.filterwarnings("ignore:`broadcast_buffers` is deprecated")
def test_batch_norm_statistics_are_those_of_ddp_on_every_rank(kv, options):
    def script(run):
        net = nn.Sequential(mlp(), nn.BatchNorm1d(8))
        net.register_buffer("mask", torch.rand(3) > 0.5)
        model, optimizer = run.wrap(net, **options)
        seen = []
        for _ in range(3):
            run.step(model, optimizer)
            seen.append(copy.deepcopy(dict(model.named_buffers())))
        return seen, model.eval()(torch.ones(2, 8))

    agrees_with_ddp(kv, script)


def test_calling_the_inner_module_synchronises_buffers_too(kv):
    run = Run(kv)
    model, optimizer = run.wrap(nn.Sequential(mlp(), nn.BatchNorm1d(8)))
    assert_same_on_all_ranks(run.train(model.module, optimizer).values())


@pytest.mark.parametrize("freeze", [False, True])
def test_a_gan(kv, freeze):
    def script(run):
        generator, generator_optimizer = run.wrap(mlp())
        critic, critic_optimizer = run.wrap(mlp())
        for _ in range(3):
            fake = generator(torch.randn(4, 8))
            critic.requires_grad_(True).zero_grad()
            run.backward(run.loss(critic))
            run.backward(critic(fake.detach()).square().mean())
            critic_optimizer.step()
            # DDP cannot run a frozen model. Either way, these gradients of the critic are thrown away.
            critic.requires_grad_(not (freeze and run.ours))
            generator.zero_grad()
            run.backward((critic(fake) - 1).square().mean())
            generator_optimizer.step()
        return generator.state_dict(), critic.state_dict()

    agrees_with_ddp(kv, script)


def test_autocast(kv):
    def script(run):
        model, optimizer = run.wrap(mlp())
        for _ in range(3):
            optimizer.zero_grad()
            with torch.autocast("cpu", torch.bfloat16):
                loss = run.loss(model)
            run.backward(loss)
            optimizer.step()
        return model.state_dict()

    agrees_with_ddp(kv, script)


def test_parameters_of_every_kind(kv):
    class Zoo(nn.Module):
        def __init__(self):
            super().__init__()
            self.normed = nn.utils.parametrizations.weight_norm(nn.Linear(8, 8))
            dtypes = (torch.float64, torch.bfloat16, torch.complex64)
            self.scales = nn.ParameterList(torch.randn((), dtype=dtype) for dtype in dtypes)
            self.empty = nn.Parameter(torch.zeros(0))
            self.transposed = nn.Parameter(torch.randn(8, 8).T)
            self.counts = nn.Parameter(torch.randint(9, (8,)), requires_grad=False)
            self.mask = nn.Parameter(torch.rand(8) > 0.5, requires_grad=False)

        def forward(self, x):
            scale = sum(scale.abs().float() for scale in self.scales) + self.empty.sum()
            return (self.normed(x) @ self.transposed * scale * self.mask + self.counts) / 9

    agrees_with_a_plain_mean(kv, Zoo, lambda run, model, *_: run.backward(run.loss(model)))


@pytest.mark.parametrize("name", ["SGD", "SparseAdam"])
def test_sparse_gradients_come_back_sparse(kv, name):
    def script(run):
        net = nn.Embedding(50, 8, sparse=True)
        model, optimizer = run.wrap(net, getattr(torch.optim, name)(net.parameters(), lr=0.1))
        for _ in range(3):
            optimizer.zero_grad()
            run.backward(model(torch.randint(50, (6,))).square().mean())
            optimizer.step()
        assert net.weight.grad.is_sparse
        return net.weight.grad.to_dense(), model.state_dict()

    agrees_with_ddp(kv, script)


@pytest.mark.parametrize("divide_by_initial_world_size", [True, False])
@pytest.mark.parametrize("batches", [(3, 5), (5, 3), (0, 2), (2, 2)])
def test_join_ends_with_equal_weights(kv, batches, divide_by_initial_world_size):
    def script(run):
        model, optimizer = run.wrap(nn.Sequential(mlp(), nn.BatchNorm1d(8)))
        with model.join(divide_by_initial_world_size):
            for _ in range(batches[run.rank]):
                run.step(model, optimizer)
        assert_same_on_all_ranks(model.state_dict().values())
        after_join = copy.deepcopy(list(model.parameters()))
        run.step(model, optimizer)
        return after_join, list(model.parameters())

    agrees_with_ddp(kv, script)


def test_join_can_raise_on_all_ranks_instead(kv):
    run = Run(kv)
    model, optimizer = run.wrap(mlp())
    with pytest.raises(RuntimeError, match="rank 0 exhausted"), model.join(throw_on_early_termination=True):
        run.train(model, optimizer, steps=2 + run.rank)
    assert_same_on_all_ranks(run.train(model, optimizer).values())
