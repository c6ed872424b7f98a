"""Runs torch's optimizer kernels on slices of NumPy arrays."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.optim.adagrad import adagrad
from torch.optim.adam import adam
from torch.optim.rmsprop import rmsprop
from torch.optim.sgd import sgd

from kvserver.updates.table_kernels import Settings
from kvserver.wire.dtypes import Array
from kvserver.wire.keys import Spec
from kvserver.wire.update_rules import Rule

Slots = dict[str, Tensor]

# Kernels finish a tensor with scalar code, which rounds differently from the vector code before it. Padding
# the end keeps every value in the vector code, so its bits do not depend on where the key was cut.
_LANES = 64


def use_threads(count: int) -> None:
    torch.set_num_threads(count)


def step(rule: Rule, step: int, weights: Array, gradient: Array, slots: dict[str, Array]) -> None:
    def run(arrays: list[Array]) -> None:
        weight, grad, *state = map(torch.from_numpy, arrays)
        _KERNELS[rule.optimizer](rule.settings, step, weight, grad, dict(zip(slots, state, strict=True)))

    arrays = [weights, gradient, *(array.view(weights.dtype) for array in slots.values())]
    body = arrays[0].size // _LANES * _LANES
    if body:
        run([array[:body] for array in arrays])
    if rest := arrays[0].size - body:
        padded = np.zeros((len(arrays), _LANES), arrays[0].dtype)
        padded[:, :rest] = [array[body:] for array in arrays]
        run(list(padded))
        for array, row in zip(arrays, padded, strict=True):
            array[body:] = row[:rest]


def convert(out: Array, values: Array) -> None:
    # Torch warns of a read-only array even if it is only read.
    torch.from_numpy(out).copy_(torch.from_numpy(np.require(values, requirements=["A", "W"])))


def call(updater: Callable[..., object], spec: Spec, weights: Array, gradient: Array) -> None:
    size = math.prod(spec.shape)
    with torch.no_grad():
        updater(spec.name, *(torch.from_numpy(one[:size]).view(spec.shape) for one in (gradient, weights)))


def _some(settings: Settings, *names: str) -> dict[str, Any]:
    return {name: settings[name] for name in ("lr", "weight_decay", "maximize", *names)}


def _count(step: int) -> list[Tensor]:
    return [torch.from_numpy(np.array(step, np.float32))]


def _sgd(settings: Settings, step: int, weight: Tensor, grad: Tensor, slots: Slots) -> None:
    options = _some(settings, "momentum", "dampening", "nesterov")
    # torch takes a missing buffer for the sign of a first step, and puts a new one into the list.
    buffers = [None if step == 1 else slots.get("momentum_buffer")]
    sgd([weight], [grad], buffers, fused=True, **options)
    if step == 1 and buffers[0] is not None:
        slots["momentum_buffer"].copy_(buffers[0])


def _adam(settings: Settings, step: int, weight: Tensor, grad: Tensor, slots: Slots) -> None:
    (beta1, beta2), (first, second, *largest) = settings["betas"], slots.values()
    options = _some(settings, "eps", "amsgrad") | {"beta1": beta1, "beta2": beta2}
    options["decoupled_weight_decay"] = settings.get("decoupled_weight_decay", True)
    adam([weight], [grad], [first], [second], largest, _count(step - 1), fused=True, **options)


def _adagrad(settings: Settings, step: int, weight: Tensor, grad: Tensor, slots: Slots) -> None:
    options = _some(settings, "lr_decay", "eps")
    adagrad([weight], [grad], [slots["sum"]], _count(step - 1), fused=True, **options)


def _rmsprop(settings: Settings, step: int, weight: Tensor, grad: Tensor, slots: Slots) -> None:
    state = [[slots[name]] if name in slots else [] for name in ("square_avg", "grad_avg", "momentum_buffer")]
    options = _some(settings, "alpha", "eps", "momentum", "centered")
    rmsprop([weight], [grad], state[0], state[1], state[2], _count(step - 1), foreach=False, **options)


_KERNELS = {"sgd": _sgd, "adam": _adam, "adamw": _adam, "adagrad": _adagrad, "rmsprop": _rmsprop}
