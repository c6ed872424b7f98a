"""Tunes glibc's malloc to reuse the buffers that ZeroMQ allocates for every message.

By default glibc returns large blocks to the kernel, so every message page-faults its buffer in again. That
costs more than copying it.
"""

import ctypes
import platform

import numpy as np

from kvserver.limits import MESSAGE_BYTES_MAX

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_ARENA_MAX = -1, -3, -8


def keep_freed_memory() -> None:
    """Keep freed memory, except arrays much larger than a message. Call it in a server, before any thread."""
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_THRESHOLD, 4 * MESSAGE_BYTES_MAX)
        mallopt(_M_TRIM_THRESHOLD, -1)
        # The heaps of other arenas are given back whatever the threshold.
        mallopt(_M_ARENA_MAX, 1)


def return_freed_memory() -> None:
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def expect_large_blocks() -> None:
    """Make glibc keep freed memory in a worker, without changing the user's malloc settings.

    After freeing a large block, glibc keeps up to twice that much free memory.
    """
    np.empty(7 * MESSAGE_BYTES_MAX, np.uint8)
