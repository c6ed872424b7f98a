"""What must not wait, what is sent when and from where, and what is let go."""

import gc
import weakref

import pytest
import torch
import torch.distributed as dist
from torch import nn

import kvstore
from kvstore.training import lazy
from tests.training.harness import MLP_KEYS, Run, Spy, adamw, logged, mlp, rank_0_first


class Backwards(nn.Module):
    """Declares its layers in the opposite order of their use. Each travels alone."""

    def __init__(self):
        super().__init__()
        self.third, self.second, self.first = (nn.Linear(192, 192, bias=False) for _ in range(3))

    def forward(self, x):
        return self.third(self.second(self.first(x.repeat(1, 24))))[:, :8]


@pytest.mark.parametrize("set_to_none", [True, False])
@pytest.mark.parametrize("cleared_by", ["optimizer", "inner optimizer", "model", "module", "hand"])
def test_backward_step_and_zero_grad_do_not_wait_for_the_others(kv, cleared_by, set_to_none):
    run = Run(kv)
    net = nn.Sequential(mlp(), nn.BatchNorm1d(8))
    inner = adamw(net.parameters())
    model, optimizer = run.wrap(net, inner)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1)
    owners = {"optimizer": optimizer, "inner optimizer": inner, "model": model, "module": net}
    for _ in range(4):
        with rank_0_first():
            run.loss(model).backward()
            optimizer.step()
            scheduler.step()
            if cleared_by in owners:
                owners[cleared_by].zero_grad(set_to_none)
            for parameter in net.parameters():
                if cleared_by == "hand":
                    parameter.grad = None
                assert parameter.requires_grad
                assert parameter.numel() == parameter.shape.numel()
    cleared = [parameter.grad for parameter in net.parameters()]
    if set_to_none or cleared_by == "hand":
        assert cleared == [None] * len(cleared)
    else:
        assert not any(gradient.any() for gradient in cleared)


def test_the_first_layer_runs_while_the_last_gradient_is_held_back(kv):
    held = []

    class Holding(Spy):
        def scope(self, name, **options):
            return Holding(self._kv.scope(f"holding {name}", **options))

        def pushpull(self, key, value, *args, **options):
            if kv.rank == 1 and key == ["parameter third.weight"] and not held:
                # Sent for real below. Meanwhile a round of another key stands in for it.
                held.append(lambda: self._kv.pushpull(key, value, *args, **options))
                return self._kv.pushpull(["stand-in"], value, [torch.empty_like(value[0])], async_op=True)
            if kv.rank == 0 and key == ["parameter third.weight"]:
                self._kv.pushpull("stand-in", torch.zeros_like(value[0]), async_op=True)
            return super().pushpull(key, value, *args, **options)

    run = Run(Holding(kv))
    model, optimizer = run.wrap(Backwards())
    before = model.module.first.weight.clone()
    run.step(model, optimizer)
    with rank_0_first():
        if run.rank == 0:
            model.module.second(model.module.first(torch.ones(192)))
            assert not torch.equal(model.module.first.weight, before)
            assert lazy.watcher_of(model.module.third.weight) is not None
        else:
            held[0]()
    model.synchronize()
    assert all(type(parameter) is nn.Parameter for parameter in model.parameters())


def test_priorities_follow_the_order_of_use(kv):
    spy = Spy(kv.scope("priorities"))
    run = Run(spy)
    model, optimizer = run.wrap(Backwards())
    for _ in range(2):
        spy.calls.clear()
        run.step(model, optimizer)
        priority = {name: priority for name, priority, _ in spy.gradients()}
        assert 0 > priority["first.weight"] > priority["second.weight"] > priority["third.weight"]


def test_without_priorities_all_are_equal(kv):
    spy = Spy(kv.scope("no priorities"))
    run = Run(spy, prioritize=False)
    run.train(*run.wrap(Backwards()))
    assert {priority for _, priority, _ in spy.gradients()} == {0}


@pytest.mark.parametrize("kind", ["linear", "channels last"])
def test_a_gradient_leaves_during_backward_from_its_own_memory(kv, kind):
    spy = Spy(kv.scope(f"own memory {kind}"))
    run = Run(spy)
    if kind == "linear":
        net, x = nn.Sequential(nn.Linear(8, 192), nn.Linear(192, 192)), torch.ones(2, 8)
    else:
        net = nn.Sequential(nn.Conv2d(2, 64, 3), nn.Conv2d(64, 64, 3)).to(memory_format=torch.channels_last)
        x = torch.ones(2, 2, 5, 5)
    model, optimizer = run.wrap(net)
    model(x).sum().backward()
    optimizer.zero_grad()
    spy.calls.clear()
    produced, sent_before_the_first_layer = [], []
    net[1].weight.register_hook(lambda gradient: produced.append(gradient.data_ptr()))
    net[0].weight.register_hook(lambda _: sent_before_the_first_layer.extend(spy.gradients()))
    model(x).sum().backward()
    assert [(name, address) for name, _, address in sent_before_the_first_layer] == [("1.weight", *produced)]
    assert net[1].weight.grad.data_ptr() == produced[0]
    assert (
        len([keys for keys, *_ in spy.calls if isinstance(keys, list)]) == 2
    )  # The small ones share a call.


@pytest.mark.parametrize("switch", ["no_sync", "flag"])
def test_nothing_is_sent_while_accumulating(kv, switch):
    spy = Spy(kv.scope(f"accumulating {switch}"))
    run = Run(spy)
    model, optimizer = run.wrap(nn.Sequential(mlp(), nn.BatchNorm1d(8)))
    run.step(model, optimizer)
    spy.calls.clear()
    for _ in range(2):
        if switch == "flag":
            model.require_backward_grad_sync = False
            run.loss(model).backward()
        else:
            with model.no_sync():
                run.loss(model).backward()
    # As under DDP, the first forward pass after a step takes rank 0's buffers.
    assert [key for key, *_ in spy.calls] == ["buffers at a forward pass"] * kv.rank


def test_the_mean_loss_does_not_wait_behind_gradients(kv):
    run = Run(kv)
    model, optimizer = run.wrap(mlp())
    loss = run.loss(model)
    mean = torch.tensor(float(run.rank))
    if run.rank == 1:  # Its gradients do not exist yet.
        kv.all_reduce(mean, op="mean")
    loss.backward()
    optimizer.step()
    if run.rank == 0:
        kv.all_reduce(mean, op="mean")
    assert mean == 0.5


def test_gradients_are_freed_without_the_garbage_collector(kv):
    run = Run(kv, hold_back=False)
    model, optimizer = run.wrap(mlp())
    memories = []
    model.module[2].weight.register_hook(
        lambda gradient: memories.append(weakref.ref(gradient.untyped_storage()))
    )
    gc.disable()
    try:
        run.train(model, optimizer, steps=20)
        assert [memory() for memory in memories[:-3]] == [None] * 17
    finally:
        gc.enable()


def test_plain_training_logs_nothing(kv):
    run = Run(kv)
    with logged() as messages:
        run.train(*run.wrap(mlp()))
    assert not messages


def test_a_dropped_wrapper_leaves_a_plain_module(kv):
    run = Run(kv)
    net = mlp()
    run.step(*run.wrap(net))
    net.zero_grad()
    with rank_0_first():
        run.loss(net).backward()
        gradient = net[0].bias.grad.clone()
    dist.all_reduce(total := gradient.clone())
    assert not torch.allclose(total / 2, gradient)


def test_a_module_that_is_wrapped_again_is_sent_once(kv):
    spy = Spy(kv.scope("wrapped again"))
    net = mlp()
    first = kvstore.DistributedDataParallel(net, spy)
    second = kvstore.DistributedDataParallel(first.module, spy)
    Run(spy).loss(second).backward()
    assert sorted(name for name, *_ in spy.gradients()) == MLP_KEYS
