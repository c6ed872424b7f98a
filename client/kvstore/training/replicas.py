"""Makes the workers' copies of a model equal, by copying one worker's parameters and buffers."""

from __future__ import annotations

import logging
from collections.abc import Collection, Sequence
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn

from kvstore.training.slot import Slot

if TYPE_CHECKING:
    from kvstore import Handle, KVStore

logger = logging.getLogger("kvstore.training")

_BUFFERS_KEY = "buffers"
_COPIES_SCOPE = "exact copies"
_ALIGNMENT_BYTES = 16  # The size of complex128, the widest type.


def copy_parameters(kv: KVStore, slots: Sequence[Slot], source: int) -> None:
    """Give every worker the parameters of rank `source`."""
    keys = [slot.key for slot in slots]
    values = [slot.on_wire(slot.parameter.detach()) for slot in slots]
    values = [value.view(torch.uint8) if value.dtype is torch.bool else value for value in values]
    if source == 0:
        kv.broadcast(keys, values, values)
    else:
        # A sum with one term is a copy only where nothing is compressed.
        exact = kv.scope(_COPIES_SCOPE) if kv.gradient_compression else kv
        exact.pushpull(keys, values if kv.rank == source else [None] * len(keys), values)


class BufferCopy:
    """Carries one worker's buffers, such as BatchNorm's statistics, to the others as a single key.

    DDP broadcasts them when a forward pass starts, which blocks, and hangs if one rank evaluates alone. We
    send them with the gradients, and the next forward pass only has to copy them in.
    """

    def __init__(self, kv: KVStore, module: nn.Module, names: Collection[str]) -> None:
        self._kv = kv
        # Looked up each time, because a module may replace a buffer instead of writing to it.
        modules = dict(module.named_modules())  # TorchScript modules have no `get_submodule`.
        self._places = [(name, modules[name.rpartition(".")[0]], name.rpartition(".")[2]) for name in names]
        buffers = [getattr(owner, attribute) for _, owner, attribute in self._places]
        sizes = [-(-buffer.nbytes // _ALIGNMENT_BYTES) * _ALIGNMENT_BYTES for buffer in buffers]
        # A sum of integers with one contributor is an exact copy, whatever the bytes stand for.
        self._words = torch.zeros(
            sum(sizes) // 8, dtype=torch.int64, device=buffers[0].device if buffers else "cpu"
        )
        self._views = [
            part[: buffer.nbytes].view(buffer.dtype).view(buffer.shape)
            for part, buffer in zip(self._words.view(torch.uint8).split(sizes), buffers, strict=True)
        ]
        self._reshaped: set[str] = set()
        self._handle: Handle | None = None
        self._awaiting: list[tuple[Tensor, Tensor, int]] = []  # Buffer, its view, and its version when sent.

    def send(self, source: int = 0) -> None:
        """Start a copy from rank `source`. All workers call this."""
        if not self._words.numel():
            return
        if self._handle is not None:
            self._handle.wait()
        pairs = self._pairs()
        is_source = self._kv.rank == source
        # An elastic job broadcasts from the lowest rank that is still there, so each makes an offer.
        offers = is_source or (self._kv.elastic and not source)
        if offers and pairs:
            with torch.no_grad():
                torch._foreach_copy_([view for _, view in pairs], [buffer for buffer, _ in pairs])
        self._awaiting = [] if is_source else [(buffer, view, buffer._version) for buffer, view in pairs]
        transfer = self._kv.pushpull if source else self._kv.broadcast
        self._handle = transfer(_BUFFERS_KEY, self._words if offers else None, self._words, async_op=True)

    def receive(self) -> None:
        """Finish the last copy. A buffer that the script has changed or loaded since is left alone."""
        if self._awaiting and self._handle is not None:
            self._handle.wait()
            # Through `.data`, as an older graph may have saved the buffer and would refuse a new version.
            pairs = [(buffer.data, view) for buffer, view, sent in self._awaiting if buffer._version == sent]
            self._awaiting = []
            if pairs:
                torch._foreach_copy_([buffer for buffer, _ in pairs], [view for _, view in pairs])

    def _pairs(self) -> list[tuple[Tensor, Tensor]]:
        pairs = []
        for (name, owner, attribute), view in zip(self._places, self._views, strict=True):
            buffer = owner._buffers[attribute]
            if buffer is not None and buffer.shape == view.shape and not buffer.is_inference():
                pairs.append((buffer, view))
            elif name not in self._reshaped:
                self._reshaped.add(name)
                logger.warning("buffer %r was rebuilt in another form, so each worker keeps its own", name)
        return pairs
