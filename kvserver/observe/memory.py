"""Measures this process's resident memory."""

import psutil


def resident_bytes() -> int:
    return psutil.Process().memory_info().rss
