"""Tracks one parameter's gradient in this step: the call in flight, and what to do with its result."""

import enum
from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor

from kvstore.store import Handle, KVStore, lowlevel

# Applies what came back to parameters. One call serves all parameters that share it and have arrived.
Update = Callable[[list[Tensor], list[Tensor]], None]


def server_update_error(what: str) -> RuntimeError:
    return RuntimeError(
        f"with update_on_kvstore=True the servers update during backward(), which rules out {what}. "
        "Use the default mode, update_on_kvstore=False."
    )


class FinalGrad(enum.Enum):
    """What `.grad` is to hold once the transfer is complete."""

    MEAN = enum.auto()
    ZEROS = enum.auto()
    NOTHING = enum.auto()


class PendingCall:
    """One call to the store. Its outs are `tensors`, or views of them."""

    def __init__(self, handle: Handle, tensors: list[Tensor], *, returns_weights: bool = False) -> None:
        """With `returns_weights`, a round without data has a result too: the servers' weights."""
        self.handle = handle
        self.handles = [handle]
        self._tensors = tensors
        self._returns_weights = returns_weights

    def is_completed(self) -> bool:
        return all(handle.is_completed() for handle in self.handles)

    def wait_until(self, deadline_s: float) -> bool:
        return all(lowlevel.wait_until(handle, deadline_s) for handle in self.handles)

    def wait(self) -> None:
        for handle in self.handles:
            handle.wait()

    def peek(self) -> list[Tensor | None]:
        """After `wait`: the values that `results` will give. They must not be changed."""
        return [
            one if has_data else None
            for one, has_data in zip(self._tensors, self.handle.has_data, strict=True)
        ]

    def results(self) -> list[Tensor | None]:
        """Call it once, after `wait`. None stands for a round in which no worker had data."""
        tensors, self._tensors = self._tensors, []
        # The store's thread may hold the handle a moment longer. That must not look like an alias.
        self.handle.wait().clear()
        found = zip(tensors, self.handle.has_data, strict=True)
        return [tensor if has_data or self._returns_weights else None for tensor, has_data in found]


@dataclass(eq=False, slots=True)
class GradientTransfer:
    priority: int
    sparse: bool  # Whether the last gradient was sparse.
    updated_in: KVStore | None = None  # The scope whose optimizer updates the parameter on the servers.

    # From when it is sent until it is complete:
    call: PendingCall | None = None
    final_grad: FinalGrad = FinalGrad.MEAN
    update: Update | None = None

    # With the optimizer on the servers, from when it is sent until `step()`:
    awaits_step: bool = False
    early_weights: Tensor | None = None

    @property
    def can_defer(self) -> bool:
        return self.call is not None and self.final_grad is FinalGrad.MEAN and self.update is None
