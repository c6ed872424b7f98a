"""Watching over a job's processes on this machine, until it has succeeded or failed."""

import logging
import signal
import time
from collections.abc import Callable
from typing import Any

from kvserver.core.names import ranks_text
from kvserver.launch.processes import Process, signal_all, wait_all
from kvserver.launch.servers import LocalServers
from kvserver.limits import FAREWELL_S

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
    """One budget, for restarts of the whole job and for replaced workers."""

    def __init__(self, limit: int) -> None:
        self.limit = limit
        self.used = 0

    def take(self) -> bool:
        if self.used == self.limit:
            return False
        self.used += 1
        return True

    def __str__(self) -> str:
        return f"restart {self.used} of {self.limit}"


class Supervisor:
    """For a fixed job, which fails with any of its processes."""

    def __init__(self, servers: LocalServers, workers: list[Process]) -> None:
        self.workers = workers
        self._servers = servers
        self._started = False
        self._deserted_s: float | None = None

    def check(self) -> int | None:
        """Call it every `POLL_S`. Once the job is over, it returns the status to exit with."""
        if (code := self._judge()) is not None:
            return code
        if any(worker.returncode is None for worker in self.workers):
            self._deserted_s = None
        elif self._deserted_s is None:
            self._deserted_s = time.monotonic()
        elif time.monotonic() - self._deserted_s > _AFTER_WORKERS_S:
            stuck = ", ".join(self._name(one) for one in self._servers.processes if one.returncode is None)
            logger.error("the job failed: its workers have ended, and a server is frozen (%s)", stuck)
            return 1
        return None

    def _judge(self) -> int | None:
        everyone = self.workers + self._servers.processes
        if failed := [process for process in everyone if process.poll()]:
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

    def _name(self, process: Process) -> str:
        if process in self.workers:
            return f"rank {self.workers.index(process)}"
        return f"server {self._servers.processes.index(process)}"

    def _fail(self, failed: list[Process]) -> int:
        wait_all(self.workers, 0 if self._forming() else _AFTER_FAILURE_S)
        return self._blame(failed + [one for one in self.workers + self._servers.processes if one.poll()])

    def _blame(self, failed: list[Process]) -> int:
        """Name the likeliest cause among `failed`, which is in order of exit, and return its status."""
        workers = self.workers
        # Those that only heard of a failure exit with 1, and often sooner than the one that caused it.
        cause = min(failed, key=lambda one: (one.returncode > 0, one.returncode == 1, one not in workers))
        code, name = cause.returncode, self._name(cause)
        if code > 0 and cause in workers:
            name = ranks_text(rank for rank, worker in enumerate(workers) if worker.returncode == code)
        if code > 0 and all(worker.returncode == 0 for worker in workers):
            logger.error(
                "the job failed, though all workers exited with status 0: one caught the job's error, or "
                "ended without leaving the job, as with os._exit"
            )
        elif code == 1 and cause not in workers and (failure := self._servers.failure()):
            logger.error("the job failed: %s", failure)
        else:
            logger.error("the job failed: %s %s", name, _exit_text(cause))
        return code if code > 0 else 128 - code


class ElasticSupervisor(Supervisor):
    """The coordinator decides how the job ends. A worker is known by the rank that it was started with."""

    def __init__(
        self,
        servers: LocalServers,
        workers: list[Process],
        workers_min: int,
        restarts: Restarts,
        start_worker: Callable[[int], Process],
    ) -> None:
        super().__init__(servers, workers)
        self._workers_min = workers_min
        self._restarts = restarts
        self._start_worker = start_worker
        self._lost: list[Process] = []
        """Those that failed while the job went on, and were not replaced."""
        self._left: set[Process] = set()
        """Those that left the job in good order. They may have more to do, such as saving a model."""
        self._ending_s: float | None = None
        self._asked_s = 0.0

    def _judge(self) -> int | None:
        codes = [server.poll() for server in self._servers.processes]
        failed = [worker for worker in self.workers if worker.poll() and worker not in self._lost]
        self._left.update(self.workers[rank] for rank in self._servers.leavers() if rank < len(self.workers))
        if any(codes):
            return self._fail(failed + [server for server in self._servers.processes if server.returncode])
        if None not in codes:
            return self._conclude()
        if self._ending_s is not None:
            # A coordinator that does not even answer will not end by itself.
            return self._fail(failed) if time.monotonic() > self._ending_s else None
        if not failed:
            return self._check_shortage()
        status = self._servers.status()
        state = None if status is None else status["state"]
        # With the last worker the job's state is lost, even if the coordinator has yet to notice.
        survivors = any(worker.returncode is None for worker in self.workers)
        if not (state == "forming" or (state in ("starting", "running") and survivors)):
            self._ending_s = time.monotonic() + _AFTER_FAILURE_S + 2 * FAREWELL_S
            return None
        for worker in failed:
            self._replace(worker)
        return None

    def _replace(self, worker: Process) -> None:
        rank, news = (
            self.workers.index(worker),
            f"the worker started as {self._name(worker)} {_exit_text(worker)}",
        )
        self._servers.children.end(worker)
        if self._restarts.take():
            logger.warning("%s; starting another (%s)", news, self._restarts)
            self.workers[rank] = self._start_worker(rank)
        else:
            logger.warning("%s, and is not replaced (--max-restarts %d)", news, self._restarts.limit)
            self._lost.append(worker)

    def _check_shortage(self) -> int | None:
        """A job that waits for more workers would wait in vain."""
        running = sum(worker.returncode is None for worker in self.workers)
        if running >= self._workers_min or time.monotonic() < self._asked_s + _SHORTAGE_POLL_S:
            return None
        status, self._asked_s = self._servers.status(), time.monotonic()
        if status is None or not status["waiting_for"]:
            return None
        if status["state"] == "forming" and not (status["workers"] or self._lost):
            # The command may have no use for the job.
            return None if running else 0
        logger.error("%d of at least %d workers are left, and no more will come", running, self._workers_min)
        signal_all(self.workers, signal.SIGTERM)
        wait_all(self.workers, AFTER_SIGTERM_S)
        return self._blame(self._lost[::-1]) if self._lost else 1

    def _conclude(self) -> int | None:
        """The job has finished. The others are still starting, or froze and were dropped."""
        finishers = [worker for worker in self.workers if worker in self._left and worker not in self._lost]
        if any(worker.returncode is None for worker in finishers):
            return None
        for worker in self.workers:
            if worker.returncode is None:
                self._servers.children.end(worker)
        failed = [worker for worker in finishers if worker.returncode]
        return self._blame(failed) if failed else 0

    def _fail(self, failed: list[Process]) -> int:
        wait_all(self.workers, _AFTER_FAILURE_S)
        ended = [
            one for one in self.workers + self._servers.processes if one.poll() and one not in self._lost
        ]
        return self._blame(failed + ended)


def _exit_text(process: Process) -> str:
    code = process.returncode
    return f"was killed by signal {-code}" if code < 0 else f"exited with status {code}"
