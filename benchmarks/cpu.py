"""The CPU time that a job's threads have used, in the kernel too."""

import os
from pathlib import Path

SERVER_PIDS = "BENCHMARK_SERVER_PIDS"


def servers_threads_s() -> dict[str, float]:
    pids = os.environ.get(SERVER_PIDS, "").split()
    return {thread: used_s for pid in pids for thread, used_s in threads_s(pid).items()}


def threads_s(pid: str) -> dict[str, float]:
    """By thread, for a process and all that it has started."""
    threads = Path("/proc", pid, "task")
    used = {path.parent.name: int(path.read_text().split()[0]) / 1e9 for path in threads.glob("*/schedstat")}
    for path in threads.glob("*/children"):
        for child in path.read_text().split():
            used |= threads_s(child)
    return used


def used_since(before: dict[str, float], now: dict[str, float]) -> list[float]:
    return [used_s - before.get(thread, 0) for thread, used_s in now.items()]
