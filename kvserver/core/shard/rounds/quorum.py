"""What rounds need in order to close on a quorum, without the slow workers.

Once enough workers have pushed a slice, the others have a grace time. What one of them pushes after that
counts towards the next round, and its answer is the newest values.

A worker can resend a push only until it is answered, and a new primary begins the open round anew. So each
slice has a `Lateness`, which its replicas share. A late push is answered once that includes it.
"""

import math

from kvserver.core.names import mask_of, ranks_in
from kvserver.core.shard.contents.contents import Contents
from kvserver.core.shard.contents.sums import Contribution
from kvserver.core.shard.readers import Reader
from kvserver.core.shard.rounds.slices import Lateness, Slice
from kvserver.wire.data import NO_VALUE, Change, ChangeKind, Push
from kvserver.wire.pages import Page

# A push that is later than this was computed from weights that are long gone, and is dropped.
_LATE_ROUNDS_MAX = 4


def is_overdue(one: Slice, everyone: int, now_s: float) -> bool:
    """Begin the grace time if the quorum has pushed, and return whether it has run out."""
    if (wait := one.wait) is None or one.complete >= wait.round:
        one.wait = None
        return False
    present = everyone.bit_count()
    needed = min(wait.quorum.workers or present // 2 + 1, present)
    if one.op is None or (one.ranks & everyone).bit_count() < needed:
        return False
    until_s = min(wait.until_s, now_s + wait.quorum.grace_s)
    one.wait = wait._replace(until_s=until_s) if now_s < until_s else None
    return one.wait is None


def note_missed(one: Slice, round: int, slow: int, everyone: int) -> None:
    missed = dict(one.late.missed) | {round: slow}
    one.late = one.late._replace(
        missed=tuple(pair for pair in missed.items() if pair[0] > max(missed) - _LATE_ROUNDS_MAX),
        readers=tuple(reader for reader in one.late.readers if everyone >> reader.sender & 1),
    )


def defer(one: Slice, reader: Reader) -> bool:
    """Make a reader wait for its own push, if the round has closed without that. Return whether it has."""
    if is_late := one.late.lacks(reader.sender, reader.pull.round):
        one.late = one.late._replace(readers=(*one.late.readers, reader))
    return is_late


def add_late_push(
    contents: Contents, one: Slice, rank: int, push: Push, contribution: Contribution | None
) -> tuple[Change, Contribution | None]:
    """Add it to the open round, and return the change for `note_late_push`."""
    change = Change(0, push.segment, ChangeKind.LATE, one.lo, one.hi, push.round, rank, push.op)
    # A push that is repeated after a move may have counted before.
    counts = one.late.lacks(rank, push.round) and one.complete - push.round < _LATE_ROUNDS_MAX
    if not (contribution and counts and one.op in (None, push.op)):
        return change, None
    total = _copy(contents, one, contribution)
    one.total = contents.add(one.lo, one.hi, push.op, contribution, one.total)
    one.weights = (math.fsum((*one.weights, push.weight)),)
    one.fresh |= push.fresh
    return change._replace(weight=push.weight, fresh=push.fresh), total


def note_late_push(contents: Contents, one: Slice, change: Change, total: Contribution | None) -> None:
    drop_counted(one)
    rank, round, late = change.rank, change.round, one.late
    if total is not None:
        late = late._replace(
            total=contents.add(one.lo, one.hi, change.op, total.retained(), late.total),
            round=one.last.round + 1,
            weight=late.weight + change.weight,
            fresh=late.fresh or change.fresh,
        )
    masks = ((number, ranks & ~((number == round) << rank)) for number, ranks in late.missed)
    answered = [own for own in late.readers if (own.sender, own.pull.round) == (rank, round)]
    one.late = late._replace(
        missed=tuple(pair for pair in masks if pair[1]),
        readers=tuple(reader for reader in late.readers if reader not in answered),
    )
    for reader in answered:
        reader.offer(one.lo, one.hi, one.last, stable=False)


def drop_counted(one: Slice) -> None:
    """Forget the sum of the late pushes once their round has closed."""
    if NO_VALUE < one.late.round <= one.last.round:
        one.late = Lateness(one.late.missed, one.late.readers)


def restart_round(contents: Contents, one: Slice) -> None:
    """Begin an empty round with the late pushes that have been answered, since nobody will resend those."""
    drop_counted(one)
    missed = tuple(pair for pair in one.late.missed if pair[0] <= one.last.round)
    one.late = late = one.late._replace(missed=missed, readers=())
    if late.total is not None:
        one.total, one.weights, one.fresh = _copy(contents, one, late.total), (late.weight,), late.fresh


def lateness_page(contents: Contents, one: Slice) -> Page:
    missed, _, total, *rest = one.late
    missed_ranks = [(round, ranks_in(ranks)) for round, ranks in missed]
    facts = {"range": (one.lo, one.hi), "late": [missed_ranks, *rest]}
    return Page({} if total is None else {"total": _copy(contents, one, total).values}, facts)


def lateness_in(page: Page) -> Lateness:
    (lo, _), (missed, *rest) = page.facts["range"], page.facts["late"]
    total = Contribution(lo, page.arrays["total"].copy(), 1.0, True) if page.arrays else None
    return Lateness(tuple((round, mask_of(ranks)) for round, ranks in missed), (), total, *rest)


def _copy(contents: Contents, one: Slice, total: Contribution) -> Contribution:
    own = Contribution(one.lo, total.view(one.lo, one.hi).copy(), total.scale, True)
    return contents.own_copy(one.lo, one.hi, own)
