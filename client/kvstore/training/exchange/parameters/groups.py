"""Divides a model's trained parameters into groups, each of which travels in one call of the store.

The division depends only on the model and its settings. So it is the same on all workers, and is worked out
again only when one of those changes.
"""

import functools
import itertools
from collections.abc import Collection, Iterable

import torch
from torch import Tensor

from kvstore.store import KVStore, lowlevel
from kvstore.torch_internals import internals
from kvstore.training import lazy
from kvstore.training.exchange.parameters.slot import Slot

# A gradient below this size shares a call with others, since a call costs far more than its bytes do. It is
# kept small because a round's last call delays the first layer's gradient: by 2 ms at 500 Mbit.
SMALL_BYTES = 128 * 1024
# Without a network there is no link to keep busy, and each call wakes threads that take a core from training.
ONE_HOST_GROUP_BYTES = 8 * 1024 * 1024


class Bucket:
    """One key for several small gradients, which are copied side by side into a buffer.

    A flag for each follows them: 1 where a worker had that gradient. So its mean is 0 only if none had.
    """

    def __init__(self, slots: list[Slot]) -> None:
        self.slots = slots
        self.has_shards = any(slot.is_sharded for slot in slots)
        self.values = sum(slot.layout.values for slot in slots)
        self.key = f"{slots[0].layout.key} and {len(slots) - 1} more, of {self.values} values"

    @functools.cached_property
    def buffer(self) -> Tensor:
        return self.slots[0].values.new_zeros(self.values + len(self.slots))

    @functools.cached_property
    def _views(self) -> list[Tensor]:
        """One for each gradient, laid out as its parameter is, and then one for the flags."""
        *parts, flags = self.buffer.split([*(slot.layout.values for slot in self.slots), len(self.slots)])
        return [*(slot.layout.shaped(part) for slot, part in zip(self.slots, parts, strict=True)), flags]

    def fill(self, gradients: list[Tensor | None]) -> None:
        """The sparse ones among `gradients` travel in dense form."""
        *views, flags = self._views
        present = [one.to_dense() if one.is_sparse else one for one in gradients if one is not None]
        if len(present) == len(views):
            flags.fill_(1)
        else:
            self.buffer.zero_()
            flags.copy_(
                torch.tensor(had := [one is not None for one in gradients], device="cpu"), non_blocking=True
            )
            views = list(itertools.compress(views, had))
        if present:
            internals.copy_each_(views, present)

    def means(self) -> list[Tensor | None]:
        """Views of the buffer. A gradient that no worker had is zeros."""
        return list(self._views[:-1])

    def empty_into(self, gradients: list[Tensor | None]) -> list[Tensor | None]:
        """Copy the means into `gradients`. In place of None comes a new tensor, if any worker had one."""
        *views, flags = self._views
        if any(one is None for one in gradients):
            had = flags.ne(0).tolist()
            gradients = [
                torch.empty_like(view) if one is None and is_used else one
                for one, view, is_used in zip(gradients, views, had, strict=True)
            ]
            views = list(itertools.compress(views, had))
        if views:
            internals.copy_each_([one for one in gradients if one is not None], views)
        return gradients


class Group:
    def __init__(self, slots: list[Slot], kv: KVStore, *, in_bucket: bool) -> None:
        self.slots = slots
        self.kv = kv
        self.bucket = Bucket(slots) if in_bucket and len(slots) > 1 else None
        self.keys = [self.bucket.key] if self.bucket else [slot.layout.round_key for slot in slots]
        self.missing = 0
        """How many of its gradients the open round still lacks."""

    @property
    def priority(self) -> int:
        return max([slot.transfer.priority for slot in self.slots])


def divide(
    kv: KVStore,
    slots: Iterable[Slot],
    alone: Collection[Slot],
    repeated: Collection[str] = (),
    *,
    buckets: bool,
) -> list[Group]:
    """Group neighbours in the model. A codec and the servers' optimizer need a key for each parameter.

    The `repeated` ones, which do not count in the norm, share no group with others.
    """
    full_bytes = ONE_HOST_GROUP_BYTES if lowlevel.job(kv).on_one_host else SMALL_BYTES
    groups: list[tuple[list[Slot], KVStore, bool]] = []
    filling: dict[object, tuple[list[Slot], int]] = {}
    for slot in slots:
        parameter, size_bytes, store = slot.parameter, slot.layout.size_bytes, slot.transfer.updated_in or kv
        if size_bytes >= full_bytes or slot.layout.by_rows or slot in alone:
            groups.append(([slot], store, False))
            continue
        with lazy.unguarded():
            in_bucket = buckets and store is kv and size_bytes < SMALL_BYTES and type(slot.values) is Tensor
            kind = store, in_bucket, parameter.dtype, parameter.device, slot.name in repeated
        members, filled_bytes = filling.pop(kind, ([], 0))
        if not members:
            groups.append((members, store, in_bucket))
        members.append(slot)
        if filled_bytes + size_bytes < full_bytes:
            filling[kind] = members, filled_bytes + size_bytes
    return [Group(members, store, in_bucket=in_bucket) for members, store, in_bucket in groups]
