"""A segment is one array on a shard: a piece of a large key, a page of small ones, or a published model's.

Its `contents` do the arithmetic, and its `rounds` or `clocks` decide when. What belongs to no round passes
through the segment itself: loads, scans, the pushes of `dist_async`, and the filling of a new replica.
"""

import functools
import itertools
from collections.abc import Iterator

import numpy as np

from kvserver.core.shard.contents.contents import Contents
from kvserver.core.shard.contents.sums import Contribution
from kvserver.core.shard.contents.view import View
from kvserver.core.shard.readers import Outcome, Reader
from kvserver.core.shard.rounds.clocks import Clocks
from kvserver.core.shard.rounds.rounds import ChangeLog, Rounds
from kvserver.errors import ProtocolError
from kvserver.limits import CHUNK_VALUES
from kvserver.wire.data import INIT_ROUND, NO_ROUND, Change, ChangeKind, Op, Pull, Push
from kvserver.wire.pages import Columns, Page, pack_pages, unpack_pages
from kvserver.wire.update_rules import unpack_rule

# A new replica's pages are small, so that making one does not hold up a round.
_REPLICA_PAGE_VALUES = 16 * CHUNK_VALUES
FILLING = frozenset({ChangeKind.CONTENTS, ChangeKind.ROUNDS, ChangeKind.CLOCKS, ChangeKind.UNDO})


class Segment:
    def __init__(self, contents: Contents) -> None:
        self.contents = contents
        self.rounds: Rounds | None = None
        """Those of the present job. A published model has none."""
        self.clocks: Clocks | None = None
        """Only in a `dist_async` job."""
        self.log: ChangeLog | None = None
        """Set on the primary of a segment that has replicas."""
        self.is_written = False
        """Whether it may have changed outside the rounds of the present job."""

    def set_log(self, log: ChangeLog | None) -> None:
        self.log = log
        if self.rounds:
            self.rounds.log = log

    def read(self, reader: Reader) -> None:
        """Take a pull outside rounds. It is answered after the writes that came before it."""
        self.check_range(reader.pull)
        if self.log is None:
            self._read(reader)
        else:
            self.log.then(functools.partial(self._read, reader))

    def write(self, ranks: int, push: Push, owned: bool) -> None:
        """Take a push outside rounds. A client's has no `ranks`, and gives the range its first value."""
        self.check_range(push)
        lo, hi, total = push.lo, push.hi, None
        if self.clocks and push.op in (Op.SUM, Op.MEAN):
            if not self.clocks.is_new(rank := ranks.bit_length() - 1, push):
                return
            change = Change(0, push.segment, ChangeKind.ADD, lo, hi, push.clock, rank, rule=push.rule)
            if push.data is not None:
                # The mean of one push is that push, whatever its weight.
                alone = push._replace(scale=1.0) if push.op is Op.MEAN else push
                total = self.contents.decode(alone, push.data, owned)
        elif push.data is None or push.op < Op.LOAD:
            raise ProtocolError(f"a {push.op.name.lower()} outside any round, or without data")
        elif push.id < 0 and self.contents.has_written(push.data):
            return
        else:
            round, data = NO_ROUND if ranks else INIT_ROUND, bytes(push.data) if self.log else push.data
            change = Change(0, push.segment, ChangeKind.WRITE, lo, hi, round, op=push.op, data=data)
        if self.log is None:
            self.apply(change, total)
        else:
            self.log.add(change, total and self.contents.combine(lo, hi, push.op, total, None), push.priority)

    def apply(self, change: Change, total: Contribution | None) -> None:
        """Make a change that has gone through the log, if there is one."""
        lo, hi, rounds = change.lo, change.hi, self.rounds
        self.is_written |= change.kind is not ChangeKind.CLOSE
        if change.kind is ChangeKind.WRITE:
            self.contents.write(change.op, lo, hi, change.data or b"")
            if rounds and change.round == INIT_ROUND:
                rounds.mark_initialised(lo, hi)
        elif rounds and self.clocks and change.kind is ChangeKind.ADD:
            if change.round == 1:
                rounds.mark_initialised(lo, hi)
            if total is not None:
                self.contents.apply_async(lo, hi, unpack_rule(change.rule), total)
            self.clocks.advance(lo, hi, change.rank, change.round)
        elif rounds:
            rounds.apply(change, total)

    def awaited(self, pull: Pull) -> int:
        """The ranks that a pull is waiting for."""
        if pull.round == NO_ROUND:
            return self.clocks.awaited(pull) if self.clocks else 0
        return self.rounds.missing(pull.lo, pull.hi, pull.round) if self.rounds else 0

    def abandon(self, gone: int) -> None:
        """These ranks have left the job. Make sure that no reader goes on waiting for them."""
        if self.rounds:
            self.rounds.abandon(gone)
        if self.clocks:
            self.clocks.abandon(gone)

    def drop_open(self) -> None:
        """Drop what senders will repeat, since the segment's primary has changed."""
        self.contents.scans.close()
        if self.rounds:
            self.rounds.drop_open()
        if self.clocks:
            self.clocks.drop_readers()

    def check_range(self, entry: Pull | Push) -> None:
        size = self.contents.stored.size
        if not 0 <= entry.lo < entry.hi <= size:
            raise ProtocolError(f"range {entry.lo}:{entry.hi} of a segment of {size} values")

    def snapshot(self) -> tuple[View, Iterator[Change]]:
        """For a new replica, which passes each change to `fill`. Close the view afterwards."""
        contents, rounds, view = self.contents, self.rounds, self.contents.freeze(Columns.ALL)
        undo = rounds.undo if rounds else None
        values = itertools.filterfalse(_is_blank, view.pages(0, contents.stored.size, _REPLICA_PAGE_VALUES))
        parts = {
            ChangeKind.CONTENTS: itertools.chain(values, contents.replica_pages()),
            ChangeKind.ROUNDS: rounds.replica_pages() if rounds else [],
            ChangeKind.CLOCKS: [self.clocks.replica_page()] if self.clocks else [],
            ChangeKind.UNDO: undo.pages() if undo else [],
        }
        start = Change(0, contents.spec.segment, ChangeKind.CONTENTS, round=undo.round if undo else 0)
        return view, (
            start._replace(kind=kind, data=pack_pages([page])) for kind in parts for page in parts[kind]
        )

    def fill(self, change: Change) -> None:
        self.is_written = True
        for page in unpack_pages(change.data or b""):
            if change.kind is ChangeKind.CONTENTS:
                self.contents.load(page)
            elif change.kind is ChangeKind.ROUNDS and self.rounds:
                self.rounds.load(page)
            elif change.kind is ChangeKind.CLOCKS and self.clocks:
                self.clocks.load(page)
            elif change.kind is ChangeKind.UNDO and self.rounds and (undo := self.rounds.undo):
                undo.begin(change.round)
                undo.inherited.append(page)

    def _read(self, reader: Reader) -> None:
        if self.clocks:
            self.clocks.read(reader)
        else:  # A reader of a published model copes with bytes that change, so those are not copied.
            reader.offer(reader.pull.lo, reader.pull.hi, Outcome(NO_ROUND, 0.0, True), self.rounds is None)


def _is_blank(page: Page) -> bool:
    """Whether a new segment has just this range already."""
    is_plain = "start" in page.facts and not page.facts["optimizer"] and "master" not in page.arrays
    return is_plain and not any(array.view(np.uint8).any() for array in page.arrays.values())
