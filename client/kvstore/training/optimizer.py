"""`DistributedOptimizer`, which lets the next forward pass start before the last gradient is back."""

from __future__ import annotations

import abc
import copyreg
import dis
import functools
import sys
from typing import Any, cast

from torch import nn
from torch.optim import Optimizer

from kvstore.training import lazy
from kvstore.training.lazy_step import LazyStep, trained_by
from kvstore.training.parallel import DistributedDataParallel


class DistributedOptimizer(Optimizer, metaclass=abc.ABCMeta):
    """Makes `optimizer` update each parameter of `model` when its gradient has arrived, and returns it.

        optimizer = kvstore.DistributedOptimizer(optimizer, model)

    `step()` records the hyperparameters and returns. Whatever reads a parameter, a gradient or optimizer
    state first waits for the update that it depends on, so the numbers are those of DDP. The result is the
    very object that was passed, so schedulers, scalers and hooks may meet it before or after this call.

    That holds for torch's optimizers, and for subclasses that leave `step` alone. For any other,
    `per_parameter=True` declares that it updates each parameter from that parameter's gradient and state
    alone. The first two steps check that, and raise a `ValueError` if it is not so.

    With `update_on_kvstore=True`, which all workers pass together, the servers run the optimizer and hold its
    state. They update during `backward()`, so `step()` must follow each `backward()`, and gradients
    cannot be read. `model.clip_grad_norm_` and `kvstore.GradScaler` work.
    """

    optimizer: Optimizer
    """The optimizer that was passed, which is this object itself."""

    def __new__(
        cls,
        optimizer: Optimizer,
        model: nn.Module,
        update_on_kvstore: bool = False,
        *,
        per_parameter: bool = False,
    ) -> DistributedOptimizer:
        if cls is not DistributedOptimizer:
            raise TypeError(
                "DistributedOptimizer returns the optimizer that it gets, so subclass that instead"
            )
        if not isinstance(optimizer, Optimizer):
            raise TypeError(f"expected a plain torch.optim.Optimizer, got {type(optimizer).__name__}")
        modules = model.modules() if isinstance(model, nn.Module) else ()
        wrappers = [module for module in modules if isinstance(module, DistributedDataParallel)]
        if not wrappers:
            raise TypeError(
                f"expected a model wrapped in kvstore.DistributedDataParallel, got {type(model).__module__}."
                f"{type(model).__name__}"
            )
        if not (trained := trained_by(optimizer, wrappers)):
            raise ValueError("the optimizer holds none of this model's parameters")
        # The others may be trained by a parameter group that is added later.
        LazyStep(optimizer, list(dict.fromkeys(trained + wrappers)), update_on_kvstore, per_parameter)
        if not isinstance(optimizer, cls):
            plain: type = optimizer.__class__
            lazy.set_class(optimizer, _marked(plain, hasattr(optimizer, "optimizer")))
        return cast(DistributedOptimizer, optimizer)


def _itself(optimizer: Optimizer) -> Optimizer:
    """Hidden from `hasattr`, or `while hasattr(one, "optimizer"): one = one.optimizer` would never end."""
    caller = sys._getframe(1)
    if "CALL" in dis.opname[caller.f_code.co_code[caller.f_lasti]]:
        raise AttributeError(f"{type(optimizer).__name__!r} object has no attribute 'optimizer'")
    return optimizer


@functools.cache
def _marked(plain: Any, wraps_another: bool) -> type:
    """`plain`, with `optimizer` as a member, for objects that count as a `DistributedOptimizer`."""

    def reduce(optimizer: Optimizer, _: int) -> tuple[Any, ...]:
        if (own := LazyStep.of(optimizer)) is not None and own.servers is not None:
            raise TypeError("an optimizer on the servers cannot be copied or pickled. Use its state_dict().")
        return copyreg.__newobj__, (plain,), optimizer.__getstate__()  # type: ignore[attr-defined]

    members = {"__reduce_ex__": reduce} | ({} if wraps_another else {"optimizer": property(_itself)})
    return DistributedOptimizer.register(
        type(plain)(plain.__name__, (plain,), lazy.members_imitating(plain) | members)
    )
