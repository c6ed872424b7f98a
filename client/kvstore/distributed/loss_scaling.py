"""Lets a `GradScaler` act on an overflow that may be another worker's."""

import torch
from torch.amp.grad_scaler import GradScaler
from torch.optim import Optimizer

from kvserver.errors import Mismatch
from kvstore.torch_internals import calling_scaler, internals


class LossScaling:
    """Unscales gradients before they are sent, so residuals and late gradients survive a change of scale."""

    def __init__(self, device: torch.device) -> None:
        # A scaler learns of overflows only from the gradients that it unscales, so we hand it this one.
        self._overflow_flag = torch.zeros(1, device=device)
        self._flag_optimizer = torch.optim.SGD([self._overflow_flag])

    def unscale(self, scaler: GradScaler, *aliases: Optimizer) -> bool:
        """Unscale the gradients of `aliases`, which share their parameters. Return whether any overflowed."""
        if internals.overflow_found(scaler, self._flag_optimizer) is not None:
            raise Mismatch("call scaler.update() after each step(..., scaler=scaler)")
        # A scaler initialises on first use, and this worker may have had no loss.
        scaler.scale(self._overflow_flag)
        # The script may have unscaled them itself, to look at them.
        if all(internals.overflow_found(scaler, alias) is None for alias in aliases):
            scaler.unscale_(aliases[0])
        return any(internals.overflow_found(scaler, alias) for alias in aliases)

    def report(self, scaler: GradScaler, *, overflowed: bool) -> None:
        """Tell `scaler` whether its next `update()` should treat this step as an overflow."""
        self._overflow_flag.grad = torch.full_like(self._overflow_flag, torch.inf if overflowed else 0)
        scaler.unscale_(self._flag_optimizer)


def scale_if_unscaled(alias: Optimizer) -> None:
    """Undo an earlier `scaler.unscale_(alias)`, since `scaler.step` unscales these gradients again."""
    if (scaler := calling_scaler()) is not None and internals.overflow_found(scaler, alias) is not None:
        scale = scaler.get_scale()
        for group in alias.param_groups:
            for parameter in group["params"]:
                if parameter.grad is not None:
                    parameter.grad.mul_(scale)
