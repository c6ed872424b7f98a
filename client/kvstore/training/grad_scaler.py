"""A `GradScaler` that decides whether to skip a step without waiting for the mean gradients."""

import contextlib
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from kvstore.torch_internals import internals
from kvstore.training import lazy
from kvstore.training.lazy_step import LazyStep
from kvstore.training.synchronizer import Synchronizer

skip_together: weakref.WeakSet[Optimizer] = weakref.WeakSet()
"""Optimizers that step on a worker's own gradients, in a script that needs all workers to skip alike."""


class GradScaler(torch.amp.GradScaler):
    """torch's `GradScaler`, for a `kvstore.DistributedOptimizer`. Its arguments, use and state are torch's.

        scaler = kvstore.GradScaler("cuda")

    Each worker checks its own gradients as they leave, and a small exchange tells all of them whether any
    overflowed. The means are unscaled as they arrive. With any other optimizer it acts as torch's does.
    """

    def step(self, optimizer: Optimizer, *args: Any, **kwargs: Any) -> Any:
        if (own := LazyStep.of(optimizer)) is None or own.servers is None:
            return super().step(optimizer, *args, **kwargs)
        # torch would leave this to a fused optimizer, but the servers get no scale.
        if self.is_enabled() and internals.has_yet_to_unscale(self, optimizer):
            self.unscale_(optimizer)
        result = super().step(optimizer, *args, **kwargs)
        own.servers.drop_gradients()  # Any that are left belong to a skipped step.
        return result

    @lazy.uncompiled
    def _unscale_grads_(
        self, optimizer: Optimizer, inv_scale: Tensor, found_inf: Tensor, allow_fp16: bool
    ) -> dict[torch.device, Tensor]:
        """A torch that no longer calls this reads the means itself, which costs only the overlap."""
        own = LazyStep.of(optimizer)
        synchronizers = [] if own is None else [model._synchronizer for model in own.models]
        return unscale(super()._unscale_grads_, synchronizers, optimizer, inv_scale, found_inf, allow_fp16)


def unscale(
    torchs: Callable[..., dict[torch.device, Tensor]],
    synchronizers: list[Synchronizer],
    optimizer: Optimizer,
    inv_scale: Tensor,
    found_inf: Tensor,
    allow_fp16: bool,
) -> dict[torch.device, Tensor]:
    """Do what `torchs`, a scaler's own method, does. `synchronizers` are those of the optimizer's models."""
    parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
    can_check = [one.begin_scaling() for one in synchronizers]
    # torch refuses float16 parameters, and should say so.
    if can_check == [True] and not any(parameter.dtype is torch.float16 for parameter in parameters):
        exchange = synchronizers[0].exchange
        if (overflowed := exchange.scaling.overflowed(exchange.is_untouched(parameters))) is not None:
            exchange.scaling.unscale(inv_scale)
            return {found_inf.device: found_inf.fill_(overflowed)}
    with contextlib.ExitStack() as stack:
        for synchronizer in synchronizers:
            stack.enter_context(synchronizer.exchange.means_in_grad())
        found = torchs(optimizer, inv_scale, found_inf, allow_fp16)
    if optimizer not in skip_together:
        return found
    torch.distributed.all_reduce(found_inf.fill_(any(found.values())), torch.distributed.ReduceOp.MAX)
    return {found_inf.device: found_inf}
