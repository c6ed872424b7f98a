"""Copies of whole tensors that are queued on the caller's stream, so that the caller need not wait."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from kvstore.ops.cuda.copies import pending_events

if TYPE_CHECKING:
    from torch import Tensor


class HostCopy:
    """Tensors on their way to the CPU. Those that are there already are not copied."""

    def __init__(self, tensors: "Sequence[Tensor]") -> None:
        self._copies = [one.detach().to("cpu", non_blocking=one.is_cuda) for one in tensors]
        self._events = pending_events({one.device for one in tensors if one.is_cuda})

    def is_completed(self) -> bool:
        return all(event.query() for event in self._events.values())

    def wait(self) -> "list[Tensor]":
        if not self.is_completed():
            for event in self._events.values():
                event.synchronize()
        return self._copies


def upload(tensor: "Tensor", like: "Tensor") -> "Tensor":
    """`tensor` on the device of `like`. From pageable memory, a copy to a GPU would wait for its stream."""
    if like.is_cuda and tensor.is_cpu:
        return tensor.pin_memory().to(like.device, non_blocking=True)
    return tensor.to(like.device)
