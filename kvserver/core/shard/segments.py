"""A shard's segments: how they are opened and freed, and what becomes of them when a job ends."""

from collections.abc import Callable, Iterable

from kvserver.core.names import is_model_scope, mask_of, ranks_of
from kvserver.core.placement import slots
from kvserver.core.ranges import RangeMap
from kvserver.core.shard.contents.contents import Contents
from kvserver.core.shard.contents.model_bytes import ModelBytes
from kvserver.core.shard.contents.tables.fixed_table import FixedTable
from kvserver.core.shard.contents.tables.hashed_table import HashedTable
from kvserver.core.shard.contents.updates import Updates
from kvserver.core.shard.rounds.clocks import Clocks
from kvserver.core.shard.rounds.rounds import ClosingRule, Rounds
from kvserver.core.shard.rounds.undo import Undo
from kvserver.core.shard.segment import Segment
from kvserver.errors import ProtocolError
from kvserver.limits import CHUNK_VALUES, KEY_VALUES_MAX
from kvserver.wire.control import ClosedRange, Serve
from kvserver.wire.data import NO_VALUE, Open
from kvserver.wire.keys import Piece, Spec

NewRounds = Callable[[Contents, int], Rounds]
_NUMBERS = 2**62


def is_small(key: Spec) -> bool:
    """Such a key closes each round all at once, and may share its segment with others."""
    return slots(key) <= CHUNK_VALUES and not key.hashed


class Segments(dict[int, Segment]):
    job: Serve

    def __init__(self, updates: Updates, new_rounds: NewRounds | None) -> None:
        super().__init__()
        self.everyone = 0
        """A bit for each rank that a round needs."""
        self._updates = updates
        self._new_rounds = new_rounds or self._rounds_for_job
        self._freed = RangeMap(_NUMBERS, False)

    def __missing__(self, number: int) -> Segment:
        raise ProtocolError(f"segment {number} was never opened")

    def open(self, spec: Open) -> None:
        if spec.size > KEY_VALUES_MAX:
            raise ProtocolError(f"a segment of {spec.size} values")
        if spec.segment in self or self.is_freed(spec.segment):
            return
        if is_model_scope(spec.scope):
            self[spec.segment] = Segment(ModelBytes(spec, self._updates))
            return
        kind = HashedTable if spec.key.hashed else FixedTable if spec.key.sparse else Contents
        self[spec.segment] = segment = Segment(kind(spec, self._updates))
        self._start_rounds(segment)

    def free(self, numbers: Iterable[int]) -> None:
        """Numbers are never used again, so what still arrives for these can be told from a new segment."""
        for number in numbers:
            self.discard(number)
            self._freed.assign(number, number + 1, True)

    def delete(self, pieces: Iterable[Piece]) -> None:
        """Of small keys. No other key will get their places, so a late reader cannot get its values."""
        for _, number, _, lo, hi, _ in pieces:
            if (segment := self.get(number)) and segment.rounds:
                segment.rounds.slices.delete(lo, hi)
                segment.contents.delete(lo, hi)

    def discard(self, number: int) -> None:
        if segment := self.pop(number, None):
            # Reference cycles would delay freeing the memory.
            segment.contents.scans.close()
            segment.set_log(None)
            if segment.rounds and segment.rounds.undo:
                segment.rounds.undo.close()

    def is_freed(self, number: int) -> bool:
        return 0 <= number < _NUMBERS and self._freed.within(number, number + 1)[0]

    def closed_rounds(self, numbers: Iterable[int]) -> tuple[ClosedRange, ...]:
        return tuple(
            ClosedRange(number, *part)
            for number in numbers
            if (rounds := self[number].rounds)
            for part in rounds.closed_rounds(0, rounds.contents.stored.size)
        )

    def close_scans(self, is_meant: Callable[[int], bool]) -> None:
        for segment in self.values():
            segment.contents.scans.close(is_meant)

    def begin_job(self, job: Serve) -> None:
        """Values stay, and count as those of an `init`. Rounds start anew."""
        self.job = job
        back_to = {piece.segment: piece.round for piece in job.undo}
        for number, segment in self.items():
            if old := segment.rounds:
                if old.undo:
                    old.undo.close(back_to.get(number))
                segment.contents.end_job()
                if job.workers:
                    segment.is_written = False
                    segment.contents.note_job_start()
                new = self._start_rounds(segment)
                for lo, hi, round in old.closed_rounds(0, segment.contents.stored.size):
                    if round != NO_VALUE:
                        new.mark_initialised(lo, hi)

    def _start_rounds(self, segment: Segment) -> Rounds:
        job, contents = self.job, segment.contents
        ranks = mask_of(ranks_of(contents.spec.scope)) or self.everyone
        segment.rounds = rounds = self._new_rounds(contents, ranks)
        segment.clocks, rounds.log, rounds.stable = None, segment.log, not job.asynchronous
        if job.asynchronous:
            segment.clocks = Clocks(
                contents.stored.size, self.everyone.bit_length(), ranks, job.max_staleness
            )
        if job.persistent and not (contents.spec.scratch or is_small(contents.spec.key)):
            rounds.undo = Undo(contents)
        return rounds

    def _rounds_for_job(self, contents: Contents, everyone: int) -> Rounds:
        closing = ClosingRule.SURVIVORS if self.job.elastic else ClosingRule.ALL
        return Rounds(contents, everyone, closing, self.job.deterministic and not self.job.asynchronous)
