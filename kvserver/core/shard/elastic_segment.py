"""A segment of an elastic job: a round closes when all remaining workers have contributed.

Each slice lives on one server and closes once, so the survivors get the same bytes however much a dying
worker had delivered. Any worker may be lost: in an `init` or a `broadcast` all of them send their value, and
the lowest rank's is used.
"""

from kvserver.core.shard.slices import KeptContribution, Slice
from kvserver.core.shard.sync_segment import SyncSegment, check_push
from kvserver.wire.data import INIT_ROUND, Op, Push

_CHOICES = (Op.BROADCAST, Op.SEED)


class ElasticSegment(SyncSegment):
    def contribute(self, ranks: int, push: Push, owned: bool) -> None:
        if push.op not in _CHOICES:
            super().contribute(ranks, push, owned)
            return
        slices = self._slices.cut(push.lo, push.hi, merges=True)
        offer = (
            ()
            if push.data is None
            else (KeptContribution(ranks, self.values.decode(push, push.data, owned).kept()),)
        )
        # An `init` closes on the lowest rank's push, so the other ranks' pushes may arrive after it closed.
        if push.round == INIT_ROUND or push.id < 0:
            slices = [one for one in slices if one.complete < push.round]
        for one in slices:
            check_push(one, ranks, push)
        for one in slices:
            one.ranks |= ranks
            one.op, one.round = push.op, push.round
            one.rule = push.rule if offer else one.rule
            one.weights += (push.weight,)
            one.kept = tuple(sorted(one.kept + offer, key=lambda kept: kept.ranks)[:1])
            self._close_if_complete(one)

    def expect(self, everyone: int) -> None:
        self._everyone = everyone
        for one in self._slices if everyone else ():
            self._close_if_complete(one)

    def abandon(self, gone: int) -> None:
        """No round needs a worker that is gone."""

    def _close_if_complete(self, one: Slice) -> None:
        if one.op is not None and not self._needed(one.round) & ~one.ranks:
            self._close(one)

    def _close(self, one: Slice) -> None:
        """Close a slice's open round with what it has."""
        chosen = None
        if one.op in _CHOICES and one.kept:
            chosen, one.kept, one.total = one.kept[0].contribution, (), None
        self._complete(one, 0.0, chosen)

    def _needed(self, round: int) -> int:
        return self._everyone & -self._everyone if round == INIT_ROUND else self._everyone
