"""`model.clip_grad_norm_` and `kvstore.GradScaler`: DDP's numbers, and when they wait."""

import contextlib
import math

import pytest
import torch
import torch.distributed as dist
from torch import nn

import kvstore
from kvstore.training.exchange.norms import early_norm as norm_check
from tests.jobs import outcomes, run_job
from tests.training.harness import (
    LanguageModel,
    Run,
    Spy,
    adamw,
    agrees_with_ddp,
    assert_same_on_all_ranks,
    is_pending,
    logged,
    mlp,
    rank_0_first,
    sgd,
)

STEPS = 4
NEVER, ALWAYS = 1000.0, 0.01
both_modes = pytest.mark.parametrize("on_servers", [False, True])


def train(run, net, max_norm, between=lambda model: None, **options):
    """Return the weights and the norms. No norm is read before the end."""
    model, optimizer = run.wrap(net)
    norms = []
    for _ in range(STEPS):
        optimizer.zero_grad()
        run.backward(run.loss(model))
        between(model)
        norms.append(run.clip(model, max_norm, **options))
        optimizer.step()
    return dict(model.state_dict()), torch.stack(norms)


@contextlib.contextmanager
def waits_in(kv, steps, of=STEPS):
    kv.stats(reset=True)
    yield
    assert (kv.stats().clip_waits, kv.stats().clip_steps) == (steps, of)


@both_modes
@pytest.mark.parametrize(("max_norm", "waits"), [(NEVER, 0), (ALWAYS, STEPS)])
def test_the_numbers_are_ddps_and_only_a_step_that_clips_waits(kv, max_norm, waits, on_servers):
    with waits_in(kv, waits), logged() as messages:
        agrees_with_ddp(kv, lambda run: train(run, mlp(), max_norm), on_servers=on_servers)
    assert f"Clipping had to wait for all gradients in {waits} of {STEPS} steps." in str(kv.stats())
    assert not messages


@pytest.mark.parametrize("max_norm", [NEVER, ALWAYS, math.inf])
@pytest.mark.parametrize("tied", [False, True])
def test_with_an_embedding_that_travels_as_rows(kv, max_norm, tied):
    agrees_with_ddp(kv, lambda run: train(run, LanguageModel(tied), max_norm), atol=1e-5)


@both_modes
@pytest.mark.parametrize("norm_type", [0.5, 1.0, math.inf])
@pytest.mark.parametrize("max_norm", [1e12, ALWAYS])
def test_other_norms(kv, norm_type, max_norm, on_servers):
    agrees_with_ddp(kv, lambda run: train(run, mlp(), max_norm, norm_type=norm_type), on_servers=on_servers)


def test_the_sketch_rules_clipping_out_where_the_bound_cannot(kv):
    """The workers' gradients nearly cancel, so each one's norm is far over the limit."""
    model, optimizer = Run(kv).wrap(nn.Linear(400, 400, bias=False))
    torch.manual_seed(0)
    with waits_in(kv, 0):
        for _ in range(STEPS):
            optimizer.zero_grad()
            (model.module.weight * torch.randn(400, 400) * (1.02 - 2 * kv.rank)).sum().backward()
            norm = model.clip_grad_norm_(10)
            optimizer.step()
            assert norm.item() == pytest.approx(0.02 * 400, rel=0.01)


@pytest.mark.parametrize(("max_norm", "approximate"), [(NEVER, False), (ALWAYS, False), (ALWAYS, True)])
def test_the_call_and_the_step_do_not_wait_for_the_others(kv, max_norm, approximate):
    run = Run(kv)
    model, optimizer = run.wrap(mlp())
    for _ in range(STEPS):
        with rank_0_first():
            run.loss(model).backward()
            norm = model.clip_grad_norm_(max_norm, approximate=approximate)
            optimizer.step()
            optimizer.zero_grad()
            assert (norm.shape, norm.dtype) == ((), torch.float32)
    assert norm > 0


@pytest.mark.parametrize(
    ("max_norm", "approximate", "codec"),
    [(NEVER, False, "none"), (ALWAYS, True, "none"), (ALWAYS, True, "1bit")],
)
@pytest.mark.parametrize("scaled", [False, True])
def test_the_first_layer_is_updated_while_another_gradient_is_late(kv, max_norm, approximate, codec, scaled):
    late = []

    class LateHandle:
        def __init__(self, handle):
            self._handle = handle

        def __getattr__(self, name):
            return getattr(self._handle, name)

        def is_completed(self):
            return not late and self._handle.is_completed()

        def wait(self):
            assert not late, "it waited for the late gradient"
            return self._handle.wait()

    class Late(Spy):
        def scope(self, name, **options):
            return Late(self._kv.scope(name, **options))

        def pushpull(self, key, *args, **options):
            handle = self._kv.pushpull(key, *args, **options)
            return LateHandle(handle) if key == ["parameter 2.weight"] else handle

    run = Run(Late(kv.scope(f"late {approximate} {codec} {scaled}")))
    run.kv.set_gradient_compression({"type": codec})
    scaler = kvstore.GradScaler("cpu", enabled=scaled)
    model, optimizer = run.wrap(mlp())
    for _ in range(STEPS):
        before = model.module[0].weight.clone()
        loss = run.loss(model)
        late.append(True)
        scaler.scale(loss).backward()
        del loss
        scaler.unscale_(optimizer)
        model.clip_grad_norm_(max_norm, approximate=approximate)
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        assert not torch.equal(model.module[0].weight, before)
        assert is_pending(model.module[2].weight)
        late.clear()


@both_modes
@pytest.mark.parametrize("make", [mlp, LanguageModel])
def test_approximate_clipping_never_waits_and_is_within_one_percent(kv, make, on_servers):
    def script(run):
        net = make()
        start = nn.utils.parameters_to_vector(net.parameters()).detach()
        _, norms = train(run, net, ALWAYS, **{"approximate": True} if run.ours else {})
        assert_same_on_all_ranks([norms, *net.parameters()])
        dist.broadcast(start, 0)
        return norms, (nn.utils.parameters_to_vector(net.parameters()) - start).norm()

    with waits_in(kv, 0):
        torch.testing.assert_close(script(Run(kv, on_servers=on_servers)), script(Run()), rtol=0.01, atol=0)


def read_on_rank_0(model):
    if dist.get_rank() == 0:
        next(model.parameters()).grad.sum()


def enlarge(model):
    next(model.parameters()).grad.mul_(1e6)


def replace(model):
    first = next(model.parameters())
    first.grad = torch.full(first.shape, 1e3)


def accumulate(model):
    with model.no_sync():
        (model(torch.ones(8)).sum() * 1e4).backward()


def clip_first(model):
    Run.clip(model, ALWAYS)


@pytest.mark.parametrize("between", [read_on_rank_0, enlarge, replace, accumulate, clip_first])
@pytest.mark.parametrize("approximate", [False, True])
def test_gradients_that_the_script_has_touched_are_clipped_by_their_true_norm(kv, between, approximate):
    def script(run):
        return train(run, mlp(), 10, between, **{"approximate": approximate} if run.ours else {})

    agrees_with_ddp(kv, script, atol=1e-4)


def test_a_stale_gradient_of_a_frozen_layer_counts_as_it_does_for_torch(kv):
    def script(run):
        net = mlp()
        net[0].bias.requires_grad_(False)
        return train(run, net, 10, lambda _: setattr(net[0].bias, "grad", torch.full((192,), 5.0)))

    agrees_with_ddp(kv, script)


def test_gradients_read_after_the_call_are_clipped(kv):
    def script(run):
        model, _ = run.wrap(mlp())
        run.backward(run.loss(model))
        run.clip(model, ALWAYS)
        return [parameter.grad for parameter in model.parameters()]

    agrees_with_ddp(kv, script)


READS = [float, torch.Tensor.item, lambda norm: f"{norm:.4f}", lambda norm: torch.tensor([norm]).item()]
READS += [lambda norm: torch.as_tensor(norm, dtype=torch.float64), lambda norm: norm.numpy().item(), repr]


def test_every_read_of_the_norm_waits_for_it(kv):
    def script(run):
        model, optimizer = run.wrap(mlp())
        seen = []
        for read in READS:
            optimizer.zero_grad()
            run.backward(run.loss(model))
            norm = run.clip(model, NEVER)
            optimizer.step()
            seen.append(float(str(read(norm)).strip("tensor()").split(",")[0]))
            assert type(norm) is torch.Tensor
        return seen

    agrees_with_ddp(kv, script, atol=2e-4)


def test_one_worker_may_log_the_norm_alone(kv):
    def script(run):
        def log(model):
            if run.rank == 0:
                seen.append(run.clip(model, math.inf))

        seen = []
        return train(run, mlp(), ALWAYS, log), seen

    agrees_with_ddp(kv, script)


@both_modes
def test_with_accumulation_unused_parameters_and_a_sparse_embedding(kv, on_servers):
    class Net(nn.Module):
        def __init__(self, sparse):
            super().__init__()
            self.table, self.unused, self.some = nn.Embedding(50, 8, sparse=sparse), mlp(), mlp()

        def forward(self, x):
            x = x + self.table(torch.randint(50, (4,)))
            return self.some(x) if dist.get_rank() else x

    def script(run):
        net = Net(run.ours)
        model, optimizer = run.wrap(net, torch.optim.SGD(net.parameters(), 0.1), find_unused_parameters=True)
        for max_norm in (ALWAYS, NEVER, ALWAYS):
            optimizer.zero_grad()
            with model.no_sync():
                run.loss(model).backward()
            run.backward(run.loss(model))
            norm = run.clip(model, max_norm)
            optimizer.step()
        return model.state_dict(), norm

    agrees_with_ddp(kv, script, on_servers=on_servers)


@pytest.mark.parametrize("max_norm", [ALWAYS, NEVER])
def test_with_one_optimizer_on_the_servers_and_one_on_the_workers(kv, max_norm):
    def script(run):
        net = mlp()
        model, first = run.wrap(net, sgd(net[:2].parameters()))
        second = adamw(net[2:].parameters())
        second = kvstore.DistributedOptimizer(second, model, update_on_kvstore=True) if run.ours else second
        for _ in range(STEPS):
            model.zero_grad()
            run.backward(run.loss(model))
            norm = run.clip(model, max_norm)
            first.step()
            second.step()
        return model.state_dict(), norm

    agrees_with_ddp(kv, script)


def test_inside_join_it_waits_and_afterwards_it_does_not(kv):
    def script(run):
        net = mlp()
        model, optimizer = run.wrap(net, torch.optim.SGD(net.parameters(), 0.1))

        def steps(count, max_norm):
            for _ in range(count):
                optimizer.zero_grad()
                run.backward(run.loss(model))
                run.clip(model, max_norm)
                optimizer.step()

        with model.join():
            steps(2 * run.rank, ALWAYS)
        steps(2, NEVER)
        model.state_dict()
        with waits_in(kv, 0, 2) if run.ours else contextlib.nullcontext():
            steps(2, NEVER)
            return model.state_dict()

    agrees_with_ddp(kv, script)


@both_modes
@pytest.mark.parametrize(("approximate", "waits"), [(False, STEPS), (True, 0)])
def test_under_compression_only_exact_clipping_waits(kv, on_servers, approximate, waits):
    scope = kv.scope(f"compressed clipping {on_servers} {approximate}")
    scope.set_gradient_compression({"type": "qbit", "bits": 8})
    with waits_in(kv, waits):
        found = train(Run(scope, on_servers=on_servers), mlp(), ALWAYS, approximate=approximate)
    assert_same_on_all_ranks([*found[0].values(), found[1]])
    torch.testing.assert_close(found, train(Run(), mlp(), ALWAYS), rtol=1e-2, atol=1e-4)


@pytest.mark.parametrize("setting", [{"type": "1bit"}, {"type": "fp16"}], ids=str)
def test_under_compression_kvstores_scaler_skips_the_steps_that_torchs_does(kv, setting):
    def script(kind):
        run = Run(kv.scope(f"compressed scaling {setting} {kind.__module__}"), hold_back=False)
        run.kv.set_gradient_compression(setting)
        (model, optimizer), scaler = run.wrap(mlp()), kind("cpu", init_scale=256.0)
        # Only float16 overflows at the second.
        for factor in (1, 1e6, math.inf, 1, 1):
            optimizer.zero_grad()
            scaler.scale(run.loss(model) * (factor if kv.rank else 1)).backward()
            scaler.step(optimizer)
            scaler.update()
        return dict(model.state_dict()), scaler.get_scale()

    torch.testing.assert_close(script(kvstore.GradScaler), script(torch.amp.GradScaler))


def test_on_an_asynchronous_store_each_worker_clips_its_own_gradient():
    def body(kv):
        net = nn.Linear(1, 1, bias=False)
        nn.init.zeros_(net.weight)
        model = kvstore.DistributedDataParallel(net, kv)
        optimizer = kvstore.DistributedOptimizer(torch.optim.SGD(model.parameters(), 1), model, True)
        with model.join():
            for _ in range(2 + kv.rank):
                model(torch.full((1,), -10.0 - kv.rank)).backward()
                norm = model.clip_grad_norm_(1)
                optimizer.step()
        return norm.item(), round(net.weight.item(), 4)

    assert run_job(body, type="dist_async") == [(10, 5), (11, 5)]


def alone(on_servers=False):
    model = kvstore.DistributedDataParallel(mlp(), kvstore.create("local"))
    return model, kvstore.DistributedOptimizer(sgd(model.parameters()), model, on_servers)


def test_an_estimate_that_missed_raises(monkeypatch):
    monkeypatch.setattr(norm_check.NormCheck, "_estimate", lambda *_: 0.0)
    model, optimizer = alone()
    model(torch.ones(8)).sum().backward()
    model.clip_grad_norm_(ALWAYS)
    with pytest.raises(RuntimeError, match="should have been clipped was not"):
        optimizer.step(), model.synchronize()


def test_what_is_refused():
    model, optimizer = alone(on_servers=True)
    with pytest.raises(ValueError, match="only the 2-norm"):
        model.clip_grad_norm_(1, math.inf, approximate=True)
    for wrong in (-1, math.nan):
        with pytest.raises(ValueError, match="max_norm must be 0 or more"):
            model.clip_grad_norm_(wrong)
    model(torch.ones(8)).sum().backward()
    optimizer.step()
    model(torch.ones(8)).sum().backward()
    with pytest.raises(RuntimeError, match="if they are used from the first step on"):
        model.clip_grad_norm_(1)
    optimizer.step()
    with pytest.raises(RuntimeError, match=r"inside join\(\)"), model.join():
        model(torch.ones(8)).sum().backward(), model.clip_grad_norm_(1)


def test_clipping_on_one_worker_only_ends_the_job_with_the_reason():
    def body(kv):
        model = kvstore.DistributedDataParallel(nn.Linear(2, 1), kv)
        optimizer = kvstore.DistributedOptimizer(sgd(model.parameters()), model)
        for _ in range(2):
            model(torch.ones(2)).backward()
            if kv.rank == 0:
                model.clip_grad_norm_(1)
            optimizer.step()
        model.synchronize()

    assert "All workers must clip" in str(outcomes(body)[0])


def scaled_training(run, net, max_norm, overflows=(), scale=2.0**16, fused=False):
    model, optimizer = run.wrap(net, adamw(net.parameters(), fused=fused))
    scaler = (kvstore.GradScaler if run.ours else torch.amp.GradScaler)("cpu", scale, growth_interval=2)
    scales = []
    for step in range(6):
        optimizer.zero_grad()
        run.backward(scaler.scale(run.loss(model) * (math.inf if (step, run.rank) in overflows else 1)))
        if max_norm is not None:
            scaler.unscale_(optimizer)
            run.clip(model, max_norm)
        scaler.step(optimizer)
        scaler.update()
        scales.append(scaler.get_scale())
    return model.state_dict(), scales, scaler.state_dict()


@both_modes
@pytest.mark.parametrize("max_norm", [None, NEVER, ALWAYS])
@pytest.mark.parametrize("overflows", [(), ((0, 1), (3, 0))])
def test_loss_scaling_gives_ddps_numbers(kv, max_norm, overflows, on_servers):
    def script(run):
        return scaled_training(run, mlp(), max_norm, overflows, fused=max_norm is None)

    with logged() as messages:
        agrees_with_ddp(kv, script, on_servers=on_servers)
    assert not messages


@both_modes
def test_a_scale_so_large_that_only_the_norm_overflows_skips_no_step(kv, on_servers):
    _, scales, _ = agrees_with_ddp(
        kv, lambda run: scaled_training(run, mlp(), ALWAYS, scale=2.0**100), on_servers=on_servers
    )
    assert scales[-1] == 2.0**103


def test_loss_scaling_with_a_tied_embedding_or_a_plain_optimizer(kv):
    for options in ({}, {"lazy": False}):
        agrees_with_ddp(
            kv, lambda run: scaled_training(run, LanguageModel(), 1, [(2, 1)]), atol=1e-5, **options
        )
