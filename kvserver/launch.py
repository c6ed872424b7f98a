"""A whole job on this machine: its servers, its workers, and how it ends."""

import contextlib
import logging
import os
import secrets
import signal
import socket
import subprocess
import tempfile
import threading
import time
from collections.abc import Iterator

from kvserver.core.names import ranks_text
from kvserver.errors import KVStoreError
from kvserver.limits import FAREWELL_S
from kvserver.processes import SERVE, Children, Process, read_address, signal_all, wait_all
from kvserver.status import fetch_status
from kvserver.transport.address import LOOPBACK, Address
from kvserver.transport.auth import read_token

logger = logging.getLogger("kvserver")

# After a failure, the others get this long to raise their own errors before they are ended.
_AFTER_FAILURE_S = 5.0
_AFTER_SIGINT_S = 3.0
# A scheduler sends SIGTERM before it preempts, and workers may save a checkpoint on it.
_AFTER_SIGTERM_S = 30.0
_POLL_S = 0.1


class LocalServers:
    """A job's servers, as child processes on loopback. Use it in a `with` statement."""

    def __init__(self, workers: int, servers: int, port: int = 0, workers_min: int | None = None) -> None:
        self.workers = workers
        self.token = read_token() or secrets.token_hex()
        size = f"{workers_min}:{workers}" if workers_min else workers
        self.children = Children()
        self.processes: list[Process] = []
        try:
            first = self._serve("--bind", f"{LOOPBACK}:{port}", f"--workers={size}", f"--servers={servers}")
            self.address = str(read_address(first))
            for server in [self._serve("--join", self.address) for _ in range(servers - 1)]:
                read_address(server)
        except BaseException:
            self.children.close(0)
            raise

    def __enter__(self) -> "LocalServers":
        return self

    def __exit__(self, *_: object) -> None:
        self.children.close(FAREWELL_S)

    def env(self, rank: int) -> dict[str, str]:
        """The variables by which a worker finds the job."""
        return {"KV_ADDRESS": self.address, "KV_TOKEN": self.token, "KV_RANK": str(rank)}

    def joined_workers(self) -> int | None:
        """How many workers wait for the job to start. None once it has."""
        with contextlib.suppress(KVStoreError):
            status = fetch_status(Address.parse(self.address), self.token)
            if status["state"] == "forming":
                return len(status["workers"])
        return None

    def _serve(self, *flags: str) -> Process:
        command = [*SERVE, "--quiet", *flags]
        pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE}
        self.processes.append(self.children.start(command, {"KV_TOKEN": self.token}, **pipes))
        return self.processes[-1]


def launch(
    command: list[str], workers: int, servers: int, port: int = 0, workers_min: int | None = None
) -> int:
    """Run `command` once for each worker, and return 0 if the job succeeded."""
    with (
        _caught_signals() as signals,
        LocalServers(workers, servers, port, workers_min) as job,
        _token_flag(job.token) as flag,
    ):
        logger.info("started a job; to watch it: kvserver status %s%s", job.address, flag)
        shared = {
            "WORLD_SIZE": str(workers),
            "LOCAL_WORLD_SIZE": str(workers),
            "MASTER_ADDR": LOOPBACK,
            "MASTER_PORT": str(_free_port()),
            # Left alone, each worker would start a thread for every core.
            "OMP_NUM_THREADS": os.environ.get("OMP_NUM_THREADS", str(max(1, _cores() // workers))),
        }
        processes = [
            job.children.start(
                command, {**shared, **job.env(rank), "RANK": str(rank), "LOCAL_RANK": str(rank)}
            )
            for rank in range(workers)
        ]
        return _supervise(job, processes, signals)


def _supervise(job: LocalServers, workers: list[Process], signals: list[int]) -> int:
    names = {process: f"rank {rank}" for rank, process in enumerate(workers)}
    names |= {process: f"server {index}" for index, process in enumerate(job.processes)}
    started = False
    while not signals:
        failed = [process for process in names if process.poll()]
        ended = [worker for worker in workers if worker.returncode == 0]
        if failed:
            wait_all(workers, _AFTER_FAILURE_S if started or job.joined_workers() is None else 0)
            return _report_failure(failed + [one for one in names if one.poll()], names, workers)
        if all(process.returncode == 0 for process in names):
            return 0
        if ended and not started:
            joined = job.joined_workers()
            started = joined is None
            if joined:
                logger.error("the job failed: %s ended without joining it, and others wait", names[ended[0]])
                return 1
            if not started and len(ended) == len(workers):
                return 0
        time.sleep(_POLL_S)

    signal_all(workers, signals[0])
    deadline_s = time.monotonic() + (_AFTER_SIGTERM_S if signals[0] == signal.SIGTERM else _AFTER_SIGINT_S)
    # A second signal ends the wait.
    while len(signals) == 1 and time.monotonic() < deadline_s and any(one.poll() is None for one in workers):
        time.sleep(_POLL_S)
    signal_all(workers, signal.SIGKILL)
    return 128 + signals[0]


def _report_failure(failed: list[Process], names: dict[Process, str], workers: list[Process]) -> int:
    """Name the likeliest cause among `failed`, which is in order of exit, and return its status."""
    # Those that only heard of a failure exit with 1, and often sooner than the one that caused it.
    cause = min(failed, key=lambda one: (one.returncode > 0, one.returncode == 1, one not in workers))
    code = cause.returncode
    if code < 0:
        logger.error("the job failed: %s was killed by signal %d", names[cause], -code)
        return 128 - code
    if cause in workers:
        alike = ranks_text(rank for rank, worker in enumerate(workers) if worker.returncode == code)
        logger.error("the job failed: %s exited with status %d", alike, code)
    elif all(worker.returncode == 0 for worker in workers):
        logger.error(
            "the job failed, though all workers exited with status 0: one caught the job's error, or ended "
            "without leaving the job, as with os._exit"
        )
    else:
        logger.error("the job failed: %s exited with status %d", names[cause], code)
    return code


@contextlib.contextmanager
def _caught_signals() -> Iterator[list[int]]:
    """The children have sessions of their own, so the terminal's signals reach them only through us."""
    caught: list[int] = []
    numbers = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
    previous = {
        number: signal.signal(number, lambda number, _: caught.append(number))
        for number in numbers
        # `nohup` asks that SIGHUP be ignored.
        if threading.current_thread() is threading.main_thread()
        and (number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN)
    }
    try:
        yield caught
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)


@contextlib.contextmanager
def _token_flag(token: str) -> Iterator[str]:
    """The flag that gives `kvserver status` a token we made, in a file that only this user can read."""
    if token == read_token():
        yield ""
        return
    # A file without a name is gone with this process, even after SIGKILL.
    nameless = os.path.isdir("/proc/self/fd")
    with (tempfile.TemporaryFile if nameless else tempfile.NamedTemporaryFile)("w") as file:
        file.write(token)
        file.flush()
        yield f" --token-file {f'/proc/{os.getpid()}/fd/{file.fileno()}' if nameless else file.name}"


def _free_port() -> int:
    with socket.socket() as probe:
        probe.bind((LOOPBACK, 0))
        return int(probe.getsockname()[1])


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
