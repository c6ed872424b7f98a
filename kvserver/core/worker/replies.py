"""Writes the values in replies into their targets. It needs no lock: see `transfers`."""

from typing import NamedTuple

import numpy as np

from kvserver.core.worker.operations import Copies, Operation, read_range
from kvserver.core.worker.owners import End
from kvserver.core.worker.requests import Request
from kvserver.errors import ProtocolError
from kvserver.wire.codecs import CODECS
from kvserver.wire.data import NO_ROUND, Batch, Entry, Result, Want
from kvserver.wire.dtypes import Array, Sealed, from_bytes, to_bytes


class Reply(NamedTuple):
    server: int | End
    batch: Batch
    arrived_s: float


class OpenRequests(dict[int, Request]):
    has_withdrawn = False
    """Once a request has been taken back, its old server may still answer it."""

    def answered_by(self, id: int) -> Request | None:
        if (request := self.get(id)) is None and not self.has_withdrawn:
            raise ProtocolError(f"an answer to request {id}, which is not open")
        return request


def write_results(entries: list[Entry], requests: OpenRequests) -> list[Operation]:
    """Write the results, and return the operations whose targets are now complete."""
    whole: list[Operation] = []
    copying: set[Copies] = set()
    try:
        for entry in entries:
            if isinstance(entry, Result) and (request := requests.answered_by(entry.id)):
                _write(request, entry, whole, copying)
    finally:
        for copies in copying:
            copies.start()
    for operation in whole:
        if not (operation.target is None or isinstance(operation.target, np.ndarray)):
            operation.target.copies.wait()
        if operation.fill is not None and not operation.is_torn and not operation.found_nothing:
            operation.fill()
    return whole


def _write(request: Request, result: Result, whole: list[Operation], copying: set[Copies]) -> None:
    base, parts = result.lo, request.overlaps(result.lo, result.hi)
    if request.resend_buffer is not None:
        new = request.resend_buffer.note_written(base, result.hi)
        if new != [result[1:3]]:
            parts = [part for span in new for part in request.overlaps(*span)]
    destination = _destination(result, parts) if isinstance(result.data, Sealed) else None
    values = _values(request, result, destination)
    for operation, lo, hi, offset in parts:
        if operation.finished:
            continue
        if result.round != operation.round != NO_ROUND and result.round not in operation.closed:
            operation.closed += (result.round,)
        if (target := operation.target) is not None and values is not None:
            part = values[lo - base : hi - base]
            if operation.adds and result.coding:
                part = read_range(target, offset, offset + hi - lo) + part
            if not isinstance(target, np.ndarray):
                copying.add(target.copies)
            if destination is None:
                target[offset : offset + hi - lo] = part
            if (residuals := operation.key.residuals) is not None:
                residuals.watch(part)
        elif target is not None and not (operation.adds or operation.found_nothing):
            raise ProtocolError(f"{operation} came back without values")
        operation.unreceived -= hi - lo
        # Ranges differ in weight only if a worker was lost. Taking the minimum gives all survivors the same
        # weight, in whatever order the replies arrive.
        weight = operation.weight if operation.round == NO_ROUND else result.weight
        if weight < operation.total_weight:
            operation.total_weight = weight
        operation.has_data &= result.has_data
        if operation.outcomes is not None:
            operation.outcomes.append((lo, hi, result.weight, result.has_data))
        if not operation.unreceived:
            whole.append(operation)


def _destination(result: Result, parts: list[tuple[Operation, int, int, int]]) -> memoryview | None:
    """The memory of a result's target, if it can be opened straight into that."""
    if len(parts) != 1 or result.coding:
        return None
    operation, lo, hi, offset = parts[0]
    if not isinstance(operation.target, np.ndarray) or operation.finished or (lo, hi) != result[1:3]:
        return None
    destination = to_bytes(operation.target[offset : offset + hi - lo])
    return destination if len(destination) == len(result.data or b"") else None


def _values(request: Request, result: Result, destination: memoryview | None) -> Array | None:
    first = request.operations[0]
    if result.data is None:
        return None
    data = result.data.open(destination) if isinstance(result.data, Sealed) else result.data
    if first.payloads and first.payloads.want is not Want.NOTICE:
        first.payloads.answers[request.piece] = bytes(data)
        return None
    if not result.coding:
        return from_bytes(data, first.key.dtype, result.hi - result.lo)
    with np.errstate(all="ignore"):
        values = CODECS[result.coding].decode(data, result.hi - result.lo)
        return values.astype(first.key.dtype, copy=False)
