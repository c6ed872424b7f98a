"""A torch that lacks one of its private names, or that counts references otherwise, gives DDP's numbers."""

import ast
import contextlib
import copy
import functools
import re
import sys
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.distributed.algorithms.join import Join
from torch.utils.checkpoint import checkpoint

import kvserver
import kvstore
from kvstore import backward_passes, torch_internals
from kvstore.training.lazy import aliases, parameters, self_check
from tests.training.harness import (
    LanguageModel,
    adamw,
    agrees_with_ddp,
    is_pending,
    logged,
    mlp,
    with_statistics,
)

NAMES = [one for one in vars(type(torch_internals.internals)).values() if type(one) is torch_internals._Name]
FOR_LAZY_STEP = [one.path for one in NAMES if one.for_lazy_step] + list(torch_internals._BACKWARD_PATHS)
OTHERS = [one.path for one in NAMES if not one.for_lazy_step]


@contextlib.contextmanager
def another_torch():
    """Yields what patches it, and the messages that are logged."""
    try:
        with pytest.MonkeyPatch.context() as patch, logged() as messages:
            for name in ("backward", "grad"):  # So that they are put back.
                patch.setattr(torch.autograd, name, getattr(torch.autograd, name))
            self_check._passes.cache_clear()
            yield patch, messages
    finally:
        for cached in (
            self_check._passes,
            backward_passes.watch_backward_passes,
            parameters._guarded_classes,
        ):
            cached.cache_clear()
        assert self_check.is_safe()


def hide(patch, path):
    """From us alone, as torch itself needs most of them."""
    find = torch_internals._find
    patch.setattr(torch_internals, "_find", lambda other: None if other == path else find(other))


class Mixed(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.dense, self.rows = LanguageModel(), mlp(), nn.Embedding(9, 8, sparse=True)
        self.shifts = nn.ParameterList(torch.zeros(40_000) for _ in range(2))

    def forward(self, x):
        shifted = x[:1, :1].expand(1, 40_000) + self.shifts[0][None] + self.shifts[1][None]
        hidden = checkpoint(self.dense, x + self.rows(torch.arange(4)), use_reentrant=True)
        return hidden + self.words(x) + shifted.square().mean()


def script(run):
    """It reads and keeps values in the ways that the lazy step has to notice."""
    net = Mixed()
    model, optimizer = run.wrap(net, torch.optim.SGD(net.parameters(), 0.1))
    seen, kept = [], None
    for step in range(4):
        optimizer.zero_grad()
        run.backward(run.loss(model))
        if run.ours and not run.on_servers:
            model.clip_grad_norm_(1e6)
        optimizer.step()
        pending = is_pending(net.words.middle.weight)
        seen += [one.clone() for one in (kept or {}).values()]
        seen.append(torch.asarray(net.dense[2].weight, requires_grad=False, copy=True))
        kept = net.dense.state_dict() if step < 2 else None
    assert not (run.ours and pending and not self_check.is_safe())
    return seen, dict(model.state_dict())


def said_once(messages, text):
    [message] = messages
    return text in message and "each step waits" in message


@pytest.mark.parametrize("path", FOR_LAZY_STEP)
def test_without_a_name_that_the_lazy_step_needs_the_step_is_full(kv, path):
    with another_torch() as (patch, messages):
        hide(patch, path)
        agrees_with_ddp(kv, script, hold_back=False)
        agrees_with_ddp(kv, lambda run: run.train(*run.wrap(mlp())), on_servers=True)
        assert said_once(messages, f"lacks {path.replace(':', '.')}")


@pytest.mark.parametrize("path", OTHERS)
def test_without_another_name_the_step_stays_lazy(kv, path):
    def clipped(run):
        model, optimizer = run.wrap(mlp())
        run.backward(run.loss(model))
        run.clip(model, 0.01)
        optimizer.step()
        return script(run), model.state_dict()

    with another_torch() as (patch, _):
        hide(patch, path)
        agrees_with_ddp(kv, clipped, hold_back=False)
        assert self_check.is_safe()


@pytest.mark.parametrize(
    "name", ["_parameters", "_modules", "_buffers", "_join_config", "_per_optimizer_states"]
)
def test_without_an_attribute_of_torchs_objects_the_numbers_stay(kv, name):
    def joined_and_scaled(run):
        model, optimizer = run.wrap(net := with_statistics())
        scaler = (kvstore.GradScaler if run.ours else torch.amp.GradScaler)("cpu", 8)
        for _ in range(2):
            optimizer.zero_grad()
            run.backward(scaler.scale(run.loss(model)))
            scaler.step(optimizer)
            scaler.update()
        if not on_servers:
            with Join([model]):
                run.train(model, optimizer, steps=1 + run.rank)
        state = copy.deepcopy(model.state_dict())
        if run.ours:
            net[0] = nn.Linear(8, 8)
            with pytest.raises(RuntimeError, match="newer than the wrapper"):
                run.step(model, optimizer)
        return state

    def attribute(owner, other, fallback):
        asked.add(other)
        return fallback if other == name else getattr(owner, other, fallback)

    asked, on_servers = set(), name == "_per_optimizer_states"
    with another_torch() as (patch, _):
        patch.setattr(torch_internals, "_attribute", attribute)
        agrees_with_ddp(kv, joined_and_scaled, 1e-5, on_servers=on_servers)
    assert name in asked


def test_a_name_that_is_really_gone(kv):
    with another_torch() as (patch, messages):
        patch.delattr(torch._C, "_storage_Use_Count")
        agrees_with_ddp(kv, script)
        assert said_once(messages, "lacks torch._C._storage_Use_Count")


@pytest.mark.parametrize("error", [-1, 1])
@pytest.mark.parametrize("count", ["storage", "tensor", "python"])
def test_with_a_count_that_is_off_by_one_the_step_is_full(kv, count, error):
    owner, name = {
        "storage": (torch._C, "_storage_Use_Count"),
        "tensor": (torch.Tensor, "_use_count"),
        "python": (aliases, "sys"),
    }[count]
    real = getattr(owner, name)

    class Python:
        # The lambda's argument is one more reference, but in Python 3.11 and later it replaces the caller's.
        getrefcount = staticmethod(
            lambda one: real.getrefcount(one) - 1 - (sys.version_info < (3, 11)) + error
        )

    with another_torch() as (patch, messages):
        patch.setattr(owner, name, Python if count == "python" else lambda one: real(one) + error)
        agrees_with_ddp(kv, script)
        assert said_once(messages, "miscounts")


def test_if_cpp_no_longer_asks_for_the_class_the_step_is_full(kv):
    with another_torch() as (patch, messages):
        patch.setattr(parameters, "_subclass_without_tensor", parameters.subclass)
        parameters._guarded_classes.cache_clear()
        agrees_with_ddp(kv, script)
        assert said_once(messages, "hides a read of a parameter by")


@pytest.mark.parametrize("ranks", [(0, 1), (1,)], ids=str)
@pytest.mark.parametrize("on_servers", [False, True])
def test_a_variable_turns_the_lazy_step_off_on_some_workers_or_all(kv, ranks, on_servers):
    def clipped(run):
        net = mlp()
        model, optimizer = run.wrap(net, adamw(net.parameters()))
        for max_norm in (1000, 0.01, 1000):
            optimizer.zero_grad()
            run.backward(run.loss(model))
            run.clip(model, max_norm)
            optimizer.step()
            assert run.rank not in ranks or not is_pending(net[0].weight)
        return model.state_dict()

    with another_torch() as (patch, messages):
        if kv.rank in ranks:
            patch.setenv("KV_LAZY", "0")
        agrees_with_ddp(kv, clipped, on_servers=on_servers)
        assert not messages


@pytest.mark.parametrize(
    "mode", [torch.no_grad, torch.inference_mode, functools.partial(torch.device, "meta")], ids=str
)
def test_the_check_passes_in_any_mode_and_draws_no_random_number(mode):
    before = torch.get_rng_state()
    with another_torch() as (_, messages), mode():
        assert self_check.is_safe(), messages
    assert torch.get_rng_state().equal(before)


def private_names(tree):
    for node in ast.walk(tree):
        for field in ("attr", "module", "value", *["name"] * isinstance(node, ast.alias)):
            if isinstance(text := getattr(node, field, None), str) and re.fullmatch(r"[\w.]+", text):
                yield from (part for part in text.split(".") if re.match("_[A-Za-z]", part))


def defined_names(tree):
    for node in ast.walk(tree):
        match node:
            case ast.FunctionDef(name=name) | ast.ClassDef(name=name) | ast.Name(id=name, ctx=ast.Store()):
                yield name
            case ast.Attribute(value=ast.Name(id="self"), attr=name, ctx=ast.Store()):
                yield name


def test_no_other_module_uses_a_private_name_of_torch():
    paths = [path for one in (kvstore, kvserver) for path in Path(one.__file__).parent.rglob("*.py")]
    trees = {path: ast.parse(path.read_text()) for path in paths}
    of_python = {"_replace", "_asdict", "_fields", "_getframe", "_current_frames", "_DummyThread"}
    of_frameworks = {
        "_is_accelerate_prepared",
        "_ddp_comm_hook",
        "_ddp_kwargs",
        "_sync_module_states",
        "_timeout",
    }
    # A guarded parameter overrides `_grad`, which does no harm in a torch without it.
    allowed = {
        "_grad",
        *of_python,
        *of_frameworks,
        *(one for tree in trees.values() for one in defined_names(tree)),
    }
    users = {
        path.name
        for path, tree in trees.items()
        if any(name not in allowed and not name.startswith("_kvstore") for name in private_names(tree))
    }
    assert users == {"torch_internals.py"}
