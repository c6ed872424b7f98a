"""A real GPU, and a stand-in for one whose streams do nothing until somebody waits for them.

That is the latest order that CUDA allows, so a missing fence always reads or leaves old values.
Make either in the worker's own process: CUDA does not survive a fork.
"""

import contextlib
import threading
from collections import deque
from typing import ClassVar

import torch

from kvstore.ops.cuda import pinned_memory
from tests.jobs import PATIENCE_S

_POISON = 99


class Cuda:
    def tensor(self, values):
        tensor = values.cuda()
        torch.cuda.synchronize()
        return tensor

    def lag(self):
        """Have what is queued next on the current stream run late."""
        torch.cuda._sleep(200_000_000)

    @contextlib.contextmanager
    def stalled(self):
        """Nothing that is queued on the current stream runs before this ends."""
        torch.cuda._sleep(6_000_000_000)
        yield
        assert not torch.cuda.current_stream().query(), "the body waited for the stream"


class _Stream:
    def __init__(self, device=None, priority=0):
        self.device = device
        self.queue, self.queued, self.finished = deque(), 0, 0
        self._running = threading.Lock()

    def add(self, work):
        self.queue.append(work)
        self.queued += 1

    def run(self, count):
        while self.finished < count:
            with self._running, torch._C.DisableTorchFunctionSubclass(), torch.inference_mode():
                if self.finished < count:
                    self.queue.popleft()()
                    self.finished += 1

    def synchronize(self):
        self.run(self.queued)

    def record_event(self, event):
        event.stream, event.count = self, self.queued
        return event


class _Event:
    def __init__(self, blocking):
        assert blocking

    def query(self):
        return self.stream.finished >= self.count

    def synchronize(self):
        self.stream.run(self.count)


class _Current(threading.local):
    stream: ClassVar = _Stream()


_current = _Current()


@contextlib.contextmanager
def _use(stream):
    before, _current.stream = _current.stream, stream
    try:
        yield
    finally:
        _current.stream = before


class _LateTensor(torch.Tensor):
    is_cuda = True

    def numpy(self):
        raise TypeError("its memory is not on the host")

    def cpu(self):
        _current.stream.synchronize()
        return self.as_subclass(torch.Tensor).clone()

    def contiguous(self):
        return self if self.is_contiguous() else self.new_full(self.shape, _POISON).copy_(self)

    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        if function not in (torch.Tensor.copy_, torch.Tensor.fill_, torch._foreach_copy_):
            return super().__torch_function__(function, types, args, kwargs)
        _current.stream.add(lambda: function(*args))
        return args[0]


class StandIn:
    def __init__(self):
        cuda = torch.cuda
        cuda.Stream, cuda.Event, cuda.stream = _Stream, _Event, _use
        cuda.current_stream, cuda.device = lambda _=None: _current.stream, contextlib.nullcontext
        pinned_memory._pin = lambda size_bytes: torch.full((size_bytes,), _POISON, dtype=torch.uint8)

    def tensor(self, values):
        return values.clone().as_subclass(_LateTensor)

    def lag(self):
        """It always does."""

    def fail(self):
        def broken():
            raise RuntimeError("an illegal memory access")

        _current.stream.add(broken)

    @contextlib.contextmanager
    def stalled(self):
        over = threading.Event()
        _current.stream.add(lambda: over.wait(PATIENCE_S))
        yield
        assert _current.stream.finished < _current.stream.queued, "the body waited for the stream"
        over.set()
