"""`KV_TRACE`: one file, one clock, a bounded size."""

import itertools
import json
import random
import time

import numpy as np
import pytest

import kvstore
from kvserver.observe import timeline
from kvserver.observe.timeline import Offset
from tests.jobs import Job, successes
from tests.state.elastic.helpers import die, replaced

ODD = 'a "quoted"\nname'


def read(folder):
    """The spans of the only file, by process and track."""
    (path,) = folder.iterdir()
    events = json.loads(path.read_text(), parse_constant=pytest.fail)
    names = {(one["name"], one["pid"], one["tid"]): one["args"]["name"] for one in events if one["ph"] == "M"}
    tracks = {}
    for one in events:
        if one["ph"] == "X":
            process = names["process_name", one["pid"], one["pid"]].partition(" (")[0]
            tracks.setdefault((process, names["thread_name", one["pid"], one["tid"]]), []).append(one)
    return tracks


def test_a_job_writes_one_timeline_on_one_clock_though_a_workers_is_far_off(tmp_path, monkeypatch):
    def body(rank):
        if rank:
            monotonic = time.monotonic
            time.monotonic = lambda: monotonic() + 86_400
        with kvstore.create() as kv:
            for _ in range(3):
                kv.pushpull(["large", ODD], [np.ones(500_000, np.float32), np.ones(3)], priority=[0, 5])
                kv.all_reduce(np.ones(1))
                kv.next_step()

    monkeypatch.setenv("KV_TRACE", str(tmp_path / "new"))
    with Job(2, 2) as job:
        successes(
            [one.outcome() for one in [job.spawn(lambda rank=rank: body(rank), rank) for rank in (0, 1)]]
        )
        assert job.exit_codes() == [0, 0]

    tracks = read(tmp_path / "new")
    for worker in ("worker 0", "worker 1"):
        assert [span["name"] for span in tracks[worker, "steps"]] == ["step 0", "step 1", "step 2"]
        for key in ("large", ODD):
            spans = tracks[worker, f"key {key!r}"]
            assert [(span["args"]["round"], span["name"]) for span in spans] == list(
                itertools.product((1, 2, 3), ("queued", "push", "round", "pull"))
            )
    work = [span for server in ("server 0", "server 1") for span in tracks[server, "work"]]
    assert sum(span["args"]["bytes"] for span in work if span["name"] == "key 'large'") == 2 * 3 * 2_000_000
    for spans in tracks.values():
        assert all(one["ts"] + one["dur"] <= after["ts"] for one, after in itertools.pairwise(spans))
        assert all(abs(span["ts"]) < 1000e6 for span in spans)


def test_a_timeline_outlives_a_killed_worker_and_takes_in_a_newcomer(tmp_path, monkeypatch):
    def body(kv, door):
        kv.enter()
        while kv.step < 4:
            if kv.step == 1 and kv.rank == 2:
                die()
            kv.pushpull("w", np.ones(3))
            if kv.step == 2:
                door.wait()
            kv.next_step()
        return kv.stats().steps

    monkeypatch.setenv("KV_TRACE", str(tmp_path))
    assert replaced(body, servers=1) == [3, 3, 1]
    assert [span["name"] for span in read(tmp_path)["worker 3", "steps"]] == ["step 3"]


@pytest.mark.parametrize("seed", range(20))
def test_an_offset_follows_a_drifting_clock_through_lopsided_queues(seed):
    choose, offset = random.Random(seed), Offset()
    apart_s, drift = choose.uniform(-1e6, 1e6), choose.uniform(-5e-5, 5e-5)
    for reading in range(1000):
        asked_s = 5000 + reading / 2
        read_s = asked_s + 1e-4 + (choose.uniform(0, 0.025) if reading % 10 else 0)
        offset.add(asked_s, read_s * (1 + drift) + apart_s, read_s + 1e-4)
        assert offset.seconds == pytest.approx(apart_s + drift * read_s, abs=0.5e-3)


def test_processes_that_share_a_clock_have_no_offset():
    offset = Offset()
    offset.add(10.0, 10.009, 10.01)
    assert offset.seconds == 0


def test_a_full_timeline_stays_whole_and_says_so(tmp_path, monkeypatch, caplog):
    monkeypatch.setenv("KV_TRACE", str(tmp_path))
    monkeypatch.setattr(timeline, "TRACE_BYTES_MAX", 20_000)
    with kvstore.create("local") as kv:
        for _ in range(500):
            kv.pushpull("w", np.ones(3))

    assert 10_000 < next(tmp_path.iterdir()).stat().st_size <= 20_000
    assert read(tmp_path)["worker 0", "key 'w'"][0]["name"] == "queued"
    assert ["limit of 20,000 bytes" in line for line in caplog.messages] == [True]


def test_a_folder_that_cannot_be_made_is_named(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("KV_TRACE", str(tmp_path / "file"))
    with pytest.raises(kvstore.KVStoreError, match=r"KV_TRACE: cannot make the folder .*file"):
        kvstore.create("local")
