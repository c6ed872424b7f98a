"""Predicts the time of a training step from a measured gradient exchange."""

from dataclasses import dataclass

_FORWARD_SHARE = 1 / 3


@dataclass(frozen=True)
class Prediction:
    """The best step times that the network allows. Hooks and the optimizer add to them, in both libraries."""

    model_bytes: int
    compute_s: float
    step_s: float
    clipped_step_s: float
    """The step time if the gradients are read before `step()`, as exact clipping does when it fires."""
    ddp_step_s: float | None

    @classmethod
    def of(cls, model_bytes: int, compute_s: float, exchange_s: float, gloo_s: float | None) -> "Prediction":
        """kvstore overlaps the exchange with backward and the next forward. DDP uses only backward."""

        def behind_backward(transfer_s: float) -> float:
            return compute_s * _FORWARD_SHARE + max(compute_s * (1 - _FORWARD_SHARE), transfer_s)

        ddp_s = None if gloo_s is None else behind_backward(gloo_s)
        return cls(model_bytes, compute_s, max(compute_s, exchange_s), behind_backward(exchange_s), ddp_s)

    def __str__(self) -> str:
        steps = {"kvstore": self.step_s, "kvstore, clipping fires": self.clipped_step_s}
        lines = [f"A step with {self.model_bytes:,} bytes and {self.compute_s:g} s of compute takes at best:"]
        for name, step_s in steps.items():
            gain = f", {self.ddp_step_s / step_s:.2f}× DDP's speed" if self.ddp_step_s else ""
            lines.append(f"  {name:<26}{step_s:.3g} s{gain}")
        if self.ddp_step_s:
            lines.append(f"  {'DDP on Gloo':<26}{self.ddp_step_s:.3g} s")
        return "\n".join(lines)
