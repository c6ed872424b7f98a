"""Monitors a job's processes until the job has succeeded or failed."""

import logging
import signal
import time
from collections.abc import Callable
from typing import Any

from kvserver.core.names import ranks_text
from kvserver.launch.host import Child, exit_text
from kvserver.launch.processes import wait_all
from kvserver.launch.servers import LaunchedServers
from kvserver.limits import SHUTDOWN_GRACE_S

logger = logging.getLogger("kvserver")

POLL_S = 0.1
# A scheduler sends SIGTERM before it preempts, and workers may save a checkpoint on it.
AFTER_SIGTERM_S = 30.0
# After a failure, the others get this long to raise their own errors before they are ended.
_AFTER_FAILURE_S = 5.0
# Once the workers have ended, the servers follow within seconds.
_AFTER_WORKERS_S = 30.0
_SHORTAGE_POLL_S = 1.0


class Restarts:
    """One budget, for restarts of the whole job and for replaced workers and servers."""

    def __init__(self, limit: int) -> None:
        self.limit = limit
        self.used = 0

    def take(self) -> bool:
        if self.used == self.limit:
            return False
        self.used += 1
        return True

    def take_to_replace(self, process: Child) -> str:
        """Take one restart and return "", or else say why the process cannot be replaced."""
        if self.used < self.limit and not process.host.revive():
            return f"{process.host.name} cannot be reached"
        return "" if self.take() else f"--max-restarts {self.limit}"

    def __str__(self) -> str:
        return f"restart {self.used} of {self.limit}"


class Supervisor:
    """Supervises a job with a fixed number of workers, which fails with any process that it needs."""

    def __init__(self, servers: LaunchedServers, workers: list[Child], restarts: Restarts) -> None:
        self.workers = workers
        self._restarts = restarts
        self._not_needed: set[Child] = set()
        """Servers that the job has gone on without."""
        self._servers = servers
        self._started = False
        self._workers_ended_s: float | None = None

    def check(self) -> int | None:
        """Return the exit status once the job is over, and None until then. Call it every `POLL_S`."""
        for process in self.workers + self._servers.processes:
            process.poll()
        if self._servers.replicas > 1 and (code := self._replace_servers()) is not None:
            return code
        if (code := self._exit_status()) is not None:
            return code
        if any(worker.returncode is None for worker in self.workers):
            self._workers_ended_s = None
        elif self._workers_ended_s is None:
            self._workers_ended_s = time.monotonic()
        elif time.monotonic() - self._workers_ended_s > _AFTER_WORKERS_S:
            stuck = ", ".join(self._name(one) for one in self._servers.processes if one.returncode is None)
            logger.error("the job failed: its workers have ended, and a server is frozen (%s)", stuck)
            return 1
        return None

    @property
    def _needed_servers(self) -> list[Child]:
        return [server for server in self._servers.processes if server not in self._not_needed]

    def _replace_servers(self) -> int | None:
        """With replicas. Return the exit status if the job cannot go on."""
        ended = [server for server in self._needed_servers if server.returncode is not None]
        if self._servers.has_ended():
            # After a success, it does not matter what became of a server, or of one that was still starting.
            self._not_needed.update(self._servers.processes if self._servers.failure() is None else ())
            return None
        if ended and all(worker.returncode is not None for worker in self.workers):
            return self._fail([worker for worker in self.workers if worker.returncode] or ended)
        for server in ended:
            index = self._servers.processes.index(server)
            text = f"the server with pid {server.pid} {exit_text([server])}"
            if not (obstacle := self._restarts.take_to_replace(server)):
                logger.warning("%s; starting another (%s)", text, self._restarts)
                self._servers.replace(index)
            elif index:
                logger.warning("%s, and is not replaced (%s)", text, obstacle)
                self._not_needed.add(server)
            else:
                logger.error(
                    "the job failed: %s. It was the coordinator, and is not replaced (%s).", text, obstacle
                )
                return 1
        self._servers.kill_frozen()
        return None

    def _exit_status(self) -> int | None:
        everyone = self.workers + self._needed_servers
        if failed := [process for process in everyone if process.returncode]:
            return self._fail(failed)
        if all(process.returncode == 0 for process in everyone):
            return 0
        ended = [worker for worker in self.workers if worker.returncode == 0]
        if ended and (status := self._forming()):
            if status["workers"]:
                logger.error(
                    "the job failed: %s ended without joining it, and others wait", self._name(ended[0])
                )
                return 1
            if len(ended) == len(self.workers):
                return 0
        return None

    def _forming(self) -> dict[str, Any] | None:
        """The job's status, if it has yet to start."""
        status = None if self._started else self._servers.status()
        self._started = status is None or status["state"] != "forming"
        return None if self._started else status

    def _name(self, process: Child) -> str:
        if process in self.workers:
            return f"rank {self.workers.index(process)}"
        return f"server {self._servers.processes.index(process)}"

    def _fail(self, failed: list[Child]) -> int:
        wait_all(self.workers, 0 if self._forming() else _AFTER_FAILURE_S)
        return self._report_cause(failed + [one for one in self.workers + self._needed_servers if one.poll()])

    def _report_cause(self, failed: list[Child]) -> int:
        """Log the likeliest cause among `failed`, which is in order of exit, and return its exit status."""
        workers = self.workers
        # Childes that were only told of a failure exit with 1, often before the one that caused it.
        cause = min(
            failed, key=lambda one: ((one.returncode or 0) > 0, one.returncode == 1, one not in workers)
        )
        code, name = cause.returncode or 0, self._name(cause)
        alike = (
            [one for one in workers if one.returncode == code] if code > 0 and cause in workers else [cause]
        )
        if len(alike) > 1:
            name = ranks_text(map(workers.index, alike))
        if code > 0 and all(worker.returncode == 0 for worker in workers):
            logger.error(
                "the job failed, though all workers exited with status 0: one caught the job's error, or "
                "ended without leaving the job, as with os._exit"
            )
        elif code == 1 and cause not in workers and (failure := self._servers.failure()):
            logger.error("the job failed: %s", failure)
        else:
            logger.error("the job failed: %s %s", name, exit_text(alike))
        return code if code > 0 else 128 - code


class ElasticSupervisor(Supervisor):
    """Supervises an elastic job, whose coordinator decides how it ends. Workers go by their initial rank."""

    def __init__(
        self,
        servers: LaunchedServers,
        workers: list[Child],
        workers_min: int,
        restarts: Restarts,
        start_worker: Callable[[int], Child],
    ) -> None:
        super().__init__(servers, workers, restarts)
        self._workers_min = workers_min
        self._start_worker = start_worker
        self._lost: list[Child] = []
        """Workers that failed while the job went on, and were not replaced."""
        self._left: set[Child] = set()
        """Workers that left the job cleanly. They may have more to do, such as saving a model."""
        self._ending_s: float | None = None
        self._asked_s = 0.0

    def _exit_status(self) -> int | None:
        codes = [server.returncode for server in self._needed_servers]
        failed = [worker for worker in self.workers if worker.returncode and worker not in self._lost]
        self._left.update(
            self.workers[rank] for rank in self._servers.ranks_that_left() if rank < len(self.workers)
        )
        if any(codes):
            return self._fail(failed + [server for server in self._needed_servers if server.returncode])
        if None not in codes:
            return self._conclude()
        if self._ending_s is not None:
            # A coordinator that does not even answer will not end by itself.
            return self._fail(failed) if time.monotonic() > self._ending_s else None
        if not failed:
            return self._check_shortage()
        status = self._servers.status()
        state = None if status is None else status["state"]
        if state in (None, "recovering") and self._servers.replicas > 1 and not self._servers.has_ended():
            state = "running"  # The coordinator is being started again.
        # If no worker survives, the job's state is lost, even if the coordinator has not noticed yet.
        survivors = any(worker.returncode is None for worker in self.workers)
        if not (state == "forming" or (state == "running" and survivors)):
            self._ending_s = time.monotonic() + _AFTER_FAILURE_S + 2 * SHUTDOWN_GRACE_S
            return None
        for worker in failed:
            self._replace(worker)
        return None

    def _replace(self, worker: Child) -> None:
        rank, text = (
            self.workers.index(worker),
            f"the worker started as {self._name(worker)} {exit_text([worker])}",
        )
        worker.end()
        if not (obstacle := self._restarts.take_to_replace(worker)):
            logger.warning("%s; starting another (%s)", text, self._restarts)
            self.workers[rank] = self._start_worker(rank)
        else:
            logger.warning("%s, and is not replaced (%s)", text, obstacle)
            self._lost.append(worker)

    def _check_shortage(self) -> int | None:
        """End the job if it waits for more workers while too few are running, since no more will start."""
        running = sum(worker.returncode is None for worker in self.workers)
        if running >= self._workers_min or time.monotonic() < self._asked_s + _SHORTAGE_POLL_S:
            return None
        status, self._asked_s = self._servers.status(), time.monotonic()
        if status is None or not status["waiting_for"]:
            return None
        if status["state"] == "forming" and not (status["workers"] or self._lost):
            # The command may never use kvstore.
            return None if running else 0
        logger.error("%d of at least %d workers are left, and no more will come", running, self._workers_min)
        for worker in self.workers:
            worker.send_signal(signal.SIGTERM)
        wait_all(self.workers, AFTER_SIGTERM_S)
        return self._report_cause(self._lost[::-1]) if self._lost else 1

    def _conclude(self) -> int | None:
        """After the job has finished, wait for the workers that left cleanly, and kill the others.

        The others are still starting, or froze and were dropped.
        """
        finishers = [worker for worker in self.workers if worker in self._left and worker not in self._lost]
        if any(worker.returncode is None for worker in finishers):
            return None
        for worker in self.workers:
            if worker.returncode is None:
                worker.end()
        failed = [worker for worker in finishers if worker.returncode]
        return self._report_cause(failed) if failed else 0

    def _fail(self, failed: list[Child]) -> int:
        wait_all(self.workers, _AFTER_FAILURE_S)
        ended = [one for one in self.workers + self._needed_servers if one.poll() and one not in self._lost]
        return self._report_cause(failed + ended)
