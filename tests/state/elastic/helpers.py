"""Elastic jobs of real processes, whose scripts kill themselves and wait for newcomers at chosen steps."""

import contextlib
import os
import signal

import kvstore
from tests.jobs import FORK, PATIENCE_S, Job, eventually, successes

OPTIONS = {"timeout": PATIENCE_S / 2}


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def joining(body, **options):
    def main():
        with kvstore.create(**{**OPTIONS, **options}) as kv:
            return body(kv)

    return main


def waits_to_enter(job, count=1):
    def waiting():
        rows = job.status()["workers"]
        return sum(row["rank"] is None and row["waiting_for"] is not None for row in rows) >= count

    eventually(waiting, "a newcomer waits in enter()")


class PausePoint:
    """The scripts stop at it, until the test has a newcomer waiting."""

    def __init__(self):
        self._reached, self._open = FORK.Event(), FORK.Event()

    def wait(self):
        self._reached.set()
        assert self._open.wait(PATIENCE_S)

    @contextlib.contextmanager
    def held(self):
        assert self._reached.wait(PATIENCE_S)
        yield
        self._open.set()


def replaced(body, workers=3, servers=2, **options):
    """Run `body(kv, pause)` on a job in which one worker dies before the pause, and another joins there.

    Returns what the survivors and then the newcomer returned.
    """
    pause = PausePoint()
    with Job(workers, servers, workers_min=1) as job:
        started = job.start(lambda kv: body(kv, pause), **options)
        with pause.held():
            eventually(lambda: len(job.status()["workers"]) < workers, "a worker dies")
            started.append(job.spawn(joining(lambda kv: body(kv, pause), **options), 0))
            waits_to_enter(job)
        results = successes([worker.outcome() for worker in started])
        assert job.exit_codes() == [0] * servers
    assert sum(result is None for result in results) == 1
    return [result for result in results if result is not None]
