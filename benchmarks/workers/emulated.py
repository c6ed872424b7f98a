"""A model with real parameters whose work is a sleep, which is how an accelerator looks to its host.

Each layer sleeps in proportion to its multiply-adds, a third in the forward pass and two thirds in the
backward pass. It reads its parameters first, and its gradients depend on what it read. So a stale read, or a
wrong or missing gradient, ends in weights that differ from those worked out by `check`.
"""

import math
import time
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from benchmarks.workers.values import WrongValues
from kvstore.cli.model_shapes import Layer, parameter_shapes

LEARNING_RATE = 0.1
MOMENTUM = 0.9
BETAS = (0.9, 0.999)
EPSILON = 1.0  # With a small one, Adam would hide a gradient of the wrong size from `check`.


class Pacer:
    """Sleeps whose total is right: what one overshoots, the next ones leave out."""

    def __init__(self) -> None:
        self.overshoot_s = 0.0

    def finish(self, started: float, duration_s: float) -> None:
        """Return `duration_s` after `started`. Time between calls, such as a wait, is never made up for."""
        due = started + duration_s - self.overshoot_s
        if (left_s := due - time.perf_counter()) > 0:
            time.sleep(left_s)
        self.overshoot_s = time.perf_counter() - due


class _Work(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, signal: Tensor, layer: "_Layer", *parameters: Tensor) -> Tensor:
        ctx.layer = layer
        ctx.seen = [parameter.view(-1)[-1].item() for parameter in parameters]
        layer.pacer.finish(time.perf_counter(), layer.work_s / 3)
        return signal.clone()

    @staticmethod
    def backward(ctx: Any, signal: Tensor) -> tuple[Tensor | None, ...]:
        started, layer = time.perf_counter(), ctx.layer
        # A new tensor that nothing else refers to, so autograd adopts it without a copy.
        gradients = [
            torch.from_numpy(memory).fill_(seen + layer.rank)
            for memory, seen in zip(layer.gradient_memory, ctx.seen, strict=True)
        ]
        layer.pacer.finish(started, layer.work_s * 2 / 3)
        return signal, None, *gradients


class _Layer(nn.Module):
    def __init__(self, weights: Sequence[nn.Parameter], work_s: float, rank: int, pacer: Pacer) -> None:
        super().__init__()
        self.weights = nn.ParameterList(weights)
        self.work_s, self.rank, self.pacer = work_s, rank, pacer
        # Reused, as an accelerator's allocator would. Fresh memory would cost the host its page faults.
        self.gradient_memory = [np.ones(weight.shape, np.float32) for weight in weights]

    def forward(self, signal: Tensor) -> Tensor:
        output: Tensor = _Work.apply(signal, self, *self.weights)  # type: ignore[no-untyped-call]
        return output


class EmulatedModel(nn.Module):
    """Clear its gradients with `zero_grad()` between backward passes: they cannot accumulate."""

    def __init__(self, layers: Iterable[Layer], compute_s: float, rank: int, adam: bool = False) -> None:
        super().__init__()
        self._adam = adam
        layers = list(layers)
        shapes = parameter_shapes(layers)
        self._initial = {name: 1 + index / len(shapes) for index, name in enumerate(shapes)}
        self._weights = {name: nn.Parameter(torch.full(shapes[name], self._initial[name])) for name in shapes}
        self._uses = Counter(name for layer in layers for name in layer.parameters)
        self._pacer = Pacer()
        unit_s = compute_s / sum(layer.multiply_adds for layer in layers)
        self.layers = nn.Sequential()
        for layer in layers:
            weights = [self._weights[name] for name in layer.parameters]
            self.layers.append(_Layer(weights, layer.multiply_adds * unit_s, rank, self._pacer))
        # Well below the gradient's norm in the first steps, so that clipping has an effect.
        self.max_norm = 0.5 * math.sqrt(sum(map(math.prod, shapes.values())))

    def forward(self, signal: Tensor) -> Tensor:
        self._pacer.overshoot_s = 0.0
        output: Tensor = self.layers(signal)
        return output

    def batch(self) -> Tensor:
        return torch.zeros(())

    def optimizer(self) -> torch.optim.Optimizer:
        if self._adam:
            return torch.optim.Adam(self.parameters(), LEARNING_RATE, BETAS, EPSILON, fused=True)
        # Fused, because the update too would be an accelerator's work, and should take little of the CPU.
        return torch.optim.SGD(self.parameters(), LEARNING_RATE, MOMENTUM, fused=True)

    def check(self, workers: int, norms: Sequence[float | None]) -> None:
        """Compare every value with its steps worked out by hand. `norms` has each one's, if it clipped."""
        for name, weight in self._weights.items():
            expected, velocity, square = self._initial[name], 0.0, 0.0
            for step, norm in enumerate(norms, 1):
                scale = 1 if norm is None else min(1, self.max_norm / norm)
                gradient = scale * self._uses[name] * (expected + (workers - 1) / 2)
                if self._adam:
                    velocity += (1 - BETAS[0]) * (gradient - velocity)
                    square += (1 - BETAS[1]) * (gradient**2 - square)
                    size = math.sqrt(square / (1 - BETAS[1] ** step)) + EPSILON
                    expected -= LEARNING_RATE * velocity / (1 - BETAS[0] ** step) / size
                else:
                    velocity = MOMENTUM * velocity + gradient
                    expected -= LEARNING_RATE * velocity
            low, high = (bound.item() for bound in torch.aminmax(weight.detach()))
            if not expected - 1e-4 < low <= high < expected + 1e-4:
                raise WrongValues(f"{name}: expected {expected} everywhere, got {low} to {high}")
