"""Gloo's all-reduce among the workers of a store, over the same network: what DDP would use."""

import contextlib
import datetime
import os
import socket
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from kvserver.transport.address import LOOPBACK
from kvserver.wire.dtypes import Array
from kvstore.cli.measure import Exchange
from kvstore.cli.model_shapes import Shape
from kvstore.store import KVStore

if TYPE_CHECKING:
    from torch._C._distributed_c10d import Store

_BUCKET_VALUES = 25 * 2**20 // 4  # DDP's.
_MEETING = datetime.timedelta(seconds=30)
_ROUND = datetime.timedelta(minutes=30)


class Unavailable(Exception):
    """All workers raise it together."""


class Gloo:
    def __init__(self, kv: KVStore, host: str) -> None:
        """All workers make one. `host` is this worker's address on the network that joins them, if any."""
        from torch._C import _distributed_c10d as dist

        host = host or LOOPBACK
        with _together(kv):
            self._store = _listen(host) if kv.is_main else None
        first_host, port = kv.broadcast_object((host, getattr(self._store, "port", 0)))
        with _together(kv), _printing_to_stderr():
            store = self._store or dist.TCPStore(first_host, port, timeout=_MEETING)
            gloo: Any = dist.ProcessGroupGloo
            options = gloo._Options()
            options._devices, options._timeout = [gloo.create_device(hostname=host)], _MEETING
            self._group = gloo(store, kv.rank, kv.num_workers, options)

    def exchange(self, shapes: Sequence[Shape]) -> Exchange:
        """The tensors are views of DDP's buckets, so that Gloo pays for no copy."""
        import torch

        ends = np.cumsum([np.prod(shape, dtype=np.int64) for shape in shapes])
        flat = np.empty(ends[-1], np.float32)
        arrays: list[Array] = list(map(np.reshape, np.split(flat, ends[:-1]), shapes))
        buckets = torch.from_numpy(flat).split(_BUCKET_VALUES)
        options = torch.distributed.AllreduceOptions()
        options.timeout = _ROUND

        def sum_in_place() -> None:
            for work in [self._group.allreduce([bucket], options) for bucket in buckets]:
                work.wait()

        return Exchange(arrays, sum_in_place)


def _listen(host: str) -> "Store":
    """Left to itself, torch's store would listen on every interface."""
    from torch._C._distributed_c10d import TCPStore

    listener = socket.create_server((host, 0), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    port = listener.getsockname()[1]
    return TCPStore(host, port, is_master=True, timeout=_MEETING, master_listen_fd=listener.detach())


@contextlib.contextmanager
def _printing_to_stderr() -> Iterator[None]:
    """Some versions of Gloo announce themselves on standard output, where the results go."""
    stdout = os.dup(1)
    os.dup2(2, 1)
    try:
        yield
    finally:
        os.dup2(stdout, 1)
        os.close(stdout)


@contextlib.contextmanager
def _together(kv: KVStore) -> Iterator[None]:
    problem = ""
    try:
        yield
    except (OSError, RuntimeError) as error:
        problem = f"rank {kv.rank}: {error}".splitlines()[0]
    if problems := list(filter(None, kv.all_gather_object(problem))):
        raise Unavailable(problems[0])
