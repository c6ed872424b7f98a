"""Sends the gradient of a dense embedding as its touched rows, where that is smaller.

Such a gradient has two keys, one dense and one of rows, and its mean is the sum of their means. Each worker
pushes to both in every round, with data for one or both. So each chooses for itself, and no choice is wrong.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from kvstore.store import Handle, KVStore, lowlevel
from kvstore.training.exchange.background import Background
from kvstore.training.exchange.parameters.layout import ParameterLayout
from kvstore.training.exchange.parameters.transfer import PendingCall

# After a round in which all workers together touched too many rows, this many rounds travel whole.
_WHOLE_ROUNDS = 100


class EmbeddingRows:
    def __init__(
        self, kv: KVStore, layout: ParameterLayout, parameter: Tensor, background: Background
    ) -> None:
        self.looks_tied = False
        """Whether a gradient touched too many rows, which suggests that an output layer shares the weight."""
        self._kv = kv
        self._background = background
        self._layout = layout
        self._parameter = parameter
        self._count = len(parameter)
        # Vocabularies are sorted by frequency. Shuffled, the busy rows are spread over all servers.
        self._stride = next(
            n for n in range(self._count * 5 // 8, self._count + 2) if math.gcd(n, self._count) == 1
        )
        self._whole_rounds = 0
        self._early: tuple[Tensor, Handle] | None = None

    @property
    def wants_early_part(self) -> bool:
        return self.looks_tied and not self._whole_rounds and self._early is None

    @property
    def has_early_part(self) -> bool:
        return self._early is not None

    def send_early_part(self, part: Tensor, priority: float, weight: float) -> None:
        """Send an output layer's part of the gradient. All that follows in this round travels as rows."""
        self._early = part, self._send_dense(part, priority, weight)

    def send(
        self, gradient: Tensor | None, priority: float, weight: float, measure: Callable[[Tensor], None]
    ) -> PendingCall:
        """`measure` is called with what is sent, before the mean can overwrite it, and on another thread.

        Finding the rows waits for the whole backward pass, so that is done in the background.
        """
        early, self._early = self._early, None
        whole = self._whole_rounds > 0 and early is None
        self._whole_rounds -= whole and gradient is not None
        call = _RowsCall(self, gradient, early, self._layout.no_rows())
        call.handles = [
            self._background.start(
                f"the gradient of {self._layout.key}",
                lambda: self._send(call, whole, priority, weight, measure),
            )
        ]
        return call

    def _send(
        self, call: _RowsCall, whole: bool, priority: float, weight: float, measure: Callable[[Tensor], None]
    ) -> list[Handle]:
        gradient, call.gradient, rows = call.gradient, None, None
        ids = None if gradient is None or whole else self._rows_to_send(gradient, always=call.pulled)
        if gradient is not None and ids is not None:
            values, call.sent_rows = gradient.index_select(0, ids), len(ids)
            measure(self._sparse(ids, values, coalesced=True))
            rows = self._sparse(ids * self._stride % self._count, values, coalesced=False)
        elif gradient is not None:
            measure(gradient)
            call.dense, call.pulled = self._send_dense(gradient, priority, weight), True
        options: dict[str, Any] = {"op": "mean", "weight": weight, "async_op": True}
        if not call.pulled:  # Nothing comes back. If another worker does send it whole, `_mean` pulls it.
            call.dense = self._kv.push(self._layout.key, None, priority, **options)
        call.handle = self._kv.pushpull([self._layout.rows_key], [rows], [call.rows], priority, **options)
        return [call.handle, call.dense]

    def _send_dense(self, gradient: Tensor, priority: float, weight: float) -> Handle:
        handle: Handle = self._kv.pushpull(
            [self._layout.key], [gradient], [gradient], priority, op="mean", weight=weight, async_op=True
        )
        return handle

    def _rows_to_send(self, gradient: Tensor, *, always: bool) -> Tensor | None:
        # By the bytes, which is many times faster than `any`.
        ids = gradient.contiguous().view(torch.uint8).amax(1).nonzero()[:, 0]
        if always or self._pays(2 * len(ids)):
            return ids
        self.looks_tied = True
        return None

    def _pays(self, rows: int) -> bool:
        """Whether rows are faster. Unlike dense data, no host sums them, and push and pull never overlap."""
        return rows * lowlevel.job(self._kv).host_workers < self._count

    def _sparse(self, ids: Tensor, values: Tensor, *, coalesced: bool) -> Tensor:
        return torch.sparse_coo_tensor(
            ids[None],
            values,
            self._parameter.shape,
            device=values.device,
            is_coalesced=coalesced,
            check_invariants=False,
        )

    def _mean(self, call: _RowsCall) -> Tensor | None:
        (has_rows,), mean = call.handle.has_data, call.buffer
        has_dense = any(call.dense.has_data) if call.pulled else call.dense.has_data
        if not (has_rows or has_dense):
            return None
        if mean is None:
            mean = torch.zeros_like(self._parameter)
        if has_dense and not call.pulled:
            self._kv.pull(self._layout.key, mean)
        ids = call.rows.indices()[0] * pow(self._stride, -1, self._count) % self._count
        if has_dense:
            mean.index_add_(0, ids, call.rows.values())
        else:
            mean.index_copy_(0, ids, call.rows.values())  # This covers all of this worker's own rows.
        if not self._pays(call.sent_rows + len(ids)):
            self._whole_rounds = _WHOLE_ROUNDS
        return mean


class _RowsCall(PendingCall):
    """Its `handle` and `dense` are there once the background has sent them."""

    def __init__(
        self, owner: EmbeddingRows, gradient: Tensor | None, early: tuple[Tensor, Handle] | None, rows: Tensor
    ) -> None:
        self.gradient = self.buffer = gradient
        self.rows, self.pulled, self.sent_rows = rows, early is not None, 0
        if early is not None:
            self.buffer, self.dense = early
        self._owner = owner

    def results(self) -> list[Tensor | None]:
        mean, self.buffer = self._owner._mean(self), None
        if self.pulled:
            self.dense.wait().clear()
        return [mean]
