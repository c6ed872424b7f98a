"""Copies slices between a GPU and the host, without stalling the training thread or its CUDA stream.

1. A call records an event on the caller's stream. Its transfers start once it has completed: see `fence`.
2. When a slice is due to be sent, the store's thread copies it into pinned memory, on its own stream.
3. A reply goes back the same way, and the call is done only when those copies are.

So our stream uses a tensor only while its call is in progress, and any stream may read it afterwards.
"""

import contextlib
import threading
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


class Copier:
    """One thread's copies to and from one GPU. They are queued, and launched together by `wait`."""

    def __init__(self, device: "torch.device") -> None:
        import torch

        self._device = device
        # A new thread starts on GPU 0, and would take memory there.
        with torch.cuda.device(device):
            self._stream = torch.cuda.Stream(device, priority=-1)
            self._pinned = Allocator()
        self._targets: list[torch.Tensor] = []
        self._sources: list[torch.Tensor] = []
        self._in_use: list[Array] = []

    @staticmethod
    def of(device: "torch.device") -> "Copier":
        copiers: dict[torch.device, Copier] = vars(_of_thread).setdefault("copiers", {})
        return copiers.get(device) or copiers.setdefault(device, Copier(device))

    def download(self, data: "torch.Tensor") -> Array:
        array, host = self._stage(data.nbytes)
        self._targets.append(host.view(data.dtype))
        self._sources.append(data)
        return array

    def upload(self, values: Array, data: "torch.Tensor") -> None:
        array, host = self._stage(data.numel())
        array[:] = values.view(np.uint8)
        self._targets.append(data)
        self._sources.append(host)

    def wait(self) -> None:
        copies, in_use = (self._targets, self._sources), self._in_use
        self._targets, self._sources, self._in_use = [], [], []
        if in_use:
            with self.own_stream():
                internals.copy_each_(*copies, non_blocking=True)

    @contextlib.contextmanager
    def own_stream(self) -> Iterator[None]:
        """Run the block on our stream, and synchronize at its end. It may write to inference tensors too."""
        import torch

        with torch.cuda.device(self._device), torch.cuda.stream(self._stream), torch.inference_mode():
            try:
                yield
            finally:
                self._stream.synchronize()

    def _stage(self, size_bytes: int) -> "tuple[Array, torch.Tensor]":
        """A host buffer for one copy. It is pinned if the arena has room, or else pageable and slower."""
        import torch

        if (staged := self._pinned.take(size_bytes)) is None:
            array = np.empty(size_bytes, np.uint8)
            staged = array, torch.from_numpy(array)
        self._in_use.append(staged[0])
        return staged


class GpuArray:
    """A contiguous CUDA tensor, as the core's `DeviceArray`."""

    __slots__ = ("_bytes", "_device", "_dtype", "_is_narrow")

    def __init__(self, tensor: "torch.Tensor", dtype: np.dtype[Any]) -> None:
        import torch

        # `.data` does not bump the tensor's version counter. `CallTensors.commit` does that.
        self._bytes = tensor.data.as_strided((tensor.numel(),), (1,)).view(torch.uint8)
        self._device = tensor.device
        self._dtype = dtype
        self._is_narrow: bool | None = None

    @property
    def copies(self) -> Copier:
        return Copier.of(self._device)

    def __getitem__(self, where: slice) -> Array:
        return self.copies.download(self._part(where)).view(self._dtype)

    def __setitem__(self, where: slice, values: Array) -> None:
        self.copies.upload(values, self._part(where))

    def high_halves(self, lo: int, hi: int) -> Array | None:
        """The first call looks at the whole tensor, which no reply has been written into yet."""
        import torch

        if self._dtype != np.float32 or self._is_narrow is False:
            return None
        halves = self._bytes.view(torch.int16)
        if self._is_narrow is None:
            with self.copies.own_stream():
                self._is_narrow = bool(packing_wanted()) and not halves[::2].any()
        return self.copies.download(halves[2 * lo + 1 : 2 * hi : 2]) if self._is_narrow else None

    def _part(self, where: slice) -> "torch.Tensor":
        return self._bytes[where.start * self._dtype.itemsize : where.stop * self._dtype.itemsize]


def is_flat(tensor: "torch.Tensor") -> bool:
    """Whether its memory holds its values, in order."""
    return tensor.is_contiguous() and not tensor.is_conj() and not tensor.is_neg()


def fence(devices: Iterable["torch.device"]) -> Callable[[], None] | None:
    """A function that waits for the work queued so far on the GPUs' current streams, if there is any."""
    import torch

    events = {}
    for device in devices:
        # Without `blocking`, the thread that waits would keep a core busy.
        event = torch.cuda.current_stream(device).record_event(torch.cuda.Event(blocking=True))
        if not event.query():
            events[device] = event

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
