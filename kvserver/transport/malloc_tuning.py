"""Has the C library reuse the memory of messages, which ZeroMQ allocates anew for each.

Left to itself glibc returns large blocks to the kernel, and every message then faults its pages in again.
That costs more than copying it.
"""

import ctypes
import platform

import numpy as np

from kvserver.limits import MESSAGE_BYTES_MAX

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_ARENA_MAX = -1, -3, -8


def keep_freed_memory() -> None:
    """For a server, before it starts threads. Arrays larger than messages are still given back."""
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_THRESHOLD, 4 * MESSAGE_BYTES_MAX)
        mallopt(_M_TRIM_THRESHOLD, -1)
        # The heaps of other arenas are given back whatever the threshold.
        mallopt(_M_ARENA_MAX, 1)


def expect_large_blocks() -> None:
    """For a worker, whose settings are its user's. Once glibc has freed a block, it keeps twice that much."""
    np.empty(7 * MESSAGE_BYTES_MAX, np.uint8)
