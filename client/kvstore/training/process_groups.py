"""Finds the workers that DDP's `process_group=` or `device_mesh=` stands for."""

from typing import Any

import torch
import torch.distributed as dist

from kvstore.store import KVStore
from kvstore.training.shards.place import ShardPlace


def chosen(process_group: Any, device_mesh: Any) -> Any:
    """The group that either argument gives. None stands for all workers."""
    if device_mesh is not None:
        if process_group is not None:
            raise ValueError("pass process_group or device_mesh, and not both")
        if getattr(device_mesh, "ndim", None) != 1:
            raise ValueError(f"device_mesh must be a mesh of one dimension, got {device_mesh!r}")
        process_group = device_mesh.get_group()
    if process_group is None or process_group is dist.group.WORLD:
        return None
    if not isinstance(process_group, dist.ProcessGroup):
        raise ValueError(f"process_group must be a group that this worker is in, got {process_group!r}")
    return process_group


def ranks_in_store(kv: KVStore, group: Any, device: torch.device) -> list[int] | None:
    """Its workers' ranks in `kv`, which need not be those of torch. All of them call it together."""
    if group is None:
        return None
    ranks = torch.zeros(group.size(), dtype=torch.int64, device=device)
    ranks[group.rank()] = kv.rank
    dist.all_reduce(ranks, group=group)
    return sorted(ranks.tolist())


def check_counterparts(ranks: list[int] | None, place: ShardPlace) -> None:
    if ranks is not None and place.ranks is not None and tuple(ranks) != place.ranks:
        raise ValueError(
            f"the process group has the ranks {ranks}, but this worker's shard of the model is on the ranks "
            f"{list(place.ranks)}. A sharded model needs no process_group."
        )
