"""The rounds of a relay's segment. It closes a round by pushing the host's sum and pulling the result.

With a relay, compression applies to the host's sum, and the workers get the result decoded.
"""

import itertools
import math
from collections.abc import Callable, Iterable
from functools import cached_property

import numpy as np

from kvserver.core.error_feedback import Encoder
from kvserver.core.relay.upstream import Upstream
from kvserver.core.shard.contents.contents import Contents
from kvserver.core.shard.contents.sums import Contribution, is_moderate
from kvserver.core.shard.readers import Outcome, Reader
from kvserver.core.shard.rounds.rounds import ClosingRule, Rounds, reject_readers
from kvserver.core.shard.rounds.slices import Slice
from kvserver.core.worker.operations import Call, Key, Operation
from kvserver.wire.data import Op, Pull
from kvserver.wire.dtypes import Array, accumulator
from kvserver.wire.keys import Piece
from kvserver.wire.update_rules import Rule, unpack_rule


class RelayRounds(Rounds):
    """A slice's round stays open until the servers have replied to the host's sum."""

    def __init__(self, contents: Contents, local: int, upstream: Upstream) -> None:
        super().__init__(contents, local, ClosingRule.ALL, deterministic=False)
        self._upstream = upstream
        self._forwarded: dict[Call, Piece] = {}

    @cached_property
    def _residual(self) -> Array:
        return np.zeros(self.contents.spec.size, np.float32)

    def read(self, reader: Reader) -> None:
        super().read(reader)
        pull = reader.pull
        if self._needed(pull.round):
            return
        # No worker on this host pushes in this round, so the relay has to pull the result itself.
        for one in self.slices.within(pull.lo, pull.hi):
            if one.readers == (reader,):
                self._forward(self._operation(one.lo, one.hi, pull.round, pull.priority))

    def promote(self, reader: Reader, priority: float) -> None:
        for call in self._calls_for(reader.pull):
            self._upstream.transfers.promote(call.operations[0].key, priority)

    def inquire(self, reader: Reader, answer: Callable[[Iterable[int]], None]) -> None:
        calls = self._calls_for(reader.pull)
        if not (calls and self._upstream.inquire(calls[0], answer)):
            super().inquire(reader, answer)

    def holds_push_of(self, rank: int) -> bool:
        """Whether a push of `rank` is waiting here for those of the host's other workers."""
        return any(one.ranks >> rank & 1 and self._everyone & ~one.ranks for one in self.slices)

    def _needed(self, round: int) -> int:
        return self._everyone if round else self._everyone & 1

    def _calls_for(self, pull: Pull) -> list[Call]:
        return [call for call, piece in self._forwarded.items() if piece.lo < pull.hi and pull.lo < piece.hi]

    def _forward(self, operation: Operation) -> None:
        self._forwarded[self._upstream.send(operation, self._on_finished)] = operation.key.pieces[0]

    def _on_finished(self, call: Call) -> None:
        operation, piece = call.operations[0], self._forwarded.pop(call)
        if call.rejection:
            for one in self.slices.cut(piece.lo, piece.hi):
                reject_readers(one, call.rejection.kind, call.rejection.text)
            return
        # Small keys that are alike on this host may differ on others, in weight and in having data.
        for facts, run in itertools.groupby(sorted(operation.outcomes or ()), lambda part: part[2:]):
            parts = list(run)
            for one in self.slices.cut(parts[0][0], parts[-1][1]):
                self._publish(one, Outcome(operation.round, *facts))

    def _complete(self, state: Slice, priority: float, last: Contribution | None) -> None:
        lo, hi, op = state.lo, state.hi, state.op
        assert op is not None
        operation = self._operation(lo, hi, state.round, priority)
        operation.op, operation.weight, operation.scale = op, math.fsum(state.weights), 1.0
        dtype, local_op = self.contents.stored.dtype, op
        compression = unpack_rule(state.rule or b"").compression
        if (
            op is Op.MEAN
            and dtype == accumulator(dtype)
            and not compression.coding
            and is_moderate(operation.weight)
        ):
            local_op = Op.SUM
        elif op is Op.MEAN:
            # Send the host's mean, since its sum might overflow.
            operation.scale = operation.weight
        operation.rule = state.idle_rule
        operation.adds = unpack_rule(state.rule or state.idle_rule).returns_changes
        if state.rule is not None:
            stored = self.contents.stored[lo:hi]
            before = stored.copy() if operation.adds else None
            self.contents.close(lo, hi, local_op, Rule(), last, state.total, operation.weight)
            operation.source, operation.rule = stored, state.rule
            if before is not None:
                operation.source, stored[:] = stored.copy(), before
            if compression.coding:
                weight = 1 if op is Op.MEAN else operation.weight
                if state.fresh:
                    self._residual[lo:hi] = 0
                encoder = Encoder.of_sum(compression, weight, self._residual[lo:hi], state.fresh)
                operation.encoder = encoder._replace(carried=unpack_rule(state.rule).residual_carried)
        self._forward(operation)
        state.total = None

    def _operation(self, lo: int, hi: int, round: int, priority: float) -> Operation:
        spec = self.contents.spec
        key = Key.part(spec.scope, spec.key, Piece(spec.server, spec.segment, spec.size, lo, hi, 0), round)
        key.scratch = spec.scratch
        operation = Operation(key, priority, target=self.contents.stored[lo:hi])
        operation.outcomes = []
        return operation
