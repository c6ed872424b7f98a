"""Runs Gloo's all-reduce among a store's workers, on the same network, as the DDP baseline for `bench`."""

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
from kvstore.torch_internals import internals

if TYPE_CHECKING:
    from torch.distributed import Store  # type: ignore[attr-defined]

_BUCKET_VALUES = 25 * 2**20 // 4  # DDP's default bucket size.
_CONNECT_TIMEOUT = datetime.timedelta(seconds=30)
_ROUND_TIMEOUT = datetime.timedelta(minutes=30)


class Unavailable(Exception):
    """Gloo cannot connect the workers. All workers raise it together."""


class Gloo:
    def __init__(self, kv: KVStore, host: str) -> None:
        """All workers make one. `host` is this worker's address on the network that joins them, if any."""
        import torch

        dist: Any = torch.distributed

        host = host or LOOPBACK
        with _failing_together(kv):
            self._store = _listen(host) if kv.is_main else None
        first_host, port = kv.broadcast_object((host, getattr(self._store, "port", 0)))
        with _failing_together(kv), _printing_to_stderr():
            store = self._store or dist.TCPStore(first_host, port, timeout=_CONNECT_TIMEOUT)
            gloo = dist.ProcessGroupGloo
            options = internals.gloo_options(gloo, host, _CONNECT_TIMEOUT)
            self._group = gloo(store, kv.rank, kv.num_workers, options)

    def exchange(self, shapes: Sequence[Shape]) -> Exchange:
        """Make the tensors as views of DDP-sized buckets, so that Gloo's time includes no copy."""
        import torch

        ends = np.cumsum([np.prod(shape, dtype=np.int64) for shape in shapes])
        flat = np.empty(ends[-1], np.float32)
        arrays: list[Array] = list(map(np.reshape, np.split(flat, ends[:-1]), shapes))
        buckets = torch.from_numpy(flat).split(_BUCKET_VALUES)
        options = torch.distributed.AllreduceOptions()
        options.timeout = _ROUND_TIMEOUT

        def sum_in_place() -> None:
            for work in [self._group.allreduce([bucket], options) for bucket in buckets]:
                work.wait()

        return Exchange(arrays, sum_in_place)


def _listen(host: str) -> "Store":
    """Start a TCPStore that listens only on `host`. By default it would listen on every interface."""
    from torch.distributed import TCPStore  # type: ignore[attr-defined]

    listener = socket.create_server((host, 0), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    port = listener.getsockname()[1]
    return TCPStore(host, port, is_master=True, timeout=_CONNECT_TIMEOUT, master_listen_fd=listener.detach())


@contextlib.contextmanager
def _printing_to_stderr() -> Iterator[None]:
    """Redirect stdout to stderr. Some versions of Gloo print a banner, which would mix with the results."""
    stdout = os.dup(1)
    os.dup2(2, 1)
    try:
        yield
    finally:
        os.dup2(stdout, 1)
        os.close(stdout)


@contextlib.contextmanager
def _failing_together(kv: KVStore) -> Iterator[None]:
    problem = ""
    try:
        yield
    except (OSError, RuntimeError) as error:
        problem = f"rank {kv.rank}: {error}".splitlines()[0]
    if problems := list(filter(None, kv.all_gather_object(problem))):
        raise Unavailable(problems[0])
