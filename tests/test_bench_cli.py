"""`kvstore bench`, run as a user runs it."""

import json
import math
import os
import subprocess
import sys

import pytest

import kvserver
import kvstore
from kvserver.launch.servers import LocalServers
from kvstore.cli import main
from kvstore.cli.bench import parse_size
from kvstore.cli.measure import measure
from kvstore.cli.shapes import MODELS, parameter_shapes

BENCH = [sys.executable, "-m", "kvstore", "bench"]


def run_workers(*arguments_by_rank):
    """Run a bench for each list of arguments against running servers. Return each (status, out, err)."""
    with LocalServers(len(arguments_by_rank), 1) as servers:
        workers = []
        for rank, arguments in enumerate(arguments_by_rank):
            env = os.environ | servers.env(rank)
            command = [*BENCH, "--address", env.pop("KV_ADDRESS"), *arguments]
            pipe = subprocess.PIPE
            workers.append(subprocess.Popen(command, env=env, stdout=pipe, stderr=pipe, text=True))
        outputs = [worker.communicate(timeout=60) for worker in workers]
    return [(worker.returncode, *output) for worker, output in zip(workers, outputs, strict=True)]


@pytest.mark.parametrize(
    ("model", "tensors", "values", "billion_multiply_adds"),
    [("resnet50", 161, 25_557_032, 4.1), ("vgg19", 38, 143_667_240, 19.6), ("gpt2", 148, 124_439_808, 145.8)],
)
def test_shapes_are_those_of_the_real_models(model, tensors, values, billion_multiply_adds):
    shapes = parameter_shapes(MODELS[model]())
    assert len(shapes) == tensors
    assert sum(map(math.prod, shapes.values())) == values
    assert round(sum(layer.multiply_adds for layer in MODELS[model]()) / 1e9, 1) == billion_multiply_adds


def test_it_starts_a_job_and_prints_only_json():
    arguments = ["--workers", "3", "--servers", "2", "--sizes", "4", "1M", "--rounds", "3", "--json"]
    done = subprocess.run([*BENCH, *arguments], capture_output=True, text=True, timeout=60)
    assert done.returncode == 0, done.stderr
    document = json.loads(done.stdout)
    assert (document["workers"], document["rounds"]) == (3, 3)
    assert [(row["name"], row["bytes"]) for row in document["results"]] == [("4 B", 4), ("1 MiB", 2**20)]
    for row in document["results"]:
        assert 0 < row["min_s"] <= row["median_s"] <= row["max_s"]
        assert row["bytes_per_s"] == pytest.approx(row["bytes"] / row["median_s"])


def test_in_a_running_job_rank_0_alone_prints_the_table():
    arguments = ["--model", "resnet50", "--rounds", "1"]
    (status, table, errors), other = run_workers(arguments, arguments)
    assert status == 0, errors
    assert table.splitlines()[-1].split()[:3] == ["resnet50", "161", "102,228,128"]
    assert other[:2] == (0, "")


def test_under_a_launcher_it_is_a_worker_of_that_job():
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    command = [*torchrun, "--nproc-per-node=3", "-m", "kvstore", "bench", "--sizes", "1K", "--json"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout)["workers"] == 3


def test_workers_with_different_options_are_all_told():
    for status, _, errors in run_workers(["--sizes", "1K"], ["--sizes", "2K"]):
        assert status == 1
        assert "10 rounds of 1 KiB, but rank 1 10 rounds of 2 KiB" in errors
        assert "Traceback" not in errors


def test_one_wrong_sum_fails_the_measurement(monkeypatch):
    with kvstore.create("local") as kv:
        pushpull = kv.pushpull

        def corrupting_pushpull(keys, arrays, priority):
            pushpull(keys, arrays, priority=priority)
            arrays[1][2, 3] += 1

        monkeypatch.setattr(kv, "pushpull", corrupting_pushpull)
        with pytest.raises(kvstore.Mismatch, match=r"'pair/1'.* 1 of 20 sums are wrong"):
            measure(kv, "pair", [(3,), (4, 5)], rounds=1)


@pytest.mark.parametrize(
    ("text", "size"), [("512", 512), ("4k", 4096), ("4 KiB", 4096), ("16MB", 2**24), (" 1G ", 2**30)]
)
def test_sizes_may_be_spelled_in_the_usual_ways(text, size):
    assert parse_size(text) == size


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        ("", "required: COMMAND"),
        ("bench --sizes big", "expected a size such as"),
        ("bench --sizes 6", "multiple of 4 bytes"),
        ("bench --sizes 0", "expected a size such as"),
        ("bench --sizes 999G", "up to 16G"),
        ("bench --model alexnet", "resnet50"),
        ("bench --model gpt2 --sizes 4K", "not allowed with"),
        ("bench --workers 0", "from 1 to"),
        ("bench --rounds 1.5", "whole number"),
        ("bench --address localhost:1 --servers 2", "cannot go with"),
    ],
)
def test_bad_arguments_are_explained(arguments, complaint, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(arguments.split())
    assert complaint in capsys.readouterr().err


def test_version(capsys):
    with pytest.raises(SystemExit, match="0"):
        main(["--version"])
    assert capsys.readouterr().out == f"kvstore {kvserver.__version__}\n"
