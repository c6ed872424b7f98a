"""Tells a learner when the script steps the optimizer that it wraps, as `scaler.step(inner)` does."""

import contextlib
import functools
import weakref
from collections.abc import Iterator
from typing import Any, Protocol

from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from kvstore.training import lazy


class Learner(Protocol):
    optimizer: Optimizer

    def _before_inner_step(self) -> None: ...

    def _after_inner_step(self) -> None: ...


learners: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
"""The newest learner of each optimizer, by that optimizer's `id`."""


def watch(learner: Learner) -> None:
    _install()
    learners[id(learner.optimizer)] = learner


@contextlib.contextmanager
def own_step(learner: Learner) -> Iterator[None]:
    """A context for the learner's own call of its optimizer."""
    learners.pop(id(learner.optimizer), None)
    try:
        yield
    finally:
        watch(learner)


@functools.cache
def _install() -> None:
    # Global hooks, since some optimizers of other libraries lack the tables for hooks of their own.
    @lazy.uncompiled
    def before(optimizer: Optimizer, *_: Any) -> None:
        if (learner := learners.get(id(optimizer))) is not None:
            learner._before_inner_step()

    @lazy.uncompiled
    def after(optimizer: Optimizer, *_: Any) -> None:
        if (learner := learners.get(id(optimizer))) is not None:
            learner._after_inner_step()

    register_optimizer_step_pre_hook(before)
    register_optimizer_step_post_hook(after)
