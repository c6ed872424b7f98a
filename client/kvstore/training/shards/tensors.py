"""Converts between a DTensor and the plain tensor that holds this worker's shard of it."""

import sys
from collections.abc import Iterator, Mapping
from typing import Any

from torch import Tensor

from kvstore.torch_internals import internals


def is_sharded(tensor: object) -> bool:
    """Whether it is a DTensor. This neither reads a guarded parameter nor imports DTensor, which is slow."""
    kind = getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", ())
    return issubclass(type(tensor), kind)


def local(tensor: Any) -> Any:
    """A DTensor's shard, without waiting for its update. Anything else is returned as it is."""
    return tensor if type(tensor) is Tensor or not is_sharded(tensor) else internals.shard_of(tensor)


def sharded_like(parameter: Any, shard: Tensor) -> Tensor:
    """`shard` as a DTensor that is laid out as `parameter` is, if that is one."""
    laid_out: Tensor = internals.with_layout_of(parameter, shard) if is_sharded(parameter) else shard
    return laid_out


def whole(tensor: Any) -> Tensor:
    """All of a DTensor's values, for which its whole mesh must call this. Another tensor stays as it is."""
    gathered: Tensor = tensor.full_tensor() if is_sharded(tensor) else tensor
    return gathered


def local_gradient(parameter: Any, gradient: Any) -> Tensor:
    """The shard of `gradient` that belongs to this worker's shard of `parameter`.

    Sequence parallelism leaves each worker a term of some gradients. Then the whole mesh must call it.
    """
    if is_sharded(gradient) and gradient.placements != parameter.placements:
        gradient = gradient.redistribute(placements=parameter.placements)
        gradient = local(gradient).clone()  # This waits for the collective.
    shard: Tensor = local(gradient)
    return shard


class Shards(Mapping[str, Tensor]):
    """The shards of some tensors, looked up at each use: FSDP may move one."""

    def __init__(self, tensors: Mapping[str, Tensor]) -> None:
        self._tensors = tensors

    def __getitem__(self, name: str) -> Tensor:
        shard: Tensor = local(self._tensors[name])
        return shard

    def __iter__(self) -> Iterator[str]:
        return iter(self._tensors)

    def __len__(self) -> int:
        return len(self._tensors)
