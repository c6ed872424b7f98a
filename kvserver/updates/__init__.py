"""Server-side updates that need torch. It is imported on first use, so summing float32 never loads it."""

import importlib
import math
from collections.abc import Callable
from functools import cached_property
from types import ModuleType
from typing import Any

from kvserver.errors import KVStoreError
from kvserver.updates import table_kernels
from kvserver.wire.dtypes import Array
from kvserver.wire.keys import Scope, Spec
from kvserver.wire.update_rules import Rule

Updater = Callable[[Any, Any, Any], object]
"""Called as `updater(key, gradient, weight)`, to change `weight` in place."""

# With these settings SGD is one subtraction, bit-identical to torch's. So a server that only averages weight
# changes does not need torch.
_AVERAGING = {"lr": 1, "momentum": 0, "weight_decay": 0, "maximize": False}


class TorchUpdates:
    """Implements `kvserver.core.shard.contents.updates.Updates` with torch, for real jobs."""

    def __init__(
        self, threads: int | None = None, spare_bytes: Callable[[], float] = lambda: math.inf
    ) -> None:
        self.spare_bytes = spare_bytes
        self.updaters: dict[Scope, Updater] = {}
        self._threads = threads

    @cached_property
    def _kernels(self) -> ModuleType:
        from kvserver.updates import kernels

        if self._threads is not None:
            kernels.use_threads(self._threads)
        return kernels

    def prepare(self) -> None:
        """Import torch now."""
        _ = self._kernels

    def step(self, rule: Rule, step: int, weights: Array, gradient: Array, slots: dict[str, Array]) -> None:
        name, settings = rule.optimizer, rule.settings
        # As in torch, a complex number is optimized as two real ones.
        weights, gradient = weights.view(weights.real.dtype), gradient.view(gradient.real.dtype)
        if (scale := settings["rescale_grad"]) != 1:
            gradient *= scale
        if (limit := settings["clip_gradient"]) is not None:
            gradient.clip(-limit, limit, out=gradient)
        if name == "sgd" and all(settings[setting] == value for setting, value in _AVERAGING.items()):
            weights -= gradient
        elif name in table_kernels.KERNELS:
            table_kernels.step(rule, weights, gradient, slots)
        else:
            self._kernels.step(rule, step, weights, gradient, slots)

    def convert(self, out: Array, values: Array) -> None:
        self._kernels.convert(out, values)

    def update(self, scope: Scope, spec: Spec, weights: Array, gradient: Array) -> None:
        try:
            self._kernels.call(self.updaters[scope], spec, weights, gradient)
        except Exception as error:
            raise KVStoreError(f"the updater raised {type(error).__name__}: {error}") from error


def load_updater(name: str) -> Updater:
    """Import `module:function`, which comes from the server's own command line and never from a peer."""
    module, _, function = name.partition(":")
    if not module or not function:
        raise KVStoreError(f"--updater takes MODULE:FUNCTION, not {name!r}")
    try:
        updater: Updater = getattr(importlib.import_module(module), function)
    except Exception as error:
        raise KVStoreError(f"cannot load the updater {name!r}: {type(error).__name__}: {error}") from None
    if not callable(updater):
        raise KVStoreError(f"the updater {name!r} is not a function")
    return updater
