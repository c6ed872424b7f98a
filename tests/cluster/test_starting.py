"""Starts that used to hang: each now works, or says soon what is in the way, in its launcher's words."""

import json
import re
import sys

import numpy as np
import pytest
import torch.distributed as dist

import kvstore
from kvserver.launch.processes import read_address
from kvserver.limits import START_LOG_S
from tests.cluster.lab import WORKER, await_line, needs_lab, python
from tests.connection.rendezvous.watch import free_ports
from tests.jobs import FORK, PATIENCE_S, finish, logged, successes

ANY_PORT = "--bind=127.0.0.1:0"
REPORT = "kv = kvstore.create(); say(total(), server_hosts()); kv.barrier()"


def take_part(**options):
    with kvstore.create(timeout=PATIENCE_S / 2, **options) as kv:
        return kv.all_reduce(np.ones(1)).item()


@pytest.fixture
def torchrun_env():
    """For two nodes of one worker. We stand in for the agent that holds the store."""
    store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    shared = {
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(store.port),
        "TORCHELASTIC_USE_AGENT_STORE": "True",
    }
    shared |= {
        "WORLD_SIZE": "2",
        "GROUP_WORLD_SIZE": "2",
        "LOCAL_WORLD_SIZE": "1",
        "TORCHELASTIC_RUN_ID": "none",
    }
    yield [{**shared, "RANK": rank} for rank in "01"]
    del store


@pytest.mark.parametrize("rank", [0, 1])
@pytest.mark.parametrize("servers_run", [True, False])
def test_kv_address_on_only_one_node_is_named_on_both(site, torchrun_env, monkeypatch, rank, servers_run):
    monkeypatch.setattr("kvstore.connection.rendezvous.dedicated_servers._COMPARE_AFTER_S", 0.3)
    address = site.serve(ANY_PORT, "--workers=2")[1] if servers_run else str(site.reserve()[1])
    torchrun_env[rank]["KV_ADDRESS"] = address
    for worker in [site.spawn(take_part, **env) for env in torchrun_env]:
        error = worker.outcome()
        assert isinstance(error, kvstore.Mismatch), error
        assert f"KV_ADDRESS is set for some workers, but not for rank {1 - rank}" in str(error)


def test_workers_that_all_have_kv_address_wait_for_late_servers(site, torchrun_env, monkeypatch):
    monkeypatch.setattr("kvstore.connection.rendezvous.dedicated_servers._COMPARE_AFTER_S", 0)
    _, address = site.reserve()
    workers = [site.spawn(take_part, KV_ADDRESS=str(address), **env) for env in torchrun_env]
    site.serve(f"--bind={address}", "--workers=2")
    assert successes([worker.outcome() for worker in workers]) == [2, 2]


@pytest.mark.parametrize(
    ("launcher", "words"),
    [
        ("torchrun", "torchrun's output on the node with --node-rank 1"),
        ("slurm", "srun's task 1"),
        ("mpi", "mpirun's"),
        ("dedicated", "1 of 2 workers (rank 1) to join"),
    ],
)
def test_who_is_missing_is_logged_early_in_the_launchers_words(
    site, torchrun_env, monkeypatch, launcher, words
):
    assert START_LOG_S <= 20, "that leaves a process 10 s of the promised 30 to start"
    for module in ("kvserver.deadline", "kvstore.connection.waiting"):
        monkeypatch.setattr(f"{module}.START_LOG_S", 0.1)
    master = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_ports())}
    env = {
        "torchrun": lambda: torchrun_env[0],
        "slurm": lambda: {"SLURM_PROCID": "0", "SLURM_STEP_NUM_TASKS": "2", **master},
        "mpi": lambda: {"OMPI_COMM_WORLD_RANK": "0", "OMPI_COMM_WORLD_SIZE": "2", **master},
        "dedicated": lambda: {"KV_ADDRESS": site.serve(ANY_PORT, "--workers=2")[1], "KV_RANK": "0"},
    }[launcher]()
    has_said = FORK.Event()

    def body():
        logged(lambda line: "rank 1" in line and words in line and has_said.set())
        take_part()

    site.spawn(body, **env)
    assert has_said.wait(20)


def test_all_servers_say_whom_they_wait_for(site):
    code = "from kvserver import limits; limits.START_LOG_S = 0.1; from kvserver import cli; cli.main()"
    first = site.start(sys.executable, "-c", code, "serve", ANY_PORT, "--workers=2", "--servers=3")
    second, _ = site.serve("--join", read_address(first))
    for server in (first, second):
        await_line(server.stderr, "waiting for 2 of 2 workers (rank 0, rank 1) and 1 of 3 servers to join")


def test_after_a_restart_by_torchrun_servers_that_have_gone_are_blamed(site, torchrun_env, monkeypatch):
    monkeypatch.setattr("kvstore.connection.rendezvous.dedicated_servers._RESTART_S", 0.2)
    restarted = {"TORCHELASTIC_RESTART_COUNT": "1", "KV_ADDRESS": str(site.reserve()[1])}
    assert "Start server 0 with --persistent" in str(
        site.spawn(take_part, **torchrun_env[1], **restarted).outcome()
    )

    restarted["KV_ADDRESS"] = site.serve(ANY_PORT, "--persistent")[1]
    workers = [site.spawn(take_part, **env, **restarted) for env in torchrun_env]
    assert successes([worker.outcome() for worker in workers]) == [2, 2]


def test_a_token_in_quotes_and_a_token_file_in_the_home_folder_are_the_clean_ones(site, tmp_path):
    (tmp_path / "t").write_text("sesame\n")
    _, address = site.serve(ANY_PORT, "--workers=3", "--token-file=~/t", env={"HOME": str(tmp_path)})
    forms = "sesame", '"sesame"', " 'sesame'\r"
    workers = [site.spawn(take_part, KV_ADDRESS=address, KV_TOKEN=token) for token in forms]
    assert successes([worker.outcome() for worker in workers]) == [3] * 3


@pytest.mark.parametrize(
    ("flags", "least"),
    [
        ("--max-memory 8000", "must be over 96M"),
        ("--max-memory 100M --shards 2", "must be over 192M"),
        ("--heartbeat-timeout 0.01", "at least 0.4 seconds"),
    ],
)
def test_a_limit_that_cannot_work_is_refused_with_the_least_value(site, flags, least):
    result = site.run("serve", ANY_PORT, "--workers=1", *flags.split())
    assert (result.returncode, least in result.stderr) == (2, True), result.stderr


@needs_lab
def test_servers_told_a_name_that_is_loopback_on_their_host_listen_where_others_reach_them(make_lab):
    lab = make_lab(2, ssh=False)
    lab.name_itself_loopback("host1")
    alone = lab.kv("serve", "--bind host1:7000 --workers 1", on="host1")
    assert "127.0.1.1 here, so no other machine can connect" in await_line(alone.stderr, "loopback")

    env = {"KV_TOKEN": "sesame", "KV_ADDRESS": "host1:9091"}
    for flags in ("--bind host1:9091 --workers 1 --servers 2", "--join host1:9091"):
        read_address(lab.kv("serve", flags, on="host1", **env))
    result = finish(lab.start(*python(REPORT), on="host2", RANK="0", **env))
    assert json.loads(result.stdout or "0") == [[1], ["host1", "host1"]], result.stderr


@needs_lab
def test_under_torchrun_hosts_that_accept_no_connections_train_and_serve_nothing(make_lab):
    """Rank 0's host has only torchrun's port open, so another must run the coordinator."""
    lab, names = make_lab(4, ssh=False), ["host1", "host2", "host3"]
    lab.accept_only("host1", "29500")
    lab.hide_behind_nat("host3", "host4")
    (lab.folder / "train.py").write_text(WORKER + REPORT)
    torchrun = "python", "-m", "torch.distributed.run", "--nnodes=3", "--master-addr=host1"
    nodes = [
        lab.start(*torchrun, f"--node-rank={rank}", "train.py", on=name) for rank, name in enumerate(names)
    ]
    results = list(map(finish, nodes))

    for result in results:
        assert (result.returncode, json.loads(result.stdout or "0")) == (0, [[6], ["host2"]]), result.stderr
    assert re.search("host1 will train, but run no server.*use KV_PORT=9091", results[0].stderr)
    assert re.search("host3 will train, but run no server.*behind NAT", results[0].stderr)
    lab.assert_nothing_is_left()


@needs_lab
def test_if_no_host_can_be_reached_every_worker_says_which_port_to_open(make_lab):
    lab = make_lab(2, ssh=False)
    for name in lab.hosts:
        lab.accept_only(name, "29500")
    for result in map(finish, lab.as_torchrun(python(REPORT), list(lab.hosts), KV_PORT="7000")):
        assert result.returncode == 1
        assert re.search("ServerLost: .*host2 cannot connect to host1 .*Open TCP port 7001", result.stderr)


@needs_lab
def test_a_job_on_a_long_path_names_the_tcp_buffer_that_holds_it_back(make_lab):
    lab = make_lab(2, ssh=False, delay_ms=20)
    env = {"KV_TOKEN": "sesame", "KV_ADDRESS": "host1", "KV_PACK": "0"}
    lab.hosts["host2"].shell("echo 4096 16384 131072 > /proc/sys/net/ipv4/tcp_wmem")
    read_address(lab.kv("serve", "--bind host1 --workers 1", on="host1", **env))
    worker = lab.start(
        *python("kv = kvstore.create()\nfor _ in range(20): total()"), on="host2", RANK="0", **env
    )
    assert "sysctl -w net.ipv4.tcp_wmem=" in await_line(
        worker.stderr, "TCP may not fill the link to 10.77.0.2"
    )
