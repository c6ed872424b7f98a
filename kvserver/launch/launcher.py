"""Runs a whole job on this machine: starts its servers and workers, forwards signals, and restarts it."""

import contextlib
import logging
import os
import signal
import socket
import tempfile
import threading
import time
from collections.abc import Iterator

from kvserver.launch.processes import Process, cores, signal_all
from kvserver.launch.servers import LocalServers
from kvserver.launch.supervision import AFTER_SIGTERM_S, POLL_S, ElasticSupervisor, Restarts, Supervisor
from kvserver.limits import TIMEOUT_S
from kvserver.transport.address import LOOPBACK
from kvserver.transport.auth import read_token

logger = logging.getLogger("kvserver")

_AFTER_SIGINT_S = 3.0
# How long workers get to exit after each signal. With SIGUSR1, the Slurm user chooses how much time is left
# for saving, so that wait is long.
_AFTER_S = {signal.SIGTERM: AFTER_SIGTERM_S, signal.SIGUSR1: TIMEOUT_S}


def launch(
    command: list[str],
    workers: int,
    servers: int,
    port: int = 0,
    workers_min: int | None = None,
    max_restarts: int = 0,
    replicas: int = 1,
) -> int:
    """Run `command` once for each worker, and return 0 if the job succeeded."""
    restarts = Restarts(max_restarts)
    with _caught_signals() as signals:
        while True:
            with (
                LocalServers(workers, servers, port, workers_min, replicas) as job,
                _token_flag(job.token) as flag,
                _reserved_port() as master_port,
            ):
                logger.info("started a job; to watch it: kvserver status %s%s", job.address, flag)
                supervisor = _start_workers(job, command, master_port, workers_min, restarts)
                while not signals and (code := supervisor.check()) is None:
                    time.sleep(POLL_S)
                if signals:
                    return _forward_signal(signals, supervisor.workers)
            if not code or signals or not restarts.take():
                return code or 0
            logger.warning("starting the job again (%s)", restarts)


def _start_workers(
    job: LocalServers, command: list[str], master_port: int, workers_min: int | None, restarts: Restarts
) -> Supervisor:
    shared = {
        "WORLD_SIZE": str(job.workers),
        "LOCAL_WORLD_SIZE": str(job.workers),
        "MASTER_ADDR": LOOPBACK,
        "MASTER_PORT": str(master_port),
        # Otherwise each worker would start a thread for every core.
        "OMP_NUM_THREADS": os.environ.get("OMP_NUM_THREADS", str(max(1, cores() // job.workers))),
    }

    def start(rank: int) -> Process:
        own = {"RANK": str(rank), "LOCAL_RANK": str(rank), "KV_RESTART_COUNT": str(restarts.used)}
        return job.children.start(command, {**shared, **job.env(rank), **own})

    workers = list(map(start, range(job.workers)))
    if workers_min is None:
        return Supervisor(job, workers, restarts)
    return ElasticSupervisor(job, workers, workers_min, restarts, start)


def _forward_signal(signals: list[int], workers: list[Process]) -> int:
    signal_all(workers, signals[0])
    deadline_s = time.monotonic() + _AFTER_S.get(signal.Signals(signals[0]), _AFTER_SIGINT_S)
    # A second signal ends the wait.
    while len(signals) == 1 and time.monotonic() < deadline_s and any(one.poll() is None for one in workers):
        time.sleep(POLL_S)
    signal_all(workers, signal.SIGKILL)
    return 128 + signals[0]


@contextlib.contextmanager
def _caught_signals() -> Iterator[list[int]]:
    """Collect signals to forward. The children have their own sessions, and miss the terminal's signals."""
    caught: list[int] = []
    numbers = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1)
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
    """Yield the `--token-file` flag for `kvserver status`, or "" if the token came from `KV_TOKEN`.

    Only this user can read the file.
    """
    if token == read_token():
        yield ""
        return
    # A file without a name is gone with this process, even after SIGKILL.
    nameless = os.path.isdir("/proc/self/fd")
    with (tempfile.TemporaryFile if nameless else tempfile.NamedTemporaryFile)("w") as file:
        file.write(token)
        file.flush()
        yield f" --token-file {f'/proc/{os.getpid()}/fd/{file.fileno()}' if nameless else file.name}"


@contextlib.contextmanager
def _reserved_port() -> Iterator[int]:
    """Reserve a port for torch's store. The store can bind it, and the kernel assigns it to nobody else."""
    with socket.socket() as holder:
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind((LOOPBACK, 0))
        yield holder.getsockname()[1]
