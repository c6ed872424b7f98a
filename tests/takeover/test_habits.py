"""What scripts for torch's DDP do with their wrapper, and what becomes of that after `kvstore.patch()`."""

import contextlib
import copy
import importlib
import io

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import fp16_compress_hook
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.nn.utils import clip_grad_norm_ as imported_early

import kvstore
from tests.integrations.setting import FRAMEWORKS, NEVER, SAVED_STEP, STEPS, Setting, as_under_torchrun
from tests.integrations.test_frameworks import assert_same
from tests.takeover.harness import patched, runs_as_before, unpatched
from tests.training.harness import adamw, is_pending, logged, mlp, rank_0_first, sgd, with_statistics


@pytest.mark.parametrize("optimizer_first", [True, False])
def test_the_step_is_lazy_from_the_start(kv, optimizer_first):
    def script(run):
        net = mlp()
        model, optimizer = run.wrap(net, adamw(net.parameters()) if optimizer_first else None)
        for _ in range(3):
            loss = run.loss(model)
            with rank_0_first() if run.ours else contextlib.nullcontext():
                loss.backward()
                optimizer.step()
                optimizer.zero_grad()
                assert not run.ours or run.rank or all(map(is_pending, net.parameters()))
        return model.state_dict()

    runs_as_before(kv, script)


@pytest.mark.parametrize("error_if_nonfinite", [False, True])
def test_torchs_scaler_and_clipping_keep_the_overlap(kv, error_if_nonfinite):
    def script(run):
        scaler, (model, optimizer), norms = torch.amp.GradScaler("cpu", 8), run.wrap(mlp()), []
        for step in range(4):
            overflows = step == 1 and run.rank == 1 and not error_if_nonfinite
            run.backward(scaler.scale(run.loss(model) * (torch.inf if overflows else 1)))
            scaler.unscale_(optimizer)
            norms.append(imported_early(model.parameters(), NEVER, error_if_nonfinite=error_if_nonfinite))
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
        return model.state_dict(), norms[2:], scaler.get_scale()

    kv.stats(reset=True)
    with logged() as messages, as_under_torchrun():
        runs_as_before(kv, script)
    assert not messages
    assert (kv.stats().clip_steps, kv.stats().clip_waits) == (4, 0 if error_if_nonfinite else 1)


def test_clipping_raises_for_a_norm_that_is_not_finite_if_asked_to(kv):
    def script(run):
        model, _ = run.wrap(mlp())
        (run.loss(model) * (torch.inf if run.rank else 1)).backward()
        with pytest.raises(RuntimeError, match="non-finite"):
            imported_early(model.parameters(), 1, error_if_nonfinite=True)

    runs_as_before(kv, script)


def test_two_models_with_an_optimizer_each_and_one_for_both(kv):
    def script(run):
        (first, own), (second, other) = run.wrap(mlp()), run.wrap(with_statistics())
        everything = [*first.parameters(), *second.parameters()]
        for optimizers in ([own, other], [sgd(everything)], [other, own]):
            for _ in range(2):
                run.backward(run.loss(lambda x: second(first(x))))
                imported_early(everything if len(optimizers) == 1 else second.parameters(), 0.1)
                for optimizer in optimizers:
                    optimizer.step()
                    optimizer.zero_grad()
        return first.state_dict(), second.state_dict()

    runs_as_before(kv, script)


def test_a_worker_may_train_the_bare_model_alone(kv):
    def script(run):
        model, optimizer = run.wrap(net := mlp())
        run.train(model, optimizer)
        saliency = None
        if run.rank == 0:
            run.loss(net).backward()
            saliency = net[0].weight.grad.clone()
        run.train(model, optimizer)
        del model, optimizer
        return saliency, run.train(net, sgd(net.parameters()), steps=1 + run.rank)

    runs_as_before(kv, script)


def test_replicas_that_drift_are_only_warned_of(kv):
    def script(run):
        net = mlp()
        return run.train(*run.wrap(net, torch.optim.SGD(net.parameters(), 0.1 * run.rank)), steps=10)

    with logged() as messages:
        runs_as_before(kv, script)
    assert ["drifted apart" in message for message in messages] == [True]


def test_uneven_inputs_with_a_worker_that_has_none(kv):
    def script(run):
        net = mlp()
        model, optimizer = run.wrap(net, torch.optim.SGD(net.parameters(), 0.1))
        with model.join():
            run.train(model, optimizer, steps=2 * run.rank)
        run.backward(run.loss(model))
        run.clip(model, 0.1)
        return model.state_dict()

    runs_as_before(kv, script)


def test_a_sharded_optimizer(kv):
    def script(run):
        net = mlp()
        return run.train(*run.wrap(net, ZeroRedundancyOptimizer(net.parameters(), torch.optim.Adam, eps=0.1)))

    runs_as_before(kv, script)


class Forwarding(DDP):
    def __init__(self, module, factor=2):
        super().__init__(module, None, None, 0)
        self.factor, self.device = factor, torch.device("cpu")

    def forward(self, x):
        return super().forward(x) * self.factor

    def __getattr__(self, name):
        try:
            return super().__getattr__(name)
        except AttributeError:
            return getattr(self.module, name)


@pytest.mark.parametrize("kind", [DDP, Forwarding])
def test_the_wrapper_passes_for_its_class_and_can_be_copied(kv, kind):
    def script(run):
        model, optimizer = run.wrap(net := mlp(), kind=kind)
        assert isinstance(model, kind)
        assert type(model) in (nn.DataParallel, kind)
        assert type(model).__name__ == kind.__name__
        assert not isinstance(net, kind)
        assert kind is DDP or model.append == net.append
        run.train(model, optimizer)
        torch.save(model, file := io.BytesIO())
        copies = copy.deepcopy(model), torch.load(io.BytesIO(file.getvalue()), weights_only=False)
        assert all(isinstance(one, kind) for one in copies)
        return [run.train(one, sgd(one.parameters())) for one in (*copies, type(model)(mlp()))]

    runs_as_before(kv, script)


@pytest.mark.parametrize("kind", [DDP, Forwarding])
def test_the_wrapper_may_be_compiled(kv, kind):
    def script(run):
        torch.compiler.reset()
        model, optimizer = run.wrap(net := mlp(), kind=kind)
        run.train(torch.compile(model, backend="aot_eager") if run.ours else model, optimizer, steps=7)
        return net.state_dict()

    with logged() as messages:
        runs_as_before(kv, script)
    assert not messages


class WithReducer(DDP):
    def forward(self, x):
        self.reducer._rebuild_buckets()
        return super().forward(x)


class WithPrivateMethod(DDP):
    def _run_ddp_forward(self, x):
        return 2 * self.module(x)


class WithoutSuper(DDP):
    def forward(self, x):
        return DDP.forward(self, x)


def with_hook(net):
    model = DDP(net, bucket_cap_mb=1)
    model.register_forward_hook(lambda _, __, output: 2 * output)
    model.register_comm_hook(None, fp16_compress_hook)
    return model


def with_builtin_hook(net):
    model = DDP(net)
    model._register_builtin_comm_hook(dist.BuiltinCommHookType.FP16_COMPRESS)
    return model


def stepping_in_backward(net):
    torch.distributed.optim._apply_optimizer_in_backward(torch.optim.SGD, net.parameters(), {"lr": 0.1})
    model = DDP(net)
    model.require_backward_grad_sync = False  # torch's own hook for that needs a GPU.
    return model


LEFT_TO_TORCH = {
    "relies on reducer": WithReducer,
    "relies on _run_ddp_forward": WithPrivateMethod,
    "relies on DistributedDataParallel.forward": WithoutSuper,
    "register_comm_hook needs": with_hook,
    "_register_builtin_comm_hook needs": with_builtin_hook,
    "steps during the backward pass": stepping_in_backward,
    "device_mesh": lambda net: DDP(net, device_mesh=dist.init_device_mesh("cpu", (2,))),
}


@pytest.mark.parametrize("reason", LEFT_TO_TORCH)
def test_what_cannot_be_taken_over_runs_as_before_and_rank_0_says_why(kv, reason):
    def script(run):
        model = LEFT_TO_TORCH[reason](net := mlp())
        assert not isinstance(model, kvstore.DistributedDataParallel)
        return run.train(model, sgd(net.parameters()))

    said = runs_as_before(kv, script)
    assert ("Sequential stays with torch's" in said and reason in said) == (kv.rank == 0)


def test_a_mistake_gets_torchs_own_error(kv):
    with patched():
        with pytest.raises(TypeError, match="unexpected keyword argument 'kv'"):
            DDP(mlp(), kv=kv)
        with pytest.raises(RuntimeError, match="not needed when a module"):
            DDP(mlp().requires_grad_(False))
        with pytest.raises(ValueError, match="only work with single-device"):
            DDP(mlp(), device_ids=[0])


def test_compression_applies(kv):
    with patched(compression={"type": "bf16"}):
        model = DDP(mlp())
        assert model.kv.gradient_compression == {"type": "bf16"}
        model.kv.set_gradient_compression(None)


@pytest.mark.parametrize("framework", FRAMEWORKS)
def test_a_frameworks_own_class_keeps_the_overlap(kv, framework):
    train = importlib.import_module(f"tests.integrations.with_{framework}").train
    with as_under_torchrun() as folder, logged() as warnings:
        with unpatched():
            expected = train(Setting(accumulate=1), None, folder / "ddp")
        with patched(approximate_clipping=True):
            found = train(Setting(accumulate=1), None, folder / "ours")
    assert_same(found, expected)
    assert found.early_starts == [step % SAVED_STEP != 0 for step in range(STEPS)]
    assert not warnings
