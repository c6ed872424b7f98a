"""Runs a whole job, on one machine or many: starts its processes, forwards signals, and restarts it."""

import contextlib
import logging
import secrets
import signal
import threading
import time
from collections.abc import Callable, Iterator

from kvserver.launch.cluster import Cluster, JobLayout
from kvserver.launch.host import RECONNECT_PAUSE_S, Child, Host, HostLost, at_once
from kvserver.launch.job import JobRequest
from kvserver.launch.servers import LaunchedServers
from kvserver.launch.supervision import AFTER_SIGTERM_S, POLL_S, ElasticSupervisor, Restarts, Supervisor
from kvserver.limits import TIMEOUT_S
from kvserver.transport.address import LOOPBACK

logger = logging.getLogger("kvserver")

_AFTER_SIGINT_S = 3.0
# How long workers get to exit after each signal. With SIGUSR1, the Slurm user chooses how much time is left
# for saving, so that wait is long.
_AFTER_S = {signal.SIGTERM: AFTER_SIGTERM_S, signal.SIGUSR1: TIMEOUT_S}


def launch(job: JobRequest, cluster: Cluster, started: Callable[[str], None] = lambda _: None) -> int:
    """Run the job's command once for each worker, and return 0 if the job succeeded.

    `started` is called after each start, with the command that shows the job's status.
    """
    restarts, layout = Restarts(job.max_restarts), cluster.lay_out(job)
    with _caught_signals() as signals:
        while True:
            try:
                with LaunchedServers(job, cluster.lay_out(job, True) if restarts.used else layout) as servers:
                    command = servers.status_command()
                    logger.info("started a job; to watch it: %s", command)
                    supervisor = _start_workers(job, servers, restarts)
                    started(command)
                    while not signals and (code := supervisor.check()) is None:
                        time.sleep(POLL_S)
                    if signals:
                        return _forward_signal(signals, supervisor.workers)
            except HostLost as error:
                if restarts.used == restarts.limit:
                    raise
                logger.error("the job failed: %s", error)
                code, until_s = 1, time.monotonic() + RECONNECT_PAUSE_S
                while not signals and time.monotonic() < until_s:
                    time.sleep(POLL_S)
            if not code or signals or not restarts.take():
                return code or 0
            logger.warning("starting the job again (%s)", restarts)


def _start_workers(job: JobRequest, servers: LaunchedServers, restarts: Restarts) -> Supervisor:
    layout = servers.layout
    ranks: dict[Host, list[int]] = {}
    for rank, host in enumerate(layout.workers):
        ranks.setdefault(host, []).append(rank)
    shared = {
        "KV_JOB_ID": secrets.token_hex(8),
        "WORLD_SIZE": str(len(layout.workers)),
        "GROUP_WORLD_SIZE": str(len(ranks)),
        **_master(layout),
    }

    def start(rank: int) -> Child:
        host = layout.workers[rank]
        own = {
            "RANK": str(rank),
            "LOCAL_RANK": str(ranks[host].index(rank)),
            "LOCAL_WORLD_SIZE": str(len(ranks[host])),
            "GROUP_RANK": str(list(ranks).index(host)),
            "KV_RESTART_COUNT": str(restarts.used),
        }
        # Otherwise each worker would start a thread for every core.
        defaults = {"OMP_NUM_THREADS": str(max(1, host.facts.cores // len(ranks[host])))}
        # Otherwise Gloo would listen wherever the host's name leads, which is often loopback.
        if interface := layout.nodes[host].interface:
            defaults["GLOO_SOCKET_IFNAME"] = interface
        return host.start(
            "start_worker", job.command, shared | servers.env(rank) | own, defaults, f"rank {rank}"
        )

    workers = [
        worker for some in at_once(lambda own: list(map(start, own)), ranks.values()) for worker in some
    ]
    if job.workers_min is None:
        return Supervisor(servers, workers, restarts)
    return ElasticSupervisor(servers, workers, job.workers_min, restarts, start)


def _master(layout: JobLayout) -> dict[str, str]:
    """Where rank 0 opens torch's store, if the script makes a process group."""
    first = layout.workers[0]
    host = "" if layout.spans_machines else LOOPBACK
    port = first.variables.get("MASTER_PORT") or first.call("reserve_port", host)
    return {"MASTER_ADDR": layout.nodes[first].address, "MASTER_PORT": str(port)}


def _forward_signal(signals: list[int], workers: list[Child]) -> int:
    for worker in workers:
        worker.send_signal(signals[0])
    deadline_s = time.monotonic() + _AFTER_S.get(signal.Signals(signals[0]), _AFTER_SIGINT_S)
    # A second signal ends the wait.
    while len(signals) == 1 and time.monotonic() < deadline_s and any(one.poll() is None for one in workers):
        time.sleep(POLL_S)
    for worker in workers:
        worker.send_signal(signal.SIGKILL)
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
