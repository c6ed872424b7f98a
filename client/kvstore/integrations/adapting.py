"""What all integrations need: a framework's optimizer, scaler and clipping, matched to our wrappers."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from kvstore.training import lazy
from kvstore.training.grad_scaler import GradScaler
from kvstore.training.optimizer import DistributedOptimizer
from kvstore.training.parallel import DistributedDataParallel


@contextlib.contextmanager
def needs_extra(extra: str) -> Iterator[None]:
    """Around the import of a framework."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f"{error}. kvstore.integrations.{extra} needs `pip install 'kvserver[{extra}]'`.", name=error.name
        ) from error


@contextlib.contextmanager
def replaced(owner: object, name: str, value: object) -> Iterator[None]:
    """For a framework that builds an object by name in the middle of a long method, with no way to choose."""
    original = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, original)


def adopt_scaler(scaler: Any) -> None:
    """Make a framework's own `GradScaler` ours. It keeps its settings, and whoever refers to it."""
    if type(scaler) in (torch.amp.GradScaler, torch.cuda.amp.GradScaler):
        scaler.__class__ = GradScaler


def distributed(optimizer: Optimizer, wrappers: Iterable[DistributedDataParallel]) -> Optimizer:
    """`optimizer` in a `DistributedOptimizer`, or as it is if it trains none of these models."""
    held = {id(parameter) for group in optimizer.param_groups for parameter in group["params"]}
    trained = [wrapper for wrapper in wrappers if not held.isdisjoint(map(id, wrapper.parameters()))]
    if not trained or isinstance(optimizer, DistributedOptimizer):
        return optimizer
    return DistributedOptimizer(optimizer, nn.ModuleList(trained))


def wrapper_of(
    parameters: list[Tensor], wrappers: Iterable[DistributedDataParallel]
) -> DistributedDataParallel | None:
    """The model whose `clip_grad_norm_` clips just these parameters, if there is one."""
    given = _with_gradients(parameters)
    return next((wrapper for wrapper in wrappers if _with_gradients(wrapper.parameters()) == given), None)


def _with_gradients(parameters: Iterable[Tensor]) -> set[int]:
    with lazy.unguarded():
        return {id(one) for one in parameters if one.requires_grad or lazy.GRAD.__get__(one) is not None}
