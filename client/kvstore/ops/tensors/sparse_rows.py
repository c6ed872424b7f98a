"""Converts the rows of a sparse key between the user's tensors and the payloads for each server."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from kvserver.core.placement import row_values
from kvserver.core.shard.contents.tables.row_sums import sum_rows
from kvserver.core.worker.operations import Key, Payloads
from kvserver.wire.data import Want
from kvserver.wire.dtypes import Array, dtype_named, to_bytes
from kvserver.wire.keys import Piece, Spec
from kvserver.wire.tables import ID, MIN_COUNT_MAX, buckets_of, pack_rows, unpack_rows
from kvstore.ops.cuda import copies
from kvstore.ops.tensors.conversion import CallTensors, Fill, Tensor, Tensors, is_sparse, to_array, to_tensor
from kvstore.ops.tensors.rows import Rows
from kvstore.torch_internals import internals

HASHED_TEXT = (
    "it is a hashed table, which no tensor can hold. Push `kvstore.Rows(ids, rows)`, and read it with "
    "read_rows or row_sparse_pull."
)


class PushedRows(NamedTuple):
    ids: Array
    """Sorted, and without repeats."""
    rows: Array
    """Flat rows, in the key's dtype."""
    counts: Array
    """How often each id was used."""

    @classmethod
    def summed(cls, ids: Array, rows: Array, counts: Array | None = None) -> "PushedRows":
        """From ids in any order. Its rows are in a wide dtype."""
        distinct, total = sum_rows(ids, rows)
        return cls(distinct, total, np.bincount(distinct.searchsorted(ids), counts, distinct.size))


def new_sparse(spec: Spec, place: Any) -> Tensor:
    """A COO tensor, or `Rows`, with no rows."""
    ids, rows = np.empty(0, ID), np.empty((0, *spec.shape[1:]), dtype_named(spec.dtype))
    if spec.hashed:
        return Rows(ids, rows)
    return _coo(spec, ids, rows).to(place if place and not isinstance(place, str) else "cpu")


def read_rows(buffers: CallTensors, spec: Spec, value: Tensors) -> PushedRows:
    """The rows of a value, or of the sum of a list. A dense tensor has all rows."""
    parts = [_rows_of(buffers, spec, tensor) for tensor in (value if type(value) is list else [value])]
    ids, rows = parts[0] if len(parts) == 1 else map(np.concatenate, zip(*parts, strict=True))
    pushed = PushedRows.summed(in_range(buffers, spec, ids), rows)
    return pushed._replace(rows=pushed.rows.astype(dtype_named(spec.dtype), copy=False))


def checked_ids(buffers: CallTensors, spec: Spec, row_ids: Any) -> Array:
    """An unsigned id of a hashed table counts as the int64 with the same bits."""
    try:
        ids = to_array(row_ids)
    except (TypeError, ValueError, OverflowError):
        ids = np.array([None])
    if ids.size and ids.dtype.kind not in "iu":
        raise buffers.refusal(spec.name, f"row_ids must be integers that fit in int64, not {row_ids!r:.80}")
    return in_range(buffers, spec, ids).astype(ID)


def read_ids(buffers: CallTensors, spec: Spec, row_ids: Any) -> Array:
    ids = checked_ids(buffers, spec, row_ids).ravel()
    return ids if (ids[1:] > ids[:-1]).all() else np.unique(ids)


def in_range(buffers: CallTensors, spec: Spec, ids: Array) -> Array:
    if ids.size and not spec.hashed and (ids.min() < 0 or ids.max() >= spec.shape[0]):
        wrong = ids.min() if ids.min() < 0 else ids.max()
        raise buffers.refusal(spec.name, f"row {wrong} is out of range: there are {spec.shape[0]} rows")
    return ids


def prepare(
    buffers: CallTensors, spec: Spec, pushed: PushedRows | None, out: Tensors, wanted: Array | None
) -> Callable[[Key], tuple[Payloads, Fill | None]]:
    """Check `out`, which will get the `wanted` rows or, if that is None, the rows that the round touched.

    Return a function that builds the payloads, once the key's placement on the servers is known.
    """
    writers = (
        [] if out is None else [_writer(buffers, spec, one) for one in (out if type(out) is list else [out])]
    )

    def make(key: Key) -> tuple[Payloads, Fill | None]:
        # An asynchronous key has no rounds, so the touched rows are those that this worker pushed.
        ids = (pushed.ids if pushed else np.empty(0, ID)) if wanted is None and key.asynchronous else wanted
        want = Want.NOTICE if not writers else Want.TOUCHED_ROWS if ids is None else Want.ROWS
        payloads = payloads_for(key, want, pushed, ids if writers else None)

        def fill() -> None:
            found = collect(key, payloads)
            for write in writers:
                write(*found)

        return payloads, fill if writers else None

    return make


def payloads_for(key: Key, want: Want, pushed: PushedRows | None, wanted: Array | None) -> Payloads:
    payloads = Payloads(want)
    if pushed is not None:
        counts = np.minimum(pushed.counts, MIN_COUNT_MAX).astype(np.uint8) if key.spec.hashed else None
        for piece, first, part in split_by_piece(key, pushed.ids):
            rows = pushed.rows[part] if isinstance(part, slice) else pushed.rows.take(part, axis=0)
            payloads.pushes[piece] = pack_rows(
                pushed.ids[part] - first, rows, None if counts is None else counts[part]
            )
    if wanted is not None:
        for piece, first, part in split_by_piece(key, wanted):
            payloads.ids[piece] = to_bytes(wanted[part] - first)
    return payloads


def split_by_piece(key: Key, ids: Array) -> Iterator[tuple[Piece, int, slice | Array]]:
    """For each piece: the id from which it counts its own, and which of `ids` it holds.

    They must be sorted, unless the table is hashed.
    """
    if len(key.pieces) == 1:
        yield key.pieces[0], 0, slice(None)
    elif key.spec.hashed:
        buckets = buckets_of(ids)
        for piece in key.pieces:
            is_own = (buckets >= piece.offset) & (buckets < piece.offset + piece.segment_size)
            yield piece, 0, is_own.nonzero()[0]
    else:
        width = row_values(key.spec)
        for piece in key.pieces:
            first = piece.offset // width
            yield piece, first, slice(*ids.searchsorted([first, first + piece.segment_size // width]))


def answers(key: Key, payloads: Payloads) -> Iterator[tuple[Array, Array]]:
    """The ids and the flat rows that each server has sent."""
    width, hashed = row_values(key.spec), key.spec.hashed
    for piece in key.pieces:
        height = None if hashed else piece.segment_size // width
        ids, rows, _ = unpack_rows(payloads.answers[piece], key.dtype, width, height)
        yield ids if hashed else ids + piece.offset // width, rows


def collect(key: Key, payloads: Payloads) -> tuple[Array, Array]:
    ids, rows = map(np.concatenate, zip(*answers(key, payloads), strict=True))
    if key.spec.hashed and len(key.pieces) > 1:
        order = ids.argsort()
        ids, rows = ids[order], rows.take(order, axis=0)
    return ids, rows.reshape(-1, *key.spec.shape[1:])


def _rows_of(buffers: CallTensors, spec: Spec, tensor: Tensor) -> tuple[Array, Array]:
    width = row_values(spec)
    # For a hashed table, a sparse tensor's first length does not matter.
    if spec.hashed and is_sparse(tensor) and not isinstance(tensor, Rows) and tensor.sparse_dim() == 1:
        indices, contents = internals.sparse_parts(tensor)
        tensor = Rows(indices[0], contents)
    if isinstance(tensor, Rows):
        ids = checked_ids(buffers, spec, tensor.ids)
        buffers.check(Spec(spec.name, spec.dtype, (*ids.shape, *spec.shape[1:])), tensor.rows)
        return ids.ravel(), to_array(tensor.rows).reshape(-1, width)
    _check_not_hashed(buffers, spec)
    buffers.check(spec, tensor, sparse=True)
    if not is_sparse(tensor):
        return np.arange(spec.shape[0]), to_array(tensor).reshape(-1, width)
    places, values = map(to_array, internals.sparse_parts(tensor))
    if len(places) == 1:
        return places[0], values.reshape(-1, width)
    # It is sparse within its rows too.
    ids, row_of = np.unique(places[0], return_inverse=True)
    rows = np.zeros((len(ids), *spec.shape[1:]), values.dtype)
    np.add.at(rows, (row_of, *places[1:]), values)
    return ids, rows.reshape(-1, width)


def _writer(buffers: CallTensors, spec: Spec, out: Tensor) -> Callable[[Array, Array], None]:
    if isinstance(out, Rows):

        def write_rows(ids: Array, rows: Array) -> None:
            out.ids, out.rows = to_tensor(ids), to_tensor(rows)

        return write_rows
    _check_not_hashed(buffers, spec)
    if is_sparse(out):
        buffers.check(spec, out, sparse=True)
        write = copies.sparse_writer(out)
        return lambda ids, rows: write(_coo(spec, ids, rows))
    target, fill = buffers.host_target(spec, out)

    def write_dense(ids: Array, rows: Array) -> None:
        target[:] = 0
        target.reshape(spec.shape)[ids] = rows
        if fill is not None:
            fill()

    return write_dense


def _check_not_hashed(buffers: CallTensors, spec: Spec) -> None:
    if spec.hashed:
        raise buffers.refusal(spec.name, HASHED_TEXT)


def _coo(spec: Spec, ids: Array, rows: Array) -> Tensor:
    import torch

    indices, values = to_tensor(ids[None]), to_tensor(rows)
    return torch.sparse_coo_tensor(
        indices, values, spec.shape, device="cpu", is_coalesced=True, check_invariants=False
    )
