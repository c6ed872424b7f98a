"""Each framework's script ends as it does with DDP, when one line names our class instead."""

import functools
import importlib
import re
import subprocess
import sys

import pytest
import torch

from tests.integrations.setting import FRAMEWORKS, NEVER, SAVED_STEP, STEPS, Setting, as_under_torchrun
from tests.training.harness import logged

QUICK = [("transformers", "gpt2", False), ("accelerate", "llama", True), ("lightning", "gpt2", True)]
MODELS = [
    pytest.param(*case, marks=() if case in QUICK else pytest.mark.slow)
    for case in ((one, family, lora) for one in FRAMEWORKS for family in ("gpt2", "llama") for lora in (0, 1))
]


def script_of(framework):
    return importlib.import_module(f"tests.integrations.with_{framework}").train


def assert_same(found, expected, atol=1e-5):
    torch.testing.assert_close(found.weights, expected.weights, rtol=0, atol=atol)
    # A resumed run may lack the first lines.
    assert found.logs
    assert found.logs == pytest.approx(expected.logs[-len(found.logs) :], rel=100 * atol)


def agrees_with_ddp(kv, train, setting, atol=1e-5):
    with as_under_torchrun() as folder, logged() as warnings:
        expected = train(setting, None, folder / "ddp")
        found = train(setting, kv, folder / "ours")
    assert_same(found, expected, atol)
    assert warnings == []
    return found


@pytest.mark.parametrize(("framework", "family", "lora"), MODELS)
def test_it_ends_with_ddps_weights_also_after_a_resume(kv, framework, family, lora):
    train, setting = script_of(framework), Setting(family, lora)
    with as_under_torchrun() as folder:
        expected = train(setting, None, folder / "ddp")
        initial = setting.model().state_dict()
        assert max((expected.weights[name] - initial[name]).abs().max() for name in initial) > 1e-3
        ours = train(setting, kv, folder / "ours")
        assert_same(ours, expected)
        assert_same(train(setting, kv, folder / "resumed", ours.checkpoint), expected)
        assert_same(train(setting, None, folder / "resumed with ddp", ours.checkpoint), expected)
        assert_same(train(setting, kv, folder / "resumed from ddp", expected.checkpoint), expected)
        files = [path for path in (folder / "ours").rglob("*") if path.is_file()]
        assert files
        assert not [path for path in files if b"kvstore" in path.read_bytes()]


@pytest.mark.parametrize("framework", FRAMEWORKS)
@pytest.mark.parametrize("options", [{"max_norm": NEVER}, {"approximate": True}], ids=str)
def test_nothing_waits_between_two_steps(kv, framework, options):
    before = kv.stats()
    # The model is small enough for the estimate to be exact.
    found = agrees_with_ddp(kv, script_of(framework), Setting(accumulate=1, **options))
    # An evaluation and a checkpoint come before the step in the middle.
    assert found.early_starts == [step % SAVED_STEP != 0 for step in range(STEPS)]
    after = kv.stats()
    assert (after.clip_steps - before.clip_steps, after.clip_waits - before.clip_waits) == (STEPS, 0)


@pytest.mark.parametrize("framework", FRAMEWORKS)
def test_bfloat16(kv, framework):
    agrees_with_ddp(kv, script_of(framework), Setting(precision="bf16"), atol=5e-4)


def test_a_frameworks_own_scaler_keeps_the_overlap(kv):
    setting = Setting(precision="fp16", max_norm=NEVER, accumulate=1)
    assert agrees_with_ddp(kv, script_of("lightning"), setting, atol=5e-4).early_starts[-1]


def test_manual_optimization_in_lightning(kv):
    agrees_with_ddp(kv, functools.partial(script_of("lightning"), manual=True), Setting())


@pytest.mark.parametrize("framework", FRAMEWORKS)
def test_compiled_blocks_keep_the_overlap(kv, framework):
    setting = Setting(compiled=True, accumulate=1, max_norm=NEVER)
    assert agrees_with_ddp(kv, script_of(framework), setting).early_starts[-1]


def test_only_an_integration_needs_its_framework():
    script = f"""
import sys
sys.modules.update(dict.fromkeys({FRAMEWORKS}))
import kvstore
kvstore.DistributedDataParallel
for name in {FRAMEWORKS}:
    try:
        getattr(kvstore.integrations, name)
    except ModuleNotFoundError as error:
        print(error)
"""
    ended = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)
    assert re.findall(r"needs `pip install 'kvserver\[(\w+)\]'`", ended.stdout) == FRAMEWORKS
