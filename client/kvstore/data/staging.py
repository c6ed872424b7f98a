"""Moving tensors between an accelerator and host memory, without stalling the thread that computes.

Pinned buffers come from torch's caching host allocator, which hands a freed one out again. Devices other than
CUDA, and CPU tensors that NumPy cannot view (a conjugated one), take the same path with blocking copies.
"""

import functools
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import torch


def host_buffer(like: "torch.Tensor") -> "torch.Tensor":
    import torch

    # Made in inference mode, it could not be used outside it, and our background thread is outside.
    with torch.inference_mode(False):
        return torch.empty(like.shape, dtype=like.dtype, device="cpu", pin_memory=like.is_cuda)


def download(tensor: "torch.Tensor") -> "torch.Tensor":
    """Start a copy on the current stream. It is complete once a later `fence` has been passed."""
    return host_buffer(tensor).copy_(tensor.detach(), non_blocking=tensor.is_cuda)


def fence(devices: Iterable["torch.device"]) -> Callable[[], None] | None:
    """Return a function that waits for the work queued so far on the devices' current streams."""
    import torch

    events = [torch.cuda.current_stream(device).record_event() for device in devices if device.type == "cuda"]

    def wait() -> None:
        for event in events:
            event.synchronize()

    return wait if events else None


def upload(host: "torch.Tensor", out: "torch.Tensor") -> None:
    """Copy, and wait for the copy. It has a stream of its own, so that it does not queue behind compute."""
    import torch

    # Inference mode allows writing to tensors of both kinds. `.data` leaves the version to `Buffers.commit`.
    with torch.inference_mode():
        if out.is_cuda:
            with torch.cuda.stream(_upload_stream(out.device)):
                out.data.copy_(host)
        else:
            out.data.copy_(host)


@functools.cache
def _upload_stream(device: "torch.device") -> "torch.cuda.Stream":
    import torch

    return torch.cuda.Stream(device)
