"""Lets a `GradScaler` act on an overflow that may be another worker's."""

import torch
from torch.amp.grad_scaler import GradScaler, OptState
from torch.optim import Optimizer

from kvserver.errors import Mismatch


class LossScaling:
    """Gradients are unscaled before they leave, so a residual or a late gradient outlives any scale."""

    def __init__(self, device: torch.device) -> None:
        # A scaler learns of overflows only from the gradients that it unscales, so we hand it this one.
        self._verdict = torch.zeros(1, device=device)
        self._messenger = torch.optim.SGD([self._verdict])

    def unscale(self, scaler: GradScaler, *aliases: Optimizer) -> bool:
        """Unscale the gradients of `aliases`, which share their parameters. Return whether any overflowed."""
        records = scaler._per_optimizer_states
        if id(self._messenger) in records:
            raise Mismatch("call scaler.update() after each step(..., scaler=scaler)")
        scaler.scale(self._verdict)  # A scaler starts at its first loss, and this worker may have had none.
        # The script may have unscaled them itself, to look at them.
        done = [alias for alias in aliases if records[id(alias)]["stage"] is not OptState.READY]
        if not done:
            scaler.unscale_(aliases[0])
        return any(records[id((done or aliases)[0])]["found_inf_per_device"].values())

    def report(self, scaler: GradScaler, *, overflowed: bool) -> None:
        """Decide what the script's `scaler.update()` will do."""
        self._verdict.grad = torch.full_like(self._verdict, torch.inf if overflowed else 0)
        scaler.unscale_(self._messenger)
