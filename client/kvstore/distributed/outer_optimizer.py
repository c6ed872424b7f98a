"""The optimizer that the servers apply to the workers' mean change."""

from collections.abc import Mapping
from typing import Any

from torch.optim import Optimizer

from kvstore.store import KVStore

OuterOptimizer = Optimizer | str | tuple[str, Mapping[str, Any]]


def set_outer_optimizer(kv: KVStore, outer: OuterOptimizer) -> None:
    """Call it before each push, since a scheduler may have changed the settings."""
    match outer:
        case str(name):
            kv.set_optimizer(name, **_defaults(name))
        case (str(name), Mapping() as settings):
            kv.set_optimizer(name, **{**_defaults(name), **settings})
        case _:
            kv.set_optimizer(outer)


def _defaults(name: str) -> dict[str, float]:
    """At torch's rate of 0.001, SGD would throw away nearly all that the workers have learnt."""
    return {"lr": 1.0} if name.strip().lower() == "sgd" else {}
