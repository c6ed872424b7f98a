"""Keeps the threads that move data over a network from interrupting those that compute."""

import contextlib
import os
import sys


def wait_for_a_free_core(waits: bool = True) -> None:
    """Whether this thread, and those that it starts, leave a core to another thread when they wake.

    They still get their fair share, and on a host with a core to spare nothing changes. On a busy one the
    training thread is held up less, and each turn handles more messages. A network's queues cover the pauses,
    while an exchange through shared memory would only be slower.
    """
    if sys.platform == "linux":
        with contextlib.suppress(OSError):
            if os.sched_getscheduler(0) in (os.SCHED_OTHER, os.SCHED_BATCH):
                os.sched_setscheduler(0, os.SCHED_BATCH if waits else os.SCHED_OTHER, os.sched_param(0))
