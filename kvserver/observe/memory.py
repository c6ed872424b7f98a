"""Measures this process's resident memory."""

import psutil


def resident_bytes() -> int:
    """0 if it cannot be read, as while the process has too many open files. That must not end a job."""
    try:
        return psutil.Process().memory_info().rss
    except (OSError, psutil.Error):
        return 0
