"""The CPU time that a job's servers have used: in all threads, and in the kernel too."""

import os
from pathlib import Path

SERVER_PIDS = "BENCHMARK_SERVER_PIDS"


def servers_cpu_s() -> float:
    return sum(map(_tree_cpu_s, os.environ.get(SERVER_PIDS, "").split()))


def _tree_cpu_s(pid: str) -> float:
    threads = Path("/proc", pid, "task")
    children = (
        (threads / pid / "children").read_text().split() if (threads / pid / "children").exists() else []
    )
    own_s = sum(int(path.read_text().split()[0]) for path in threads.glob("*/schedstat")) / 1e9
    return own_s + sum(map(_tree_cpu_s, children))
