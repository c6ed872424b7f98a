"""Tracks one parameter's gradient in this step: the call in flight, and what to do with its result."""

import enum
from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor

from kvstore.store import Handle, KVStore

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


@dataclass(eq=False)
class PendingCall:
    """One call to the store."""

    handle: Handle
    outs: list[Tensor]


@dataclass(eq=False, slots=True)
class GradientTransfer:
    priority: int
    sparse: bool  # Whether the last gradient was sparse.
    updated_in: KVStore | None = None  # The scope whose optimizer updates the parameter on the servers.

    # From when it is sent until it is complete:
    call: PendingCall | None = None
    gradient: Tensor | None = None
    final_grad: FinalGrad = FinalGrad.MEAN
    update: Update | None = None

    # With the optimizer on the servers, from when it is sent until `step()`:
    awaits_step: bool = False
    early_weights: Tensor | None = None

    @property
    def can_defer(self) -> bool:
        return self.call is not None and self.final_grad is FinalGrad.MEAN and self.update is None
