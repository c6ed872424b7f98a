"""The base class of the optimizers that wrap a torch optimizer."""

import inspect
from collections import defaultdict
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

_NOT_SETTINGS = {"params", "foreach", "fused", "capturable", "differentiable"}


def setting_defaults(kind: type[Optimizer]) -> dict[str, Any]:
    """The defaults of the arguments that affect the result. Those that only choose a kernel are left out."""
    arguments = inspect.signature(kind).parameters
    return {name: one.default for name, one in arguments.items() if name not in _NOT_SETTINGS}


class WrappingOptimizer(Optimizer):
    """Shares its groups and state with `optimizer`, even after `load_state_dict` has rebound them."""

    optimizer: Optimizer

    @property
    def param_groups(self) -> list[dict[str, Any]]:
        return self.optimizer.param_groups

    @param_groups.setter
    def param_groups(self, groups: list[dict[str, Any]]) -> None:
        self.optimizer.param_groups = groups

    @property
    def state(self) -> defaultdict[Tensor, Any]:
        return self.optimizer.state

    @state.setter
    def state(self, state: defaultdict[Tensor, Any]) -> None:
        self.optimizer.state = state

    @property
    def defaults(self) -> dict[str, Any]:
        return self.optimizer.defaults

    @defaults.setter
    def defaults(self, defaults: dict[str, Any]) -> None:
        self.optimizer.defaults = defaults

    def zero_grad(self, set_to_none: bool = True) -> None:
        self.optimizer.zero_grad(set_to_none)
