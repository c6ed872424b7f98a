"""Sums the pushes of one host's workers, so that they cross the network once each way.

To those workers it is a shard that holds every segment. To the servers it is one worker that speaks for
several ranks: where a shard would close a round, it pushes the host's sum and pulls the outcome.
Compression starts here: it applies to the host's sum, and the workers get the outcome decoded.
"""

import math
from collections.abc import Callable
from functools import cached_property

import numpy as np

from kvserver.core.client.operations import Call, Key, Operation
from kvserver.core.client.replies import Reply
from kvserver.core.client.transfers import Transfers
from kvserver.core.feedback import Encoder
from kvserver.core.flow import Link
from kvserver.core.ranges import RangeMap
from kvserver.core.server.optimizing import Updates
from kvserver.core.server.readers import Outcome, Reader
from kvserver.core.server.rounds import Segment, Stretch
from kvserver.core.server.shard import Shard
from kvserver.core.server.values import Term, Values, is_moderate
from kvserver.wire.compression import Compression
from kvserver.wire.control import Control, Left, Missing, Piece, Serve, Start
from kvserver.wire.data import Batch, Op, Open, Pull, Push, Rejected
from kvserver.wire.dtypes import Array, accumulator
from kvserver.wire.rules import Rule, unpack_rule


class Mirror(Segment):
    """A host's copy of a segment. A stretch stays open while its sum is on the way there and back."""

    def __init__(self, values: Values, local: int, send: Callable[["Mirror", Operation], None]) -> None:
        super().__init__(values, local, deterministic=False)
        self.forwards: dict[Call, Piece] = {}
        self._send = send
        self._fresh = RangeMap(values.spec.size, False)
        """Where a worker has asked for the residuals to be dropped before the open round's sum leaves."""

    @cached_property
    def _residual(self) -> Array:
        return np.zeros(self.values.spec.size, np.float32)

    def contribute(self, ranks: int, push: Push, owned: bool) -> None:
        if push.fresh:
            self._check_range(push.lo, push.hi)
            self._fresh.assign(push.lo, push.hi, True)
        super().contribute(ranks, push, owned)

    def read(self, reader: Reader) -> None:
        super().read(reader)
        pull, states = reader.pull, self._stretches.states
        if self._needed(pull.round):
            return
        # Nobody on this host has a part in this round, so only asking will bring it here.
        span = self._split(pull.lo, pull.hi)
        for index in span:
            if states[index].readers == (reader,):
                lo, hi = self._stretches.edges[index : index + 2]
                self._send(self, self._operation(lo, hi, pull.round, pull.priority))
        self._stretches.join(span)

    def arrived(self, piece: Piece, outcome: Outcome) -> None:
        edges, states = self._stretches.edges, self._stretches.states
        span = self._split(piece.lo, piece.hi)
        for index in span:
            states[index] = self._publish(edges[index], edges[index + 1], states[index], outcome)
        self._stretches.join(span)

    def rejected(self, piece: Piece, rejection: Rejected) -> None:
        span = self._split(piece.lo, piece.hi)
        for index in span:
            self._turn_away(index, rejection.kind, rejection.text)

    def holds_push_of(self, rank: int) -> bool:
        """Whether a push of `rank` waits here for its neighbours'."""
        return any(
            state.ranks >> rank & 1 and self._everyone & ~state.ranks for state in self._stretches.states
        )

    def overlapping(self, pull: Pull) -> list[Call]:
        return [call for call, piece in self.forwards.items() if piece.lo < pull.hi and pull.lo < piece.hi]

    def _complete(self, lo: int, hi: int, state: Stretch, push: Push, last: Term | None) -> Stretch:
        operation = self._operation(lo, hi, push.round, push.priority)
        operation.op, operation.weight, operation.scale = push.op, math.fsum(state.weights), 1.0
        dtype, local_op = self.values.stored.dtype, push.op
        compression = unpack_rule(state.rule or b"").compression
        if (
            push.op is Op.MEAN
            and dtype == accumulator(dtype)
            and not compression.coding
            and is_moderate(operation.weight)
        ):
            local_op = Op.SUM
        elif push.op is Op.MEAN:
            # A sum might overflow, where the mean cannot.
            operation.scale = operation.weight
        operation.rule = state.idle_rule
        if state.rule is not None:
            self.values.close(lo, hi, local_op, Rule(), last, state.total, operation.weight)
            operation.source, operation.rule = operation.target, state.rule
            if compression.coding:
                weight = 1 if push.op is Op.MEAN else operation.weight
                operation.encoder = self._encoder(lo, hi, compression, weight)
        self._send(self, operation)
        return state._replace(total=None)

    def _encoder(self, lo: int, hi: int, compression: Compression, weight: float) -> Encoder:
        residual, fresh = self._residual[lo:hi], any(self._fresh.within(lo, hi))
        if fresh:
            residual[:] = 0
            self._fresh.assign(lo, hi, False)
        return Encoder.of_sum(compression, weight, residual, fresh)

    def _operation(self, lo: int, hi: int, round: int, priority: float) -> Operation:
        spec = self.values.spec
        key = Key.part(spec.scope, spec.key, Piece(spec.server, spec.segment, spec.size, lo, hi, 0), round)
        return Operation(key, priority, target=self.values.stored[lo:hi])


class Relay(Shard):
    def __init__(self, updates: Updates) -> None:
        super().__init__(updates)
        self._changed: list[Call] = []
        self._upstream = Transfers(self._changed)
        self._forwards: dict[Call, Mirror] = {}
        self._inquiries: dict[Call, list[tuple[Link, int]]] = {}
        self._leaving: list[int] = []
        """Workers that have left, of whom the servers must not hear before their pushes are there."""

    def receive_control(self, message: Control) -> Control | None:
        if isinstance(message, Start):
            self._upstream.connect(message)
            return None
        if isinstance(message, Left):
            self._leaving.append(message.rank)
        return super().receive_control(message)

    def receive_upstream(self, server: int, batch: Batch, now_s: float) -> None:
        replies = [Reply(server, batch, now_s)]
        self._upstream.write(replies)
        self._upstream.book(replies)
        changed, self._changed[:] = self._changed[:], []
        for call in changed:
            if not call.asked or call.settled:
                for link, id in self._inquiries.pop(call, ()):
                    link.notify(Missing(id, tuple(call.missing)))
            if call.settled and (mirror := self._forwards.pop(call, None)):
                operation, piece = call.operations[0], mirror.forwards.pop(call)
                if call.rejection:
                    mirror.rejected(piece, call.rejection)
                else:
                    mirror.arrived(
                        piece, Outcome(operation.round, operation.total_weight, operation.has_data)
                    )

    def drain_upstream(self, now_s: float) -> list[tuple[int, Batch]]:
        batches = self._upstream.schedule(now_s)
        self._upstream.load()
        return batches

    def drain_control(self) -> list[Control]:
        if not self._leaving or any(call.undelivered for call in self._forwards):
            return []
        mirrors = [segment for segment in self.segments.values() if isinstance(segment, Mirror)]
        left = [rank for rank in self._leaving if not any(one.holds_push_of(rank) for one in mirrors)]
        self._leaving = [rank for rank in self._leaving if rank not in left]
        return [Left(rank) for rank in left]

    def _free(self, segments: tuple[int, ...]) -> None:
        super()._free(segments)
        self._upstream.forget(segments)

    def _senders(self, job: Serve) -> dict[int, int]:
        return {rank: 1 << rank for rank in job.relays[job.number - job.servers]}

    def _open(self, spec: Open) -> Segment:
        return Mirror(Values(spec, self._updates), self._everyone, self._forward)

    def _present(self) -> list[Link]:
        return [*super()._present(), *self._upstream.links.values()]

    def _promote(self, link: Link, reader: Reader, priority: float) -> None:
        super()._promote(link, reader, priority)
        for call in self._carrying(reader):
            self._upstream.promote(call.operations[0].key, priority)

    def _explain(self, link: Link, id: int, reader: Reader | None) -> None:
        for call in self._carrying(reader)[:1] if reader else ():
            call.asked, call.missing = 0, set()
            self._upstream.inquire(call)
            if call.asked:
                self._inquiries.setdefault(call, []).append((link, id))
                return
        super()._explain(link, id, reader)

    def _carrying(self, reader: Reader) -> list[Call]:
        mirror = self.segments[reader.pull.segment]
        assert isinstance(mirror, Mirror)
        return mirror.overlapping(reader.pull)

    def _forward(self, mirror: Mirror, operation: Operation) -> None:
        call = Call(())
        self._forwards[call] = mirror
        mirror.forwards[call] = operation.key.pieces[0]
        operation.undelivered = int(operation.op is not None)
        self._upstream.submit(call, [operation], advance_round=False)
