"""One parameter on its way through the gradient exchange, and what a read of it has to wait for."""

from __future__ import annotations

import enum
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from kvstore.training import aliases, lazy

if TYPE_CHECKING:
    from kvstore import Handle, KVStore
    from kvstore.training.exchange import GradientExchange

# Applies what came back to parameters. One call serves all parameters that share it and have arrived.
Update = Callable[[list[Tensor], list[Tensor]], None]


def too_late(what: str) -> RuntimeError:
    return RuntimeError(
        f"with update_on_kvstore=True the servers update during backward(), which rules out {what}. "
        "Use the default mode, update_on_kvstore=False."
    )


class Fate(enum.Enum):
    """What `.grad` is to hold once the mean has landed."""

    MEAN = enum.auto()
    ZEROS = enum.auto()
    NOTHING = enum.auto()


@dataclass(eq=False)
class Flight:
    """One call to the store."""

    handle: Handle
    slots: list[Slot]
    outs: list[Tensor]


class Slot:
    """One parameter's place in the exchange. It is also the `lazy.Watcher` of that parameter."""

    def __init__(
        self, exchange: GradientExchange, name: str, parameter: Tensor, position: int, sparse: bool
    ) -> None:
        self.exchange = exchange
        self.name = name
        self.key = f"parameter {name}"
        self.parameter = parameter
        self.position = position
        self.size_bytes = parameter.nbytes
        self.priority = -1 - position
        self.sparse = sparse  # Whether the last gradient was.
        # A key is sparse or dense for good, so only a gradient known in advance to be sparse travels so.
        self.by_rows = sparse and parameter.is_contiguous() and parameter.numel() > 0
        self.round_key = f"rows of {name}" if self.by_rows else self.key
        self.updated_in: KVStore | None = None  # The scope whose optimizer updates it on the servers.
        # Seen in this order of dimensions, a channels-last gradient is contiguous and needs no copy.
        self.dimension_order = None if parameter.is_contiguous() else parameter.dim_order()
        # Whether reads pass through the guard. None: not known yet. False: each round waits for this mean.
        self.reads_are_seen: bool | None = None if lazy.can_guard(parameter) else False
        self.on_trial = False
        self.neighbours: list[Slot] = []  # In the same buffer, where a view of one can reach the others.
        # From sending to landing:
        self.flight: Flight | None = None
        self.gradient: Tensor | None = None
        self.fate = Fate.MEAN
        self.update: Update | None = None
        # On the servers, from sending to `step()`:
        self.awaits_step = False
        self.early_weights: Tensor | None = None

    def on_wire(self, tensor: Tensor) -> Tensor:
        return tensor if self.dimension_order is None else tensor.permute(self.dimension_order)

    def off_wire(self, tensor: Tensor) -> Tensor:
        order = self.dimension_order
        return tensor if order is None else tensor.movedim(tuple(range(len(order))), order)

    def no_rows(self) -> Tensor:
        return self.parameter.new_empty(self.parameter.shape, layout=torch.sparse_coo)

    @property
    def can_defer(self) -> bool:
        return self.flight is not None and self.fate is Fate.MEAN and self.update is None

    def has_alias(self) -> bool:
        """Whether something can read the parameter without touching it. Call it while `lazy.unguarded`."""
        buffer = self.parameter.untyped_storage()._cdata if self.neighbours else None
        still = sum(other.parameter.untyped_storage()._cdata == buffer for other in self.neighbours)
        return aliases.parameter_has_alias(self.parameter, still)

    def defer(self, update: Update) -> None:
        """Run `update` when the mean has arrived, and before anything reads the parameter."""
        self.update = update
        self.adjust_guard()

    def adjust_guard(self) -> None:
        if self.update is not None or self.on_trial:
            guard = lazy.Guard.VALUE_AND_GRADIENT
        elif self.awaits_step or (self.flight is not None and self.reads_are_seen is not False):
            guard = lazy.Guard.GRADIENT
        else:
            guard = lazy.Guard.NOTHING
        lazy.set_guard(self.parameter, guard, self)

    def end_trial(self, reads_are_seen: bool | None) -> None:
        if self.on_trial:
            self.on_trial = False
            self.reads_are_seen = reads_are_seen
            self.adjust_guard()

    def before_value_read(self) -> None:
        if self.on_trial:
            # A stream that the model has branched off would not wait for an update queued after that.
            self.end_trial(self.exchange.streams.are_current())
        if self.update is not None:
            self.exchange.land([self, *self.neighbours])

    def before_gradient_read(self) -> None:
        if self.awaits_step:
            raise too_late(f"reading the gradient of {self.name!r}, as clipping and a GradScaler do")
        if self.flight is not None and self.fate is not Fate.NOTHING:
            self.exchange.gradient_was_read = True
            self.exchange.land([self])

    def on_gradient_cleared(self, *, to_zeros: bool) -> None:
        if self.awaits_step:
            raise too_late(f"skipping step(), or replacing the gradient of {self.name!r} before it")
        if self.fate is not Fate.NOTHING:
            self.fate = Fate.ZEROS if to_zeros else Fate.NOTHING

    def settle(self) -> None:
        self.end_trial(None)
        self.exchange.land([self])
