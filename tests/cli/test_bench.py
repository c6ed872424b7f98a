"""`kvstore bench`, run as a user runs it."""

import json
import math
import os
import subprocess
import sys

import pytest

import kvserver
import kvstore
from benchmarks import network
from kvserver.launch.servers import LocalServers
from kvstore.cli import main
from kvstore.cli.bench import parse_size
from kvstore.cli.gloo import Gloo, Unavailable
from kvstore.cli.measure import measure, through_store
from kvstore.cli.model_shapes import MODELS, parameter_shapes
from kvstore.cli.prediction import Prediction
from tests.jobs import KVSERVER, run_job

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
        assert row["gloo_median_s"] > 0
    assert (document["path"], document["prediction"]) == ("shared memory", None)


def test_it_predicts_a_large_model_from_a_sample():
    arguments = ["--model-size", "4G", "--compute", "0.001", "--rounds", "1", "--no-gloo", "--json"]
    done = subprocess.run([*BENCH, *arguments], capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stderr
    (row,), prediction = map(json.loads(done.stdout).get, ("results", "prediction"))
    assert (row["bytes"], row["gloo_median_s"], prediction["ddp_step_s"]) == (2**27, None, None)
    assert prediction["step_s"] == pytest.approx(32 * row["median_s"])


@pytest.mark.parametrize(
    ("exchange_s", "gloo_s", "steps"), [(3, 4.5, (3, 4, 5.5)), (6, 6, (6, 7, 7)), (0.1, 0.1, (3, 3, 3))]
)
def test_we_overlap_both_passes_and_ddp_one(exchange_s, gloo_s, steps):
    prediction = Prediction.of(1, 3, exchange_s, gloo_s)
    assert (prediction.step_s, prediction.clipped_step_s, prediction.ddp_step_s) == pytest.approx(steps)


def test_where_gloo_cannot_connect_all_workers_go_on_without_it():
    def body(kv):
        with pytest.raises(Unavailable, match=r"rank 0: .*assign"):
            Gloo(kv, "" if kv.rank else "192.0.2.1")
        return kv.all_gather_object(kv.rank)

    assert run_job(body) == [[0, 1]] * 2


@pytest.mark.skipif(not network.available(), reason="needs root or `unshare -Urn`")
def test_across_hosts_gloo_takes_the_same_network():
    with network.Network(2) as hosts:
        address, env = f"{hosts.hosts[0].address}:9091", os.environ | {"KV_TOKEN": "a secret"}
        hosts.hosts[0].popen([*KVSERVER, "serve", "--bind=*:9091", "--workers=2"], env=env)
        command = [*BENCH, "--address", address, "--sizes", "1M", "--rounds", "1", "--json"]
        workers = [host.popen(command, env=env, stdout=subprocess.PIPE) for host in hosts.hosts]
        document = json.loads(b"".join(worker.communicate(timeout=120)[0] for worker in workers))
    assert document["path"] == "network"
    assert document["results"][0]["gloo_median_s"] > 0


def test_in_a_running_job_rank_0_alone_prints_the_table():
    arguments = ["--model", "resnet50", "--rounds", "1", "--compute", "500"]
    (status, table, errors), other = run_workers(arguments, arguments)
    assert status == 0, errors
    _, path, _, row, *_, ours, _, ddp = table.splitlines()
    assert "this measures shared memory" in path
    assert row.split()[:3] == ["resnet50", "161", "102,228,128"]
    assert ours.split() == ["kvstore", "500", "s,", "1.00×", "DDP's", "speed"]
    assert ddp.split() == ["DDP", "on", "Gloo", "500", "s"]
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
        with pytest.raises(kvstore.Mismatch, match=r"tensor 1 of pair.* 1 of 20 sums are wrong"):
            measure(kv, "pair", through_store(kv, "pair", [(3,), (4, 5)]), rounds=1)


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
        ("bench --compute 1", "needs --model or --model-size"),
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
