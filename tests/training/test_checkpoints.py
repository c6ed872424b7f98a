"""The wrappers put themselves into checkpoints."""

import copy
import tempfile
import weakref

import torch
from torch import nn

import kvstore
from kvstore.checkpoint.directory import read_manifest
from tests.training.harness import adamw, mlp


def build(kv, seed, **options):
    torch.manual_seed(seed)
    model = kvstore.DistributedDataParallel(nn.Sequential(mlp(), nn.BatchNorm1d(8)), kv)
    return model, kvstore.DistributedOptimizer(adamw(model.parameters()), model, **options)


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
    contents = read_manifest(path)
    return [state["name"] for state in contents["states"]], contents["keys"]


def test_a_resumed_run_equals_one_that_went_on(kv):
    first, second = kv.scope("before a restart"), kv.scope("after a restart")
    with tempfile.TemporaryDirectory() as directory:
        model, optimizer = build(first, 0)
        train(kv, model, optimizer, range(3))
        first.save_checkpoint(directory)
        train(kv, model, optimizer, range(3, 6))
        resumed = build(second, 1)
        second.load_checkpoint(directory)
    train(kv, *resumed, range(3, 6))
    torch.testing.assert_close(list(resumed[0].parameters()), list(model.parameters()), rtol=0, atol=0)


def test_a_checkpoint_has_the_living_wrappers_and_no_gradients(tmp_path):
    with kvstore.create("local") as kv:
        # Each call of `scope` makes a new store object for the same keys.
        first, second = build(kv.scope("nets"), 0), build(kv.scope("nets"), 1)
        average = copy.deepcopy(second[0])
        train(kv, *second, range(2))
        names = ["model#1", "model#1 optimizer#1", "model#2", "model#2 optimizer#1"]
        assert saved(kv, tmp_path) == (names, [])

        dropped = weakref.ref(first[0])
        del first, average
        assert dropped() is None
        assert saved(kv, tmp_path) == (names[2:], [])
