"""A communication hook that sends the buckets of torch's own DDP through the store."""

# No `from __future__ import annotations`: `register_comm_hook` compares the annotations with the real types.

import contextlib
import itertools
from dataclasses import dataclass, field
from typing import cast

import torch
from torch import Tensor
from torch.distributed import GradBucket  # type: ignore[attr-defined]
from torch.futures import Future
from torch.utils.weak import WeakIdKeyDictionary

from kvserver.errors import KVStoreError
from kvserver.features import Feature, require_compatible
from kvstore.store import Handle, KVStore, default_store, lowlevel
from kvstore.training.codec_guard import CodecGuard


@dataclass
class _Buckets:
    """The buckets of all DDP models that use one store.

    DDP regroups its buckets after the first step, and two models both have a bucket 0. So a bucket is known
    by its first parameter and its size. DDP hands buckets over in the same order on every rank.
    """

    scopes: WeakIdKeyDictionary = field(default_factory=WeakIdKeyDictionary)
    under_way: list[Handle] = field(default_factory=list)
    guards: WeakIdKeyDictionary = field(default_factory=WeakIdKeyDictionary)
    unguarded: list[list[Tensor]] = field(default_factory=list)
    """The parameters of each of this pass's buckets that is compressed for the first time."""

    def scope_of(self, kv: KVStore, first: Tensor) -> KVStore:
        """A scope for the buckets that begin with this parameter. It is freed with the parameter."""
        if first not in self.scopes:
            scope = kv.scope(
                lowlevel.numbered(kv, "ddp_comm_hook"), checkpoint=False, inherit_compression=True
            )
            lowlevel.free_with(scope, first)
            self.scopes[first] = scope
        return cast(KVStore, self.scopes[first])

    def guard_codec(self, bucket: GradBucket) -> None:
        """A pass's new buckets share one guard, since making one searches the process for their modules."""
        if (parameters := bucket.parameters())[0] not in self.guards:
            self.unguarded.append(parameters)
        if bucket.is_last() and self.unguarded:
            new, self.unguarded = self.unguarded, []
            named = {str(place): one for place, one in enumerate(itertools.chain(*new))}
            guard = CodecGuard([self.scopes[own[0]] for own in new], named, None)
            self.guards.update({own[0]: guard for own in new})


def ddp_comm_hook(kv: KVStore | None, bucket: GradBucket) -> Future[Tensor]:
    """Average a bucket of torch's DDP through `kv`, or through the process's own store if that is None.

        ddp.register_comm_hook(kv, kvstore.ddp_comm_hook)

    DDP still waits for every bucket when the backward pass ends, so nothing overlaps the next forward pass.
    The store's compression applies.
    """
    kv = default_store() if kv is None else kv
    gradients = bucket.buffer()
    if gradients.is_sparse:
        require_compatible(Feature.COMM_HOOK, Feature.SPARSE_GRADIENTS, error=ValueError)
    buckets = lowlevel.singleton(kv, _Buckets)
    scope = buckets.scope_of(kv, bucket.parameters()[0])
    if scope.gradient_compression:
        buckets.guard_codec(bucket)
    handle = scope.pushpull(f"bucket of {gradients.numel()}", gradients, op="mean", async_op=True)
    arrived: Future[None] = Future(devices=None if gradients.is_cpu else [gradients.device])

    def complete(_: Handle) -> None:
        # The store's thread has not chosen a GPU, and the future would open a context on the first one.
        with torch.cuda.device_of(gradients):
            arrived.set_result(None)

    handle.add_done_callback(complete)

    buckets.under_way.append(handle)
    if bucket.is_last():
        # DDP is about to wait for them anyway. Waiting here lets `kv.stats()` count the time.
        under_way, buckets.under_way = buckets.under_way, []
        for one in under_way:
            with contextlib.suppress(KVStoreError):
                one.wait()

    def result(_: torch.futures.Future[None]) -> Tensor:
        # Raise inside `then`: DDP would mistake an exception set on the future for its value.
        handle.wait()
        return gradients

    return arrived.then(result)
