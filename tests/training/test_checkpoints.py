"""The wrappers put themselves into checkpoints."""

import copy
import tempfile
import weakref

import pytest
import torch
from torch import nn

import kvstore
from kvserver.checkpoint.directory import newest
from kvserver.checkpoint.manifest import read_manifest
from kvserver.checkpoint.storage import locate
from tests.training.harness import adamw, mlp


def build(kv, seed, on_servers=False):
    torch.manual_seed(seed)
    model = kvstore.DistributedDataParallel(nn.Sequential(mlp(), nn.BatchNorm1d(8)), kv)
    return model, kvstore.DistributedOptimizer(adamw(model.parameters()), model, on_servers)


def train(kv, model, optimizer, steps):
    for step in steps:
        torch.manual_seed(100 * step + kv.rank)
        optimizer.zero_grad()
        (model(torch.randn(4, 8)) - 1).square().mean().backward()
        optimizer.step()
        optimizer.param_groups[0]["lr"] *= 0.9


def saved(kv, path):
    """The names of the states in a new checkpoint, and its keys."""
    kv.save_checkpoint(path)
    contents = read_manifest(newest(locate(path)))
    return [state["name"] for state in contents["states"]], contents["keys"]


@pytest.mark.parametrize("after", [False, True])
@pytest.mark.parametrize("before", [False, True])
def test_a_resumed_run_equals_one_that_went_on_in_either_mode(kv, before, after):
    first, second = (kv.scope(f"{when} a restart {before} {after}") for when in ("before", "after"))
    with tempfile.TemporaryDirectory() as directory:
        model, optimizer = build(first, 0, before)
        train(kv, model, optimizer, range(3))
        first.save_checkpoint(directory)
        train(kv, model, optimizer, range(3, 6))
        resumed = build(second, 1, after)
        second.load_checkpoint(directory)
    train(kv, *resumed, range(3, 6))
    atol = 0 if before == after else 1e-5  # The servers use torch's fused kernels.
    torch.testing.assert_close(list(resumed[0].parameters()), list(model.parameters()), rtol=0, atol=atol)


def test_float32_master_weights_survive_a_checkpoint(tmp_path):
    def run(load):
        with kvstore.create("local") as kv:
            model = kvstore.DistributedDataParallel(nn.Linear(1, 1, bias=False).bfloat16(), kv)
            nn.init.ones_(model.module.weight)
            optimizer = kvstore.DistributedOptimizer(torch.optim.SGD(model.parameters(), 0.001), model, True)
            if load:
                kv.load_checkpoint(tmp_path)
            model(torch.ones(1).bfloat16()).backward()
            optimizer.step()
            kv.save_checkpoint(tmp_path)
            return model.module.weight.item()

    # One step is too small for bfloat16, and two are not.
    assert (run(load=False), run(load=True)) == (1, 1 - 2**-8)


@pytest.mark.parametrize("on_servers", [False, True])
def test_a_checkpoint_has_the_living_wrappers_and_no_gradients(tmp_path, on_servers):
    with kvstore.create("local") as kv:
        # Each call of `scope` makes a new store object for the same keys.
        first, second = (build(kv.scope("nets"), seed, on_servers) for seed in range(2))
        average = copy.deepcopy(second[0])
        train(kv, *second, range(2))
        names = ["model#1", "model#1 optimizer#1", "model#2", "model#2 optimizer#1"]
        assert saved(kv, tmp_path) == (names, [])

        dropped = weakref.ref(first[0])
        del first, average
        assert dropped() is None
        assert saved(kv, tmp_path) == (names[2:], [])


def test_a_table_that_shares_its_name_with_a_model_is_saved_all_the_same(tmp_path):
    with kvstore.create("local") as kv:
        table = kvstore.Embedding(3, 2, kv=kv, name="users")
        model = kvstore.DistributedDataParallel(nn.Linear(2, 2), kv, name="users")
        states, (key,) = saved(kv, tmp_path)
        assert (states, key["scope"]) == ([f"{model.name}#2"], [table.name])
