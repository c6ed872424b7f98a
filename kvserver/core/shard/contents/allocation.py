"""Gives parts of an array back to the system."""

import ctypes
import mmap

from kvserver.wire.dtypes import Array

_madvise = ctypes.CDLL(None).madvise
_madvise.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int


def release(array: Array, lo: int, hi: int) -> None:
    """Free the memory under `array[lo:hi]`, as far as that covers whole pages. Its values are lost."""
    if not (array.flags.c_contiguous and (part := _whole_pages(array[lo:hi]))[1] > 0):
        return
    if hasattr(mmap, "MADV_NOHUGEPAGE"):  # Or Linux would fill the gap again, to make a huge page.
        _madvise(*_whole_pages(array), mmap.MADV_NOHUGEPAGE)
    _madvise(*part, mmap.MADV_DONTNEED)


def _whole_pages(array: Array) -> tuple[int, int]:
    """Their address and size."""
    start, end = array.ctypes.data, array.ctypes.data + array.nbytes
    start += -start % mmap.PAGESIZE
    return start, end - end % mmap.PAGESIZE - start
