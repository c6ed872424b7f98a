"""Turns operations into requests: one for each piece of a large key, or for a run of adjacent small keys."""

import sys
from bisect import bisect_right
from collections.abc import Iterator, Sequence

import numpy as np

from kvserver.core.link.flow_control import PayloadSplitter, Stream, cut, cut_coded
from kvserver.core.worker.deferred_payloads import DeferredPayload
from kvserver.core.worker.operations import Operation
from kvserver.core.worker.resend_buffer import ResendBuffer
from kvserver.errors import ProtocolError
from kvserver.limits import CHUNK_VALUES, RUN_BYTES_MAX
from kvserver.wire.codecs import CODECS, Coding
from kvserver.wire.data import LAST_CLOSED, NO_ROUND, Entry, Op, Pull, Push, Want
from kvserver.wire.dtypes import Buffer, to_bytes
from kvserver.wire.keys import Piece


class Request(Stream):
    """A request for a range of one segment. `operations[i]` covers `edges[i]:edges[i + 1]`."""

    __slots__ = (
        "_first_id", "_sent_to", "_unloaded", "_want", "announced", "awaits_acknowledgement", "delivered",
        "edges", "encoder", "is_remote", "operations", "owner", "piece", "resend_buffer", "unanswered",
    )  # fmt: skip

    def __init__(
        self, id: int, operation: Operation, piece: Piece, unloaded: list[DeferredPayload], place: int = 0
    ) -> None:
        """A slice that needs copying or encoding is added to `unloaded`, and gets its data later.

        `place` counts the operation's requests before this one.
        """
        super().__init__(id, operation.priority)
        self._unloaded = unloaded
        self._first_id = id - place
        self.piece = piece
        self.operations = [operation]
        self.edges = [piece.lo, piece.hi]
        self.owner = operation.shares.ends[place] if operation.shares else None
        """None if it goes to a server."""
        self.encoder = None if self.owner else operation.encoder
        """None if the values are sent uncompressed. An owner compresses the host's sum instead."""
        self.is_remote = False
        self.unanswered = piece.hi - piece.lo
        self.announced = False
        """Whether the server has been sent its `Pull`."""
        self.delivered = operation.op is None
        self.resend_buffer: ResendBuffer | None = None
        """Set if its segment may move, or its owner hang up."""
        self._sent_to = piece.hi if operation.op is None else piece.lo
        self.awaits_acknowledgement = operation.call.push_only
        self._want = (
            Want.NOTICE if operation.target is None else Want.CHANGES if operation.adds else Want.VALUES
        )

    def extend(self, operation: Operation, piece: Piece) -> bool:
        """Add a small key to this request, if it comes next in the page and has the same kind of operation.

        Compressed keys are never merged. Otherwise a block's quantisation levels would depend on which
        neighbouring keys happened to be ready.
        """
        first = self.operations[0]
        if (
            piece.lo != self.edges[-1]
            or (piece.hi - self.piece.lo) * first.key.dtype.itemsize > RUN_BYTES_MAX
            or operation.round != first.round
            or operation.round == LAST_CLOSED
            or operation.clock != first.clock
            or operation.op is not first.op
            or operation.rule != first.rule
            or operation.encoder is not None
            or operation.adds != first.adds
            or operation.ranks != first.ranks
            or (operation.shares and operation.shares.ends[0]) != self.owner
            or operation.weight != first.weight
            or operation.scale != first.scale
            or (operation.source is None) != (first.source is None)
            or (operation.target is None) != (first.target is None)
        ):
            return False
        self.operations.append(operation)
        self.awaits_acknowledgement |= operation.call.push_only
        self.edges.append(piece.hi)
        self.unanswered += piece.hi - piece.lo
        if first.op is None:
            self._sent_to = piece.hi
        return True

    @property
    def is_delivered_by_answer(self) -> bool:
        """A push outside rounds counts as delivered only once it would outlive its server."""
        return self.resend_buffer is not None and self.operations[0].round == NO_ROUND

    def enable_resending(self) -> None:
        """Call it before anything is sent, if `repeat` may be needed."""
        copies = any(
            one.source is not None
            and (not isinstance(one.source, np.ndarray) or (one.call.push_only and not one.call.buffer_bytes))
            for one in self.operations
        )
        is_in_round = self.operations[0].round != NO_ROUND
        self.resend_buffer = ResendBuffer(self.edges[0], self.edges[-1], copies and is_in_round)

    def repeat(self, id: int) -> None:
        """Begin again under a new id, with what has not been answered. If nothing is left, it is over."""
        assert self.resend_buffer is not None
        self.id = self._first_id = id
        lo, hi = self.resend_buffer.rewind()
        self.unanswered, self.announced = hi - lo, False

    def announce(self, ids: Buffer | None = None) -> Pull:
        self.announced = True
        first = self.operations[0]
        lo, hi = self.resend_buffer.asked if self.resend_buffer else (self.edges[0], self.edges[-1])
        return Pull(
            self.id, self.piece.segment, lo, hi, first.round, first.clock, self.priority, self._want, ids
        )

    def order(self) -> tuple[float, ...]:
        """It interleaves the pieces of a key, so that all servers receive data all the time.

        Ties go by the order of the pieces, which differs from key to key. If one server always went first, it
        would get more of each key that is interrupted, while the links of the others idled.
        """
        lo, hi = self.edges[0], self.edges[-1]
        return self._first_id, (self._sent_to - lo) / (hi - lo), self.id

    def pending(self) -> bool:
        return self._sent_to < self.edges[-1] or (
            self.resend_buffer is not None and bool(self.resend_buffer.to_repeat)
        )

    def unsent_bytes(self, hi: int) -> int:
        count = min(hi, self.edges[-1]) - self._sent_to
        if self.encoder is not None:
            return CODECS[self.encoder.coding].size_bytes(max(count, 0))
        return count * self.operations[0].key.dtype.itemsize

    def take(self, slice_bytes: int, entries: list[Entry]) -> int:
        # A write has no round for its pull to wait for, so the pull follows it.
        if not self.announced and self.operations[0].op is not Op.WRITE:
            entries.append(self.announce())
        if self.resend_buffer is None:
            size_bytes = self._take_new(slice_bytes, entries, copies=False)
        elif self.resend_buffer.to_repeat:
            push = self.resend_buffer.to_repeat.popleft()
            entries.append(push._replace(id=self.id, priority=self.priority))
            size_bytes = len(push.data or b"")
        else:
            size_bytes = self._take_new(slice_bytes, entries, copies=self.resend_buffer.copies)
            self.resend_buffer.note_push(entries)
        if not (self.announced or self.pending()):
            entries.append(self.announce())
        return size_bytes

    def _take_new(self, slice_bytes: int, entries: list[Entry], *, copies: bool) -> int:
        first, lo, hi = self.operations[0], self._sent_to, self.edges[-1]
        source, itemsize, shift = first.source, first.key.dtype.itemsize, self.piece.offset - self.piece.lo
        if source is None:
            entries.append(self._push(hi, None))
            return 0
        if self.encoder is not None:
            hi = cut_coded(lo, hi, slice_bytes, self.encoder.coding)
        elif len(self.operations) == 1:
            hi = cut(lo, hi, slice_bytes, itemsize)
            if isinstance(source, np.ndarray) and not copies:
                entries.append(self._push(hi, to_bytes(source[lo + shift : hi + shift])))
                return (hi - lo) * itemsize
        if len(self.operations) == 1:
            parts = [(source, lo + shift, hi + shift)]
        else:
            parts = [(one.source, 0, one.key.size) for one in self.operations if one.source is not None]
        size_bytes = self.unsent_bytes(hi)
        narrows = self.is_remote and self.encoder is None and len(parts) == 1 and hi - lo > CHUNK_VALUES
        self._unloaded.append(
            DeferredPayload(parts, self.encoder, entries, len(entries), None, copies, narrows)
        )
        entries.append(self._push(hi, None))
        return size_bytes

    def overlaps(self, lo: int, hi: int) -> list[tuple[Operation, int, int, int]]:
        """For each operation within `lo:hi`: its part of that range, and where that starts in its key."""
        edges, offset = self.edges, self.piece.offset
        if not edges[0] <= lo < hi <= edges[-1]:
            raise ProtocolError(f"an answer for {lo}:{hi} to a request for {edges[0]}:{edges[-1]}")
        parts, index = [], bisect_right(edges, lo) - 1
        while lo < hi:
            end = min(hi, edges[index + 1])
            parts.append((self.operations[index], lo, end, offset + lo - edges[index]))
            lo, index = end, index + 1
        return parts

    def _push(self, hi: int, data: Buffer | None) -> Push:
        first, lo, self._sent_to = self.operations[0], self._sent_to, hi
        assert first.op is not None
        fresh = first.encoder is not None and first.encoder.fresh
        coding = Coding.RAW if self.encoder is None else self.encoder.coding
        return Push(
            self.id, self.piece.segment, lo, hi, first.round, first.clock, self.priority,
            first.op, first.rule, first.weight, first.scale, fresh, first.ranks, coding, data,
        )  # fmt: skip


class PayloadRequest(Request):
    """A request whose payloads are only usable whole. It sends the push, if any, and then the pull."""

    __slots__ = ("_ids", "_payload", "_whole")

    def __init__(
        self, id: int, operation: Operation, piece: Piece, unloaded: list[DeferredPayload], place: int = 0
    ) -> None:
        super().__init__(id, operation, piece, unloaded, place)
        assert operation.payloads is not None
        payload, ids = operation.payloads.pushes.get(piece), operation.payloads.ids.get(piece)
        if self.encoder is not None and operation.source is not None:
            payload = np.empty(CODECS[self.encoder.coding].size_bytes(operation.key.size), np.uint8).data
            unloaded.append(
                DeferredPayload([(operation.source, 0, operation.key.size)], self.encoder, out=payload)
            )
        self._want = operation.payloads.want if operation.target is None else self._want
        self._whole = payload, ids or b""
        self._split()

    def repeat(self, id: int) -> None:
        super().repeat(id)
        self._sent_to = self.edges[-1 if self.operations[0].op is None else 0]
        self._split()

    def _split(self) -> None:
        payload, ids = self._whole
        self._payload = None if payload is None else PayloadSplitter(self.id, payload)
        self._ids = PayloadSplitter(self.id, ids)

    def pending(self) -> bool:
        return not self.announced

    def take(self, slice_bytes: int, entries: list[Entry]) -> int:
        pushed_bytes, last = 0, None
        if super().pending():
            if self._payload is not None:
                pushed_bytes, last = self._payload.take(slice_bytes, entries)
                if last is None:
                    return pushed_bytes
            entries.append(self._push(self.edges[-1], last))
        asked_bytes, last = self._ids.take(slice_bytes - pushed_bytes, entries)
        if last is not None:
            entries.append(self.announce(last))
        return pushed_bytes + asked_bytes


class CatchUp(Stream):
    """Sends a request up to `hi` ahead of its priority, since other workers' slices wait for that part."""

    __slots__ = ("_hi", "awaits_acknowledgement", "request")

    def __init__(self, request: Request, hi: int) -> None:
        # Only `all_reduce` goes before it.
        super().__init__(request.id, sys.float_info.max)
        self.request = request
        self.awaits_acknowledgement = request.awaits_acknowledgement
        self._hi = hi

    def pending(self) -> bool:
        return self.request.unsent_bytes(self._hi) > 0

    def take(self, slice_bytes: int, entries: list[Entry]) -> int:
        return self.request.take(slice_bytes, entries)

    def emptied(self) -> Stream | None:
        return None if self.request.pending() else self.request


def plan(operations: list[Operation], ids: Iterator[int], unloaded: list[DeferredPayload]) -> list[Request]:
    """Turn operations that may start into requests, most urgent first."""
    requests: list[Request] = []
    runs: dict[int, Request] = {}
    # A caller that waits for all of its keys gains nothing from their order, and more from fewer requests.
    call = operations[0].call
    keeps_order = not call.is_blocking or any(operation.call is not call for operation in operations)
    for operation in sorted(operations, key=lambda operation: -operation.priority):
        key = operation.key
        pieces = _pieces_of(operation) if operation.shares else key.pieces
        if key.size > CHUNK_VALUES or operation.payloads or len(pieces) > 1:
            if keeps_order:
                runs.clear()  # Or a less urgent small key could overtake this key by joining one.
            kind = PayloadRequest if operation.payloads else Request
            own = [kind(next(ids), operation, piece, unloaded, place) for place, piece in enumerate(pieces)]
            operation.request_ids = tuple(request.id for request in own)
            requests += own
            continue
        piece = pieces[0]
        run = runs.get(piece.segment)
        if run is None or not run.extend(operation, piece):
            run = runs[piece.segment] = Request(next(ids), operation, piece, unloaded)
            requests.append(run)
            operation.request_ids = (run.id,)
        else:
            # One tuple for all, since a call may have thousands of keys.
            operation.request_ids = run.operations[0].request_ids
    return requests


def _pieces_of(operation: Operation) -> Sequence[Piece]:
    """Its shares or, if their owners have stopped summing since it was issued, the servers' pieces."""
    if operation.shares is None or not operation.shares.owners.are_open:
        operation.shares = None
        return operation.key.pieces
    if operation.op is not None:
        operation.undelivered = len(operation.shares.pieces)
    return operation.shares.pieces
