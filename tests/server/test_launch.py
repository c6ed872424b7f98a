"""`kvserver launch`: what its workers get, what it exits with, and that it leaves nothing behind."""

import json
import shlex
import signal
import socket
import sys

import psutil
import pytest

import kvserver.cli
from kvserver.transport.address import Address
from tests.jobs import KVSERVER, alive, eventually, finish, logged

PRELUDE = """
import json, os, signal, socket, subprocess, sys, time
import numpy, kvstore
rank = int(os.environ["RANK"])
def say(thing):
    os.write(1, json.dumps(thing).encode() + b"\\n")
"""
CAUSE_ENDS_LAST = """
try:
    with kvstore.create() as kv:
        other = kv.all_gather_object(os.getpid())[0]
        sys.exit(3) if rank else kv.barrier()
finally:
    # A process is listed until the launcher has seen it end.
    while rank and os.path.exists(f"/proc/{other}"):
        time.sleep(0.01)
"""


def launch(site, script, servers=1, port=0, **env):
    flags = "--workers=2", f"--servers={servers}", f"--port={port}"
    return site.start(*KVSERVER, "launch", *flags, "--", sys.executable, "-c", PRELUDE + script, env=env)


def test_workers_get_their_job_and_the_variables_of_torchrun(site):
    script = """
with kvstore.create() as kv:
    total = kv.all_reduce(numpy.array(kv.rank + 1)).item()
    # As torch's store does.
    rank or socket.create_server(("127.0.0.1", int(os.environ["MASTER_PORT"]))).close()
say([kv.rank, total, dict(os.environ)])
"""
    result = finish(launch(site, script, servers=2))
    assert result.returncode == 0, result.stderr
    ranks, totals, envs = zip(*sorted(map(json.loads, result.stdout.splitlines())), strict=True)
    assert (ranks, totals) == ((0, 1), (3, 3))
    for rank, env in enumerate(envs):
        assert (env["RANK"], env["LOCAL_RANK"], env["WORLD_SIZE"]) == (str(rank), str(rank), "2")
        assert (env["MASTER_ADDR"], env["MASTER_PORT"]) == ("127.0.0.1", envs[0]["MASTER_PORT"])
        assert len(env["KV_TOKEN"]) >= 32
        assert env["KV_TOKEN"] not in result.stderr


@pytest.mark.parametrize(
    ("script", "code", "words"),
    [
        ("pass", 0, "to watch it"),
        ("kv = kvstore.create(); kv.barrier()", 0, "to watch it"),
        ("sys.exit(3) if rank else kvstore.create()", 3, "failed: rank 1 exited with status 3"),
        ("rank or kvstore.create()", 1, "failed: rank 1 ended without joining"),
        (
            "kv = kvstore.create(); os.kill(os.getpid(), 9) if rank else kv.barrier()",
            137,
            "rank 1 was killed",
        ),
        ("kv = kvstore.create(); kv.barrier(); os._exit(0)", 1, "ended without leaving the job"),
        (CAUSE_ENDS_LAST, 3, "failed: rank 1 exited with status 3"),
    ],
    ids=["no store", "no close", "fails first", "never joins", "killed", "vanishes", "the cause ends last"],
)
def test_it_exits_0_only_if_the_job_succeeded(site, script, code, words):
    result = finish(launch(site, script))
    assert result.returncode == code, result.stderr
    assert words in result.stderr


def test_a_server_that_freezes_at_the_end_does_not_hold_the_launcher(site, monkeypatch):
    monkeypatch.setattr("kvserver.launch.supervision._AFTER_WORKERS_S", 0.1)
    script = """
from kvserver.observe.status import Address, fetch_status
with kvstore.create():
    status = fetch_status(Address.parse(os.environ["KV_ADDRESS"]), os.environ["KV_TOKEN"])
    os.kill(int(status["servers"][1]["process"].split()[1]), signal.SIGSTOP)
"""

    def body():
        lines = logged()
        return kvserver.cli.main(
            ["launch", "--servers=2", "--", sys.executable, "-c", PRELUDE + script]
        ), lines

    code, lines = site.spawn(body).outcome()
    assert code == 1
    assert lines[-1].endswith("server 1)")


def test_a_command_that_does_not_exist(site):
    result = site.run("launch", "--", "./no-such-command")
    assert result.returncode == 1
    assert result.stderr.endswith("cannot run './no-such-command': No such file or directory\n")


def test_a_script_without_python_before_it_gets_a_hint(site):
    assert "put `python` before it" in site.run("launch", "--", "train.py").stderr


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL], ids=lambda one: one.name)
def test_a_signal_to_the_launcher_ends_every_process_and_frees_the_port(site, number):
    script = """
subprocess.Popen(["sleep", "600"])
kv = kvstore.create()
kv.pushpull("w", numpy.ones(100_000))
say([os.environ["KV_ADDRESS"], os.environ["KV_TOKEN"]])
kv.barrier() if rank else time.sleep(600)
"""
    # Once free, a port that is not reserved could go to another test.
    launcher = launch(site, script, servers=2, port=site.reserve()[1].port)
    (address, token), _ = (json.loads(launcher.stdout.readline()) for _ in range(2))
    family = psutil.Process(launcher.pid).children(recursive=True)
    site.callback(lambda: [process.kill() for process in family if alive(process)])
    assert len(family) >= 6
    assert not any(token in word for process in family for word in process.cmdline())
    if number == signal.SIGINT:
        advice = launcher.stderr.readline().decode().partition("to watch it: kvserver ")[2]
        assert site.run(*shlex.split(advice)).stdout.startswith("running, 1 key")

    launcher.send_signal(number)
    eventually(lambda: not any(map(alive, family)), "all children end")
    assert finish(launcher).returncode == (-number if number == signal.SIGKILL else 128 + number)
    socket.create_server(Address.parse(address)).close()
