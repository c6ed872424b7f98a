"""A segment of an elastic job: a round closes when all remaining workers have contributed.

Each range lives on one server and closes once, so the survivors get the same bytes however much a dying
worker had delivered. Any worker may be lost: in an `init` or a `broadcast` all of them send their value, and
the lowest rank's is used.
"""

from kvserver.core.server.sync_segment import KeptContribution, SyncSegment, check_push
from kvserver.wire.codecs import Coding
from kvserver.wire.data import INIT_ROUND, Op, Push

_CHOICES = (Op.BROADCAST, Op.SEED)
_NOTHING = Push(0, 0, 0, 0, 0, 0, 0.0, Op.SUM, b"", 0.0, 0.0, False, Coding.RAW, None)


class ElasticSegment(SyncSegment):
    def contribute(self, ranks: int, push: Push, owned: bool) -> None:
        if push.op not in _CHOICES:
            super().contribute(ranks, push, owned)
            return
        self._check_range(push.lo, push.hi)
        offer = (
            ()
            if push.data is None
            else (KeptContribution(ranks, self.values.decode(push, push.data, owned).kept()),)
        )
        states, span = self._ranges.states, self._ranges.split(push.lo, push.hi)
        # An `init` closes on the lowest rank's push, so the other ranks' pushes may arrive after it closed.
        may_be_closed = push.round == INIT_ROUND or push.id < 0
        open = [index for index in span if not (may_be_closed and push.round <= states[index].complete)]
        for index in open:
            check_push(states[index], ranks, push)
        for index in open:
            old = states[index]
            states[index] = old._replace(
                ranks=old.ranks | ranks,
                op=push.op,
                rule=push.rule if offer else old.rule,
                weights=tuple(sorted((*old.weights, push.weight))),
                kept=tuple(sorted(old.kept + offer, key=lambda kept: kept.ranks)[:1]),
                round=push.round,
            )
            self._close_if_complete(index)
        self._ranges.join(span)

    def expect(self, everyone: int) -> None:
        self._everyone = everyone
        span = range(len(self._ranges.states))
        for index in span if everyone else ():
            self._close_if_complete(index)
        self._ranges.join(span)

    def abandon(self, gone: int) -> None:
        """No round needs a worker that is gone."""

    def _close_if_complete(self, index: int) -> None:
        state = self._ranges.states[index]
        if state.op is not None and not self._needed(state.round) & ~state.ranks:
            self._close(index)

    def _close(self, index: int) -> None:
        """Close a range's open round with what it has."""
        state, (lo, hi) = self._ranges.states[index], self._ranges.edges[index : index + 2]
        op, chosen = state.op, None
        assert op is not None
        if op in _CHOICES and state.kept:
            chosen, state = state.kept[0].contribution, state._replace(kept=(), total=None)
        abstention = _NOTHING._replace(round=state.round, op=op)
        self._ranges.states[index] = self._complete(lo, hi, state, abstention, chosen)

    def _needed(self, round: int) -> int:
        return self._everyone & -self._everyone if round == INIT_ROUND else self._everyone
