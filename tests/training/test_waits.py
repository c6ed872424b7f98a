"""Counts what would make a GPU idle in a steady step: waits of the training thread, and operators."""

import contextlib
import os
import sys
from collections import Counter

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import kvstore
from kvstore.store import HostCopy
from kvstore.training import digests
from kvstore.training.exchange.norms.sketch import LocalNorms, Measures
from tests.training.harness import (
    LanguageModel,
    Run,
    agrees_with_ddp,
    logged,
    mlp,
    with_statistics,
)

OURS = os.path.dirname(kvstore.__file__)
# With a tensor on a GPU, each of these waits for its stream.
OPERATORS = {"aten::_local_scalar_dense", "aten::nonzero", "aten::equal", "aten::_unique2", "aten::_coalesce"}
METHODS = {"item", "tolist", "cpu"}


@contextlib.contextmanager
def waits_of_this_thread():
    def note(frame, event, function):
        code = frame.f_code
        if event != "c_call" or not code.co_filename.startswith(OURS) or function.__name__ not in METHODS:
            return
        # Training calls `to_array` only for tensors that are on the CPU in any job.
        if issubclass(type(function.__self__), torch._C.TensorBase) and code.co_name != "to_array":
            found[f"{function.__name__} in {code.co_name}"] += 1

    found = Counter()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        sys.setprofile(note)
        try:
            yield found
        finally:
            sys.setprofile(None)
    found.update(event.name for event in profile.events() if event.name in OPERATORS)


def test_the_count_sees_waits():
    with waits_of_this_thread() as waits:
        bool(torch.ones(1).nonzero().sum())
        digests.digests([torch.ones(3)], 8)
    assert set(waits) == {"aten::nonzero", "aten::_local_scalar_dense", "tolist in wait"}


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize(
    "clip", [{"max_norm": 1e3}, {"max_norm": 1e-3}, {"max_norm": 1e-3, "approximate": True}], ids=str
)
def test_a_steady_step_reads_no_value_on_the_training_thread(kv, tied, clip):
    run = Run(kv, compare_every=2)
    language = LanguageModel(tied)
    language.tokens.padding_idx = None
    language.register_buffer("inv_freq", torch.ones(4), persistent=False)
    model, optimizer = run.wrap(nn.Sequential(language, mlp()))

    def step():
        optimizer.zero_grad()
        run.backward(run.loss(model))
        model.clip_grad_norm_(**clip)
        optimizer.step()

    for _ in range(3):
        step()
    with waits_of_this_thread() as waits:
        step(), step()
    assert not waits


def test_a_scaler_adds_no_wait_for_the_device_to_torchs_own(kv):
    run, scaler = Run(kv), kvstore.GradScaler("cpu")
    model, optimizer = run.wrap(mlp())
    for _ in range(3):
        optimizer.zero_grad()
        run.backward(scaler.scale(run.loss(model)))
        with waits_of_this_thread() as waits:
            scaler.unscale_(optimizer)
            model.clip_grad_norm_(1e3)
        scaler.step(optimizer)
        scaler.update()
    assert not waits


def test_a_steady_forward_pass_does_not_wait_for_rank_0s_buffers(kv):
    def script(run):
        model, optimizer = run.wrap(with_statistics())
        run.train(model, optimizer, steps=3)
        for _ in range(2):
            optimizer.zero_grad()
            if run.ours and run.rank == 0:
                torch.distributed.barrier()
            loss = run.loss(model)
            if run.ours and run.rank == 1:
                torch.distributed.barrier()
            loss.backward()
            optimizer.step()
        return model.state_dict()

    agrees_with_ddp(kv, script)


WRITES = {
    "in place": lambda norm, value: norm.running_mean.fill_(value),
    "through data": lambda norm, value: norm.running_mean.data.fill_(value),
    "by replacing": lambda norm, value: setattr(norm, "running_mean", torch.full((8,), value)),
}


@pytest.mark.parametrize("write", WRITES)
@pytest.mark.parametrize("writers", [(0, 1), (1,)], ids=str)
def test_buffers_that_the_script_changes_late_in_training_are_as_under_ddp(kv, write, writers):
    def script(run):
        model, optimizer = run.wrap(net := with_statistics())
        run.train(model, optimizer, steps=4)
        if run.rank in writers:
            WRITES[write](net[2], 5.0 + run.rank)
        return run.train(model, optimizer, steps=1)

    agrees_with_ddp(kv, script)


def test_a_late_change_on_rank_0_alone_arrives_a_step_late_once_and_is_logged(kv):
    run, seen = Run(kv), []
    (net := mlp()).register_buffer("flag", torch.zeros(()))
    net.register_forward_pre_hook(lambda *_: seen.append(int(net.flag)))
    model, optimizer = run.wrap(net)
    with logged() as warnings:
        for step in range(9):
            if run.rank == 0 and step in (4, 8):
                net.flag += 1
            run.step(model, optimizer)
    assert seen == [0, 0, 0, 0, 1 - run.rank, 1, 1, 1, 2]
    assert ["one step late" in one for one in warnings] == [True] * run.rank


class Kernels(TorchDispatchMode):
    """Counts the operators that would launch a kernel."""

    count = 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **kwargs or {})
        self.count += isinstance(result, torch.Tensor) and not operator.is_view
        return result


def billion_parameters():
    block = [(2048, 2048), (512, 2048), (512, 2048), (2048, 2048), (8192, 2048), (8192, 2048), (2048, 8192)]
    return [torch.empty(shape, device="meta") for shape in [(128_256, 2048), *block * 16]]


@pytest.mark.parametrize(("measures", "kernels_max"), [(Measures(), 1), (Measures(sketch=True), 7)])
def test_measuring_a_gradient_on_a_device_takes_few_kernels(measures, kernels_max):
    gradients = billion_parameters()
    norms = LocalNorms({place: one.numel() for place, one in enumerate(gradients)}, measures)
    with Kernels() as kernels:
        for place, gradient in enumerate(gradients):
            norms.add(place, gradient)
    assert 1 <= kernels.count / len(gradients) <= kernels_max


def test_the_digests_of_a_billion_parameters_take_few_kernels():
    with Kernels() as kernels:
        digests.queue_digests(billion_parameters(), 18)
    assert 100 < kernels.count < 400


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16])
def test_a_device_computes_the_digests_and_norms_that_the_cpu_does(dtype, monkeypatch):
    tensors = [(torch.arange(size) % 97 / 8).to(dtype) for size in (0, 5, 2**18, 3 * 2**18 + 7)]

    def measured():
        norms = LocalNorms({place: len(one) for place, one in enumerate(tensors)}, Measures(sketch=True))
        for place, one in enumerate(tensors):
            norms.add(place, one)
        return digests.digests(tensors, 63), norms.summary()

    expected_digests, expected = measured()
    monkeypatch.setattr(torch.Tensor, "is_cpu", False, raising=False)
    found_digests, found = measured()
    assert found_digests == expected_digests
    assert found.norm == pytest.approx(expected.norm, rel=2e-3)
    torch.testing.assert_close(found.sketch, expected.sketch)


def test_digests_keep_the_values_that_checkpoints_hold():
    assert digests.digests([torch.arange(600_000.0), torch.ones(0)], 63) == [2853100597441339584, 0]


def test_all_tables_share_one_wait_for_their_ids_and_the_backward_pass_has_none(kv):
    names = [f"feature {number}" for number in range(3)]
    tables = kvstore.EmbeddingBagCollection({name: kvstore.EmbeddingBag(20, 4, kv=kv) for name in names})
    optimizer, waits, real = kvstore.TableOptimizer(tables, "sgd", lr=0.1), [], HostCopy.wait
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(HostCopy, "wait", lambda copy: waits.append(copy) or real(copy))
        pooled = tables(dict.fromkeys(names, torch.randint(20, (2, 3))))
        assert len(waits) == 1
        with waits_of_this_thread() as reads:
            sum(pooled.values()).sum().backward()
        assert (len(waits), reads) == (1, {})
        optimizer.step()
