"""Whatever a script does with the optimizer that it made means what it means under DDP."""

import copy
import io
import weakref

import pytest
import torch
from torch import nn

import kvstore
from tests.training.harness import Run, adamw, agrees_with_ddp, is_pending, logged, mlp, rank_0_first, sgd

both_modes = pytest.mark.parametrize("on_servers", [False, True], ids=["on the workers", "on the servers"])


@both_modes
def test_the_result_is_the_optimizer_itself(kv, on_servers):
    run, own = Run(kv, on_servers=on_servers), adamw((net := mlp()).parameters())
    assert not isinstance(own, kvstore.DistributedOptimizer)
    model, optimizer = run.wrap(net, own)
    for _ in range(2):
        assert optimizer is own is optimizer.optimizer
        assert not any(hasattr(own, "optimizer") for _ in range(100))  # Or loops that unwrap would never end.
        assert isinstance(own, kvstore.DistributedOptimizer)
        assert own.__class__ is torch.optim.AdamW
        assert repr(own).startswith("AdamW (")
        run.step(model, optimizer)


@both_modes
@pytest.mark.parametrize("how", ["replaced", "taken", "scheduled", "through the class"])
def test_any_way_to_step_keeps_the_overlap(kv, how, on_servers):
    def script(run):
        own, calls = sgd((net := mlp()).parameters()), []
        taken = own.step
        if how == "replaced":
            own.step = lambda: calls.append(taken())
        elif how == "scheduled":
            torch.optim.lr_scheduler.ExponentialLR(own, 0.5)
        model, optimizer = run.wrap(net, own)
        step = {"taken": taken, "through the class": lambda: torch.optim.SGD.step(own)}.get(
            how, optimizer.step
        )
        run.train(model, optimizer, steps=1)
        optimizer.zero_grad()
        loss = run.loss(model)
        if run.ours:
            with rank_0_first():
                loss.backward()
                step()
        else:
            loss.backward()
            step()
        assert len(calls) == 2 * (how == "replaced")
        return model.state_dict()

    agrees_with_ddp(kv, script, on_servers=on_servers)


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("kind", [torch.amp.GradScaler, kvstore.GradScaler])
def test_gradients_are_unscaled_once_whichever_name_the_scaler_gets(kv, kind, fused):
    net = nn.Linear(1, 1, bias=False)
    nn.init.zeros_(net.weight)
    own, scaler = torch.optim.SGD(net.parameters(), 1, fused=fused), kind("cpu", 8)
    model, optimizer = Run(kv).wrap(net, own)
    scaler.scale(model(torch.ones(1))).backward()
    scaler.unscale_(own)
    scaler.step(optimizer)
    assert net.weight.item() == -1


def test_a_fused_optimizer_unscales_and_skips_by_itself_without_waiting(kv):
    def script(run):
        net = mlp()
        model, optimizer = run.wrap(net, adamw(net.parameters(), fused=True))
        scaler, steps = (kvstore.GradScaler if run.ours else torch.amp.GradScaler)("cpu", 1024), []
        optimizer.register_step_post_hook(lambda *_: steps.append(optimizer.found_inf.item() > 0))
        for step in range(4):
            optimizer.zero_grad()
            run.backward(scaler.scale(run.loss(model) * (torch.inf if (step, run.rank) == (2, 1) else 1)))
            scaler.step(optimizer)
            scaler.update()
        assert steps == [False, False, True, False]
        return [p.grad for p in net.parameters()], model.state_dict(), optimizer.state_dict()["state"]

    with logged() as messages:
        agrees_with_ddp(kv, script)
    assert not messages


@pytest.mark.parametrize("when", ["before wrapping", "after wrapping"])
def test_step_hooks_see_and_change_what_they_would_under_ddp(kv, when):
    def script(run):
        own, seen = sgd((net := mlp()).parameters()), []
        wrapped = run.wrap(net, own) if when == "after wrapping" else None

        def before(optimizer, args, kwargs):
            assert (optimizer, *args, kwargs) == (own, own, {})
            net[2].weight.grad.mul_(3)

        def after(optimizer, args, kwargs):
            assert (optimizer, *args, kwargs) == (own, own, {})
            seen.append(net[0].bias.clone())

        own.register_step_post_hook(after)
        wrapped = wrapped or run.wrap(net, own)
        run.step(*wrapped)
        own.register_step_pre_hook(before)
        return run.train(*wrapped), seen

    agrees_with_ddp(kv, script)


@both_modes
def test_the_state_is_in_the_order_of_the_parameters(kv, on_servers):
    def script(run):
        model, optimizer = run.wrap(mlp())
        run.train(model, optimizer, steps=2)
        return [one["momentum_buffer"] for one in optimizer.state.values()]

    agrees_with_ddp(kv, script, on_servers=on_servers)


def saved_and_loaded(optimizer):
    torch.save(optimizer, file := io.BytesIO())
    assert b"kvstore" not in file.getvalue()
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, saved_and_loaded])
def test_a_copy_is_a_plain_optimizer_with_the_present_state(kv, duplicate):
    def script(run):
        model, optimizer = run.wrap(mlp())
        run.step(model, optimizer)
        other = duplicate(optimizer)
        assert type(other) is torch.optim.SGD
        return other.state_dict()["state"], other.param_groups[0]["params"]

    agrees_with_ddp(kv, script)


def test_a_compiled_step(kv):
    def script(run):
        torch.compiler.reset()
        model, optimizer = run.wrap(mlp())
        step = torch.compile(lambda: optimizer.step(), backend="eager") if run.ours else optimizer.step
        for _ in range(3):
            optimizer.zero_grad()
            run.backward(run.loss(model))
            step()
        return model.state_dict()

    agrees_with_ddp(kv, script)


class Twice(torch.optim.SGD):
    def step(self):
        super().step()
        super().step()


class Around(torch.optim.Optimizer):
    """Like many wrappers, it never calls `Optimizer.__init__`."""

    def __init__(self, parameters, lr):
        self.optimizer = torch.optim.SGD(parameters, lr)
        self.param_groups, self.defaults = self.optimizer.param_groups, self.optimizer.defaults

    def step(self):
        self.optimizer.step()


@pytest.mark.parametrize("kind", [torch.optim.SGD, Twice, Around])
def test_each_call_counts_as_one_step(kind):
    with kvstore.create("local") as kv:
        model = kvstore.DistributedDataParallel(nn.Linear(1, 1), kv)
        torch.optim.SGD(
            model.parameters()
        )  # This gives the class its hooks, so that `Twice` runs them again.
        optimizer = kvstore.DistributedOptimizer(kind(model.parameters(), 0.1), model)
        for _ in range(3):
            model(torch.ones(1)).backward()
            optimizer.step()
        assert kv.step == 3
        assert (optimizer.optimizer is optimizer) == (kind is not Around)


def test_an_optimizer_follows_its_model_into_a_new_wrapper(kv):
    run = Run(kv, hold_back=False)
    model, optimizer = run.wrap(net := mlp())
    run.step(model, optimizer)
    first = weakref.ref(model)
    model, optimizer = run.wrap(net, optimizer)
    assert first() is None
    run.train(model, optimizer, steps=1)
    with rank_0_first():
        run.step(model, optimizer)
        assert run.rank or is_pending(net[2].weight)


@both_modes
def test_it_keeps_the_wrapper_alive_and_a_pending_update_keeps_neither(kv, on_servers):
    run = Run(kv, hold_back=False, on_servers=on_servers)
    model, optimizer = run.wrap(net := mlp())
    wrapper = weakref.ref(model)
    del model
    with rank_0_first() if not on_servers else torch.enable_grad():
        run.step(net, optimizer)
    del optimizer
    assert wrapper() is None
    assert len(set(kv.all_gather_object(net[2].weight.sum().item()))) == 1
