"""Makes the workers' copies of a model equal, by copying one worker's parameters and buffers."""

import itertools
import logging
import math
from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from kvstore.store import Handle, KVStore, lowlevel, to_array
from kvstore.torch_internals import internals
from kvstore.training import lazy
from kvstore.training.advice import advising
from kvstore.training.digests import digests
from kvstore.training.exchange.parameters.slot import Slot
from kvstore.training.shards.tensors import local

logger = logging.getLogger("kvstore.training")

_BUFFERS_KEY = "buffers"
_FOLLOWED_KEY = "buffers at a forward pass"
_AHEAD_KEY = "buffers at a backward pass"
# Workers wait for the source until it has left its buffers alone between this many steps.
_QUIET_STEPS = 2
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
        values = [slot.layout.on_wire(local(slot.parameter).detach()) for slot in slots]
        values = [value.view(torch.uint8) if value.dtype is torch.bool else value for value in values]
        lowlevel.broadcast_from(temporary, source, keys, values, values)
    lowlevel.free(temporary)
    kv.barrier()


def _differing(kv: KVStore, slots: Sequence[Slot]) -> list[Slot]:
    plain = [slot for slot in slots if type(slot.values) is Tensor and not slot.parameter.is_sparse]
    if not plain:
        return list(slots)
    with lazy.in_default_modes():
        own = np.array(digests([slot.parameter for slot in plain], 63), np.int64)
    highest, negated_lowest = kv.all_reduce(np.stack([own, -own]), op="max")
    equal = set(itertools.compress(plain, highest == -negated_lowest))
    return [slot for slot in slots if slot not in equal]


class _SentAhead(NamedTuple):
    handle: Handle
    words: Tensor
    """The source's buffers when the backward pass began."""
    own: Tensor
    marks: list[tuple[int, int]]


class BufferCopy:
    """Copies one worker's buffers, such as BatchNorm's statistics, to the others as a single key.

    Buffers change in the forward pass, so they can travel during the backward pass. At the next forward pass
    the source sends them again only if the script has changed them since. If it never does, the others do not
    wait to hear that.
    """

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
        self._ahead: _SentAhead | None = None
        self._quiet_steps: float = 0
        self._unread: tuple[Handle, Tensor, int] | None = None
        """The source's word at the last forward pass, if that did not wait for it, and the moment."""

    def __bool__(self) -> bool:
        return bool(self._places)

    def copy(self, source: int) -> None:
        """All workers call it together."""
        if not self:
            return
        self.forget_sent()
        with lazy.in_default_modes():
            buffers, views = self._pairs()
            _copy_all(views, buffers)
            lowlevel.broadcast_from(self._kv, source, _BUFFERS_KEY, self._words, self._words)
            _copy_all(buffers, views)

    def send_ahead(self) -> None:
        """Start to copy rank 0's buffers for the next `follow`. All workers call it together."""
        if self._kv.num_workers == 1:
            return
        with lazy.in_default_modes():
            own = self._packed().clone()
            value, out = (own, None) if self._kv.rank == 0 else (None, torch.empty_like(own))
            handle = lowlevel.broadcast_from(self._kv, 0, _AHEAD_KEY, value, out, async_op=True)
            self._ahead = _SentAhead(handle, own if out is None else out, own, self._marks())

    def forget_sent(self) -> None:
        """Call it when the source changes."""
        self._ahead = None

    def follow(self, source: int, moment: int, *, may_guess: bool) -> None:
        """Like `copy`, but the source does not wait. So, unlike under DDP, it may call the model alone.

        All workers pass the same `moment`, a step or round number that never decreases.
        """
        if self._kv.num_workers == 1:
            return
        with lazy.in_default_modes(), advising(_BUFFERS_ADVICE):
            ahead, self._ahead, words = self._ahead, None, self._packed()
            # A write through `.data` leaves no mark. Only on the CPU is it cheap to look for one.
            unchanged = ahead is not None and ahead.marks == self._marks()
            if ahead is not None and unchanged and words.is_cpu:
                unchanged = np.array_equal(to_array(words), to_array(ahead.own))
            if self._kv.rank == source:
                value = None if unchanged else torch.cat([words.new_full((1,), moment), words[1:]])
                lowlevel.broadcast_from(self._kv, source, _FOLLOWED_KEY, value, None, async_op=True)
                return
            self._read_last_word(source)
            if unchanged and may_guess and self._quiet_steps >= _QUIET_STEPS:
                self._unread, newer = (*self._listen(source), moment), None
            elif (newer := self._receive(source, moment, *self._listen(source))) is None:
                self._quiet_steps += 1
            elif unchanged:
                self._quiet_steps = -math.inf
            if newer is None and ahead is not None and ahead.handle.has_data:
                hidden = unchanged and not words.is_cpu
                newer = words.where(words.ne(ahead.own).any(), ahead.words) if hidden else ahead.words
            if newer is not None:
                words.copy_(newer)
                _copy_all(*self._pairs())

    def _read_last_word(self, source: int) -> None:
        unread, self._unread = self._unread, None
        if unread is not None and self._receive(source, unread[2], *unread[:2]) is not None:
            self._quiet_steps = -math.inf
            logger.warning(
                "rank %d alone changed its buffers between two steps, and rank %d got them one step late. "
                "From now on each forward pass waits for them.",
                source,
                self._kv.rank,
            )

    def _listen(self, source: int) -> tuple[Handle, Tensor]:
        out = torch.empty_like(self._words)
        return lowlevel.broadcast_from(self._kv, source, _FOLLOWED_KEY, None, out, async_op=True), out

    def _receive(self, source: int, moment: int, handle: Handle, words: Tensor) -> Tensor | None:
        """None if the source has nothing new, or an elastic job has lost it. Skips copies before `moment`."""
        while handle.has_data:
            if words[0] >= moment:
                return words
            handle, words = self._listen(source)
        return None

    def _packed(self) -> Tensor:
        if not self._declared:
            self._kv.init([_FOLLOWED_KEY, _AHEAD_KEY], [self._words] * 2)
            self._declared = True
        buffers, views = self._pairs()
        _copy_all(views, buffers)
        return self._words

    def _marks(self) -> list[tuple[int, int]]:
        """What changes when the script replaces a buffer or writes to it."""
        buffers = [owned[attribute] for _, owned, attribute in self._places]
        return [(id(one), internals.changes_of(one)) for one in buffers]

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
