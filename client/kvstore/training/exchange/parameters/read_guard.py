"""Decides what a read of one parameter, or of its gradient, has to wait for."""

from collections.abc import Iterable
from typing import Protocol

from torch import Tensor

from kvstore.torch_internals import internals
from kvstore.training import lazy
from kvstore.training.exchange.parameters.transfer import (
    FinalGrad,
    GradientTransfer,
    Update,
    server_update_error,
)
from kvstore.training.lazy import aliases
from kvstore.training.lazy.cuda_streams import TrainingStreams
from kvstore.training.shards.tensors import is_sharded

# Reading a member of an enum takes as long as a call.
_NOTHING, _GRADIENT, _VALUE_AND_GRADIENT = lazy.Guard


class Completer(Protocol):
    """What a guard needs of the gradient exchange."""

    gradient_was_read: bool
    streams: TrainingStreams

    def complete_transfers(self, transfers: Iterable[GradientTransfer]) -> None: ...


class ReadGuard(lazy.Watcher):
    def __init__(
        self,
        name: str,
        parameter: Tensor,
        transfer: GradientTransfer,
        exchange: Completer,
        record: object = None,
    ) -> None:
        self.parameter = parameter
        self.transfer = transfer
        self.exchange = exchange
        # Whether reads pass through the guard. None: not known yet. False: each round waits for this mean.
        self.reads_are_seen: bool | None = None if lazy.can_guard(parameter) else False
        self._is_sharded, self._record = is_sharded(parameter), record
        if self._is_sharded:  # Every read of a DTensor asks it for its shard.
            self.reads_are_seen = record is None or internals.fsdp_asks_for_shard(record)
        self.probing = False
        self.level = _NOTHING
        self.neighbours: list[ReadGuard] = []  # They share its buffer, so a view of one can read the others.
        self._name = name

    def has_alias(self) -> bool:
        """Whether an alias can read the parameter past its guard. Call it while `lazy.unguarded`."""
        if self._is_sharded:
            return aliases.shard_has_alias(self.parameter, internals.fsdp_buffer(self._record))
        if not self.neighbours:
            return aliases.parameter_has_alias(self.parameter)
        buffer = self.parameter.untyped_storage().data_ptr()
        still = sum(other.parameter.untyped_storage().data_ptr() == buffer for other in self.neighbours)
        return aliases.parameter_has_alias(self.parameter, still)

    def defer(self, update: Update) -> None:
        """Run `update` when the mean has arrived, and before anything reads the parameter."""
        self.transfer.update = update
        self.adjust()

    def adjust(self) -> None:
        transfer = self.transfer
        if transfer.update is not None or self.probing:
            guard = _VALUE_AND_GRADIENT
        elif transfer.awaits_step or (transfer.call is not None and self.reads_are_seen is not False):
            guard = _GRADIENT
        else:
            guard = _NOTHING
        if guard is not self.level:
            self.level = guard
            lazy.set_guard(self.parameter, guard, self)

    def end_probe(self, reads_are_seen: bool | None) -> None:
        if self.probing:
            self.probing = False
            self.reads_are_seen = reads_are_seen
            self.adjust()

    def before_value_read(self) -> None:
        if self._record is not None:
            self.exchange.streams.add_readers()
        if self.probing:
            # If the model reads on a side stream, that stream would not wait for an update queued later.
            self.end_probe(self.exchange.streams.are_current())
        if self.transfer.update is not None:
            self.exchange.complete_transfers([one.transfer for one in (self, *self.neighbours)])

    def before_gradient_read(self) -> None:
        if self.transfer.awaits_step:
            raise server_update_error(
                f"reading the gradient of {self._name!r}, as torch's clipping and GradScaler do "
                "(model.clip_grad_norm_ and kvstore.GradScaler work, if they are used from the first step on)"
            )
        if self.transfer.call is not None and self.transfer.final_grad is not FinalGrad.NOTHING:
            self.exchange.gradient_was_read = True
            self.exchange.complete_transfers([self.transfer])

    def on_gradient_cleared(self, *, to_zeros: bool) -> None:
        if self.transfer.awaits_step:
            raise server_update_error(
                f"skipping step(), or replacing the gradient of {self._name!r} before it"
            )
        if self.transfer.final_grad is not FinalGrad.NOTHING:
            self.transfer.final_grad = FinalGrad.ZEROS if to_zeros else FinalGrad.NOTHING

    def finish_pending(self) -> None:
        self.end_probe(None)
        self.exchange.complete_transfers([self.transfer])
