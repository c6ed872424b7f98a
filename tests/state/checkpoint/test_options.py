"""What a checkpoint keeps, where, for whom, and when a load is refused."""

import copy
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import kvstore
from kvserver.checkpoint.manifest import read_manifest, write_manifest
from kvserver.checkpoint.storage import locate
from tests.jobs import finish, logged, run_job
from tests.state.checkpoint.helpers import Box, listing


def test_keep_last_keeps_the_newest_and_any_of_them_loads_by_its_own_path(tmp_path):
    shutil.copytree(Path(__file__).with_name("version_1"), tmp_path, dirs_exist_ok=True)
    kv = kvstore.create("local")
    for step in range(4):
        kv.save_checkpoint(tmp_path, step, keep_last=2)
        assert (tmp_path / "manifest.json").exists() == (step == 0)
    assert [kv.load_checkpoint(path) for path in (*sorted(tmp_path.iterdir()), tmp_path)] == [2, 3, 3]
    with pytest.raises(kvstore.Mismatch, match="keep_last must be a whole number, 1 or more"):
        kv.save_checkpoint(tmp_path, keep_last=0)


def test_a_home_directory_and_a_url_mean_those_places(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.chdir(tmp_path)
    kv = kvstore.create("local")
    for path in ("~/run", f"memory://bucket{tmp_path}", f"file://{tmp_path}/home/other"):
        assert kv.load_checkpoint(path, missing_ok=True) is None
        kv.save_checkpoint(path)
        assert (kv.load_checkpoint(path, missing_ok=True), kv.load_checkpoint(path)) == ({}, None)
    with pytest.raises(kvstore.Mismatch, match="'s3:/bucket/run' looks like a URL that has lost a slash"):
        kv.save_checkpoint(Path("s3://me:secret@bucket/run"))
    with pytest.raises(kvstore.CheckpointError, match=r"cannot reach nostore://bucket/run: "):
        kv.save_checkpoint("nostore://me:secret@bucket/run")
    with pytest.raises(kvstore.CheckpointError, match=r"cannot reach nostore:///me@home/run: "):
        kv.save_checkpoint("nostore:///me@home/run")
    assert {name.split("/save-")[0] for name in listing(tmp_path)} == {"home/run", "home/other"}


def test_a_mount_without_rename_will_do(tmp_path, monkeypatch):
    for name in ("rename", "replace", "link"):
        monkeypatch.delattr(f"os.{name}")
    kv = kvstore.create("local")
    for step in (1, 2):
        kv.save_checkpoint(tmp_path, step)
        assert kv.load_checkpoint(tmp_path) == step


def test_a_checkpoint_that_needs_a_later_feature_is_refused(tmp_path, monkeypatch):
    kv = kvstore.create("local")
    kv.save_checkpoint(tmp_path)
    saved = locate(*tmp_path.iterdir())
    contents = read_manifest(saved)
    (saved / "manifest.json").delete()
    with monkeypatch.context() as later_release:
        later_release.setattr("kvserver.checkpoint.manifest._FEATURES", {"holograms"})
        write_manifest(saved, {**contents, "holograms": [1]})
    with pytest.raises(kvstore.CheckpointError, match="holds 'holograms', which is newer"):
        kv.load_checkpoint(tmp_path)


def test_a_load_that_would_leave_anything_at_its_initial_values_is_refused(tmp_path):
    with kvstore.create("local") as kv:
        saved = kvstore.DistributedDataParallel(nn.Linear(2, 2), kv)
        kv.save_checkpoint(tmp_path)
    with kvstore.create("local") as kv:
        kv.load_checkpoint(tmp_path)
        model = kvstore.DistributedDataParallel(nn.Linear(2, 2), kv)
        for use in (lambda: model(torch.ones(2)), kv.next_step, lambda: kv.save_checkpoint(tmp_path)):
            with pytest.raises(kvstore.Mismatch, match="'model#1' is in the checkpoint, but was made after"):
                use()
        kv.load_checkpoint(tmp_path)
        assert torch.equal(model(torch.ones(2)), saved.module(torch.ones(2)))
    with kvstore.create("local") as kv:
        for _ in range(2):
            model = kvstore.DistributedDataParallel(nn.Linear(2, 2), kv)
        with pytest.raises(kvstore.Mismatch, match="does not have state 'model#2'"):
            kv.load_checkpoint(tmp_path)
    with kvstore.create("local") as kv:
        model = kvstore.DistributedDataParallel(nn.Linear(2, 2), kv)
        kv.pushpull("a sum", torch.ones(1))
        kv.init("new", torch.ones(1))
        with pytest.raises(kvstore.Mismatch, match=r"does not have key 'new'\. Nothing was loaded"):
            kv.load_checkpoint(tmp_path)
        assert not torch.equal(model.module.weight, saved.module.weight)
        kv.load_checkpoint(tmp_path, strict=False)
        assert torch.equal(model.module.weight, saved.module.weight)


@pytest.mark.parametrize("compiled", [False, True])
def test_a_wrapped_model_is_saved_once_and_loads_into_the_bare_one(tmp_path, compiled):
    with kvstore.create("local") as kv:
        net = nn.Sequential(nn.Linear(500, 500), nn.BatchNorm1d(500))
        model = kvstore.DistributedDataParallel(net, kv)
        kv.register_state("net", torch.compile(model, backend="eager") if compiled else model)
        kv.save_checkpoint(tmp_path)
    assert sum(map(len, listing(tmp_path).values())) < 1.1 * net[0].weight.nbytes
    with kvstore.create("local") as kv:
        kv.register_state("net", bare := nn.Sequential(nn.Linear(500, 500), nn.BatchNorm1d(500)))
        kv.load_checkpoint(tmp_path)
    torch.testing.assert_close(bare.state_dict(), net.state_dict())


@pytest.mark.parametrize(("before", "after"), [(0, None), (None, 1), (0, 1)])
def test_a_model_loads_whichever_of_its_blocks_are_compiled(tmp_path, before, after):
    nets = [nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2)) for _ in range(2)]
    nets[0](torch.randn(3, 2))
    for net, block, call in zip(nets, (before, after), ("save_checkpoint", "load_checkpoint"), strict=True):
        if block is not None:
            net[block] = torch.compile(net[block], backend="eager")
        with kvstore.create("local") as kv:
            model = kvstore.DistributedDataParallel(net, kv)
            getattr(model.kv, call)(tmp_path)
    torch.testing.assert_close(*(list(net.state_dict().values()) for net in nets), rtol=0, atol=0)


def test_a_load_fills_a_models_tensors_or_is_refused(tmp_path):
    kv = kvstore.create("local")
    kv.register_state("model", saved := nn.BatchNorm1d(2))
    saved(torch.randn(3, 2))
    kv.save_checkpoint(tmp_path)
    kv.register_state("model", model := nn.BatchNorm1d(2))
    for unfit, words in [(torch.empty(2, device="meta"), "on the meta"), (torch.zeros(2).byte(), "of uint8")]:
        model.running_var = unfit
        with pytest.raises(kvstore.Mismatch, match=f"the model's 'running_var' is {words}"):
            kv.load_checkpoint(tmp_path)
        assert not model.running_mean.any()
    with torch.inference_mode():
        model.running_var = torch.zeros(2)
    kv.load_checkpoint(tmp_path)
    torch.testing.assert_close(model.state_dict(), saved.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("wrapped", [False, True])
def test_names_with_a_wrappers_prefix_load_as_version_1_has_them(tmp_path, wrapped):
    saved = nn.ModuleDict({"module": nn.BatchNorm1d(2)})
    nn.init.normal_(saved.module.weight)
    with kvstore.create("local") as kv:
        kv.register_state("model#1", saved)
        kv.save_checkpoint(tmp_path)
    with kvstore.create("local") as kv:
        kv.register_state("model#1", net := nn.BatchNorm1d(2))
        model = kvstore.DistributedDataParallel(net, kv) if wrapped else net
        kv.load_checkpoint(tmp_path)
    assert torch.equal(next(model.parameters()), saved.module.weight)


def test_each_rank_gets_its_own_state_back_and_what_is_equal_is_saved_once(tmp_path):
    def state(rank):
        return {"generator": torch.manual_seed(rank).get_state(), "shared": torch.ones(100_000), "rank": rank}

    def save(kv):
        kv.register_state("own", Box(state(kv.rank)))
        kv.register_state("main's", Box(kv.rank), per_rank=False)
        kv.save_checkpoint(tmp_path, {0: "zero", 1: None, 2: np.arange(3)}[kv.rank])

    def load(kv, per_rank=None):
        lines = logged()
        kv.register_state("own", own := Box(), per_rank=per_rank)
        kv.register_state("main's", mains := Box())
        extra = kv.load_checkpoint(tmp_path)
        torch.testing.assert_close(own.value, state(own.value["rank"]))
        return (
            own.value["rank"],
            mains.value,
            str(extra),
            ["all workers get rank 0's" in one for one in lines],
        )

    def insist(kv):
        with pytest.raises(kvstore.Mismatch, match="does not have state 'own' for 2 workers"):
            load(kv, per_rank=True)

    run_job(save, workers=3)
    assert sum(map(len, listing(tmp_path).values())) < 500_000
    assert run_job(load, workers=3) == [(0, 0, "zero", []), (1, 0, "zero", []), (2, 0, "[0 1 2]", [])]
    assert run_job(load, workers=2) == [(0, 0, "zero", [True]), (0, 0, "zero", [])]
    run_job(insist, workers=2)


@pytest.mark.parametrize("how", ["wrapper", "learner"])
def test_trainable_only_leaves_the_base_out_and_insists_on_the_same_one(tmp_path, how):
    def run(kv, base_seed, saves):
        kv = kv.scope(f"{base_seed} {saves}")
        torch.manual_seed(base_seed)
        net = nn.Sequential(nn.Linear(500, 500).requires_grad_(False), nn.Linear(500, 1))
        optimizer = torch.optim.Adam(net[1].parameters())
        if how == "wrapper":
            model = kvstore.DistributedDataParallel(net, kv)
            optimizer = kvstore.DistributedOptimizer(optimizer, model)
        else:
            model, optimizer = (
                net,
                kvstore.distributed.data_parallel_distributed_learner(
                    optimizer, communicator=kvstore.distributed.Communicator(kv), model=net
                ),
            )
        if saves:
            model(torch.ones(500)).backward()
            optimizer.step(*[1] * (how == "learner"))
            kv.save_checkpoint(tmp_path, trainable_only=True)
        else:
            kv.load_checkpoint(tmp_path)
        return copy.deepcopy(net.state_dict())

    def body(kv):
        torch.testing.assert_close(run(kv, 0, saves=True), run(kv, 0, saves=False), rtol=0, atol=0)
        with pytest.raises(kvstore.Mismatch, match="2 of its frozen parameters have other values here"):
            run(kv, 1, saves=False)

    run_job(body)
    assert sum(map(len, listing(tmp_path).values())) < 20_000


LATE = """
import atexit, sys, threading, torch, kvstore
save = lambda: kvstore.create().save_checkpoint(sys.argv[2], "saved")
if sys.argv[1] == "atexit":
    atexit.register(save)
else:
    threading.Thread(target=lambda: (threading.main_thread().join(), save())).start()
kv = kvstore.create()
model = kvstore.DistributedDataParallel(torch.nn.Linear(2, 2))
"""


@pytest.mark.parametrize("when", ["atexit", "thread"])
def test_a_save_after_the_main_thread_has_ended(site, tmp_path, when):
    _, address = site.serve("--workers=1", "--bind=127.0.0.1:0")
    result = finish(site.start(sys.executable, "-c", LATE, when, tmp_path, env={"KV_ADDRESS": address}))
    assert (result.returncode, result.stderr) == (0, "")
    kv = kvstore.create("local")
    kv.register_state("model#1", nn.Linear(2, 2))
    assert kv.load_checkpoint(tmp_path) == "saved"
