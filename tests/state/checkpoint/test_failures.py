"""Saves and loads that go wrong. The older checkpoint, the user's files and the store stay as they were."""

import json
import os
import resource
import signal
from pathlib import Path

import numpy as np
import pytest
import torch

import kvstore
from tests.jobs import Worker, run_job
from tests.state.checkpoint.helpers import Box, listing


def saved_store(directory):
    """Its checkpoint has ones, and the store has since moved on to twos."""
    kv = kvstore.create("local")
    kv.init("w", np.ones(100))
    kv.register_state("box", box := Box(1))
    kv.save_checkpoint(directory, extra="old")
    kv.push("w", np.full(100, 2.0))
    box.value = 2
    return kv, box


def flip(path):
    data = bytearray(path.read_bytes())
    data[-1] ^= 1
    path.write_bytes(data)


def replace(old, new):
    return lambda path: path.write_text(path.read_text().replace(old, new))


@pytest.mark.parametrize(
    ("pattern", "harm", "text"),
    [
        ("*.safetensors", flip, "checksum"),
        ("*.safetensors", lambda path: os.truncate(path, 10), "has 10 bytes"),
        ("*.safetensors", Path.unlink, "No such file"),
        ("*.json", lambda path: os.truncate(path, 10), "damaged"),
        ("*.json", replace('"steps": 0', '"steps": 1'), "checksum"),
        ("*.json", replace('"version": 2', '"version": 3'), "version 3, which is newer"),
        ("*.json", lambda path: path.write_text("[]"), "not the manifest"),
    ],
)
def test_a_damaged_or_newer_checkpoint_is_refused_by_name(tmp_path, pattern, harm, text):
    kv, box = saved_store(tmp_path)
    (path,) = tmp_path.rglob(pattern)
    harm(path)
    with pytest.raises(kvstore.CheckpointError, match=text) as caught:
        kv.load_checkpoint(tmp_path, missing_ok=True)
    assert str(path) in str(caught.value)
    assert (box.value, kv.pull("w")[0]) == (2, 2)


def test_a_save_replaces_only_its_own_files(tmp_path):
    theirs = {"model.safetensors": b"1", "kv-notes.txt": b"2", "manifest.json": b"3"}
    for name, data in theirs.items():
        (tmp_path / name).write_bytes(data)
    kv, _ = saved_store(tmp_path)
    (first,) = tmp_path.glob("save-*")
    (first / "manifest.json").write_text("{")
    (first / "notes.txt").write_bytes(theirs.setdefault(f"{first.name}/notes.txt", b"4"))
    kv.save_checkpoint(str(tmp_path), extra="new")
    assert kv.load_checkpoint(tmp_path) == "new"
    assert len(listing(tmp_path)) == len(theirs) + 3
    assert theirs.items() <= listing(tmp_path).items()


def test_a_save_does_not_replace_what_it_does_not_know(tmp_path):
    text = json.dumps({"format": "kvstore-checkpoint", "version": 3})
    kv, manifest = kvstore.create("local"), tmp_path / "manifest.json"
    manifest.write_text(text)
    with pytest.raises(kvstore.CheckpointError, match="will not replace"):
        kv.save_checkpoint(tmp_path)
    with pytest.raises(kvstore.CheckpointError, match="as a directory"):
        kv.save_checkpoint(manifest)
    with pytest.raises(kvstore.Mismatch, match="names a directory"):
        kv.save_checkpoint("")
    assert listing(tmp_path) == {"manifest.json": text.encode()}


@pytest.mark.parametrize(("syncs", "survivor"), [(1, "old"), (4, "old"), (7, "old"), (8, "new"), (9, "new")])
def test_a_kill_at_any_stage_of_a_save_leaves_one_whole_checkpoint(tmp_path, syncs, survivor):
    kv, box = saved_store(tmp_path)

    def die_saving():
        done = []

        def sync(descriptor):
            done.append(descriptor)
            if len(done) == syncs:
                os.kill(os.getpid(), signal.SIGKILL)

        os.fsync = sync
        store = kvstore.create("local")
        store.init("w", np.full(100, 3.0))
        store.register_state("box", Box(3))
        store.save_checkpoint(tmp_path, extra="new")
        return "survived"

    assert Worker(die_saving, {}).outcome() is None
    assert kv.load_checkpoint(tmp_path) == survivor
    assert box.value == kv.pull("w")[0] == {"old": 1, "new": 3}[survivor]
    assert len(list(tmp_path.iterdir())) == 2
    kv.save_checkpoint(tmp_path)
    assert len(list(tmp_path.iterdir())) == 1


def test_all_workers_raise_and_go_on_with_nothing_changed(tmp_path):
    def body(kv):
        with pytest.raises(FileNotFoundError, match="no checkpoint at"):
            kv.load_checkpoint(tmp_path)
        assert kv.load_checkpoint(tmp_path / "nor" / "here", missing_ok=True) is None

        kv.init("w", torch.ones(5_000_000))
        kv.register_state("box", box := Box(1))
        kv.register_state("model", torch.nn.Linear(2, 2))
        kv.save_checkpoint(tmp_path)
        before = listing(tmp_path)
        kv.push("w", torch.ones(5_000_000))

        box.value = print if kv.rank == 1 else 2
        with pytest.raises(kvstore.Mismatch, match=r"rank 1: state 'box'\['value'\] would not come back"):
            kv.save_checkpoint(tmp_path)
        box.value = 2

        # A limit on the size of files fails a write just as a full disk does.
        limits = resource.getrlimit(resource.RLIMIT_FSIZE)
        resource.setrlimit(resource.RLIMIT_FSIZE, (1000, limits[1]))
        with pytest.raises(kvstore.CheckpointError, match=r"rank 0: cannot write .*safetensors: File too"):
            kv.save_checkpoint(tmp_path)
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        assert listing(tmp_path) == before

        other = kv.scope("other")
        other.init("w", torch.ones(3))
        with pytest.raises(kvstore.Mismatch, match=r"\(3,\) in this job, but float32 of shape \(5000000,\)"):
            other.load_checkpoint(tmp_path)

        kv.scope("other", checkpoint=False)
        kv.register_state("model", model := torch.nn.Linear(2 + kv.rank, 2))
        bias = model.bias.detach().clone()
        with pytest.raises(kvstore.Mismatch, match=r"(?s)rank 1: state 'model' was refused.*size mismatch"):
            kv.load_checkpoint(tmp_path)
        assert torch.equal(model.bias, bias)
        assert (box.value, kv.pull("w")[-1]) == (2, 2)

        kv.register_state("model", None)
        kv.load_checkpoint(tmp_path, strict=False)
        assert (box.value, kv.pull("w")[-1]) == (1, 1)

    run_job(body, workers=2, servers=2)


def test_a_checkpoint_that_is_missing_leaves_what_compression_still_owes(tmp_path):
    kv = kvstore.create("local")
    kv.set_gradient_compression({"type": "2bit", "threshold": 0.5})
    assert kv.pushpull("g", torch.full([4], 0.3)).tolist() == [0] * 4
    assert kv.load_checkpoint(tmp_path, missing_ok=True) is None
    assert kv.pushpull("g", torch.full([4], 0.3)).tolist() == [0.5] * 4
