"""Finds which of a model's shards this worker holds, and who holds the same ones."""

import logging
from collections.abc import Mapping
from typing import Any, NamedTuple

from torch import Tensor

from kvserver.errors import Mismatch
from kvserver.features import Feature, require_compatible
from kvstore.store import KVStore, lowlevel
from kvstore.training.shards.fsdp import FullySharded
from kvstore.training.shards.tensors import is_sharded, local

logger = logging.getLogger("kvstore.training")


class ShardPlace(NamedTuple):
    """A model that is not sharded is its own only shard."""

    ranks: tuple[int, ...] | None = None
    """The workers that hold this shard. None if the model is not sharded."""
    number: int = 0
    shards: int = 1
    values_max: int = 0
    """The size of the largest shard, if the model is sharded."""
    repeated: frozenset[str] = frozenset()
    """The parameters of which a worker with another shard has the same values. Only that one's count."""

    def counterparts(self, kv: KVStore) -> KVStore:
        """The store of those of `kv`'s workers that hold this shard."""
        return kv if self.ranks is None else kv.scope("shard", ranks=self.ranks, inherit_compression=True)


def find_place(kv: KVStore, parameters: Mapping[str, Any], fsdp: FullySharded) -> ShardPlace:
    """If the model is sharded, all of `kv`'s workers call it together."""
    if not any(map(is_sharded, parameters.values())):
        return ShardPlace()
    require_compatible(Feature.SHARDED, *lowlevel.job(kv).features, error=ValueError)
    _check_fsdp(parameters, fsdp)
    meshes = list(dict.fromkeys(one.device_mesh for one in parameters.values() if is_sharded(one)))
    if any(mesh.get_coordinate() is None for mesh in meshes):
        raise ValueError(
            "this worker is not in the mesh of its model. Shard over the mesh of its own machine."
        )
    own = [[tuple(mesh.shape) for mesh in meshes], [tuple(mesh.get_coordinate()) for mesh in meshes]]
    values = sum(local(one).numel() for one in parameters.values())
    shapes, found, sizes = zip(*kv.all_gather_object([*own, values]), strict=True)
    positions = [tuple(map(tuple, one)) for one in found]
    if other := next((rank for rank, one in enumerate(shapes) if one != shapes[0]), 0):
        raise Mismatch(
            f"rank 0 has sharded its model over meshes of shape {shapes[0]}, and rank {other} over "
            f"{shapes[other]}. Shard every replica in the same way."
        )
    distinct = sorted(set(positions))
    if len(distinct) < max(mesh.size() for mesh in meshes) or len(set(map(positions.count, distinct))) > 1:
        raise Mismatch(
            f"the store's {kv.num_workers} workers hold no whole number of replicas of a model that is "
            f"sharded over meshes of shape {shapes[0]}. Every worker of every mesh must wrap the model."
        )
    if len(distinct) == kv.num_workers > 1 and kv.rank == 0:
        logger.warning(
            "the model is sharded over all %d workers, so kvstore has nothing to average. With several "
            "machines, shard it over the mesh of each.",
            kv.num_workers,
        )
    position = positions[kv.rank]

    def part(parameter: Any, where: tuple[tuple[int, ...], ...]) -> list[int]:
        if not is_sharded(parameter):
            return []
        along = zip(where[meshes.index(parameter.device_mesh)], parameter.placements, strict=True)
        return [index for index, placement in along if not placement.is_replicate()]

    earlier = distinct[: distinct.index(position)]
    return ShardPlace(
        tuple(rank for rank, one in enumerate(positions) if one == position),
        len(earlier),
        len(distinct),
        max(sizes),
        frozenset(
            name
            for name, one in parameters.items()
            if any(part(one, other) == part(one, position) for other in earlier)
        ),
    )


def _check_fsdp(parameters: Mapping[str, Tensor | Any], fsdp: FullySharded) -> None:
    for name, one in parameters.items() if fsdp else ():
        if name not in fsdp.records:
            if one.requires_grad:
                require_compatible(Feature.SHARDED, Feature.PARTLY_SHARDED, error=ValueError, about=name)
        elif one.placements[0].is_replicate() and one.device_mesh.size(0) > 1:  # type: ignore[union-attr]
            require_compatible(Feature.SHARDED, Feature.HSDP, error=ValueError, about=name)
