"""The process's arena of pinned host memory, which stages the copies to and from GPUs."""

import functools
import threading
import weakref
from collections import deque
from typing import TYPE_CHECKING

from kvserver.limits import MESSAGE_BYTES_MAX, PINNED_BYTES
from kvserver.wire.dtypes import Array

if TYPE_CHECKING:
    import torch

_ALIGNMENT = 64
_first_use = threading.Lock()


class Allocator:
    """A bump allocator for one thread, which takes one block of the arena at a time.

    A block returns to the arena when the last array on it is gone, so nobody has to free anything: ZeroMQ
    holds a slice for as long as it needs it.
    """

    def __init__(self) -> None:
        with _first_use:
            self._free = _blocks()
        self._block: tuple[Array, torch.Tensor] | None = None
        self._used_bytes = 0

    def take(self, size_bytes: int) -> "tuple[Array, torch.Tensor] | None":
        """A buffer as both an array and a tensor, valid while the array lives. None if there is no room."""
        if size_bytes > MESSAGE_BYTES_MAX:
            return None
        if self._block is None or self._used_bytes + size_bytes > MESSAGE_BYTES_MAX:
            self._block, self._used_bytes = None, 0
            try:
                tensor = self._free.pop()
            except IndexError:
                return None
            self._block = tensor.numpy(), tensor
            weakref.finalize(self._block[0], self._free.append, tensor)
        part = slice(self._used_bytes, self._used_bytes + size_bytes)
        self._used_bytes = part.stop + -part.stop % _ALIGNMENT
        return self._block[0][part], self._block[1][part]


@functools.cache
def _blocks() -> "deque[torch.Tensor]":
    return deque(_pin(PINNED_BYTES).split(MESSAGE_BYTES_MAX))


def _pin(size_bytes: int) -> "torch.Tensor":
    import torch

    return torch.empty(size_bytes, dtype=torch.uint8, device="cpu", pin_memory=True)
