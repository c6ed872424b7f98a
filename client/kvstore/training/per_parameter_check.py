"""Checks a user's `per_parameter=True`, by taking one optimizer step both whole and a parameter at a time."""

from __future__ import annotations

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

_SAMPLE_VALUES = 512
_TOLERANCE = 1e-3  # As a share of the largest change.
_LARGE_GRADIENT = 1e3

Samples = dict[str, Tensor]


def step_and_check(
    optimizer: Optimizer,
    step: Callable[[Any], Any],
    emptied: Callable[[Optimizer], Optimizer],
    group_step: Callable[..., Callable[[list[Tensor], list[Tensor]], None]],
) -> None:
    """Take a whole step, and raise if updates that were put off would have given something else.

    `emptied` and `group_step` are what the lazy step makes such updates with.
    """
    attributes, trials = _attributes(optimizer), {}
    try:
        step(emptied(optimizer))
        for group in optimizer.param_groups:
            stepped = [one for one in group["params"] if one.grad is not None]
            smallest = min(stepped, key=torch.numel, default=None)
            for parameter in stepped:
                # Each copy is updated beside a neighbour whose gradient would upset anything that they share.
                copies = [one.detach().clone() for one in (smallest, parameter) if one is not None]
                scratch = emptied(optimizer)
                if parameter in optimizer.state:
                    scratch.state[copies[1]] = copy.deepcopy(optimizer.state[parameter])
                group_step(scratch, group, step)(copies, [_large(smallest), parameter.grad.clone()])
                trials[parameter] = _sample(parameter), _samples(copies[1], scratch)
    except Exception as error:
        raise _wrong_declaration(optimizer, f"on some of its parameters it raises {error!r}") from error
    step(optimizer)
    now = _attributes(optimizer)
    if changed := [name for name in now if now[name] != attributes.get(name)]:
        raise _wrong_declaration(optimizer, f"its step changes {changed[0]}, which all parameters share")
    for parameter, (before, tried) in trials.items():
        for name, whole in _samples(parameter, optimizer).items():
            change = whole - before if name == "value" else whole
            if name not in tried or ((tried[name] - whole).abs() > _TOLERANCE * change.abs().max()).any():
                raise _wrong_declaration(
                    optimizer,
                    f"the {name} of a parameter of shape {tuple(parameter.shape)} depends on other "
                    "parameters, on chance, or on which object that parameter is",
                )


def _wrong_declaration(optimizer: Optimizer, reason: str) -> ValueError:
    return ValueError(
        f"per_parameter=True is wrong for {type(optimizer).__name__}: {reason}. Leave it out, and each step "
        "waits for all gradients."
    )


def _large(parameter: Any) -> Tensor:
    gradient: Tensor = parameter.grad
    return gradient * _LARGE_GRADIENT if gradient.is_sparse else torch.full_like(gradient, _LARGE_GRADIENT)


def _attributes(optimizer: Optimizer) -> dict[str, str]:
    """All that the optimizer holds outside the state of each parameter, as text."""
    found = {
        f"its attribute {name!r}": one
        for name, one in vars(optimizer).items()
        if not (name in ("state", "param_groups") or name.endswith("_hooks"))
    }
    found |= {f"state[{key!r}]": one for key, one in optimizer.state.items() if not isinstance(key, Tensor)}
    for number, group in enumerate(optimizer.param_groups):
        found |= {f"{key!r} in group {number}": one for key, one in group.items() if key != "params"}
    return {name: repr(one) for name, one in found.items() if not callable(one)}


def _samples(parameter: Tensor, optimizer: Optimizer) -> Samples:
    state = {f"state {key!r}": one for key, one in optimizer.state.get(parameter, {}).items()}
    return {
        name: _sample(torch.as_tensor(one))
        for name, one in {"value": parameter.detach(), **state}.items()
        if isinstance(one, (int, float)) or (type(one) is Tensor and one.numel() and not one.is_sparse)
    }


def _sample(tensor: Tensor) -> Tensor:
    values = tensor.detach().flatten()[:: 1 + tensor.numel() // _SAMPLE_VALUES]
    return values.to("cpu", torch.complex128)
