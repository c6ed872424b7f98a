"""Refuses an optimizer step that would apply unaveraged gradients to a wrapped model.

Averaging can stop for many reasons, but the harm is always done in `step()`. So the check is a global
pre-step hook, which runs for every optimizer in the process.
"""

import functools
import weakref
from typing import Any, Protocol

from torch import nn
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from kvstore.torch_internals import internals
from kvstore.training import lazy


class Averager(Protocol):
    def averages(self, parameter_ids: set[int]) -> bool: ...

    def before_step(self, optimizer: Optimizer) -> None: ...


_averagers: weakref.WeakSet[Averager] = weakref.WeakSet()
_unwrapped: weakref.WeakSet[nn.Module] = weakref.WeakSet()


def watch(averager: Averager) -> None:
    _install()
    _averagers.add(averager)


def unwatch(averager: Averager, module: nn.Module | None) -> None:
    """Forget a deleted wrapper. Later steps on `module` raise, since its replicas would diverge."""
    _averagers.discard(averager)
    if module is not None:
        _unwrapped.add(module)


def is_averaged(parameter: nn.Parameter) -> bool:
    return any(one.averages({id(parameter)}) for one in list(_averagers))


def parameter_ids(optimizer: Optimizer) -> set[int]:
    return {id(parameter) for group in optimizer.param_groups for parameter in group["params"]}


@functools.cache
def _install() -> None:
    register_optimizer_step_pre_hook(_before_step)


@lazy.uncompiled
def _before_step(optimizer: Optimizer, *_: Any) -> None:
    averagers = list(_averagers)
    if internals.in_backward() and any(one.averages(parameter_ids(optimizer)) for one in averagers):
        raise RuntimeError(
            "an optimizer stepped inside backward(), where the gradients have not been averaged yet. Step "
            "after backward(), with kvstore.DistributedOptimizer: it also updates each parameter as early as "
            "possible."
        )
    for averager in averagers:
        averager.before_step(optimizer)
    for module in list(_unwrapped):
        held = parameter_ids(optimizer)
        for name, parameter in module.named_parameters():
            if id(parameter) in held:
                if is_averaged(parameter):
                    _unwrapped.discard(module)
                    break
                if parameter.grad is not None:
                    raise RuntimeError(
                        f"the gradient of {name!r} was not averaged, since its model's "
                        "kvstore.DistributedDataParallel has been deleted. Keep the wrapper in a variable. "
                        "To train on one worker alone, use a copy.deepcopy of the model."
                    )
