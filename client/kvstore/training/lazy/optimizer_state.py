"""Makes whoever reads `optimizer.state` wait for the pending updates, by swapping the optimizer's class."""

import functools
from collections.abc import Callable
from typing import Any

from torch.optim import Optimizer

from kvstore.training.lazy.parameters import WATCHER, plain_class, subclass


def unguard_state(optimizer: Optimizer) -> None:
    optimizer.__class__ = plain_class(optimizer)
    optimizer.__dict__.pop(WATCHER, None)


def guard_state(optimizer: Optimizer, before_read: Callable[[], None]) -> None:
    """Call `before_read` once, ahead of the next use of `optimizer.state`."""
    optimizer.__dict__[WATCHER] = before_read
    optimizer.__class__ = _guarded_optimizer_class(plain_class(optimizer))


@functools.cache
def _guarded_optimizer_class(plain: type) -> Any:
    def release(optimizer: Optimizer) -> Any:
        optimizer.__dict__[WATCHER]()
        unguard_state(optimizer)
        return optimizer

    state = property(lambda self: release(self).state, lambda self, new: setattr(release(self), "state", new))
    return subclass(
        plain, {"state": state, "__reduce_ex__": lambda self, protocol: release(self).__reduce_ex__(protocol)}
    )
