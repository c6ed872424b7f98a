"""Settings as people type them, and signals and limits as schedulers give them."""

import os
import signal
import sys

import numpy as np
import psutil
import pytest
import torch

import kvstore
from kvserver.launch.processes import read_address
from kvserver.transport.auth import users_token
from tests.jobs import FORK, KVSERVER, PATIENCE_S, Job, eventually, finish, run_job, successes
from tests.server.test_encryption import ANY_PORT, take_part

STOPPABLE = """
import os, sys, time, kvstore
with kvstore.create() as kv:
    timer = kvstore.StopTimer(kv, on_sigterm=True)
    kv.barrier()
    if kv.is_main:
        print("training", flush=True)
    while not timer.should_stop():
        time.sleep(0.01)
    kv.save_checkpoint(sys.argv[1], "saved")
"""


def saved(path):
    return kvstore.create("local").load_checkpoint(path, strict=False)


@pytest.mark.parametrize("text", ["false", " Off ", '"0"'])
def test_switches_as_people_write_them(text):
    def body(kv):
        return kv._engine.hello.sums_on_host, any(peer.shared for peer in kv._engine._port._peers.values())

    assert run_job(body, workers=1, env={"KV_SHM": text, "KV_HOST_SUM": text}) == [(False, False)]


@pytest.mark.parametrize("name", ["KV_SHM", "KV_HOST_SUM"])
def test_a_switch_that_means_nothing_is_refused(monkeypatch, name):
    monkeypatch.setenv(name, "maybe")
    with pytest.raises(kvstore.Mismatch, match=f"{name} must be 1 or 0, not 'maybe'"):
        kvstore.create(address="127.0.0.1:1", timeout=1)


@pytest.mark.parametrize("name", ["timeout", "heartbeat_timeout"])
def test_a_time_beyond_all_timers_is_refused_and_the_limit_works(site, name):
    with pytest.raises(kvstore.Mismatch, match="up to 1,000,000,000"):
        kvstore.create(**{name: 1e12})
    assert "up to 1,000,000,000" in site.run("serve", f"--{name.replace('_', '-')}=1e12").stderr
    assert run_job(lambda kv: kv.all_reduce(np.ones(1)), **{name: 1e9}) == [2, 2]


def test_a_token_read_from_a_file_with_a_byte_order_mark(site, tmp_path):
    (path := tmp_path / "token").write_text("sesame\r\n", "utf-8-sig")
    _, address = site.serve(ANY_PORT, "--workers=2", "--token-file", path)
    workers = [
        site.spawn(lambda token=token: take_part(address=address, token=token))
        for token in ("sesame", path.read_text("utf-8"))
    ]
    assert successes([worker.outcome() for worker in workers]) == [{3}] * 2


def test_without_a_token_a_job_is_its_users_alone(site, tmp_path, monkeypatch):
    _, address = site.serve(ANY_PORT, "--workers=1")
    with monkeypatch.context() as another_user:
        another_user.setattr("tempfile.tempdir", str(tmp_path))
        assert isinstance(site.spawn(take_part, KV_ADDRESS=address).outcome(), kvstore.AuthError)
        (path,) = tmp_path.glob("*/*")
        assert (path.read_text(), (path.stat().st_mode | path.parent.stat().st_mode) & 0o077) == (
            users_token(),
            0,
        )
    assert site.spawn(take_part, KV_ADDRESS=address).outcome() == {1}


def test_the_limit_on_open_files_is_raised_or_named(site):
    def serve(limits):
        return site.start(
            "sh", "-c", f'{limits} && exec "$@"', "sh", *KVSERVER, "serve", ANY_PORT, "--workers=500"
        )

    refused = finish(serve("ulimit -n 1024"))
    assert refused.returncode == 1
    assert "open files, and this process may have 1,024. Raise the limit with `ulimit -n`" in refused.stderr
    server = serve("ulimit -n 4096 && ulimit -S -n 1024")
    read_address(server)
    assert psutil.Process(server.pid).rlimit(psutil.RLIMIT_NOFILE) == (4096, 4096)


@pytest.mark.parametrize("number", [signal.SIGUSR1, signal.SIGTERM], ids=lambda number: number.name)
def test_slurm_signals_every_process_of_a_launch_and_the_job_saves(site, tmp_path, number):
    command = (
        *KVSERVER,
        "launch",
        "--workers=2",
        "--servers=2",
        "--",
        sys.executable,
        "-c",
        STOPPABLE,
        tmp_path,
    )
    launcher = site.start(*command, env={"SLURM_JOB_ID": "1"})
    assert launcher.stdout.readline() == b"training\n"
    for process in [*psutil.Process(launcher.pid).children(recursive=True)[::-1], launcher]:
        os.kill(process.pid, number)
    assert finish(launcher).returncode == 128 + number
    assert saved(tmp_path) == "saved"


@pytest.mark.parametrize("boundary_first", [True, False])
def test_a_preemption_that_reaches_an_elastic_job_bit_by_bit_ends_in_a_checkpoint(tmp_path, boundary_first):
    training = FORK.Event()

    def body(kv):
        timer = kvstore.StopTimer(kv, on_sigterm=True)
        kv.barrier()
        training.set()
        while True:
            if boundary_first:
                kv.next_step()
            if timer.should_stop():
                break
            if not boundary_first:
                kv.next_step()
        kv.save_checkpoint(tmp_path, "saved")

    with Job(3, workers_min=3) as job:
        workers = job.start(body)
        assert training.wait(PATIENCE_S)
        for worker in workers:
            os.kill(worker.process.pid, signal.SIGTERM)
            successes([worker.outcome()])
            if worker is not workers[-1]:
                eventually(lambda: job.status()["waiting_for"], "the others wait for more workers")
        assert job.exit_codes() == [0]
    assert saved(tmp_path) == "saved"


FREEZING = """
import os, signal, kvstore
with kvstore.create(heartbeat_timeout=6) as kv:
    kv.barrier()
    if kv.rank == 1:
        os.kill(os.getpid(), signal.SIGSTOP)
"""


def test_a_worker_that_freezes_while_the_others_close_is_the_one_blamed(site):
    result = site.run("launch", "--workers=2", "--", sys.executable, "-c", FREEZING)
    assert result.returncode == 1
    assert "the job failed: rank 1 (pid" in result.stderr
    assert "it is frozen" in result.stderr


def test_a_killed_worker_is_said_to_have_died_with_no_word_of_join():
    def body(kv):
        model = kvstore.DistributedDataParallel(torch.nn.Linear(1, 1), kv)
        model(torch.ones(1)).backward()
        kv.barrier()
        if kv.rank == 1:
            eventually(lambda: job.status()["workers"][0]["waiting_for"], "rank 0 waits")
            os.kill(os.getpid(), signal.SIGKILL)
        model(torch.ones(1)).backward()

    with Job() as job:
        error = job.start(body)[0].outcome()
    assert "died or lost its connection" in str(error)
    assert "join" not in str(error)
