"""Which launcher an environment stands for."""

import pytest

from kvstore.connection.rendezvous.launchers import find_launch

BATCH = {"SLURM_JOB_ID": "5", "SLURM_PROCID": "0", "SLURM_NTASKS": "8", "SLURM_NNODES": "2"}
STEP = {**BATCH, "SLURM_STEP_ID": "1", "SLURM_PROCID": "3", "SLURM_STEP_NUM_TASKS": "4"}
TORCHRUN = {"RANK": "1", "WORLD_SIZE": "2", "MASTER_ADDR": "localhost"}
OPEN_MPI = {"OMPI_COMM_WORLD_RANK": "5", "OMPI_COMM_WORLD_SIZE": "6", "OMPI_COMM_WORLD_LOCAL_SIZE": "6"}
MPICH = {"PMI_RANK": "6", "PMI_SIZE": "7", "MPI_LOCALNRANKS": "3"}
CASES = {
    "nothing": ({}, None),
    "a batch script is one process": (BATCH, None),
    "so is the shell of salloc": ({**STEP, "SLURM_STEP_ID": "4294967290"}, None),
    "srun on two nodes": ({**STEP, "SLURM_STEP_NUM_NODES": "2"}, (3, 4, False)),
    "srun with PMI": ({**STEP, "SLURM_STEP_NUM_NODES": "1", "PMI_RANK": "3", "PMI_SIZE": "4"}, (3, 4, True)),
    "torchrun under srun": (STEP | TORCHRUN, (1, 2, False)),
    "torchrun under mpirun": (OPEN_MPI | TORCHRUN, (1, 2, False)),
    "Open MPI under srun": (STEP | OPEN_MPI, (5, 6, True)),
    "MPICH under srun": (STEP | MPICH, (6, 7, False)),
    "a script that copies its rank": ({**OPEN_MPI, "RANK": "5", "WORLD_SIZE": "6"}, (5, 6, True)),
}


@pytest.mark.parametrize(("env", "expected"), CASES.values(), ids=CASES)
def test_the_innermost_launcher_counts(monkeypatch, env, expected):
    for name, value in env.items():
        monkeypatch.setenv(name, value)
    launch = find_launch()
    assert (launch and (launch.rank, launch.workers, launch.one_host)) == expected
