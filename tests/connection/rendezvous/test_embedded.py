"""Embedded servers, with forked workers whose launcher variables are set by hand."""

import contextlib
import json
import os
import secrets
import signal
import socket
import time

import numpy as np
import psutil
import pytest
import torch
import torch.distributed as dist

import kvstore
from kvserver.launch.servers import LocalServers
from kvserver.transport.auth import users_token
from kvstore.connection.rendezvous import launcher_store
from tests.connection.rendezvous.watch import assert_servers_end, free_ports, listening, servers
from tests.jobs import FORK, Worker, eventually, successes


def slurm(workers, nodes=1, **more):
    step = {"SLURM_STEP_NUM_TASKS": str(workers), "SLURM_STEP_NUM_NODES": str(nodes), "SLURM_STEP_ID": "0"}
    step["SLURM_JOB_ID"] = str(secrets.randbelow(10**9))
    return [{**step, "SLURM_PROCID": str(rank), **more} for rank in range(workers)]


def master():
    return {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_ports())}


@pytest.fixture
def start(tmp_path, monkeypatch):
    """Starts `body()` once for each environment."""
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    with contextlib.ExitStack() as cleanup:

        def start(body, envs):
            workers = [Worker(body, env) for env in envs]
            for worker in workers:
                cleanup.callback(worker.kill)
            return workers

        yield start


@pytest.fixture
def run(start):
    return lambda body, envs: [worker.outcome() for worker in start(body, envs)]


def join(timeout=60, **options):
    with kvstore.create(timeout=timeout, **options) as kv:
        return kv.rank, kv.num_workers, kv.pushpull("sum", np.ones(1)).item()


def test_a_slurm_step_on_one_node_needs_nothing_and_can_create_again_on_the_same_ports(run, tmp_path):
    port = free_ports(2)

    def body():
        with kvstore.create(timeout=60) as kv:
            ports = [listening(server) for server in servers()]
            kv.barrier()
        return ports, join(), join()

    for rank, seen in enumerate(successes(run(body, slurm(3, KV_PORT=str(port))))):
        assert seen == ([[["127.0.0.1", port], ["127.0.0.1", port + 1]]], (rank, 3, 3), (rank, 3, 3))
    assert [path.name for path in tmp_path.glob("kvstore-*/*")] == ["token"]
    assert_servers_end()


def test_an_argument_outranks_kv_rank_which_outranks_the_launcher(run):
    envs = [{**env, "KV_RANK": rank} for env, rank in zip(slurm(3), "201", strict=True)]

    def body():
        return join()[0], join(rank=(int(os.environ["KV_RANK"]) + 2) % 3)[0]

    assert run(body, envs) == [(2, 1), (0, 2), (1, 0)]


def test_dedicated_servers_get_the_launchers_ranks_and_check_its_size(run):
    with LocalServers(2, 1) as job:
        there = {"KV_ADDRESS": job.address, "KV_TOKEN": job.token}
        (error,) = run(join, slurm(3, nodes=3, **there)[:1])
        assert isinstance(error, kvstore.Mismatch)
        assert "launcher started 3 workers, but the servers expect 2" in str(error)
        assert run(join, slurm(2, nodes=2, **there)[::-1]) == [(1, 2, 2), (0, 2, 2)]


def test_the_worker_that_started_the_server_stays_for_it_so_that_its_container_does(start):
    first_has_ended = FORK.Event()

    def body():
        with kvstore.create(timeout=60) as kv:
            kv.init("kept", np.arange(3.0))
            if kv.rank == 1:
                first_has_ended.wait()
                # Several of the ticks at which a server looks for its parent.
                time.sleep(1)
                return kv.pull("kept").tolist()
        return None

    first, second = start(body, slurm(2))
    assert first._pipe.poll(60), "its script has ended"
    first.process.join(1)
    assert first.process.is_alive()
    for server in servers():
        server.terminate()  # As Slurm does to all of a step's processes before it preempts them.
    first_has_ended.set()
    assert second.outcome() == [0, 1, 2]
    assert (first.outcome(), first.process.exitcode) == (None, 0)
    assert_servers_end()


@pytest.mark.parametrize("victims", [[0], [1], [0, 1]])
def test_the_server_ends_when_workers_are_killed(start, victims):
    def body():
        with kvstore.create(timeout=60) as kv:
            kv.barrier()
            if kv.rank in victims:
                os.kill(os.getpid(), signal.SIGKILL)
            kv.barrier()

    for rank, worker in enumerate(start(body, slurm(2))):
        assert isinstance(worker.outcome(), type(None) if rank in victims else kvstore.WorkerLost)
    assert_servers_end()


def half_formed(start, tmp_path, body):
    """Rank 0 has started its server, and rank 1 is frozen before it could join."""
    envs = slurm(3)
    first, frozen = start(body, envs[:2])
    eventually(lambda: list(tmp_path.glob("kvstore-*/*.answer.*.1")), "rank 1 answers")
    psutil.Process(frozen.process.pid).suspend()
    (last,) = start(body, envs[2:])
    eventually(lambda: list(tmp_path.glob("kvstore-*/*.reply.*")), "rank 0 replies")
    assert any(map(listening, servers()))
    return first, last


def test_the_server_ends_when_its_worker_is_killed_before_the_job_has_begun(start, tmp_path):
    first, last = half_formed(start, tmp_path, join)
    first.kill()
    last.kill()
    assert_servers_end()


def test_the_server_ends_when_create_fails_in_a_worker_that_lives_on(start, tmp_path):
    def body():
        with pytest.raises(KeyboardInterrupt):
            join()
        assert_servers_end()
        return "alive"

    first, _ = half_formed(start, tmp_path, body)
    os.kill(first.process.pid, signal.SIGINT)
    assert first.outcome() == "alive"


def test_a_process_group_made_later_shares_the_port_of_the_store(run):
    def body():
        with kvstore.create(timeout=60) as kv:
            dist.init_process_group("gloo", rank=kv.rank, world_size=kv.num_workers)
            total = torch.ones(1)
            dist.all_reduce(total)
            return kv.all_reduce(total).item()

    assert successes(run(body, slurm(2, nodes=2, **master()))) == [4, 4]


def test_a_process_group_is_enough_and_outranks_the_launcher_of_its_parent(run, tmp_path):
    def body():
        dist.init_process_group("gloo", f"file://{tmp_path}/group", rank=int(os.environ["N"]), world_size=2)
        return join()

    (task,) = slurm(1)
    assert successes(run(body, [{**task, "N": "0"}, {**task, "N": "1"}])) == [(0, 2, 2), (1, 2, 2)]


def test_the_notes_of_an_earlier_attempt_mislead_nobody_and_no_token_stays_in_the_store(start):
    where = master()
    store = dist.TCPStore("127.0.0.1", int(where["MASTER_PORT"]), is_master=True, wait_for_workers=False)
    agent = {**where, "WORLD_SIZE": "3", "TORCHELASTIC_USE_AGENT_STORE": "True"}
    envs = [{**agent, "RANK": str(rank)} for rank in range(3)]

    def note(key):
        # The store's own `wait` and `get` also return when a worker merely looks for the key.
        eventually(lambda: store.check([f"kvstore/{key}"]), key)
        return json.loads(store.get(f"kvstore/{key}"))

    earlier = start(join, envs[:2])
    old = f"answer.{note('call')}"
    note(f"{old}.1")
    for worker in earlier:
        worker.kill()
    followers = start(join, envs[1:])
    note(f"{old}.2")
    workers = start(join, envs[:1]) + followers

    assert [worker.outcome() for worker in workers] == [(rank, 3, 3) for rank in range(3)]
    assert store.num_keys() == 2, "only the answers to the old call are left"


@pytest.mark.parametrize(
    ("present", "nodes", "lacking"),
    [([0], 1, "rank 1, rank 2 to call"), ([1], 1, "rank 0 to call"), ([1], 2, "to open the store at 127")],
)
def test_a_timeout_says_who_is_absent(run, present, nodes, lacking):
    envs = slurm(3, nodes, **master())
    (error,) = run(lambda: join(timeout=0.3), [envs[rank] for rank in present])
    assert isinstance(error, kvstore.Timeout)
    assert lacking in str(error)
    assert not servers()


def test_a_worker_that_waits_behind_rank_0_names_the_absent_one_too(start, tmp_path):
    envs = slurm(3)
    start(join, envs[:1])
    eventually(lambda: list(tmp_path.glob("kvstore-*/*.call")), "rank 0 calls")
    assert "waiting for rank 2 to call" in str(start(lambda: join(timeout=0.3), envs[1:2])[0].outcome())


def test_a_store_that_never_answers_is_a_timeout(run):
    with socket.create_server(("127.0.0.1", 0)) as mute:
        envs = slurm(2, nodes=2, MASTER_ADDR="127.0.0.1", MASTER_PORT=str(mute.getsockname()[1]))
        (error,) = run(lambda: join(timeout=0.3), envs[1:])
    assert isinstance(error, kvstore.Timeout)
    assert "an answer from the store at 127.0.0.1" in str(error)


def test_a_taken_port_is_named_to_every_worker(run, monkeypatch):
    monkeypatch.setattr("kvserver.launch.hosted_server._PORT_WAIT_S", 0.1)
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        for error in run(join, slurm(2, KV_PORT=str(port))):
            assert f"cannot listen on 127.0.0.1:{port}: Address already in use" in str(error)


def test_a_token_that_only_some_workers_have_is_an_error_for_all(run):
    envs = slurm(2)
    envs[0]["KV_TOKEN"] = "secret"
    for error in run(join, envs):
        assert isinstance(error, kvstore.AuthError)
        assert "not for rank 1" in str(error)


def test_one_worker_that_asks_for_encryption_gets_it_for_the_whole_job(run):
    def body():
        with kvstore.create(timeout=60) as kv:
            return kv._engine._control.job_settings.encrypted, kv.pushpull("sum", np.ones(1)).item()

    envs = slurm(2, KV_ENCRYPT="0", KV_PORT="tcp://10.0.0.1:9091")
    assert successes(run(body, envs)) == [(False, 2)] * 2
    envs[1]["KV_ENCRYPT"] = "1"
    assert successes(run(body, envs)) == [(True, 2)] * 2


@pytest.mark.parametrize("one_machine", [False, True])
def test_the_token_is_never_in_the_launchers_store(run, monkeypatch, one_machine):
    def body():
        def note(board, key, value):
            notes.append(value.decode())
            real(board, key, value)

        notes, real = [], launcher_store.TorchStore.set
        monkeypatch.setattr(launcher_store.TorchStore, "set", note)
        with kvstore.create(timeout=60) as kv:
            kv.barrier()
            return kv._engine._token, notes

    shared = {**master(), "WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": str(1 + one_machine)}
    (token, first), (same, second) = successes(run(body, [{**shared, "RANK": rank} for rank in "01"]))
    assert (token == same, len(token), len(first)) == (True, 0 if one_machine else 64, 3)
    token = token or users_token()
    assert not [note for note in first + second if token in note or token.encode().hex() in note]


def test_a_rank_0_that_fails_keeps_its_store_open_until_the_others_have_read_why(run, monkeypatch):
    def body():
        if os.environ["SLURM_PROCID"] == "1":
            monkeypatch.setattr("kvserver.deadline._PAUSE_S_MIN", 1.0)
        return join()

    envs = slurm(2, nodes=2, **master())
    envs[0]["KV_TOKEN"] = secrets.token_hex()
    for error in run(body, envs):
        assert isinstance(error, kvstore.AuthError)
        assert "not for rank 1" in str(error)


def test_a_meeting_place_that_others_can_read_is_refused(run, tmp_path):
    (tmp_path / f"kvstore-{os.getuid()}").mkdir()
    (tmp_path / f"kvstore-{os.getuid()}").chmod(0o755)
    assert "a directory that only you can use" in str(run(join, slurm(2)[:1])[0])


@pytest.mark.parametrize(
    ("env", "text"),
    [
        (slurm(2, nodes=2)[1], "Set MASTER_ADDR"),
        ({"OMPI_COMM_WORLD_RANK": "0", "OMPI_COMM_WORLD_SIZE": "4"}, "Set MASTER_ADDR"),
        ({"PMI_RANK": "0", "PMI_SIZE": "4", "MPI_LOCALNRANKS": "2"}, "Set MASTER_ADDR"),
        ({"RANK": "0", "WORLD_SIZE": "2"}, "Set MASTER_ADDR"),
        ({"RANK": "2", "WORLD_SIZE": "2"}, "rank 2 of 2"),
        ({"RANK": "one", "WORLD_SIZE": "2"}, "RANK must be a whole number"),
        (slurm(2, nodes=2, MASTER_ADDR="127.0.0.1", MASTER_PORT="0")[0], "MASTER_PORT must be"),
        (slurm(2, KV_PORT="65535")[0], "KV_PORT must be"),
        (slurm(2, KV_INTERFACE="absent0")[0], "Its interfaces are lo"),
        (slurm(2, KV_INTERFACE="0.0.0.0")[0], "neither an address"),
    ],
)
def test_bad_variables_are_named(run, env, text):
    (error,) = run(join, [env])
    assert isinstance(error, kvstore.Mismatch)
    assert text in str(error)
