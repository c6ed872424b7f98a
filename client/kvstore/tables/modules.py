"""Torch's two embedding modules, with their table on the servers."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from kvserver.errors import Mismatch
from kvstore.store import KVStore, upload
from kvstore.tables.table import Table, look_up


class Embedding(Table):
    """`torch.nn.Embedding` with its table on the servers, so that it may exceed a worker's memory.

        users = kvstore.Embedding(100_000_000, 64)
        optimizer = kvstore.TableOptimizer(users, "adagrad", lr=0.1)

    All workers construct it together. After that, each may do any number of lookups, and sees the table as of
    its own last step. The first arguments are torch's. `max_norm` is refused, and whatever
    `sparse` says, a step touches only the rows that were looked up.

    With `num_embeddings=None` the table is hashed: it takes any int64 as an id, and makes an id's row at the
    first step that trains it.

    Args:
        kv: the store to use; by default the process's own.
        name: identifies this table. Tables with the same name are matched in order of creation.
        seed: for the initial values; by default drawn from torch's generator. Rank 0's seed is used.
        std: the standard deviation of the initial values, which are normally distributed.
        min_count: hashed only. An id gets a row once training has used it this often, and reads as zeros
            until then.
        max_rows: hashed only. Beyond this many, the rows that were trained least recently are dropped.
        expire_after_steps: hashed only. A row is dropped once this many steps have not trained it.
    """

    def __init__(
        self,
        num_embeddings: int | None,
        embedding_dim: int,
        padding_idx: int | None = None,
        max_norm: float | None = None,
        norm_type: float = 2.0,
        scale_grad_by_freq: bool = False,
        sparse: bool = False,
        _weight: Tensor | None = None,
        _freeze: bool = False,
        device: Any = None,
        dtype: torch.dtype | None = None,
        *,
        kv: KVStore | None = None,
        name: str | None = None,
        seed: int | None = None,
        std: float = 1.0,
        min_count: int = 1,
        max_rows: int | None = None,
        expire_after_steps: int | None = None,
    ) -> None:
        super().__init__(num_embeddings, embedding_dim, padding_idx, max_norm, _weight, device, dtype)
        limits = {"min_count": min_count, "max_rows": max_rows, "expire_after_steps": expire_after_steps}
        self._create(_weight, kv, name, seed, std=std, **limits)
        self.scale_grad_by_freq = scale_grad_by_freq
        self.requires_grad_(not _freeze)

    @classmethod
    def from_pretrained(
        cls,
        embeddings: Tensor,
        freeze: bool = True,
        padding_idx: int | None = None,
        max_norm: float | None = None,
        norm_type: float = 2.0,
        scale_grad_by_freq: bool = False,
        sparse: bool = False,
        *,
        kv: KVStore | None = None,
        name: str | None = None,
    ) -> Embedding:
        """A table with a copy of rank 0's `embeddings`."""
        leading = (*_shape(embeddings), padding_idx, max_norm, norm_type, scale_grad_by_freq, sparse)
        return cls(*leading, embeddings, freeze, kv=kv, name=name)

    def forward(self, input: Tensor) -> Tensor:
        places, rows, padding = look_up([self], [input])[0]
        return functional.embedding(places, rows, padding, scale_grad_by_freq=self.scale_grad_by_freq)


class EmbeddingBag(Table):
    """`torch.nn.EmbeddingBag` with its table on the servers. See `kvstore.Embedding` for the details."""

    def __init__(
        self,
        num_embeddings: int | None,
        embedding_dim: int,
        max_norm: float | None = None,
        norm_type: float = 2.0,
        scale_grad_by_freq: bool = False,
        mode: str = "mean",
        sparse: bool = False,
        _weight: Tensor | None = None,
        include_last_offset: bool = False,
        padding_idx: int | None = None,
        device: Any = None,
        dtype: torch.dtype | None = None,
        *,
        kv: KVStore | None = None,
        name: str | None = None,
        seed: int | None = None,
        std: float = 1.0,
        min_count: int = 1,
        max_rows: int | None = None,
        expire_after_steps: int | None = None,
    ) -> None:
        if mode not in ("sum", "mean", "max"):
            raise Mismatch(f"mode must be 'sum', 'mean' or 'max', not {mode!r}")
        super().__init__(num_embeddings, embedding_dim, padding_idx, max_norm, _weight, device, dtype)
        limits = {"min_count": min_count, "max_rows": max_rows, "expire_after_steps": expire_after_steps}
        self._create(_weight, kv, name, seed, std=std, **limits)
        self.scale_grad_by_freq = scale_grad_by_freq
        self.mode = mode
        self.include_last_offset = include_last_offset

    @classmethod
    def from_pretrained(
        cls,
        embeddings: Tensor,
        freeze: bool = True,
        max_norm: float | None = None,
        norm_type: float = 2.0,
        scale_grad_by_freq: bool = False,
        mode: str = "mean",
        sparse: bool = False,
        include_last_offset: bool = False,
        padding_idx: int | None = None,
        *,
        kv: KVStore | None = None,
        name: str | None = None,
    ) -> EmbeddingBag:
        """A table with a copy of rank 0's `embeddings`."""
        leading = (*_shape(embeddings), max_norm, norm_type, scale_grad_by_freq, mode, sparse)
        bag = cls(*leading, embeddings, include_last_offset, padding_idx, kv=kv, name=name)
        bag.requires_grad_(not freeze)
        return bag

    def forward(
        self, input: Tensor, offsets: Tensor | None = None, per_sample_weights: Tensor | None = None
    ) -> Tensor:
        return self._pool(look_up([self], [input])[0], offsets, per_sample_weights)

    def _pool(
        self,
        found: tuple[Tensor, Tensor, int | None],
        offsets: Tensor | None = None,
        per_sample_weights: Tensor | None = None,
    ) -> Tensor:
        places, rows, padding = found
        return functional.embedding_bag(
            places,
            rows,
            upload(offsets, rows) if isinstance(offsets, Tensor) else offsets,
            scale_grad_by_freq=self.scale_grad_by_freq,
            mode=self.mode,
            per_sample_weights=per_sample_weights,
            include_last_offset=self.include_last_offset,
            padding_idx=padding,
        )

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, mode={self.mode!r}"


def _shape(embeddings: Tensor) -> tuple[int, int]:
    if embeddings.dim() != 2:
        raise Mismatch(f"embeddings must be a matrix, but has shape {tuple(embeddings.shape)}")
    return embeddings.size(0), embeddings.size(1)
