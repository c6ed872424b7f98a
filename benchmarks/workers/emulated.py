"""A model with real parameters whose work is a sleep, which is how an accelerator looks to its host.

Each layer sleeps in proportion to its multiply-adds, a third in the forward pass and two thirds in the
backward pass. It notes what it reads of its parameters, and its gradients are noise that differs by tensor,
worker and step. `check` works out all steps by hand, and so notices a stale read or a wrong gradient.

A layer without work is a real `nn.Embedding`, which looks up ids that follow Zipf's law, as words do.
"""

import functools
import math
import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from benchmarks.workers.values import PERIOD, WrongValues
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


@dataclass(frozen=True)
class Noise:
    """What gradients are made of: the sum of some normal values, which autocast rounds to bfloat16."""

    autocast: bool = False
    accumulated: int = 1

    def stretch(self, rank: int, number: int, step: int) -> NDArray[np.float32]:
        start = (7919 * number + 104_729 * step) % PERIOD
        return _values(self, rank)[start : start + PERIOD]


@functools.cache
def _values(noise: Noise, rank: int) -> NDArray[np.float32]:
    """A period, twice over. A gradient repeats a stretch of it, so making it reads little memory."""
    terms = np.random.default_rng(rank).standard_normal((noise.accumulated, PERIOD), np.float32)
    terms /= np.float32(math.sqrt(noise.accumulated))
    if noise.autocast:
        terms = torch.from_numpy(terms).bfloat16().float().numpy()
    return np.tile(terms.sum(0), 2)


_FLOAT32 = Noise()


class _Weight:
    def __init__(self, number: int, shape: Sequence[int], initial: float, noise: Noise) -> None:
        self.number, self.initial, self.noise = number, initial, noise
        self.parameter = nn.Parameter(torch.full(shape, initial))
        self.seen: list[float] = []
        """Its first value, at each forward pass that worked on it."""

    @functools.cached_property
    def _memory(self) -> NDArray[np.float32]:
        """Reused, as an accelerator's allocator would. Fresh memory would cost the host its page faults."""
        return np.ones(self.parameter.shape, np.float32)

    def gradient(self, rank: int) -> Tensor:
        """A new tensor that nothing else refers to, so autograd adopts it without a copy."""
        flat, noise = self._memory.ravel(), self.noise.stretch(rank, self.number, len(self.seen))
        rest = flat.size % PERIOD
        if flat.size > rest:
            flat[: flat.size - rest].reshape(-1, PERIOD)[:] = noise
        flat[flat.size - rest :] = noise[:rest]
        return torch.from_numpy(self._memory)


class _Work(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, signal: Tensor, layer: "_Layer", *parameters: Tensor) -> Tensor:
        ctx.layer = layer
        for weight, parameter in zip(layer.weights, parameters, strict=True):
            weight.seen.append(parameter.view(-1)[0].item())
        layer.pacer.finish(time.perf_counter(), layer.work_s / 3)
        return signal.clone()

    @staticmethod
    def backward(ctx: Any, signal: Tensor) -> tuple[Tensor | None, ...]:
        started, layer = time.perf_counter(), ctx.layer
        gradients = [weight.gradient(layer.rank) for weight in layer.weights]
        layer.pacer.finish(started, layer.work_s * 2 / 3)
        return signal, None, *gradients


class _Layer(nn.Module):
    def __init__(self, weights: Sequence[_Weight], work_s: float, rank: int, pacer: Pacer) -> None:
        super().__init__()
        for place, weight in enumerate(weights):
            self.register_parameter(str(place), weight.parameter)
        self.weights, self.work_s, self.rank, self.pacer = weights, work_s, rank, pacer

    def forward(self, signal: Tensor) -> Tensor:
        parameters = [getattr(self, str(place)) for place in range(len(self.weights))]
        output: Tensor = _Work.apply(signal, self, *parameters)  # type: ignore[no-untyped-call]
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

    def __init__(
        self,
        layers: Iterable[Layer],
        compute_s: float,
        rank: int,
        adam: bool = False,
        noise: Noise = _FLOAT32,
    ) -> None:
        super().__init__()
        self._adam = adam
        layers = list(layers)
        shapes = parameter_shapes(layers)
        self._weights = {
            name: _Weight(number, shape, 1 + number / len(shapes), noise)
            for number, (name, shape) in enumerate(shapes.items())
        }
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
                else _Lookup(weights[0].parameter, rank)
            )
        # The norm of one worker's gradient.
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

    def gather(self) -> None:
        """Under FSDP: give `check` the whole weights. All workers call it."""
        for layer in self.layers:
            for place, weight in enumerate(layer.weights):  # type: ignore[arg-type]
                weight.parameter.data.copy_(getattr(layer, str(place)).detach().full_tensor())

    def check(self, workers: int, scales: Sequence[float], tolerance: float = 1e-4) -> list[float]:
        """Compare every value with its steps worked out by hand, and return each step's norm before clipping.

        `scales` has what clipping multiplied each step's gradient by.
        """
        squares = np.zeros(len(scales))
        for name, weight in self._weights.items():
            found = weight.parameter.detach().numpy().ravel()
            # The values repeat as the noise does, unless rows are looked up.
            size = found.size if name in self._looked_up else min(found.size, PERIOD)
            expected, (velocity, square) = np.full(size, weight.initial), np.zeros((2, size))
            firsts = [weight.initial]
            for step, scale in enumerate(scales, 1):
                gradient = self._mean_gradient(name, workers, step, size)
                repeats, rest = divmod(found.size, size)
                squares[step - 1] += repeats * (gradient @ gradient) + gradient[:rest] @ gradient[:rest]
                gradient *= scale
                if self._adam:
                    velocity += (1 - BETAS[0]) * (gradient - velocity)
                    square += (1 - BETAS[1]) * (gradient**2 - square)
                    divisor = np.sqrt(square / (1 - BETAS[1] ** step)) + EPSILON
                    expected -= LEARNING_RATE * velocity / (1 - BETAS[0] ** step) / divisor
                else:
                    velocity *= MOMENTUM
                    velocity += gradient
                    expected -= LEARNING_RATE * velocity
                firsts.append(expected[0])
            if not (error := np.abs(found - np.resize(expected, found.size)).max()) < tolerance:
                raise WrongValues(f"{name}: a value is {error} away from what was expected")
            if weight.seen and not np.allclose(weight.seen, firsts, rtol=0, atol=tolerance):
                raise WrongValues(f"{name}: the forward passes read {weight.seen}, and not {firsts}")
        return [math.sqrt(total) for total in squares]

    def _mean_gradient(self, name: str, workers: int, step: int, size: int) -> NDArray[np.float64]:
        weight, total = self._weights[name], np.zeros(min(size, PERIOD))
        for rank in range(workers) if weight.seen else ():
            total += weight.noise.stretch(rank, weight.number, step)[:size]
        total = np.resize(total, size)
        for rank in range(workers) if name in self._looked_up else ():
            rows = total.reshape(len(weight.parameter), -1)
            ids, counts = np.unique(_token_ids(len(rows), rank, step), return_counts=True)
            rows[ids] += counts[:, None] * _LOOKUP_GRADIENT
        total /= workers
        return total
