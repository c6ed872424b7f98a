"""Jobs started by the real torchrun and mpirun."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from benchmarks.network import INTERFACE, Network, available
from kvserver.transport.auth import users_token
from tests.connection.rendezvous.watch import assert_servers_end, processes, servers
from tests.jobs import PATIENCE_S, eventually

ROOT = Path(__file__).parents[3]
TORCHRUN = [sys.executable, "-m", "torch.distributed.run"]
MPICH = str(Path(sys.executable).with_name("mpirun"))
# The wheels of the two MPIs install the same commands, so this one has to come from elsewhere.
OPEN_MPI = os.environ.get("OPEN_MPIRUN") or shutil.which("mpirun.openmpi")
PIPES = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True, "cwd": ROOT}

needs_namespaces = pytest.mark.skipif(
    not available(), reason="network namespaces need root or `unshare -Urn`"
)


def worker(story, directory):
    return ["-m", "tests.connection.rendezvous.worker", story, str(directory)]


def finish(launcher):
    output = launcher.communicate(timeout=PATIENCE_S)[0]
    assert launcher.returncode == 0, output
    return output


def reports(directory, workers):
    seen = [json.loads((directory / f"{rank}.json").read_text()) for rank in range(workers)]
    for one in seen:
        assert (one["workers"], one["total"]) == (workers, [workers * (workers + 1) / 2])
    return seen


def test_torchrun_on_one_host_beside_a_process_group(tmp_path):
    command = [*TORCHRUN, "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"]
    output = finish(subprocess.Popen([*command, *worker("with_process_groups", tmp_path)], **PIPES))

    for seen in reports(tmp_path, 2):
        assert (seen["gloo"], seen["shares"]) == (2, [[0, 2, 4], [1, 3, 5]])
    (server,) = seen["servers"]
    assert [host for host, _ in server["listening"]] == ["127.0.0.1"] * 2
    assert not server["has_torch"]
    assert users_token() not in server["command"] + output
    assert_servers_end()


@needs_namespaces
def test_two_torchrun_nodes_resume_after_a_restart_on_the_same_ports(tmp_path):
    command = [*TORCHRUN, "--nnodes=2", "--nproc-per-node=1", "--max-restarts=2", "--master-addr=host0"]
    with Network(2) as network:
        # As on Debian, where a machine's own name stands for loopback.
        network.hosts[0].shell("echo 127.0.1.1 host0 localhost > /etc/hosts")
        nodes = [
            host.popen(
                [*command, f"--node-rank={index}", *worker("killed_once", tmp_path)],
                env={**os.environ, "KV_PORT": "7000"},
                **PIPES,
            )
            for index, host in enumerate(network.hosts)
        ]
        output = "".join(map(finish, nodes))
        assert_servers_end()

    assert (tmp_path / "killed").exists()
    seen = reports(tmp_path, 2)
    assert [(one["local_rank"], one["progress"]) for one in seen] == [(0, 2), (0, 2)]
    assert sorted(server["listening"] for server in seen[0]["servers"]) == [
        [["10.77.0.1", 7000], ["10.77.0.1", 7001]],
        [["10.77.0.2", 7001]],
    ]
    assert seen[0]["servers"][0]["token"] not in output


@needs_namespaces
def test_slurm_tasks_on_two_hosts_with_their_own_token_and_interface(tmp_path):
    step = {
        "SLURM_STEP_NUM_TASKS": "2",
        "SLURM_STEP_NUM_NODES": "2",
        "SLURM_JOB_ID": "7",
        "SLURM_STEP_ID": "0",
    }
    env = {**os.environ, **step, "MASTER_ADDR": "host0", "KV_TOKEN": "our own"}
    with Network(2) as network:
        tasks = []
        for rank, host in enumerate(network.hosts):
            host.shell(f"ip address add 10.78.0.{rank + 1}/24 dev {INTERFACE} label {INTERFACE}:fast")
            env |= {"SLURM_PROCID": str(rank), "KV_INTERFACE": f"{INTERFACE}:fast"}
            tasks.append(
                host.popen([sys.executable, *worker("outlasting_rank_1", tmp_path)], env=env, **PIPES)
            )
        # Slurm would kill the second host's server with its last task, so that task has to stay.
        eventually((tmp_path / "waited").exists, "rank 0 works on after rank 1's script has ended")
        assert tasks[1].poll() is None
        (tmp_path / "go").touch()
        for task in tasks:
            finish(task)
        assert not servers()

    found = reports(tmp_path, 2)[0]["servers"]
    assert {host for server in found for host, _ in server["listening"]} == {"10.78.0.1", "10.78.0.2"}
    assert {server["token"] for server in found} == {"our own"}


def test_two_mpich_jobs_that_form_at_once_need_nothing_and_stay_apart(tmp_path):
    launchers = []
    for name in "ab":
        (tmp_path / name).mkdir()
        # Through a shell that stays, so that the workers of a job have different parents.
        wrapped = ["sh", "-c", '"$@"; exit $?', "sh", sys.executable]
        command = [MPICH, "-n", "2", *wrapped, *worker("beside_another_job", tmp_path / name)]
        launchers.append(subprocess.Popen(command, env={**os.environ, "TMPDIR": str(tmp_path)}, **PIPES))

    for name, launcher in zip("ab", launchers, strict=True):
        finish(launcher)
        assert reports(tmp_path / name, 2)[0]["jobs"] == [name, name]
    assert [path.name for path in tmp_path.glob("kvstore-*/*")] == ["token"]
    assert_servers_end()


@pytest.mark.parametrize(
    "mpirun",
    [
        pytest.param([MPICH, "-bind-to", "hwthread"], id="mpich"),
        pytest.param(
            [OPEN_MPI, "--allow-run-as-root", "--map-by", "hwthread", "--bind-to", "hwthread"],
            id="open-mpi",
            marks=pytest.mark.skipif(not OPEN_MPI, reason="set OPEN_MPIRUN to Open MPI's mpirun"),
        ),
    ],
)
def test_a_server_does_not_inherit_its_workers_single_core(mpirun, tmp_path):
    finish(subprocess.Popen([*mpirun, "-n", "2", sys.executable, *worker("plain", tmp_path)], **PIPES))

    seen = reports(tmp_path, 2)[0]
    assert len(seen["cores"]) == 1
    assert [server["cores"] for server in seen["servers"]] == [sorted(os.sched_getaffinity(0))]
    assert_servers_end()


def test_nothing_is_left_after_mpirun_is_killed(tmp_path):
    command = [MPICH, "-n", "2", sys.executable, *worker("until_told", tmp_path)]
    with subprocess.Popen(command, **PIPES) as launcher:
        eventually(lambda: len(list(tmp_path.glob("started-*"))) == 2, "the job starts")
        assert len(servers()) == 1
        launcher.kill()
    eventually(lambda: not processes(), "the workers and the server end")


def test_the_workers_of_a_killed_torchrun_keep_their_server_until_they_end(tmp_path):
    command = [*TORCHRUN, "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"]
    with subprocess.Popen([*command, *worker("until_told", tmp_path)], **PIPES) as launcher:
        eventually(lambda: len(list(tmp_path.glob("started-*"))) == 2, "the job starts")
        launcher.kill()
        launcher.wait()
        (tmp_path / "go").touch()
        eventually(lambda: not processes(), "the workers and the server end")
    reports(tmp_path, 2)
