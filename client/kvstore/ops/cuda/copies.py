"""Copies slices between a GPU and the host, without stalling the training thread or its CUDA stream.

1. A call records an event on the caller's stream. Its transfers start once it has completed: see `fence`.
2. When a slice is due to be sent, the store's thread copies it into pinned memory, on its own stream. The
   next slice follows while that thread encrypts this one.
3. A reply goes back the same way. The thread waits only for the last, which completes the call.

So our stream writes to a tensor only while its call is in progress, and any stream may read it afterwards.
"""

import contextlib
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING, Any

import numpy as np

from kvserver.transport.packer import packing_wanted
from kvserver.wire.dtypes import Array
from kvstore.ops.cuda.pinned_memory import Allocator
from kvstore.torch_internals import internals

if TYPE_CHECKING:
    import torch

_of_thread = threading.local()

Place = tuple[object, int, int, bool]
"""An array, a range of its values, and whether only their high halves are meant."""

# Both hold pinned memory. There is one slice ahead for each server that a worker is sending to.
_SLICES_AHEAD_MAX = 8
_LAUNCHES_MAX = 16


class _CopyBatch:
    """Copies that are queued on the stream together."""

    def __init__(self) -> None:
        self.targets: list[torch.Tensor] = []
        self.sources: list[torch.Tensor] = []
        self.buffers: list[Array] = []
        self.event: Any = None


class Copier:
    """One thread's copies to and from one GPU. They are collected, and launched by `start` or `wait`."""

    def __init__(self, device: "torch.device") -> None:
        import torch

        self._device = device
        # A new thread starts on GPU 0, and would take memory there.
        with torch.cuda.device(device):
            self.stream = torch.cuda.Stream(device, priority=-1)
            self._pinned = Allocator()
        self._due = _CopyBatch()
        self._expected: dict[Place, Callable[[], torch.Tensor]] = {}
        self._running: deque[_CopyBatch] = deque()
        self._awaited: list[_CopyBatch] = []
        self._ahead: dict[Place, tuple[Array, _CopyBatch]] = {}

    @staticmethod
    def of(device: "torch.device") -> "Copier":
        copiers: dict[torch.device, Copier] = vars(_of_thread).setdefault("copiers", {})
        return copiers.get(device) or copiers.setdefault(device, Copier(device))

    def download(self, place: Place, data: Callable[[], "torch.Tensor"]) -> Array:
        self._expected.pop(place, None)
        if place not in self._ahead:
            return self._download(data(), self._due)
        array, launch = self._ahead.pop(place)
        self._awaited.append(launch)
        return array

    def expect(self, place: Place, data: Callable[[], "torch.Tensor"]) -> None:
        """Have a copy that `download` will probably ask for follow the others. Nothing waits for it."""
        self._expected[place] = data

    def forget_ahead(self, owner: object, lo: int, hi: int) -> None:
        """Drop the early copies of a range that is about to change."""
        for place in [one for one in self._ahead if one[0] is owner and one[1] < hi and lo < one[2]]:
            del self._ahead[place]

    def upload(self, values: Array, data: "torch.Tensor") -> None:
        array, host = self._stage(data.numel(), self._due)
        array[:] = values.view(np.uint8)
        self._due.targets.append(data)
        self._due.sources.append(host)

    def start(self) -> None:
        import torch

        due, speculative, self._due = self._due, _CopyBatch(), _CopyBatch()
        while self._expected:
            place, data = self._expected.popitem()
            self._ahead[place] = self._download(data(), speculative), speculative
        self._ahead = dict(list(self._ahead.items())[-_SLICES_AHEAD_MAX:])
        self._awaited = [due] if due.buffers else self._awaited  # The stream runs them in order.
        for launch in (one for one in (due, speculative) if one.buffers):
            with torch.cuda.device(self._device), torch.cuda.stream(self.stream), torch.inference_mode():
                internals.copy_each_(launch.targets, launch.sources, non_blocking=True)
                launch.event = self.stream.record_event(torch.cuda.Event(blocking=True))
            launch.targets, launch.sources = [], []  # They would look like aliases of the user's tensors.
            self._running.append(launch)
        if len(self._running) > _LAUNCHES_MAX:
            self._retire(self._running[_LAUNCHES_MAX // 2])

    def wait(self) -> None:
        self.start()
        while self._awaited:
            if (launch := self._awaited.pop()) in self._running:
                self._retire(launch)

    def _retire(self, last: _CopyBatch) -> None:
        if not last.event.query():
            last.event.synchronize()
        while last in self._running:
            self._running.popleft().buffers.clear()

    def _download(self, data: "torch.Tensor", launch: _CopyBatch) -> Array:
        array, host = self._stage(data.nbytes, launch)
        launch.targets.append(host.view(data.dtype))
        launch.sources.append(data)
        return array

    @contextlib.contextmanager
    def own_stream(self) -> Iterator[None]:
        """Run the block on our stream, and synchronize at its end. It may write to inference tensors too."""
        import torch

        with torch.cuda.device(self._device), torch.cuda.stream(self.stream), torch.inference_mode():
            try:
                yield
            finally:
                self.stream.synchronize()

    def _stage(self, size_bytes: int, launch: _CopyBatch) -> "tuple[Array, torch.Tensor]":
        """A host buffer for one copy. It is pinned if the arena has room, or else pageable and slower."""
        import torch

        if (staged := self._pinned.take(size_bytes)) is None:
            array = np.empty(size_bytes, np.uint8)
            staged = array, torch.from_numpy(array)
        launch.buffers.append(staged[0])
        return staged


class GpuArray:
    """A contiguous CUDA tensor, as the core's `DeviceArray`."""

    __slots__ = ("_bytes", "_device", "_dtype", "_is_narrow", "_name", "_writer")

    def __init__(self, tensor: "torch.Tensor", dtype: np.dtype[Any]) -> None:
        import torch

        # `.data` does not bump the tensor's version counter. `CallTensors.commit` does that.
        self._bytes = tensor.data.as_strided((tensor.numel(),), (1,)).view(torch.uint8)
        self._device = tensor.device
        self._dtype = dtype
        self._is_narrow: bool | None = None
        self._name = object()  # For a copier, which must not keep the tensor alive.
        self._writer: Copier | None = None

    @property
    def copies(self) -> Copier:
        return Copier.of(self._device)

    def __getitem__(self, where: slice) -> Array:
        return self._read(where.start, where.stop, False).view(self._dtype)

    def __setitem__(self, where: slice, values: Array) -> None:
        if (copier := self.copies) is not self._writer and self._writer is not None:
            self._writer.stream.synchronize()  # The thread that writes last waits only for its own stream.
        self._writer = copier
        copier.forget_ahead(self._name, where.start, where.stop)
        copier.upload(values, self._part(where.start, where.stop, False))

    def high_halves(self, lo: int, hi: int) -> Array | None:
        """The first call looks at the whole tensor, which no reply has been written into yet."""
        import torch

        if self._dtype != np.float32 or self._is_narrow is False:
            return None
        if self._is_narrow is None:
            with self.copies.own_stream():
                self._is_narrow = bool(packing_wanted()) and not self._bytes.view(torch.int16)[::2].any()
        return self._read(lo, hi, True) if self._is_narrow else None

    def _read(self, lo: int, hi: int, halves: bool) -> Array:
        copier = self.copies
        array = copier.download((self._name, lo, hi, halves), lambda: self._part(lo, hi, halves))
        if (stop := min(2 * hi - lo, len(self._bytes) // self._dtype.itemsize)) > hi:
            copier.expect((self._name, hi, stop, halves), lambda: self._part(hi, stop, halves))
        return array

    def _part(self, lo: int, hi: int, halves: bool) -> "torch.Tensor":
        import torch

        part = self._bytes[lo * self._dtype.itemsize : hi * self._dtype.itemsize]
        return part.view(torch.int16)[1::2] if halves else part


def is_flat(tensor: "torch.Tensor") -> bool:
    """Whether its memory holds its values, in order."""
    return tensor.is_contiguous() and not tensor.is_conj() and not tensor.is_neg()


def pending_events(devices: Iterable["torch.device"]) -> "dict[torch.device, torch.cuda.Event]":
    """For each GPU whose current stream is busy, an event that follows the work queued so far."""
    import torch

    # Without `blocking`, the thread that waits would keep a core busy.
    events = {
        one: torch.cuda.current_stream(one).record_event(torch.cuda.Event(blocking=True)) for one in devices
    }
    return {device: event for device, event in events.items() if not event.query()}


def fence(devices: Iterable["torch.device"]) -> Callable[[], None] | None:
    """A function that waits for the work queued so far on the GPUs' current streams, if there is any."""
    import torch

    events = pending_events(devices)

    def wait() -> None:
        for device, event in events.items():
            with torch.cuda.device(device):
                event.synchronize()

    return wait if events else None


def write(values: "torch.Tensor", out: "torch.Tensor") -> None:
    """Copy into a tensor of any layout on any device. Wait for this copy, but not for other GPU work."""
    import torch

    with Copier.of(out.device).own_stream() if out.is_cuda else torch.inference_mode():
        out.data.copy_(values)


def sparse_writer(out: "torch.Tensor") -> Callable[["torch.Tensor"], None]:
    """Return a function that replaces a sparse tensor's rows with rows from the host, on any thread."""
    import torch

    reader = torch.cuda.current_stream(out.device) if out.is_cuda else None

    def write_rows(rows: "torch.Tensor") -> None:
        # Inference mode is per thread, and an out that was created in it accepts only inference tensors.
        with (
            Copier.of(out.device).own_stream() if out.is_cuda else contextlib.nullcontext(),
            torch.inference_mode(out.is_inference()),
        ):
            out.data = rows.to(out.device, copy=out.is_inference())
            # These were allocated on our stream. Keep the allocator from reusing them while the caller's
            # stream reads them.
            if reader is not None:
                for part in internals.sparse_parts(out):
                    part.record_stream(reader)

    return write_rows
