"""Lets code from `torch.compile` take a parameter whose update is pending.

Compiled code first checks the exact class of every parameter, and would compile again for a guarded one. So
we give it a check that looks through the guard. The guard stays, and is met when the parameter is handed to
the part of the graph that uses it. Under a wrapper, torch cuts the graph into such parts.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from kvstore.torch_internals import internals
from kvstore.training.lazy.parameters import can_guard, plain_class


@functools.cache
def let_compiler_accept_guards() -> None:
    """It holds for whatever is compiled from now on."""
    internals.replace_compiler_checks(_check_for)


def _check_for(example: Any) -> Callable[[Any], bool] | None:
    kind = plain_class(example)
    if not (issubclass(kind, nn.Parameter) and can_guard(example) and example.requires_grad):
        return None
    if example.layout is not torch.strided or example.is_nested:
        return None
    expected = _description(example)
    return lambda found: plain_class(found) is kind and _description(found) == expected


def _description(one: Any) -> tuple[Any, ...]:
    with internals.no_function_modes():
        return one.dtype, one.device, one.shape, one.stride(), one.requires_grad
