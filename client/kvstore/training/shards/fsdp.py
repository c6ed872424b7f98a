"""What we need to know of FSDP2. It swaps each sharded parameter for a whole one while that is in use."""

import sys
from collections.abc import Iterable
from typing import Any

from torch import nn

from kvstore.torch_internals import internals
from kvstore.training.shards.tensors import is_sharded


def is_fsdp(module: nn.Module) -> bool:
    return isinstance(module, getattr(sys.modules.get("torch.distributed.fsdp"), "FSDPModule", ()))


def has_fsdp1(module: nn.Module) -> bool:
    kind = getattr(sys.modules.get("torch.distributed.fsdp"), "FullyShardedDataParallel", None)
    return kind is not None and any(isinstance(one, kind) for one in module.modules())


def is_fsdp_method(module: nn.Module | None, name: str) -> bool:
    """Whether `fully_shard` has given the module this public method."""
    return (
        module is not None
        and is_fsdp(module)
        and not name.startswith("_")
        and hasattr(sys.modules["torch.distributed.fsdp"].FSDPModule, name)
    )


class FullySharded:
    """The parts of a model that `fully_shard` was called on. It is false if there are none."""

    def __init__(self, module: nn.Module | None) -> None:
        self._modules: list[Any] = [] if module is None else list(filter(is_fsdp, module.modules()))
        self._groups = list(dict.fromkeys(g for one in self._modules for g in internals.fsdp_groups(one)))
        self.reshard()
        records = {id(record.sharded_param): record for group in self._groups for record in group.fsdp_params}
        named = module.named_parameters() if module is not None and records else ()
        self.records = {name: records[id(one)] for name, one in named if id(one) in records}
        """FSDP's own, by the parameter's name. The `sharded_param` of each is what an optimizer holds."""

    def __bool__(self) -> bool:
        return bool(self._groups)

    def reshard(self) -> None:
        """Drop the whole parameters that a forward pass has left. It does not communicate."""
        for module in self._modules:
            module.reshard()

    @property
    def is_accumulating(self) -> bool:
        """Whether the script has turned off `set_requires_gradient_sync` or `set_requires_all_reduce`."""
        return bool(self._groups) and not any(getattr(one, "all_reduce_grads", True) for one in self._groups)


def has_tensor_parallelism(module: nn.Module) -> bool:
    """Whether anything but `fully_shard` has sharded a parameter."""
    records = FullySharded(module).records
    named: Iterable[tuple[str, Any]] = module.named_parameters()
    return any(
        name not in records or sum(not placement.is_replicate() for placement in one.placements) > 1
        for name, one in named
        if is_sharded(one)
    )
