"""Measures this process's resident memory, and how much more it may take."""

import contextlib
import math
from pathlib import Path

import psutil

from kvserver.limits import MIB

# What a table leaves free for messages and for the other processes.
_RESERVE_SHARE = 0.05
_RESERVE_BYTES_MIN = 32 * MIB
_CONTAINER = Path("/sys/fs/cgroup")


def resident_bytes() -> int:
    """0 if it cannot be read, as while the process has too many open files. That must not end a job."""
    try:
        return psutil.Process().memory_info().rss
    except (OSError, psutil.Error):
        return 0


def spare_bytes(limit_bytes: int | None = None) -> float:
    """The least that the machine, its container and this process's own limit have left, less a reserve."""
    limits = [(limit_bytes, resident_bytes())] if limit_bytes else []
    with contextlib.suppress(OSError, psutil.Error):
        machine = psutil.virtual_memory()
        limits.append((machine.total, machine.total - machine.available))
    with contextlib.suppress(OSError, KeyError, ValueError):  # There is no container, or its limit is "max".
        container_bytes = int((_CONTAINER / "memory.max").read_text())
        usage = dict(map(str.split, (_CONTAINER / "memory.stat").read_text().splitlines()))
        limits.append((container_bytes, int(usage["anon"]) + int(usage["shmem"])))
    return min(
        (limit - used - max(limit * _RESERVE_SHARE, _RESERVE_BYTES_MIN) for limit, used in limits),
        default=math.inf,
    )


def free_bytes() -> int | None:
    """What the machine and the container have left for all their processes. None if that cannot be read."""
    return None if (spare := spare_bytes()) == math.inf else max(int(spare), 0)


def container_id() -> int:
    """Equal for the processes of a host that share a limit on their memory. 0 without such a limit."""
    with contextlib.suppress(OSError):
        if (_CONTAINER / "memory.max").read_text().strip().isdecimal():
            return _CONTAINER.stat().st_ino
    return 0
