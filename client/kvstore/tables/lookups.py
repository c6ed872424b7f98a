"""Fetches the distinct rows that a batch needs, from any number of tables in one exchange."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from kvserver.wire.dtypes import Array
from kvstore.store import HostCopy, PushedRows, RowFetch, start_fetches, to_array, to_tensor, upload


class Lookup(NamedTuple):
    ids: Tensor
    """On the CPU: the ids as they were given, or the values of a nested tensor."""
    places: Tensor
    """The index of each id among the distinct ids."""
    counts: Array
    fetch: RowFetch
    steps: int = 0
    """The steps taken since it was prefetched."""


class RowGradient(NamedTuple):
    """The gradient of one lookup, which may still be on its way from a GPU."""

    ids: Array
    rows: HostCopy
    counts: Array

    def wait(self, padding_idx: int | None) -> PushedRows:
        gradient = PushedRows(self.ids, to_array(*self.rows.wait()), self.counts)
        if padding_idx is None:
            return gradient
        return PushedRows(*(array[self.ids != padding_idx] for array in gradient))


class LookedUp(Protocol):
    """What a lookup needs of a table."""

    _placeholder: Tensor
    _like: Tensor

    def _rows_of(self, fetch: RowFetch) -> Array: ...

    def _add_gradient(self, gradient: RowGradient) -> None: ...


def fetch_rows(tables: Sequence[LookedUp], lookups: Sequence[Lookup]) -> tuple[Tensor, ...]:
    """Each lookup's distinct rows, on its table's device. Their gradients go to the tables."""
    start_fetches([lookup.fetch for lookup in lookups])
    rows: tuple[Tensor, ...] = _FetchRows.apply(tables, lookups, *(table._placeholder for table in tables))  # type: ignore[no-untyped-call]
    return rows


class _FetchRows(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, tables: Sequence[LookedUp], lookups: Sequence[Lookup], *placeholders: Tensor
    ) -> tuple[Tensor, ...]:
        ctx.set_materialize_grads(False)
        ctx.tables, ctx.ids = tables, [(lookup.fetch.ids, lookup.counts) for lookup in lookups]
        rows = tuple(
            upload(to_tensor(table._rows_of(lookup.fetch)), table._like)
            for table, lookup in zip(tables, lookups, strict=True)
        )
        ctx.mark_non_differentiable(
            *(one for one, leaf in zip(rows, placeholders, strict=True) if not leaf.requires_grad)
        )
        return rows

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[None, ...]:
        for table, (ids, counts), gradient in zip(ctx.tables, ctx.ids, gradients, strict=True):
            if gradient is not None and table._placeholder.requires_grad:
                # Gradients in half precision add up in float32.
                wide = gradient.to(torch.promote_types(gradient.dtype, torch.float32))
                table._add_gradient(RowGradient(ids, HostCopy([wide]), counts))
        return (None,) * (2 + len(gradients))
