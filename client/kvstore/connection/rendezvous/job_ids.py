"""Works out an id that is equal on all workers of a job, and differs from any other job's.

Workers that disagreed would wait for each other in vain. So it leaves out whatever the nodes of one job may
see differently, such as torchrun's count of restarts.
"""

import contextlib
import secrets
import socket

from kvserver.deadline import Deadline
from kvserver.environment import number, setting, variable
from kvserver.errors import Mismatch
from kvserver.transport.address import host_id
from kvserver.wire.control import JoinWorker
from kvstore.connection.rendezvous.launcher_store import TorchStore, has_open_store
from kvstore.connection.rendezvous.launchers import Launch, find_launch, launcher_pid, scheduled_job

# Rank 0's machine may know itself by one of these, while the others use its name.
_OWN_ADDRESSES = ("localhost", "127.", "0.0.0.0", "::")


def with_job_id(hello: JoinWorker, address: str | None, deadline: Deadline) -> JoinWorker:
    """`address` is the one that the script has passed, if any."""
    own_address = setting("KV_ADDRESS")
    if address is None and not own_address:
        return hello  # Embedded servers have compared the workers' `job_name` already.
    # `KV_JOB_ID` goes with `KV_ADDRESS`. A script may join another job besides, with a launch of its own.
    if (chosen := _chosen_name()) and (not own_address or address in (None, own_address)):
        return hello._replace(job_id=(chosen,), chose_job_id=True)
    launch = None
    with contextlib.suppress(Mismatch):  # A script that passes its own rank need not have a valid launch.
        launch = find_launch()
    if launch is None or (launch.rank, launch.workers) != (hello.rank, hello.expected_workers):
        return hello  # The job may span several launches.
    return hello._replace(job_id=_launch_id(launch, deadline))


def job_name(launch: Launch) -> str:
    """What the user or the launcher calls the job. It may be empty, and need not be unique."""
    return _chosen_name() or _launch_name(launch)


def _chosen_name() -> str:
    return (chosen := setting("KV_JOB_ID")) and f"KV_JOB_ID={chosen!a}"


def _launch_name(launch: Launch) -> str:
    if not (run_id := variable("TORCHELASTIC_RUN_ID")):
        return (job := scheduled_job(launch.workers)) and f"the id {job!a}"
    if run_id != "none":
        return f"torchrun's id {run_id!a}"
    # Each node's torchrun may be a Slurm step of its own and, if the allocation is too small, a job too.
    has_all_nodes = (number("SLURM_JOB_NUM_NODES") or 0) >= (number("GROUP_WORLD_SIZE") or launch.workers)
    return f"Slurm's id {variable('SLURM_JOB_ID')!a}" if has_all_nodes else ""


def _launch_id(launch: Launch, deadline: Deadline) -> tuple[str, ...]:
    name, master, port = _launch_name(launch), variable("MASTER_ADDR"), variable("MASTER_PORT")
    if name and not variable("TORCHELASTIC_RUN_ID"):
        return (name,)  # Slurm and Open MPI do not repeat theirs.
    if launch.one_host or number("LOCAL_WORLD_SIZE") == launch.workers:
        local = f"pid {launcher_pid(launch)}" if launch.one_host else f"MASTER_PORT={port!a}"
        place = [f"{local} on {socket.gethostname()!a} ({host_id()})"]
    elif has_open_store(launch):
        # The nodes may spell MASTER_ADDR differently. But they share its store, and no other job does.
        number_drawn = TorchStore(launch, deadline).set_default("launch", secrets.token_hex(8))
        place = [f"the launch {number_drawn!a}"]
    else:
        is_known = master and not master.startswith(_OWN_ADDRESSES)
        place = [master and f"MASTER_PORT={port!a}", f"MASTER_ADDR={master!a}" if is_known else ""]
    return tuple(filter(None, [name, *place]))
