"""The optimizer that the servers apply to the workers' mean change."""

from collections.abc import Mapping
from typing import Any

from torch.optim import Optimizer

from kvstore.store import KVStore

OuterOptimizer = Optimizer | str | tuple[str, Mapping[str, Any]]


def set_outer_optimizer(kv: KVStore, outer: OuterOptimizer) -> None:
    """Call it before each push, since a scheduler may have changed the settings."""
    match (outer, {}) if isinstance(outer, str) else outer:
        case (str(name), Mapping() as settings):
            # At torch's rate of 0.001, SGD would throw away nearly all that the workers have learnt.
            defaults = {"lr": 1.0} if name.strip().lower() == "sgd" else {}
            kv.set_optimizer(name, **{**defaults, **settings})
        case _:
            kv.set_optimizer(outer)
