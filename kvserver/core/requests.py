"""Operations on the wire: one request for each piece of a large key, or for a run of small ones."""

from bisect import bisect_right
from collections.abc import Iterator

import numpy as np

from kvserver.core.flow import Stream, cut
from kvserver.core.operations import Operation
from kvserver.errors import ProtocolError
from kvserver.limits import CHUNK_VALUES, RUN_BYTES_MAX
from kvserver.wire.control import Piece
from kvserver.wire.data import Entry, Pull, Push
from kvserver.wire.dtypes import to_bytes


class Request(Stream):
    """A range of one segment. `operations[i]` has `edges[i]:edges[i + 1]` of it."""

    __slots__ = ("_sent_to", "announced", "edges", "operations", "piece", "unanswered")

    def __init__(self, id: int, operation: Operation, piece: Piece) -> None:
        super().__init__(id, operation.priority)
        self.piece = piece
        self.operations = [operation]
        self.edges = [piece.lo, piece.hi]
        self.unanswered = piece.hi - piece.lo
        self.announced = False
        """Whether the server has been sent its `Pull`."""
        self._sent_to = piece.lo

    def extend(self, operation: Operation, piece: Piece) -> bool:
        """Take in a small key if it comes next in the page, and the same happens to it."""
        first = self.operations[0]
        if (
            piece.lo != self.edges[-1]
            or (piece.hi - self.piece.lo) * first.key.dtype.itemsize > RUN_BYTES_MAX
            or operation.round != first.round
            or operation.op is not first.op
            or operation.weight != first.weight
            or operation.scale != first.scale
            or (operation.source is None) != (first.source is None)
            or (operation.target is None) != (first.target is None)
        ):
            return False
        self.operations.append(operation)
        self.edges.append(piece.hi)
        self.unanswered += piece.hi - piece.lo
        return True

    def announce(self) -> Pull:
        self.announced = True
        first, lo, hi = self.operations[0], self.edges[0], self.edges[-1]
        return Pull(self.id, self.piece.segment, lo, hi, first.round, self.priority, first.target is not None)

    def pending(self) -> bool:
        return self._sent_to < self.edges[-1]

    def take(self, room_bytes: int, entries: list[Entry]) -> int:
        first, lo, hi = self.operations[0], self._sent_to, self.edges[-1]
        assert first.op is not None
        if not self.announced:
            entries.append(self.announce())
        if first.source is None:
            data = None
        elif len(self.operations) > 1:
            data = to_bytes(np.concatenate([operation.source for operation in self.operations]))
        else:
            hi = cut(lo, hi, room_bytes, first.source.itemsize)
            shift = self.piece.offset - self.piece.lo
            data = to_bytes(first.source[lo + shift : hi + shift])
        self._sent_to = hi
        segment = self.piece.segment
        entries.append(
            Push(
                self.id,
                segment,
                lo,
                hi,
                first.round,
                self.priority,
                first.op,
                first.weight,
                first.scale,
                data,
            )
        )
        return 0 if data is None else len(data)

    def overlaps(self, lo: int, hi: int) -> Iterator[tuple[Operation, int, int, int]]:
        """For each operation within `lo:hi`: its part of that range, and where that starts in its key."""
        edges, offset = self.edges, self.piece.offset
        if not edges[0] <= lo < hi <= edges[-1]:
            raise ProtocolError(f"an answer for {lo}:{hi} to a request for {edges[0]}:{edges[-1]}")
        index = bisect_right(edges, lo) - 1
        while lo < hi:
            end = min(hi, edges[index + 1])
            yield self.operations[index], lo, end, offset + lo - edges[index]
            lo, index = end, index + 1


def plan(operations: list[Operation], ids: Iterator[int]) -> list[Request]:
    """Turn operations that may start into requests, most urgent first."""
    requests: list[Request] = []
    runs: dict[int, Request] = {}
    for operation in sorted(operations, key=lambda operation: -operation.priority):
        key = operation.key
        if key.size > CHUNK_VALUES:
            # A small key that is less urgent than this one must not ride along with one that is more so.
            runs.clear()
            operation.requests = tuple(Request(next(ids), operation, piece) for piece in key.pieces)
            requests += operation.requests
            continue
        piece = key.pieces[0]
        run = runs.get(piece.segment)
        if run is None or not run.extend(operation, piece):
            run = runs[piece.segment] = Request(next(ids), operation, piece)
            requests.append(run)
        operation.requests = (run,)
    return requests
