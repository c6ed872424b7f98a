"""Jobs that come to the same servers are told apart by what their launchers give them."""

import sys

import numpy as np
import pytest

import kvstore
from kvserver.core.worker.worker import Worker
from tests.connection.rendezvous.watch import free_ports
from tests.jobs import FORK, PATIENCE_S, finish, successes
from tests.server.test_persistent import Store


def by_hand(job, rank):
    return {"KV_JOB_ID": f"job {job}", "KV_RANK": str(rank), "KV_WORKERS": "2"}


def ranks(rank, **more):
    return {"RANK": str(rank), "WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "29500", **more}


def torchrun(job, rank):
    """Its nodes disagree on the count of restarts."""
    return ranks(rank, TORCHELASTIC_RUN_ID=f"run {job}", TORCHELASTIC_RESTART_COUNT=str(rank))


def torchrun_without_an_id(job, rank):
    return ranks(rank, TORCHELASTIC_RUN_ID="none", LOCAL_WORLD_SIZE="2", MASTER_PORT=str(29500 + job))


def torchrun_in_slurm_steps(job, rank):
    slurm = {"SLURM_JOB_ID": str(job), "SLURM_JOB_NUM_NODES": "2", "SLURM_STEP_ID": str(rank)}
    return ranks(rank, TORCHELASTIC_RUN_ID="none", GROUP_WORLD_SIZE="2", **slurm)


def slurm(job, rank):
    step = {"SLURM_JOB_ID": "7", "SLURM_STEP_ID": str(job), "SLURM_STEP_NUM_NODES": "2"}
    return {"SLURM_PROCID": str(rank), "SLURM_STEP_NUM_TASKS": "2", **step}


def open_mpi(job, rank):
    return {"OMPI_COMM_WORLD_RANK": str(rank), "OMPI_COMM_WORLD_SIZE": "2", "PMIX_NAMESPACE": f"mpi@{job}"}


def ranks_alone(job, rank):
    return ranks(rank, MASTER_ADDR=f"master-{job}")


def one_without_an_id(job, rank):
    return by_hand(job, rank) | {"KV_JOB_ID": "named" * (job == 1)}


def start(site, address, env, value, **options):
    """Start a worker that sums `value`. Return it once it has joined, or has been told what it waits for."""
    is_known = FORK.Event()

    def body():
        receive = Worker.receive_control

        def note(worker, message):
            is_known.set()
            receive(worker, message)

        Worker.receive_control = note
        with kvstore.create(**{"timeout": PATIENCE_S / 2, **options}) as kv:
            return kv.pushpull("sum", np.full(1, value)).item()

    worker = site.spawn(body, KV_ADDRESS=address, **env)
    assert is_known.wait(PATIENCE_S), worker.outcome()
    return worker


def outcomes(workers):
    return successes([worker.outcome() for worker in workers])


def test_the_workers_of_two_jobs_may_come_in_turns_under_any_launcher(site):
    store = Store(site)
    for launcher in (
        by_hand,
        torchrun,
        torchrun_without_an_id,
        torchrun_in_slurm_steps,
        slurm,
        open_mpi,
        ranks_alone,
        one_without_an_id,
    ):
        order = [(1, 0), (100, 1), (100, 0), (1, 1)]
        workers = [start(site, store.address, launcher(job, rank), job) for job, rank in order]
        assert outcomes(workers) == [2, 200, 200, 2], launcher.__name__
    store.stop()


def test_a_whole_job_goes_before_those_that_lack_workers_and_a_wait_names_its_cause(site):
    store = Store(site)
    halves = [start(site, store.address, by_hand(job, 0), job) for job in (1, 10)]
    error = start(site, store.address, by_hand(5, 1), 5, timeout=1).outcome()
    assert isinstance(error, kvstore.Timeout)
    assert "KV_JOB_ID='job 1', and this worker is of the job with KV_JOB_ID='job 5'" in str(error)
    assert outcomes([start(site, store.address, by_hand(100, rank), 100) for rank in range(2)]) == [200] * 2
    others = [start(site, store.address, by_hand(job, 1), job) for job in (10, 1)]
    assert outcomes(halves + others) == [2, 20, 20, 2]


def test_rank_0_may_call_its_own_machine_localhost_and_a_script_may_pass_the_launchers_rank(site):
    store = Store(site)
    workers = [
        start(site, store.address, ranks(0, MASTER_ADDR="localhost"), 1),
        start(site, store.address, ranks(1, MASTER_PORT="1"), 100, rank=1, num_workers=2),
        start(site, store.address, ranks(1, MASTER_ADDR="node0"), 1),
        start(site, store.address, ranks(0, MASTER_PORT="1"), 100, rank=0, num_workers=2),
    ]
    assert outcomes(workers) == [2, 200, 2, 200]


def test_real_torchruns_with_the_same_id_are_two_jobs_however_their_nodes_spell_the_master(site, tmp_path):
    (script := tmp_path / "train.py").write_text(
        "import sys, numpy, kvstore\n"
        "with kvstore.create(timeout=90) as kv:\n"
        "    print(kv.pushpull('sum', numpy.ones(1)).item())\n"
    )
    store = Store(site)
    command = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--nnodes=2",
        f"--master-port={(port := free_ports())}",
    ]
    # All but the shared store is as for that job's rank 1.
    env = ranks(1, TORCHELASTIC_RUN_ID="none", MASTER_PORT=str(port))
    stranger = start(site, store.address, env, 100, timeout=PATIENCE_S)
    nodes = [
        site.start(
            *command,
            f"--node-rank={node}",
            f"--master-addr={name}",
            script,
            env={"KV_ADDRESS": store.address},
        )
        for node, name in enumerate(["127.0.0.1", "localhost"])
    ]
    ended = [finish(node) for node in nodes]
    assert [one.stdout for one in ended] == ["2.0\n"] * 2, ended
    assert stranger.process.is_alive()


def test_servers_for_one_job_refuse_another_but_take_a_worker_without_an_id(site):
    _, address = site.serve("--bind=127.0.0.1:0", "--workers=2")
    first = start(site, address, slurm(1, 0), 1)
    error = start(site, address, slurm(2, 1), 100).outcome()
    assert isinstance(error, kvstore.Mismatch)
    assert "are for the job with the id 'slurm-7.1', but this worker is of the job with" in str(error)
    assert outcomes([first, start(site, address, {}, 1)]) == [2, 2]


def test_an_elastic_job_takes_newcomers_from_any_launch_unless_they_have_another_kv_job_id(site):
    store, go = Store(site, "--workers=1:3", "--start-wait=0.01"), FORK.Event()

    def train(workers):
        with kvstore.create(timeout=PATIENCE_S / 2) as kv:
            kv.enter()
            go.set()
            while kv.num_workers < workers:
                kv.next_step()
            return kv.num_workers

    first = site.spawn(lambda: train(2), KV_ADDRESS=store.address, **slurm(1, 0))
    assert go.wait(PATIENCE_S)
    other = start(site, store.address, {"KV_JOB_ID": "other"}, 100)
    newcomer = site.spawn(lambda: train(2), KV_ADDRESS=store.address, **slurm(2, 0))
    assert outcomes([first, newcomer, other]) == [2, 2, 100]


@pytest.mark.parametrize("launcher", [torchrun, slurm, by_hand])
def test_embedded_servers_refuse_another_jobs_worker_with_the_same_master(site, launcher):
    master = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_ports())}

    def spawn(job, rank):
        def body():
            with kvstore.create(timeout=PATIENCE_S / 2) as kv:
                return kv.pushpull("sum", np.full(1, job)).item()

        env = launcher(job, rank) | (ranks(rank) if launcher is by_hand else {})
        return site.spawn(body, **env | master)

    first, error = spawn(1, 0), spawn(100, 1).outcome()
    assert isinstance(error, kvstore.Mismatch)
    assert "belongs to another job" in str(error)
    assert outcomes([first, spawn(1, 1)]) == [2, 2]
