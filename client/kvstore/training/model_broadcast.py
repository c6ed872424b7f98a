"""Makes the workers' copies of a model equal, by copying one worker's parameters and buffers."""

import itertools
import logging
from collections.abc import Collection, Sequence

import numpy as np
import torch
from torch import Tensor, nn

from kvstore.store import KVStore, lowlevel
from kvstore.torch_internals import internals
from kvstore.training import lazy
from kvstore.training.advice import advising
from kvstore.training.digests import digests
from kvstore.training.exchange.parameters.slot import Slot

logger = logging.getLogger("kvstore.training")

_BUFFERS_KEY = "buffers"
_FOLLOWED_KEY = "buffers at a forward pass"
_BUFFERS_ADVICE = (
    "As under DDP, a forward pass waits for rank 0's buffers. To run the model on one worker only, call "
    "`model.module`."
)
_ALIGNMENT_BYTES = 16  # The size of complex128, the widest type.


def copy_parameters(kv: KVStore, slots: Sequence[Slot], source: int) -> None:
    """Give every worker the parameters of rank `source`. Those that all have already are not sent."""
    # A temporary scope without compression. The servers free it after the copy.
    temporary = kv.scope(lowlevel.numbered(kv, "copy"))
    if slots := _differing(temporary, slots):
        keys = [slot.layout.key for slot in slots]
        values = [slot.layout.on_wire(slot.parameter.detach()) for slot in slots]
        values = [value.view(torch.uint8) if value.dtype is torch.bool else value for value in values]
        lowlevel.broadcast_from(temporary, source, keys, values, values)
    lowlevel.free(temporary)
    kv.barrier()


def _differing(kv: KVStore, slots: Sequence[Slot]) -> list[Slot]:
    plain = [slot for slot in slots if type(slot.parameter.data) is Tensor and not slot.parameter.is_sparse]
    if not plain:
        return list(slots)
    with lazy.in_default_modes():
        own = np.array(digests([slot.parameter for slot in plain], 63), np.int64)
    highest, negated_lowest = kv.all_reduce(np.stack([own, -own]), op="max")
    equal = set(itertools.compress(plain, highest == -negated_lowest))
    return [slot for slot in slots if slot not in equal]


class BufferCopy:
    """Copies one worker's buffers, such as BatchNorm's statistics, to the others as a single key."""

    def __init__(self, kv: KVStore, module: nn.Module, names: Collection[str]) -> None:
        self._kv = kv
        # Looked up each time, because a module may replace a buffer instead of writing to it.
        modules = dict(module.named_modules())  # TorchScript modules have no `get_submodule`.
        places = [(name, *name.rpartition(".")[::2]) for name in names]
        self._places = [(name, internals.own_buffers(modules[path]), last) for name, path, last in places]
        buffers = [owned[attribute] for _, owned, attribute in self._places]
        sizes = [
            _ALIGNMENT_BYTES,
            *(-(-buffer.nbytes // _ALIGNMENT_BYTES) * _ALIGNMENT_BYTES for buffer in buffers),
        ]
        self._words = torch.zeros(
            sum(sizes) // 8, dtype=torch.int64, device=buffers[0].device if buffers else "cpu"
        )
        self._views = [
            part[: buffer.nbytes].view(buffer.dtype).view(buffer.shape)
            for part, buffer in zip(self._words.view(torch.uint8).split(sizes)[1:], buffers, strict=True)
        ]
        self._reshaped: set[str] = set()
        self._declared = False

    def __bool__(self) -> bool:
        return bool(self._places)

    def copy(self, source: int) -> None:
        """All workers call it together."""
        if not self:
            return
        with lazy.in_default_modes():
            buffers, views = self._pairs()
            _copy_all(views, buffers)
            lowlevel.broadcast_from(self._kv, source, _BUFFERS_KEY, self._words, self._words)
            _copy_all(buffers, views)

    def follow(self, source: int, moment: int) -> None:
        """Like `copy`, but the source does not wait. So, unlike under DDP, it may call the model alone.

        All workers pass the same `moment`, a step or round number that never decreases.
        """
        if self._kv.num_workers == 1:
            return
        with lazy.in_default_modes():
            if not self._declared:
                self._kv.init(_FOLLOWED_KEY, self._words)
                self._declared = True
            buffers, views = self._pairs()
            if self._kv.rank == source:
                self._words[0] = moment
                _copy_all(views, buffers)
                lowlevel.broadcast_from(self._kv, source, _FOLLOWED_KEY, self._words, None)
            elif self._receive(source, moment):
                _copy_all(buffers, views)

    def _receive(self, source: int, moment: int) -> bool:
        """Return False if an elastic job has lost the source. Skips copies sent before `moment`."""
        while True:
            handle = lowlevel.broadcast_from(
                self._kv, source, _FOLLOWED_KEY, None, self._words, async_op=True
            )
            with advising(_BUFFERS_ADVICE):
                handle.wait()
            if not handle.has_data or self._words[0] >= moment:
                return bool(handle.has_data)

    def _pairs(self) -> tuple[list[Tensor], list[Tensor]]:
        buffers, views = [], []
        for (name, owned, attribute), view in zip(self._places, self._views, strict=True):
            buffer = owned[attribute]
            if buffer is not None and buffer.shape == view.shape and not buffer.is_inference():
                # Through `.data`, as an older graph may have saved the buffer and would refuse a new version.
                buffers.append(buffer.data)
                views.append(view)
            elif name not in self._reshaped:
                self._reshaped.add(name)
                logger.warning("buffer %r was rebuilt in another form, so each worker keeps its own", name)
        return buffers, views


def _copy_all(targets: list[Tensor], sources: list[Tensor]) -> None:
    if targets:
        internals.copy_each_(targets, sources)
