"""The memory of this process."""

import psutil


def resident_bytes() -> int:
    return psutil.Process().memory_info().rss
