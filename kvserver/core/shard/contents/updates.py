"""The arithmetic that a shard leaves to torch, which the core must not import."""

from collections.abc import Callable
from typing import Protocol

from kvserver.wire.dtypes import Array
from kvserver.wire.keys import Scope, Spec
from kvserver.wire.update_rules import Rule


class Updates(Protocol):
    """`step` and `update` change `weights` in place, and may change `gradient`."""

    spare_bytes: Callable[[], float]
    """How much more memory this process may take."""

    def step(self, rule: Rule, step: int, weights: Array, gradient: Array, slots: dict[str, Array]) -> None:
        """Apply the rule's optimizer once. `step` counts from 1. The arrays are flat and contiguous."""

    def update(self, scope: Scope, spec: Spec, weights: Array, gradient: Array) -> None: ...

    def convert(self, out: Array, values: Array) -> None:
        """Copy between float16 and float32."""
