"""Converts the rows of a sparse key between the user's tensors and the payloads for each server."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from kvserver.core.client.operations import Key, Payloads
from kvserver.core.placement import row_values
from kvserver.core.server.table_values import sum_rows
from kvserver.wire.data import Want
from kvserver.wire.dtypes import Array, dtype_named, to_bytes
from kvserver.wire.keys import Piece, Spec
from kvserver.wire.payloads import ID, pack_rows, unpack_rows
from kvstore.ops.cuda import copies
from kvstore.ops.tensors import CallTensors, Fill, Tensor, Tensors, is_sparse, to_array, to_tensor


def new_sparse(spec: Spec, place: Any) -> Tensor:
    """A COO tensor with no rows."""
    rows = np.empty((0, *spec.shape[1:]), dtype_named(spec.dtype))
    return _coo(spec, np.empty(0, ID), rows).to(place if place and not isinstance(place, str) else "cpu")


def read_rows(buffers: CallTensors, spec: Spec, value: Tensors) -> tuple[Array, Array]:
    """The sorted row ids and the rows of a value, or of the sum of a list. A dense tensor has all rows."""
    parts = [_rows_of(buffers, spec, tensor) for tensor in (value if type(value) is list else [value])]
    ids, rows = parts[0] if len(parts) == 1 else map(np.concatenate, zip(*parts, strict=True))
    ids, rows = sum_rows(_in_range(buffers, spec, ids), rows)
    return ids, rows.astype(dtype_named(spec.dtype), copy=False)


def read_ids(buffers: CallTensors, spec: Spec, row_ids: Any) -> Array:
    try:
        ids = to_array(row_ids).ravel()
    except (TypeError, ValueError):
        ids = np.array([None])
    if ids.size and ids.dtype.kind not in "iu":
        raise buffers.refusal(spec.name, f"row_ids must be integers, not {row_ids!r:.80}")
    ids = _in_range(buffers, spec, ids).astype(ID)
    return ids if (ids[1:] > ids[:-1]).all() else np.unique(ids)


def prepare(
    buffers: CallTensors, spec: Spec, pushed: tuple[Array, Array] | None, out: Tensors, wanted: Array | None
) -> Callable[[Key], tuple[Payloads, Fill | None]]:
    """Check `out`, which will get the `wanted` rows or, if that is None, the rows that the round touched.

    Return a function that builds the payloads, once the key's placement on the servers is known.
    """
    writers = (
        [] if out is None else [_writer(buffers, spec, one) for one in (out if type(out) is list else [out])]
    )

    def make(key: Key) -> tuple[Payloads, Fill | None]:
        # An asynchronous key has no rounds, so the touched rows are those that this worker pushed.
        ids = (pushed[0] if pushed else np.empty(0, ID)) if wanted is None and key.asynchronous else wanted
        payloads = Payloads(Want.NOTICE if not writers else Want.TOUCHED_ROWS if ids is None else Want.ROWS)
        if pushed is not None:
            for piece, first, part in _split_by_piece(key, pushed[0]):
                payloads.pushes[piece] = pack_rows(pushed[0][part] - first, pushed[1][part])
        if ids is not None and writers:
            for piece, first, part in _split_by_piece(key, ids):
                payloads.ids[piece] = to_bytes(ids[part] - first)

        def fill() -> None:
            found = _collect(key, payloads)
            for write in writers:
                write(*found)

        return payloads, fill if writers else None

    return make


def _rows_of(buffers: CallTensors, spec: Spec, tensor: Tensor) -> tuple[Array, Array]:
    buffers.check(spec, tensor, sparse=True)
    width = row_values(spec)
    if not is_sparse(tensor):
        return np.arange(spec.shape[0]), to_array(tensor).reshape(-1, width)
    places, values = to_array(tensor._indices()), to_array(tensor._values())
    if len(places) == 1:
        return places[0], values.reshape(-1, width)
    # It is sparse within its rows too.
    ids, row_of = np.unique(places[0], return_inverse=True)
    rows = np.zeros((len(ids), *spec.shape[1:]), values.dtype)
    np.add.at(rows, (row_of, *places[1:]), values)
    return ids, rows.reshape(-1, width)


def _in_range(buffers: CallTensors, spec: Spec, ids: Array) -> Array:
    if ids.size and (ids.min() < 0 or ids.max() >= spec.shape[0]):
        wrong = ids.min() if ids.min() < 0 else ids.max()
        raise buffers.refusal(spec.name, f"row {wrong} is out of range: there are {spec.shape[0]} rows")
    return ids


def _split_by_piece(key: Key, ids: Array) -> Iterator[tuple[Piece, int, slice]]:
    """For each piece: its first row, and which of the sorted `ids` it holds."""
    width = row_values(key.spec)
    for piece in key.pieces:
        first = piece.offset // width
        yield piece, first, slice(*np.searchsorted(ids, [first, first + piece.segment_size // width]))


def _collect(key: Key, payloads: Payloads) -> tuple[Array, Array]:
    width, ids, rows = row_values(key.spec), [], []
    for piece in key.pieces:
        found = unpack_rows(payloads.answers[piece], key.dtype, width, piece.segment_size // width)
        ids.append(found[0] + piece.offset // width)
        rows.append(found[1])
    return np.concatenate(ids), np.concatenate(rows).reshape(-1, *key.spec.shape[1:])


def _writer(buffers: CallTensors, spec: Spec, out: Tensor) -> Callable[[Array, Array], None]:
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


def _coo(spec: Spec, ids: Array, rows: Array) -> Tensor:
    import torch

    indices, values = to_tensor(ids[None]), to_tensor(rows)
    return torch.sparse_coo_tensor(indices, values, spec.shape, is_coalesced=True, check_invariants=False)
