"""No save is passed over for an older one, or deleted while it may be the only copy of something."""

import os
import shutil
from pathlib import Path

import pytest
import torch
from torch import nn

import kvstore
from kvserver.checkpoint.directory import PendingSave
from tests.jobs import Job, successes
from tests.state.checkpoint.helpers import listing
from tests.state.elastic.helpers import die, replaced

FIXTURES = Path(__file__).parent


def saves(directory, count):
    """Their folders. The `extra` of each is its number, from 1."""
    kv = kvstore.create("local")
    for number in range(1, count + 1):
        kv.save_checkpoint(directory, number, keep_last=count)
    return sorted(directory.iterdir())


def load(directory):
    return kvstore.create("local").load_checkpoint(directory, missing_ok=True)


@pytest.mark.parametrize("first_unmarked", [0, 2])
def test_saves_that_have_lost_their_mark_load_and_are_kept(tmp_path, first_unmarked):
    for folder in saves(tmp_path, 3)[first_unmarked:]:
        (folder / "complete").unlink()
    before = listing(tmp_path)
    assert load(tmp_path) == 3
    kvstore.create("local").save_checkpoint(tmp_path, 4, keep_last=5)
    assert before.items() < listing(tmp_path).items()


def test_a_save_has_no_empty_file_for_a_copy_to_lose(tmp_path):
    saves(tmp_path, 1)
    assert {Path(name).name for name, data in listing(tmp_path).items() if data} == {
        "complete",
        "manifest.json",
    }


@pytest.mark.parametrize("name", ["manifest.json", "00000.safetensors"])
def test_a_damaged_save_without_its_mark_is_refused_and_not_passed_over(tmp_path, name):
    kv = kvstore.create("local")
    for _ in range(2):
        kv.save_checkpoint(tmp_path, torch.ones(9), keep_last=2)
    (max(tmp_path.iterdir()) / "complete").unlink()
    os.truncate(damaged := max(tmp_path.iterdir()) / name, 10)
    with pytest.raises(kvstore.CheckpointError, match=f"{damaged} is damaged"):
        load(tmp_path)


def test_a_load_says_which_unfinished_save_it_skips(tmp_path, caplog):
    killed = saves(tmp_path, 2)[-1]
    (killed / "complete").rename(killed / "unfinished")
    assert load(tmp_path) == 1
    assert caplog.messages == [f"{killed} was not finished, and is skipped"]


@pytest.mark.parametrize("count", [1, 2])
def test_a_renamed_newest_save_is_refused_by_name_and_never_deleted(tmp_path, count):
    folder = saves(tmp_path, count)[-1]
    kept = listing(best := folder.rename(tmp_path / "best"))
    with pytest.raises(kvstore.CheckpointError, match=f"{best} is a save that has been moved.* {folder},"):
        load(tmp_path)
    kv = kvstore.create("local")
    assert kv.load_checkpoint(best) == count
    kv.save_checkpoint(tmp_path, "later")
    assert (load(tmp_path), listing(best)) == ("later", kept)


def test_a_renamed_save_that_does_not_know_its_name_is_refused_too(tmp_path):
    shutil.copytree(*(FIXTURES / "version_2").iterdir(), tmp_path / "best")
    with pytest.raises(kvstore.CheckpointError, match="best is a save that has been moved"):
        load(tmp_path)


def test_files_moved_up_out_of_the_newest_folder_are_not_passed_over(tmp_path):
    older, folder = saves(tmp_path, 2)
    for file in list(folder.iterdir()):
        file.rename(tmp_path / file.name)
    with pytest.raises(kvstore.CheckpointError, match=f"is newer than {older}"):
        load(tmp_path)
    shutil.rmtree(older)
    assert load(tmp_path) == 2


def test_copies_links_and_other_folders_beside_the_saves_are_no_obstacle(tmp_path):
    kvstore.create("local").save_checkpoint(tmp_path / "run" / "of another kind")
    (tmp_path / "run" / "dataset").mkdir()
    (tmp_path / "run" / "dataset" / "manifest.json").write_text('{"format": "parquet"}')
    assert load(tmp_path / "run") is None
    *_, newest = saves(tmp_path / "run", 1)
    shutil.copytree(newest, tmp_path / "run" / "best")
    (tmp_path / "run" / "latest").symlink_to(newest)
    assert load(tmp_path / "run") == 1


def test_a_save_that_is_linked_from_elsewhere_loses_only_its_link(tmp_path):
    (original,) = saves(tmp_path / "theirs", 1)
    before = listing(original)
    (tmp_path / "ours").mkdir()
    (link := tmp_path / "ours" / original.name).symlink_to(original)
    assert load(tmp_path / "ours") == 1
    saves(tmp_path / "ours", 1)
    assert (link.is_symlink(), listing(original)) == (False, before)


def test_a_link_to_a_disk_that_is_not_mounted_is_no_fresh_start(tmp_path):
    (tmp_path / "disk").symlink_to(tmp_path / "mount")
    with pytest.raises(kvstore.CheckpointError, match=r"disk is a link to .*mount, which does not exist"):
        load(tmp_path / "disk" / "run")


@pytest.mark.parametrize("began_by", ["saving", "loading", "finding nothing"])
def test_a_job_that_another_has_overtaken_cannot_save_over_it(tmp_path, began_by):
    stale = kvstore.create("local")
    if began_by == "saving":
        stale.save_checkpoint(tmp_path)
    else:
        saves(tmp_path, int(began_by == "loading"))
        stale.load_checkpoint(tmp_path, missing_ok=True)
    (newer,) = saves(tmp_path, 1)
    for spelling in (tmp_path, f"{tmp_path}/../{tmp_path.name}/"):
        with pytest.raises(kvstore.CheckpointError, match=f"{newer.name} was saved by another job"):
            stale.save_checkpoint(spelling, "stale")
    assert list(tmp_path.iterdir()) == [newer]
    stale.save_checkpoint(tmp_path, stale.load_checkpoint(tmp_path) + 1)
    assert load(tmp_path) == 2


def test_the_save_of_a_main_worker_that_died_after_its_commit_is_still_this_jobs(tmp_path):
    def body(kv):
        kv.save_checkpoint(tmp_path, "first")
        if kv.rank == 0:
            commit = PendingSave.commit
            PendingSave.commit = lambda *arguments: (commit(*arguments), die())
        kv.save_checkpoint(tmp_path, "second")
        return "saved"

    with Job(2, workers_min=1) as job:
        assert successes([worker.outcome() for worker in job.start(body)]) == [None, "saved"]
    assert load(tmp_path) == "second"


def test_a_newcomer_that_is_left_alone_cannot_save_over_another_job_either(tmp_path):
    def body(kv, door):
        is_newcomer = kv.load_checkpoint(tmp_path, missing_ok=True) is None
        kv.enter()
        while kv.step < 5:
            if (kv.step, kv.rank) == (1, 1):
                die()
            if kv.step == 2:
                door.wait()
            kv.next_step()
        if not is_newcomer:
            return "left"
        saves(tmp_path, 1)
        with pytest.raises(kvstore.CheckpointError, match="was saved by another job"):
            kv.save_checkpoint(tmp_path, "stale")
        return load(tmp_path)

    saves(tmp_path, 1)
    assert replaced(body, workers=2, servers=1) == ["left", 1]


def test_a_jobs_save_does_not_replace_a_stores_snapshots(tmp_path):
    before = listing(store := shutil.copytree(FIXTURES / "version_2_snapshot", tmp_path / "store"))
    kv = kvstore.create("local")
    kv.load_checkpoint(store)
    with pytest.raises(kvstore.CheckpointError, match="holds a persistent store's snapshots"):
        kv.save_checkpoint(store)
    assert listing(store) == before


def test_the_last_saves_with_parameters_that_later_ones_leave_out_are_kept(tmp_path):
    kv = kvstore.create("local")
    kv.register_state("model", model := nn.Sequential(*(nn.Linear(2, 2) for _ in range(3))))
    for frozen in range(3):
        model[:frozen].requires_grad_(False)
        for turn in range(2):
            nn.init.normal_(model[frozen].weight)
            kv.save_checkpoint(tmp_path, (frozen, turn), trainable_only=True)

    resumed = kvstore.create("local")
    resumed.register_state("model", fresh := nn.Sequential(*(nn.Linear(2, 2) for _ in range(3))))
    assert [resumed.load_checkpoint(one) for one in sorted(tmp_path.iterdir())] == [(0, 1), (1, 1), (2, 1)]
    torch.testing.assert_close(fresh.state_dict(), model.state_dict(), rtol=0, atol=0)
    kv.save_checkpoint(tmp_path)
    assert len(list(tmp_path.iterdir())) == 1


def test_an_export_is_on_the_disk_before_it_replaces_the_last_one(tmp_path, monkeypatch):
    table, path = kvstore.Embedding(None, 2, kv=kvstore.create("local")), tmp_path / "rows.safetensors"
    path.write_bytes(b"the last one")
    synced = []
    monkeypatch.setattr("os.fsync", lambda _: synced.append(path.read_bytes() != b"the last one"))
    table.export(path)
    assert synced == [False, True]
