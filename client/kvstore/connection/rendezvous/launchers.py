"""Reads the rank and the number of workers from the launcher: a process group, torchrun, MPI or Slurm."""

import contextlib
import os
import sys
from collections.abc import Sequence
from typing import Any, NamedTuple

import psutil

from kvserver.environment import number, variable
from kvserver.errors import Mismatch
from kvserver.limits import WORKERS_MAX
from kvserver.network.survey import names_text
from kvstore.torch_internals import internals

# Slurm numbers its batch, extern and interactive steps above this. Each runs a single process.
_SLURM_NORMAL_STEP_MAX = 0xFFFFFFF0


class Launch(NamedTuple):
    launcher: str
    rank: int
    workers: int
    marker: str = ""
    """An environment variable that is set in the workers, but not in the launcher itself."""
    one_host: bool = False
    """Whether the workers are known to share this host, and have no store from their launcher."""
    job: str = ""
    """The launcher's name for the job, if it has one."""
    group_store: Any = None
    """The store of the script's process group, if that is what describes the job."""


def find_launch() -> Launch | None:
    """Detect the launcher. Launchers nest, as in `srun torchrun`, so the usual innermost are tried first."""
    launch = _process_group() or _torchrun() or _open_mpi() or _mpich() or _slurm() or _bare_ranks()
    if launch and not 0 <= launch.rank < launch.workers <= WORKERS_MAX:
        raise Mismatch(
            f"according to {launch.launcher} this is rank {launch.rank} of {launch.workers}, but a job has "
            f"1 to {WORKERS_MAX} workers, with ranks from 0"
        )
    return launch


def advice_on_missing(launch: Launch, ranks: Sequence[int]) -> str:
    """Where to look for ranks that have not come, in the words of this user's launcher."""
    if variable("TORCHELASTIC_RUN_ID"):
        each = number("LOCAL_WORLD_SIZE") or 1
        is_even = each * (number("GROUP_WORLD_SIZE") or 0) == launch.workers
        nodes = names_text(dict.fromkeys(str(rank // each) for rank in ranks))
        return (
            f"Read torchrun's output on {f'the node with --node-rank {nodes}' if is_even else 'every node'}."
        )
    if launch.launcher == "Slurm":
        return (
            f"Read the output of srun's task {names_text(map(str, ranks))} (srun --label). With "
            "`srun --kill-on-bad-exit`, a task that dies ends the others."
        )
    if launch.launcher in ("Open MPI", "MPICH"):
        return "Read their output in mpirun's, and check that it passes the same variables to every host."
    return "Check that they run, with the same MASTER_ADDR, MASTER_PORT and WORLD_SIZE."


def scheduled_job(workers: int) -> str:
    """Open MPI's or Slurm's name for a launch of this size, even if the script has since set RANK itself."""
    return next((one.job for one in (_open_mpi(), _slurm()) if one and one.workers == workers), "")


def launcher_pid(launch: Launch) -> int:
    """The pid of the launcher on this host, skipping wrappers such as shell scripts."""
    pid = os.getppid()
    # A process that we cannot inspect, such as Slurm's daemon, belongs to another user, so it is not a
    # wrapper.
    with contextlib.suppress(psutil.Error):
        while launch.marker and pid > 1 and launch.marker in (process := psutil.Process(pid)).environ():
            pid = process.ppid()
    return pid


def _read(launcher: str, rank_name: str, workers_name: str) -> Launch | None:
    if not (variable(rank_name) and variable(workers_name)):
        return None
    return Launch(launcher, number(rank_name) or 0, number(workers_name) or 0, marker=rank_name)


def _process_group() -> Launch | None:
    # A script that has not imported torch has no group.
    dist = sys.modules.get("torch.distributed")
    if dist is None or not dist.is_available() or not dist.is_initialized():
        return None
    if (store := internals.group_store()) is None:
        return None
    return Launch("the process group", dist.get_rank(), dist.get_world_size(), group_store=store)


def _torchrun() -> Launch | None:
    return _read("torchrun's variables", "RANK", "WORLD_SIZE") if variable("MASTER_ADDR") else None


def _open_mpi() -> Launch | None:
    launch = _read("Open MPI", "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE")
    return launch and launch._replace(
        one_host=number("OMPI_COMM_WORLD_LOCAL_SIZE") == launch.workers, job=variable("PMIX_NAMESPACE")
    )


def _mpich() -> Launch | None:
    # `srun --mpi=pmi2` sets the PMI variables too, but not this one.
    neighbours = number("MPI_LOCALNRANKS")
    launch = _read("MPICH", "PMI_RANK", "PMI_SIZE") if neighbours else None
    return launch and launch._replace(one_host=neighbours == launch.workers, marker="MPI_LOCALNRANKS")


def _slurm() -> Launch | None:
    # SLURM_PROCID and SLURM_NTASKS also exist in a batch script, which is one process.
    launch = _read("Slurm", "SLURM_PROCID", "SLURM_STEP_NUM_TASKS")
    if launch is None or (step := number("SLURM_STEP_ID") or 0) > _SLURM_NORMAL_STEP_MAX:
        return None
    job = variable("SLURM_JOB_ID")
    return launch._replace(one_host=number("SLURM_STEP_NUM_NODES") == 1, job=job and f"slurm-{job}.{step}")


def _bare_ranks() -> Launch | None:
    """Detect a rank with no way to find the other workers, so that it does not silently train alone."""
    return _read("RANK and WORLD_SIZE", "RANK", "WORLD_SIZE") or _read("PMI", "PMI_RANK", "PMI_SIZE")
