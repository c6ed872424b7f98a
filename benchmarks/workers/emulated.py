"""A model with real parameters whose work is a sleep, which is how an accelerator looks to its host.

Each layer sleeps in proportion to its multiply-adds, a third in the forward pass and two thirds in the
backward pass. It reads its parameters first, and its gradients depend on what it read. So a stale read, or a
wrong or missing gradient, ends in weights that differ from those worked out by `check`.

A layer without work is a real `nn.Embedding`, which looks up ids that follow Zipf's law, as words do.
"""

import math
import time
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from benchmarks.workers.values import WrongValues
from kvstore.cli.model_shapes import Layer, parameter_shapes

LEARNING_RATE = 0.1
MOMENTUM = 0.9
BETAS = (0.9, 0.999)
EPSILON = 1.0  # With a small one, Adam would hide a gradient of the wrong size from `check`.
TOKENS = 8192  # In a step of one worker.
_LOOKUP_GRADIENT = 2**-10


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


class _Lookup(nn.Module):
    def __init__(self, weight: nn.Parameter, rank: int) -> None:
        super().__init__()
        self.embedding = nn.Embedding(len(weight), weight.shape[1], device="meta")
        self.embedding.weight = weight
        self.rank, self.steps = rank, 0

    def forward(self, signal: Tensor) -> Tensor:
        self.steps += 1
        ids = _token_ids(self.embedding.num_embeddings, self.rank, self.steps)
        rows: Tensor = self.embedding(torch.from_numpy(ids))
        return signal + rows.sum() * _LOOKUP_GRADIENT


def _token_ids(count: int, rank: int, step: int) -> NDArray[np.int64]:
    shares = 1 / np.arange(1, count + 1)
    return np.random.default_rng([rank, step]).choice(count, TOKENS, p=shares / shares.sum())


class EmulatedModel(nn.Module):
    """Clear its gradients with `zero_grad()` between backward passes: they cannot accumulate."""

    def __init__(self, layers: Iterable[Layer], compute_s: float, rank: int, adam: bool = False) -> None:
        super().__init__()
        self._adam = adam
        layers = list(layers)
        shapes = parameter_shapes(layers)
        self._initial = {name: 1 + index / len(shapes) for index, name in enumerate(shapes)}
        self._weights = {name: nn.Parameter(torch.full(shapes[name], self._initial[name])) for name in shapes}
        self._uses = Counter(name for layer in layers if layer.multiply_adds for name in layer.parameters)
        self._looked_up = {name for layer in layers if not layer.multiply_adds for name in layer.parameters}
        self._pacer = Pacer()
        unit_s = compute_s / sum(layer.multiply_adds for layer in layers)
        self.layers = nn.Sequential()
        for layer in layers:
            weights = [self._weights[name] for name in layer.parameters]
            work_s = layer.multiply_adds * unit_s
            self.layers.append(
                _Layer(weights, work_s, rank, self._pacer)
                if layer.multiply_adds
                else _Lookup(weights[0], rank)
            )
        # In the first steps, the gradient's norm is from 1 to 3.5 times this.
        self.unit_norm = math.sqrt(sum(map(math.prod, shapes.values())))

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

    def check(self, workers: int, scales: Sequence[float]) -> list[float]:
        """Compare every value with its steps worked out by hand, and return each step's norm before clipping.

        `scales` has what clipping multiplied each step's gradient by.
        """
        squares = np.zeros(len(scales))
        for name, weight in self._weights.items():
            # The values of a row stay equal. So do all rows, unless they are looked up.
            expected = np.full(len(weight) if name in self._looked_up else 1, self._initial[name])
            velocity, square = np.zeros((2, len(expected)))
            for step, scale in enumerate(scales, 1):
                gradient = np.full_like(expected, self._uses[name] * (expected[-1] + (workers - 1) / 2))
                for rank in range(workers) if name in self._looked_up else ():
                    np.add.at(gradient, _token_ids(len(weight), rank, step), _LOOKUP_GRADIENT / workers)
                squares[step - 1] += np.square(gradient).mean() * weight.numel()
                gradient *= scale
                if self._adam:
                    velocity += (1 - BETAS[0]) * (gradient - velocity)
                    square += (1 - BETAS[1]) * (gradient**2 - square)
                    size = np.sqrt(square / (1 - BETAS[1] ** step)) + EPSILON
                    expected -= LEARNING_RATE * velocity / (1 - BETAS[0] ** step) / size
                else:
                    velocity = MOMENTUM * velocity + gradient
                    expected -= LEARNING_RATE * velocity
            bounds = torch.stack(torch.aminmax(weight.detach().view(len(expected), -1), dim=1)).numpy()
            if not (error := np.abs(bounds - expected).max()) < 1e-4:
                raise WrongValues(f"{name}: a value is {error} away from what was expected")
        return [math.sqrt(total) for total in squares]
