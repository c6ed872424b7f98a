"""Leads a script's own optimizer steps, clipping and loss scaling to the wrappers that were taken over.

Each replacement acts as the original for anything that belongs to no such wrapper.
"""

from __future__ import annotations

import functools
import itertools
import sys
import weakref
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from kvstore.integrations import adapting, patching
from kvstore.torch_internals import internals
from kvstore.training import clipping, grad_scaler, lazy, lazy_step, step_checks
from kvstore.training.parallel import DistributedDataParallel

_wrappers: weakref.WeakValueDictionary[int, DistributedDataParallel] = weakref.WeakValueDictionary()
"""In order of creation, which is the same on all workers."""
_numbers = itertools.count()
_adopted: weakref.WeakKeyDictionary[Optimizer, int] = weakref.WeakKeyDictionary()
"""The optimizers that have stepped since the last wrapper was made, with their numbers of groups then."""
_settings: adapting.WrapOptions


def use(settings: adapting.WrapOptions) -> None:
    global _settings
    _settings = settings
    _replace_torchs()
    for module, replace in (
        ("accelerate", _replace_accelerates),
        ("transformers.trainer", _replace_trainers),
    ):
        if module in sys.modules:
            replace(sys.modules[module])


def add(wrapper: DistributedDataParallel) -> None:
    _wrappers[next(_numbers)] = wrapper
    _adopted.clear()


def remove(wrapper: DistributedDataParallel) -> None:
    for number in [number for number, one in _wrappers.items() if one is wrapper]:
        del _wrappers[number]
    for optimizer in _adopted:
        lazy_step.LazyStep.remove(optimizer)
    _adopted.clear()


@functools.cache
def _replace_torchs() -> None:
    # A hook cannot register these while torch is going through its hooks.
    lazy_step.install_hooks()
    register_optimizer_step_pre_hook(_adopt)
    internals.replace_clipping(lambda torchs: lazy.uncompiled(functools.partial(_clip, torchs)))
    patching.replace_method(torch.amp.GradScaler, "_unscale_grads_", lazy.uncompiled(_unscale))


@lazy.uncompiled
def _adopt(optimizer: Optimizer, *_: Any) -> None:
    """An optimizer is met at its first step, so it may have been made before or after the wrapper."""
    if _adopted.get(optimizer) != len(optimizer.param_groups):
        _adopted[optimizer] = len(optimizer.param_groups)
        if lazy_step.trained_by(optimizer, _wrappers.values()):
            _settings.adopt(optimizer, list(_wrappers.values()))


def _clip(
    torchs: Callable[..., Tensor],
    parameters: Tensor | Iterable[Tensor],
    max_norm: float,
    norm_type: float = 2.0,
    error_if_nonfinite: bool = False,
    foreach: bool | None = None,
) -> Tensor:
    listed = [parameters] if isinstance(parameters, Tensor) else list(parameters)
    if not listed:
        return torchs(parameters, max_norm, norm_type, error_if_nonfinite, foreach)
    whole = adapting.whole_model(listed, _wrappers.values())
    if whole is None or not max_norm >= 0 or (error_if_nonfinite and not clipping.is_surely_finite(whole)):
        return torchs(listed, max_norm, norm_type, error_if_nonfinite, foreach)
    approximate = _settings.approximate_clipping and float(norm_type) == 2
    return clipping.clip_grad_norm_(whole, (), max_norm, norm_type, approximate)


def _unscale(torchs: Callable[..., Any], scaler: Any, optimizer: Optimizer, *args: Any) -> Any:
    if isinstance(scaler, grad_scaler.GradScaler):
        return torchs(scaler, optimizer, *args)
    held = step_checks.parameter_ids(optimizer)
    synchronizers = [one._synchronizer for one in _wrappers.values() if one._synchronizer.averages(held)]
    return grad_scaler.unscale(functools.partial(torchs, scaler), synchronizers, optimizer, *args)


@functools.cache
def _replace_accelerates(accelerate: Any) -> None:
    def clip(own: Callable[..., Any], accelerator: Any, parameters: Any, *args: Any, **kwargs: Any) -> Any:
        """Accelerate does not call torch's function."""
        parameters = [parameters] if isinstance(parameters, Tensor) else list(parameters)
        if adapting.whole_model(parameters, _wrappers.values()) is None:
            return own(accelerator, parameters, *args, **kwargs)
        accelerator.unscale_gradients()
        return torch.nn.utils.clip_grad_norm_(parameters, *args, **kwargs)

    patching.replace_method(accelerate.Accelerator, "clip_grad_norm_", clip)


@functools.cache
def _replace_trainers(module: Any) -> None:
    def has_mixed_meshes(own: Callable[..., bool], trainer: Any, model: Any) -> bool:
        """Trainer would read every gradient to find that a replicated model has none."""
        return not isinstance(internals.uncompiled(model), DistributedDataParallel) and own(trainer, model)

    patching.replace_method(module.Trainer, "_has_mixed_mesh_grads", has_mixed_meshes)
