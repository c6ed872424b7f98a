"""What a user tells a framework, or gets from it, means what it means with DDP."""

import contextlib
import importlib
import itertools
import math
from datetime import timedelta

import pytest
import torch
from torch import nn

import kvstore
from kvstore.integrations.adapting import WrapOptions
from tests.integrations.setting import ALWAYS, FRAMEWORKS, as_under_torchrun
from tests.jobs import FORK, PATIENCE_S, outcomes
from tests.training.harness import Run, adamw, assert_same_on_all_ranks, mlp, sgd
from tests.training.test_as_on_a_gpu import with_other_last_bits


def small():
    return importlib.import_module("tests.integrations.small")


def train(framework, kv, folder, task, steps=2, make_optimizer=sgd, ours=None, **options):
    """The least script. `options` are for the framework's own class."""
    if framework == "transformers":
        optimizer = make_optimizer(task.parameters())
        small().trainer(kv, task, folder, steps, ours=ours, optimizer=optimizer, **options).train()
    elif framework == "lightning":
        trainer = small().lightning_trainer(kv, ours={**(ours or {}), **options})
        trainer.fit(small().Module(task, make_optimizer), small().loader(steps))
    else:
        accelerator = small().accelerator(kv, ours=ours, **options)
        accelerate_loop(accelerator, task, make_optimizer(task.parameters()), steps)


def accelerate_loop(accelerator, model, optimizer, steps=2):
    model, optimizer, loader = accelerator.prepare(model, optimizer, small().loader(steps))
    for batch in loader:
        accelerator.backward(model(**batch)["loss"])
        accelerator.clip_grad_norm_(model.parameters(), ALWAYS)
        optimizer.step()
        optimizer.zero_grad()
    model.state_dict()
    return model, optimizer


def test_lightnings_hook_gets_the_users_fused_optimizer_and_may_unscale_it(kv):
    class Module(small().Module):
        def on_before_optimizer_step(self, optimizer):
            assert isinstance(optimizer, torch.optim.AdamW)
            assert optimizer is self.trainer.optimizers[0]
            self.trainer.precision_plugin.scaler.unscale_(optimizer)
            norms.append(nn.utils.clip_grad_norm_(self.parameters(), ALWAYS))

    found = []
    with as_under_torchrun():
        for store in (None, kv):
            torch.manual_seed(0)
            norms, module = [], Module(small().Task(mlp()), lambda parameters: adamw(parameters, fused=True))
            small().lightning_trainer(store, scaled=True).fit(module, small().loader(3))
            found.append((norms, module.state_dict()))
    assert len(norms) == 3
    torch.testing.assert_close(*found)


def test_trainers_schedule_goes_on_when_a_fused_optimizer_skips_a_step(kv):
    found = []
    with as_under_torchrun() as folder:
        for store in (None, kv):
            torch.manual_seed(0)
            factors = itertools.cycle([1, math.inf])
            task = small().Task(mlp(), lambda loss, factors=factors: loss * next(factors))
            optimizer = adamw(task.parameters(), fused=True)
            small().trainer(store, task, folder, 6, scaled=True, optimizer=optimizer).train()
            assert optimizer.state[task.net[0].bias]["step"] == 3
            assert optimizer.param_groups[0]["lr"] == 0
            found.append(task.state_dict())
    torch.testing.assert_close(*found)


@pytest.mark.parametrize("model_again", ["plain", "prepared"])
@pytest.mark.parametrize("optimizer_again", ["plain", "prepared"])
def test_preparing_again_keeps_the_overlap_and_the_estimate(kv, model_again, optimizer_again):
    with as_under_torchrun(), pytest.MonkeyPatch.context() as patch:
        patch.setattr("kvstore.training.exchange.pace.Pace.wait_limit_s", lambda *_: 0)
        accelerator = small().accelerator(kv, ours={"approximate_clipping": True})
        own = sgd((task := small().Task(mlp())).parameters())
        model, optimizer = accelerate_loop(accelerator, task, own)
        accelerator.free_memory()
        before = kv.stats()
        again = task if model_again == "plain" else model, own if optimizer_again == "plain" else optimizer
        accelerate_loop(accelerator, *again, steps=3)
    after = kv.stats()
    assert (after.clip_steps - before.clip_steps, after.clip_waits - before.clip_waits) == (3, 0)
    assert_same_on_all_ranks(task.parameters())


@pytest.mark.parametrize("framework", FRAMEWORKS)
def test_the_frameworks_timeout_becomes_the_stores_but_its_default_does_not(kv, framework):
    from accelerate import InitProcessGroupKwargs

    timeout, waits = timedelta(seconds=77), kv._session.engine.waits
    options = {
        "transformers": {"ddp_timeout": 77},
        "accelerate": {"kwargs_handlers": [InitProcessGroupKwargs(timeout=timeout)]},
        "lightning": {"timeout": timeout},
    }
    with as_under_torchrun() as folder, pytest.MonkeyPatch.context() as patch:
        patch.setattr(waits, "timeout_s", 66)
        train(framework, kv, folder, small().Task(mlp()), steps=1)
        assert waits.timeout_s == 66
        train(framework, kv, folder, small().Task(mlp()), steps=1, **options[framework])
        assert waits.timeout_s == 77


def test_a_wait_ends_after_the_timeout_that_a_framework_was_given():
    gave_up = FORK.Event()

    def body(kv):
        if kv.rank == 1:
            return gave_up.wait(PATIENCE_S)
        try:
            return WrapOptions(None, False, None, False, None, timedelta(seconds=0.2), "").wrap(mlp())
        finally:
            gave_up.set()

    assert "timed out after 0.2 s" in str(outcomes(body)[0])


def test_trainer_refuses_a_model_that_was_sharded_at_load(kv):
    task = small().Task(mlp())
    task.is_distributed_loading_by_transformers = True
    with as_under_torchrun() as folder, pytest.raises(ValueError, match="without distributed_config"):
        small().trainer(kv, task, folder, 1)


@pytest.mark.parametrize("framework", FRAMEWORKS)
def test_the_advice_on_drift_can_be_followed(kv, framework):
    def differing(parameters):
        return torch.optim.SGD(parameters, 0.01 * (1 + kv.rank))

    with as_under_torchrun() as folder:
        with pytest.raises(
            kvstore.Mismatch, match=r"compare_every=None to .*Trainer, Accelerator or KVStrategy"
        ):
            train(framework, kv, folder, small().Task(mlp()), 3, differing, {"compare_every": 2})
        assert torch.compile(lambda x: x + 1, backend="eager")(torch.ones(())) == 2, (
            "other code still compiles"
        )
        train(framework, kv, folder, task := small().Task(mlp()), 9, differing, {"compare_every": None})
    assert len(set(kv.all_gather_object(task.net[0].bias.sum().item()))) == 2


def test_unlike_workers_clip_a_part_of_the_model_by_one_factor(kv):
    with as_under_torchrun(), with_other_last_bits() if kv.rank else contextlib.nullcontext():
        accelerator, task = small().accelerator(kv), small().Task(mlp())
        model, loader = accelerator.prepare(task, small().loader(1))
        accelerator.backward(model(**next(iter(loader)))["loss"])
        norm = accelerator.clip_grad_norm_(task.net[2].parameters(), 1e-4)
    assert_same_on_all_ranks([norm, *(one.grad for one in task.parameters())])
    assert nn.utils.get_total_norm(one.grad for one in task.net[2].parameters()) == pytest.approx(1e-4, 1e-3)


def test_a_precision_plugin_of_the_users_clips_in_its_own_way(kv):
    from lightning.pytorch.plugins import Precision

    class Own(Precision):
        def clip_grad_by_norm(self, optimizer, clip_val):
            limits.append(clip_val)

    limits = []
    with as_under_torchrun():
        trainer = small().lightning_trainer(kv, plugins=Own(), gradient_clip_val=3)
        trainer.fit(small().Module(small().Task(mlp()), sgd), small().loader(2))
    assert limits == [3, 3]


def replace_a_layer(task):
    task.net[4] = nn.Linear(192, 8)


def test_the_advice_on_a_replaced_parameter_can_be_followed_in_accelerate(kv):
    with as_under_torchrun():
        accelerator, task = small().accelerator(kv), small().Task(mlp())
        model, optimizer = accelerate_loop(accelerator, task, sgd(task.parameters()))
        replace_a_layer(task)
        with pytest.raises(RuntimeError, match=r"prepare accelerator\.unwrap_model\(model\) again"):
            accelerate_loop(accelerator, model, optimizer)
        accelerate_loop(accelerator, accelerator.unwrap_model(model), sgd(task.parameters()))
    assert_same_on_all_ranks(task.parameters())


def test_the_advice_on_a_replaced_parameter_can_be_followed_in_lightning(kv):
    def fit(hook):
        module = small().Module(task := small().Task(mlp()), sgd)
        setattr(module, hook, lambda **_: replace_a_layer(task))
        small().lightning_trainer(kv).fit(module, small().loader(2))
        return task

    with as_under_torchrun():
        with pytest.raises(RuntimeError, match=r"newer than the wrapper\. Change the model in its setup\(\)"):
            fit("on_train_start")
        assert_same_on_all_ranks(fit("setup").parameters())


def test_after_lightning_has_finished_a_worker_may_train_alone(kv):
    with as_under_torchrun():
        trainer = small().lightning_trainer(kv)
        trainer.fit(small().Module(small().Task(net := mlp()), sgd), small().loader(2))
    Run(kv).step(net, trainer.optimizers[0])
    assert len(set(kv.all_gather_object(net[0].bias.sum().item()))) == 2
