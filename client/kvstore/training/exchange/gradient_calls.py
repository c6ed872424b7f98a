"""One call of the store for some gradients: from `.grad` into the call, and from its result back."""

from collections.abc import Collection

import torch
from torch import Tensor

from kvstore.store import Handle, KVStore
from kvstore.training import lazy
from kvstore.training.exchange.embedding_rows import EmbeddingRows
from kvstore.training.exchange.norms.scaling import GradientScaling
from kvstore.training.exchange.parameters.groups import Bucket, Group
from kvstore.training.exchange.parameters.slot import Slot
from kvstore.training.exchange.parameters.transfer import FinalGrad, PendingCall, Update
from kvstore.training.lazy import aliases
from kvstore.training.shards.tensors import local, local_gradient, sharded_like


class BucketCall(PendingCall):
    """Its gradients stay in `.grad`, and are left alone, until the backward pass has ended."""

    def __init__(
        self, kv: KVStore, bucket: Bucket, priority: float, weight: float, scaling: GradientScaling
    ) -> None:
        with lazy.in_default_modes():
            gradients = [lazy.GRAD.__get__(slot.parameter) for slot in bucket.slots]
            bucket.fill(list(map(local, gradients)) if bucket.has_shards else gradients)
            scaling.measure(bucket, bucket.buffer[: bucket.values])
        buffers = [bucket.buffer]
        handle: Handle = kv.pushpull(
            [bucket.key], buffers, buffers, priority, op="mean", weight=weight, async_op=True
        )
        super().__init__(handle, [])
        self.bucket = bucket
        self._counts = weight > 0
        self._gradients: list[Tensor | None] = []

    def take_gradients(self) -> None:
        gradients = [take_gradient(slot) for slot in self.bucket.slots]
        self._gradients = [
            one if self._counts and one is not None and not one.is_sparse else None for one in gradients
        ]

    def leave_shared_memory(self, awaited: Collection[Slot]) -> None:
        """Give the mean new memory where something else, such as a CUDA graph, also uses the gradient's."""
        for place, (slot, gradient) in enumerate(zip(self.bucket.slots, self._gradients, strict=True)):
            if gradient is None or slot in awaited:
                continue
            if aliases.tensors_sharing(gradient) > 1 or aliases.is_borrowed(gradient):
                self._gradients[place] = torch.empty_like(gradient)

    def peek(self) -> list[Tensor | None]:
        return self.bucket.means() if any(self.handle.has_data) else [None] * len(self.bucket.slots)

    def results(self) -> list[Tensor | None]:
        gradients, self._gradients = self._gradients, []
        return self.bucket.empty_into(gradients) if any(self.handle.has_data) else [None] * len(gradients)


def take_gradient(slot: Slot) -> Tensor | None:
    gradient: Tensor | None = lazy.GRAD.__get__(slot.parameter)
    if gradient is not None:
        lazy.GRAD.__set__(slot.parameter, None)
        if slot.is_sharded:
            gradient = local_gradient(slot.parameter, gradient)
        slot.transfer.sparse = gradient.is_sparse
        if gradient.requires_grad:  # `create_graph=True`: the graph still needs these values.
            gradient = gradient.detach().clone()
    return gradient


def send_whole(group: Group, priority: float, weight: float, scaling: GradientScaling) -> PendingCall:
    """Send each gradient from its own memory, under its own key."""
    values: list[Tensor | None] = []
    tensors: list[Tensor] = []
    outs: list[Tensor] = []
    for slot in group.slots:
        gradient = take_gradient(slot)
        scaling.measure(slot, gradient)
        if slot.layout.by_rows:
            tensors.append(slot.layout.no_rows())
            outs.append(tensors[-1])
            values.append(gradient)
            continue
        tensors.append(torch.empty_like(slot.values) if gradient is None else gradient.to_dense())
        outs.append(slot.layout.on_wire(tensors[-1]))
        values.append(None if gradient is None else outs[-1])
    handle = group.kv.pushpull(group.keys, values, outs, priority, op="mean", weight=weight, async_op=True)
    return PendingCall(handle, tensors, returns_weights=group.slots[0].transfer.updated_in is not None)


def send_rows(
    rows: EmbeddingRows, slot: Slot, priority: float, weight: float, scaling: GradientScaling
) -> PendingCall:
    gradient = take_gradient(slot)
    slot.transfer.sparse &= not rows.has_early_part
    with lazy.in_default_modes():
        dense = None if gradient is None else gradient.to_dense().contiguous()
        return rows.send(dense, priority, weight, scaling.measure_later(slot))


def deliver(
    calls: list[PendingCall], in_flight: dict[PendingCall, list[Slot]], scaling: GradientScaling
) -> None:
    """Take finished calls out of `in_flight`, run their deferred updates, and put the means into `.grad`."""
    means: dict[Slot, Tensor | None] = {}
    for call in calls:
        for slot, mean in zip(in_flight[call], call.results(), strict=True):
            if slot.transfer.updated_in is not None:
                slot.transfer.early_weights = mean if slot.transfer.awaits_step else None
            elif mean is not None and slot.transfer.sparse != slot.layout.by_rows:
                mean = mean.to_sparse(1) if slot.transfer.sparse else mean.to_dense()
            means[slot] = mean
        del in_flight[call]
    updates: dict[Update, tuple[list[Tensor], list[Tensor]]] = {}
    for slot, mean in means.items():
        if mean is not None and slot.transfer.update is not None:
            parameters, gradients = updates.setdefault(slot.transfer.update, ([], []))
            parameters.append(slot.parameter)
            gradients.append(mean)
    try:
        scaling.apply(means)
        for update, (parameters, gradients) in updates.items():
            update(parameters, gradients)
        scaling.raise_if_missed()
    finally:
        for slot, mean in means.items():
            if mean is not None and slot.transfer.final_grad is not FinalGrad.NOTHING:
                if slot.transfer.final_grad is FinalGrad.ZEROS:
                    mean.zero_()
                since = lazy.GRAD.__get__(slot.parameter)  # From a backward pass that has just begun.
                if slot.is_sharded:
                    mean = sharded_like(slot.parameter, mean)
                lazy.GRAD.__set__(slot.parameter, mean if since is None else mean.add_(since))
            slot.transfer.call = slot.transfer.update = None
            if slot.guard.level:
                slot.guard.adjust()
