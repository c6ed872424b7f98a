"""Small gradients share a key, and where the network keeps up the step is torch's own."""

import contextlib

import pytest
import torch
from torch import nn

import kvstore
from kvstore.training.exchange import pace
from tests.training.harness import Run, Spy, adamw, agrees_with_ddp, is_pending, logged, mlp, rank_0_first

STEPS = 4


@contextlib.contextmanager
def patience(seconds):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(pace.Pace, "wait_limit_s", lambda *_: seconds)
        yield


class Branches(nn.Module):
    def __init__(self, dtype):
        super().__init__()
        self.always, self.on_rank_1, self.never, self.frozen = (
            nn.Linear(8, 8, dtype=dtype) for _ in range(4)
        )
        self.frozen.requires_grad_(False)

    def forward(self, x):
        y = self.frozen(self.always(x.to(self.always.weight.dtype)))
        return (self.on_rank_1(y) if torch.distributed.get_rank() else y).abs()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.complex64])
@pytest.mark.parametrize("seconds", [0, 10])
def test_a_bucket_tells_a_gradient_that_nobody_had_from_one_that_only_others_had(kv, dtype, seconds):
    def script(run):
        model, optimizer = run.wrap(Branches(dtype), find_unused_parameters=True)
        with patience(seconds):
            weights = dict(run.train(model, optimizer))
        return weights, [parameter.grad for parameter in model.parameters()]

    _, gradients = agrees_with_ddp(kv, script)
    assert [gradient is None for gradient in gradients] == [False] * 4 + [True] * 4


def test_frozen_parameters_take_no_room_in_a_bucket(kv):
    spy = Spy(kv.scope("frozen"))
    run = Run(spy)
    model, optimizer = run.wrap(Branches(torch.float32))
    run.step(model, optimizer)
    model.module.always.requires_grad_(False)
    model.module.frozen.requires_grad_(True)
    run.step(model, optimizer)
    assert [name for name, *_ in spy.gradients()] == [
        "always.weight and 5 more, of 216 values",
        "on_rank_1.weight and 5 more, of 216 values",
    ]


@pytest.mark.parametrize("waiting", [(0, 1), (0,), (1,)], ids=str)
@pytest.mark.parametrize("max_norm", [1000, 0.01])
def test_workers_that_wait_and_workers_that_do_not_clip_and_unscale_alike(kv, waiting, max_norm):
    def script(run):
        net = mlp()
        model, optimizer = run.wrap(net, adamw(net.parameters()))
        scaler, norms = (kvstore.GradScaler if run.ours else torch.amp.GradScaler)("cpu"), []
        for step in range(STEPS):
            optimizer.zero_grad()
            with patience(10 * (run.rank in waiting)):
                run.backward(scaler.scale(run.loss(model) * (torch.inf if (step, run.rank) == (1, 1) else 1)))
            assert is_pending(net[0].weight) == (run.ours and run.rank not in waiting)
            scaler.unscale_(optimizer)
            norms.append(run.clip(model, max_norm))
            scaler.step(optimizer)
            scaler.update()
        return dict(model.state_dict()), norms[2:], scaler.get_scale()

    with logged() as messages:
        agrees_with_ddp(kv, script)
    assert not messages


def test_when_all_keep_up_no_norms_are_exchanged_and_no_step_counts_as_held_up(kv):
    spy = Spy(kv.scope("keeping up"))
    run = Run(spy)
    model, optimizer = run.wrap(mlp())
    kv.stats(reset=True)
    with patience(10):
        for _ in range(STEPS):
            run.loss(model).backward()
            model.clip_grad_norm_(0.01)
            optimizer.step()
            assert all(type(parameter) is nn.Parameter for parameter in model.parameters())
    assert {key for key, *_ in spy.calls if isinstance(key, str)} == {"replica check"}
    assert (kv.stats().clip_waits, kv.stats().clip_steps) == (0, STEPS)


def test_a_worker_that_expects_the_means_at_once_still_goes_on_without_them(kv):
    run = Run(kv)
    model, optimizer = run.wrap(mlp())
    for _ in range(STEPS):
        with patience(0.001), rank_0_first():
            run.loss(model).backward()
            optimizer.step()
            assert run.rank or is_pending(model.module[0].weight)


def test_the_pace_follows_the_last_rounds(monkeypatch):
    class Clock:
        now = 0.0

        def monotonic(self):
            return self.now

    def waits_after(lag_s, parameters=200):
        learner.note_finish()
        clock.now += lag_s
        learner.note_arrival()
        return learner.wait_limit_s(parameters) > 0

    monkeypatch.setattr(pace, "time", clock := Clock())
    learner = pace.Pace()
    assert not learner.wait_limit_s(200)
    assert [waits_after(lag_s) for lag_s in (1, 0.002, 1, 1, 1, 1)] == [False, True, True, True, True, False]
    assert not waits_after(0, parameters=10)
