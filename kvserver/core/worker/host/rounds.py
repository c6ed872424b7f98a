"""The rounds of a share. It closes one by pushing the host's sum, and pulling the result.

Compression applies to the host's sum, and the workers get the result decoded.
"""

import itertools
import math
from functools import cached_property

import numpy as np

from kvserver.core.error_feedback import Encoder
from kvserver.core.names import ranks_in
from kvserver.core.shard.contents.contents import Contents
from kvserver.core.shard.contents.sums import Contribution, is_moderate
from kvserver.core.shard.readers import Outcome, Reader
from kvserver.core.shard.rounds.rounds import ClosingRule, Rounds, reject_readers
from kvserver.core.shard.rounds.slices import Slice
from kvserver.core.worker.host.upstream import Answer, Upstream
from kvserver.core.worker.operations import Call, Key, Operation
from kvserver.wire.data import NO_VALUE, Op, Pull
from kvserver.wire.dtypes import Array, accumulator
from kvserver.wire.keys import Piece
from kvserver.wire.update_rules import Rule, unpack_rule

_NOT_HERE = -1.0
"""The weight of a round that closed before this share began, and whose values it does not have."""


class HostRounds(Rounds):
    """A slice's round stays open until the servers have replied to the host's sum."""

    def __init__(self, contents: Contents, local: int, closing: ClosingRule, upstream: Upstream) -> None:
        super().__init__(contents, local, closing, deterministic=False)
        self._ranks = ranks_in(local)
        self._upstream = upstream
        self._forwarded: dict[Call, Piece] = {}

    @cached_property
    def _residual(self) -> Array:
        return np.zeros(self.contents.spec.size, np.float32)

    def read(self, reader: Reader) -> None:
        """A worker pulls here only what it pushes here, and first of all. That tells the key's round."""
        pull = reader.pull
        for one in self.slices.cut(pull.lo, pull.hi):
            if one.last.round == NO_VALUE:
                one.last = Outcome(pull.round - 1, _NOT_HERE, False)
        super().read(reader)

    def promote(self, reader: Reader, priority: float) -> None:
        for call in self._calls_for(reader.pull):
            self._upstream.promote(call, priority)

    def inquire(self, reader: Reader, answer: Answer) -> None:
        pull = reader.pull
        if self.missing(pull.lo, pull.hi, pull.round) or not (calls := self._calls_for(pull)):
            super().inquire(reader, answer)
        else:
            self._upstream.inquire(calls[0], answer)

    def _calls_for(self, pull: Pull) -> list[Call]:
        return [call for call, piece in self._forwarded.items() if piece.lo < pull.hi and pull.lo < piece.hi]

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
        urgency = max((reader.priority for reader in state.readers), default=priority)
        operation = self._operation(lo, hi, state.round, urgency)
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
        has_last = state.last.weight != _NOT_HERE
        operation.adds = has_last and unpack_rule(state.rule or state.idle_rule).returns_changes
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
        self._forwarded[self._upstream.send(operation, self._on_finished)] = operation.key.pieces[0]
        state.total = None

    def _operation(self, lo: int, hi: int, round: int, priority: float) -> Operation:
        spec = self.contents.spec
        key = Key.part(spec.scope, spec.key, Piece(spec.server, spec.segment, spec.size, lo, hi, 0), round)
        key.scratch, key.segment_offset = spec.scratch, spec.offset
        operation = Operation(key, priority, target=self.contents.stored[lo:hi])
        operation.outcomes, operation.ranks = [], self._ranks
        return operation
