"""Lets a `GradScaler` act on an overflow that may be another worker's."""

import torch
from torch.amp.grad_scaler import GradScaler, OptState
from torch.optim import Optimizer

from kvserver.errors import Mismatch


class LossScaling:
    """Unscales gradients before they are sent, so residuals and late gradients survive a change of scale."""

    def __init__(self, device: torch.device) -> None:
        # A scaler learns of overflows only from the gradients that it unscales, so we hand it this one.
        self._overflow_flag = torch.zeros(1, device=device)
        self._flag_optimizer = torch.optim.SGD([self._overflow_flag])

    def unscale(self, scaler: GradScaler, *aliases: Optimizer) -> bool:
        """Unscale the gradients of `aliases`, which share their parameters. Return whether any overflowed."""
        records = scaler._per_optimizer_states
        if id(self._flag_optimizer) in records:
            raise Mismatch("call scaler.update() after each step(..., scaler=scaler)")
        scaler.scale(
            self._overflow_flag
        )  # A scaler initialises on first use, and this worker may have had no loss.
        # The script may have unscaled them itself, to look at them.
        done = [alias for alias in aliases if records[id(alias)]["stage"] is not OptState.READY]
        if not done:
            scaler.unscale_(aliases[0])
        return any(records[id((done or aliases)[0])]["found_inf_per_device"].values())

    def report(self, scaler: GradScaler, *, overflowed: bool) -> None:
        """Tell `scaler` whether its next `update()` should treat this step as an overflow."""
        self._overflow_flag.grad = torch.full_like(self._overflow_flag, torch.inf if overflowed else 0)
        scaler.unscale_(self._flag_optimizer)
