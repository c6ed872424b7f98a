"""torchft's Streaming DiLoCo, as a peer in `benchmarks.slow_link`. Each worker is a replica group of one."""

import contextlib
import socket
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch._C._distributed_c10d import TCPStore
from torchft import Manager, ProcessGroupGloo
from torchft.coordination import LighthouseServer
from torchft.local_sgd import DiLoCo

# It sends two fragments one after the other, so each has half of the steps between its exchanges to travel.
_FRAGMENTS = 2


@contextlib.contextmanager
def torchft_diloco(
    model: Any, inner: torch.optim.Optimizer, sync_every: int, momentum: float
) -> Iterator[None]:
    workers, rank = dist.get_world_size(), dist.get_rank()
    lighthouse = None if rank else LighthouseServer(bind="0.0.0.0:0", min_replicas=workers)
    address = [lighthouse and lighthouse.address()]
    dist.broadcast_object_list(address)
    store = TCPStore(socket.gethostname(), 0, is_master=True, wait_for_workers=False)
    manager = Manager(
        ProcessGroupGloo(),
        load_state_dict=inner.load_state_dict,
        state_dict=inner.state_dict,
        min_replica_size=workers,
        use_async_quorum=False,
        rank=0,
        world_size=1,
        store_addr=socket.gethostname(),
        store_port=store.port,
        lighthouse_addr=address[0],
        replica_id=str(rank),
        init_sync=False,
    )
    layers = [nn.ModuleList([model.symbols, model.positions, model.norm]), *model.blocks]
    fragments = [nn.ModuleList(layers[first::_FRAGMENTS]) for first in range(_FRAGMENTS)]
    settings: dict[str, Any] = (
        {"lr": 0.7, "momentum": momentum, "nesterov": True} if momentum else {"lr": 1.0}
    )
    outer = [torch.optim.SGD(fragment.parameters(), **settings) for fragment in fragments]
    delay = sync_every // _FRAGMENTS - 1
    try:
        with DiLoCo(
            manager,
            fragments,
            inner,
            outer,
            sync_every,
            pin_memory=False,
            use_bucketization=True,
            fragment_sync_delay=delay,
            fragment_update_alpha=0.5,
        ):
            yield
        dist.barrier()
    finally:
        manager.shutdown(wait=False)
        if lighthouse:
            lighthouse.shutdown()
