"""A communication hook that sends the buckets of torch's own DDP through the store."""

# No `from __future__ import annotations`: `register_comm_hook` compares the annotations with the real types.

import contextlib
import itertools
from dataclasses import dataclass, field

import torch
from torch import Tensor
from torch.distributed import GradBucket  # type: ignore[attr-defined]
from torch.futures import Future
from torch.utils.weak import WeakIdKeyDictionary

from kvserver.errors import KVStoreError
from kvstore.store import Handle, KVStore, default_store


@dataclass
class _Keys:
    """Names the buckets of all DDP models that use one scope.

    DDP regroups its buckets after the first step, and two models both have a bucket 0. So a bucket is named
    by its first parameter and its size. DDP hands buckets over in the same order on every rank.
    """

    numbers: WeakIdKeyDictionary = field(default_factory=WeakIdKeyDictionary)
    counter: "itertools.count[int]" = field(default_factory=itertools.count)
    under_way: list[Handle] = field(default_factory=list)

    def of(self, bucket: GradBucket) -> str:
        first = bucket.parameters()[0]
        if first not in self.numbers:
            self.numbers[first] = next(self.counter)
        return f"bucket {self.numbers[first]} of {bucket.buffer().numel()}"


def ddp_comm_hook(kv: KVStore | None, bucket: GradBucket) -> Future[Tensor]:
    """Average a bucket of torch's DDP through `kv`, or through the process's own store if that is None.

        ddp.register_comm_hook(kv, kvstore.ddp_comm_hook)

    DDP still waits for every bucket when the backward pass ends, so nothing overlaps the next forward pass.
    The store's compression applies.
    """
    kv = default_store() if kv is None else kv
    gradients = bucket.buffer()
    if gradients.is_sparse:
        raise ValueError("ddp_comm_hook cannot send sparse gradients. Use kvstore.DistributedDataParallel.")
    keys = kv._session.singleton(kv._scope, _Keys)
    key = keys.of(bucket)
    scope = kv.scope("ddp_comm_hook", inherit_compression=True)
    handle = scope.pushpull(key, gradients, op="mean", async_op=True)
    arrived: Future[None] = Future(devices=None if gradients.is_cpu else [gradients.device])
    handle.add_done_callback(lambda _: arrived.set_result(None))

    keys.under_way.append(handle)
    if bucket.is_last():
        # DDP is about to wait for them anyway. Waiting here lets `kv.stats()` count the time.
        under_way, keys.under_way = keys.under_way, []
        for one in under_way:
            with contextlib.suppress(KVStoreError):
                one.wait()

    def result(_: torch.futures.Future[None]) -> Tensor:
        # Raise inside `then`: DDP would mistake an exception set on the future for its value.
        handle.wait()
        return gradients

    return arrived.then(result)
