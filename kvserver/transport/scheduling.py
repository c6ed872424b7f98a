"""How the threads that move data share the cores with those that compute."""

import contextlib
import os
import sys
import time
from pathlib import Path

_SAMPLE_S = 0.25
_MEMORY = 0.75


def wait_for_a_free_core(waits: bool = True) -> None:
    """Choose whether this thread, and those that it starts, wake without preempting another thread.

    They still get their fair share, and on a host with a core to spare nothing changes. On a busy one the
    training thread is held up less, and each wake-up handles more messages. Network queues cover the pauses.
    Within a host every worker waits for the server, so that one should preempt, and they should not.
    """
    if sys.platform == "linux":
        with contextlib.suppress(OSError):
            if os.sched_getscheduler(0) in (os.SCHED_OTHER, os.SCHED_BATCH):
                os.sched_setscheduler(0, os.SCHED_BATCH if waits else os.SCHED_OTHER, os.sched_param(0))


class CpuContention:
    """Measures how much longer one thread's work takes because it has to wait for a core."""

    def __init__(self) -> None:
        self._waits = self._next_s = 0.0
        self._totals: tuple[int, int] | None = None
        self._ran = self._waited = 0.0

    def waits(self) -> float:
        """The seconds that it waits for each second that it runs. Zero on a system that does not tell."""
        if (now_s := time.monotonic()) >= self._next_s:
            self._next_s = now_s + _SAMPLE_S
            with contextlib.suppress(OSError, ZeroDivisionError):
                ran, waited = map(int, Path("/proc/thread-self/schedstat").read_text().split()[:2])
                # The first call only begins the count, since a job's start says little about its steps.
                before, self._totals = self._totals or (ran, waited), (ran, waited)
                self._ran = _MEMORY * self._ran + ran - before[0]
                self._waited = _MEMORY * self._waited + waited - before[1]
                self._waits = self._waited / self._ran
        return self._waits
