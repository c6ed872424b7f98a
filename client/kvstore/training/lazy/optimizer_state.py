"""Makes whoever reads `optimizer.state` wait for the pending updates, by swapping the optimizer's class."""

import functools
from collections.abc import Callable
from typing import Any

from torch.optim import Optimizer

from kvstore.training.lazy.parameters import WATCHER, plain_class, subclass


def unguard_state(optimizer: Optimizer) -> None:
    if optimizer.__dict__.pop(WATCHER, None) is not None:
        optimizer.__class__ = plain_class(optimizer)


def guard_state(optimizer: Optimizer, before_read: Callable[[], None]) -> None:
    """Call `before_read` once, ahead of the next use of `optimizer.state`."""
    optimizer.__dict__[WATCHER] = before_read
    set_class(optimizer, plain_class(optimizer))


def set_class(optimizer: Optimizer, kind: type) -> None:
    """Change the optimizer's class to a subclass, and keep any guard."""
    users: type = optimizer.__class__
    optimizer.__class__ = _guarded_class(kind, users) if WATCHER in optimizer.__dict__ else kind


def members_imitating(users: type) -> dict[str, Any]:
    """Members that hide our subclass: its `__class__` and its constructor give the user's class."""
    return {
        "__module__": users.__module__,
        "__class__": property(lambda _: users, vars(object)["__class__"].__set__),
        "__new__": lambda _, *args, **kwargs: users(*args, **kwargs),
    }


@functools.cache
def _guarded_class(plain: type, users: type) -> Any:
    def release(optimizer: Optimizer) -> Any:
        optimizer.__dict__[WATCHER]()
        unguard_state(optimizer)
        return optimizer

    state = property(lambda self: release(self).state, lambda self, new: setattr(release(self), "state", new))
    members = {"state": state, "__reduce_ex__": lambda self, protocol: release(self).__reduce_ex__(protocol)}
    return subclass(plain, members_imitating(users) | members)
