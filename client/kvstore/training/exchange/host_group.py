"""Finds whether a host's GPUs can sum their gradients among themselves, and gives them a process group."""

import datetime
import secrets
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from kvstore.store import KVStore, lowlevel
from kvstore.torch_internals import internals

BACKENDS = {"cuda": "ProcessGroupNCCL"}
"""By the type of device. On the CPU, shared memory is faster than Gloo."""


class HostGroup(NamedTuple):
    backend: Any
    """It is ours alone: the script's collectives cannot come between, and it cannot destroy it under us."""
    device: torch.device
    stream: torch.cuda.Stream | None
    counterparts: KVStore | None
    """The workers that have this one's place on their hosts. None on one host."""


class _Offer(NamedTuple):
    host: str
    torch_rank: int
    device: str
    name: str


def find_host_group(kv: KVStore, parameters: Iterable[Tensor]) -> HostGroup | None:
    """All workers call it, and all or none get a group."""
    job, devices = lowlevel.job(kv), {parameter.device for parameter in parameters}
    if not job.has_plain_rounds or kv.num_workers == 1:
        return None
    answers = kv.all_gather_object(_offer(job.summing_host, devices))
    offers = [_Offer(*answer) for answer in answers if answer]
    hosts: dict[str, list[int]] = {}
    for rank, offer in enumerate(offers):
        hosts.setdefault(offer.host, []).append(rank)
    sizes = set(map(len, hosts.values()))
    # NCCL needs a GPU for each worker. Parts line up only if the hosts have equally many.
    distinct = min(len({one.torch_rank for one in offers}), len({(one.host, one.device) for one in offers}))
    if distinct < kv.num_workers or len(sizes) > 1 or sizes == {1}:
        return None
    here, (device,) = hosts[offers[kv.rank].host], devices
    place, timeout = here.index(kv.rank), datetime.timedelta(seconds=job.timeout_s)
    store = dist.PrefixStore(offers[here[0]].name, internals.group_store())  # type: ignore[attr-defined]
    backend = getattr(dist, BACKENDS[device.type])(store, place, len(here), timeout)
    backend.allreduce([torch.zeros(1, device=device)]).wait()  # NCCL connects at its first call.
    ranks = [others[place] for others in hosts.values()]
    stream = torch.cuda.Stream(device, priority=-1) if device.type == "cuda" else None
    return HostGroup(backend, device, stream, kv.scope("parts", ranks=ranks) if len(hosts) > 1 else None)


def _offer(host: str | None, devices: set[torch.device]) -> tuple[Any, ...] | None:
    if host is None or len(devices) != 1 or not (dist.is_available() and dist.is_initialized()):
        return None
    (device,) = devices
    if not hasattr(dist, BACKENDS.get(device.type, "")) or internals.group_store() is None:
        return None
    name = f"kvstore {secrets.token_hex(8)}"
    identity = str(torch.cuda.get_device_properties(device).uuid) if device.type == "cuda" else name
    return tuple(_Offer(host, dist.get_rank(), identity, name))
