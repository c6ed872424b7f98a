"""A shard's segments: how they are opened and freed, and what becomes of them when a job ends."""

from collections.abc import Callable, Iterable

from kvserver.core.names import is_model_scope
from kvserver.core.placement import slots
from kvserver.core.ranges import RangeMap
from kvserver.core.shard.async_segment import AsyncSegment
from kvserver.core.shard.dense_values import DenseValues
from kvserver.core.shard.model_segment import ModelSegment
from kvserver.core.shard.optimizer_state import Updates
from kvserver.core.shard.quorum_segment import QuorumSegment
from kvserver.core.shard.segment import Segment
from kvserver.core.shard.sync_segment import SyncSegment
from kvserver.core.shard.tables.hashed_values import HashedValues
from kvserver.core.shard.tables.table_values import TableValues
from kvserver.core.shard.values import Values
from kvserver.errors import ProtocolError
from kvserver.limits import CHUNK_VALUES, KEY_VALUES_MAX
from kvserver.wire.control import ClosedRange, Serve
from kvserver.wire.data import NO_VALUE, Open

NewSegment = Callable[[Values, Serve, int], Segment]
_NUMBERS = 2**62


def segment_for(values: Values, job: Serve, everyone: int) -> Segment:
    if job.asynchronous:
        return AsyncSegment(values, everyone, job.max_staleness)
    return (QuorumSegment if job.elastic else SyncSegment)(values, everyone, job.deterministic)


class Segments(dict[int, Segment]):
    job: Serve

    def __init__(self, updates: Updates, new_segment: NewSegment) -> None:
        super().__init__()
        self.everyone = 0
        """A bit for each rank that a round needs."""
        self._updates = updates
        self._new_segment = new_segment
        self._freed = RangeMap(_NUMBERS, False)

    def __missing__(self, number: int) -> Segment:
        raise ProtocolError(f"segment {number} was never opened")

    def open(self, spec: Open) -> None:
        if spec.size > KEY_VALUES_MAX:
            raise ProtocolError(f"a segment of {spec.size} values")
        if spec.segment not in self and not self.is_freed(spec.segment):
            kind = HashedValues if spec.key.hashed else TableValues if spec.key.sparse else DenseValues
            values = kind(spec, self._updates)
            self[spec.segment] = ModelSegment(values) if is_model_scope(spec.scope) else self._for_job(values)

    def free(self, numbers: Iterable[int]) -> None:
        """Numbers are never used again, so what still arrives for these can be told from a new segment."""
        for number in numbers:
            self.discard(number)
            self._freed.assign(number, number + 1, True)

    def discard(self, number: int) -> None:
        if segment := self.pop(number, None):
            # A reference cycle would keep the memory.
            segment.values.before_change.clear()
            segment.log = None

    def is_freed(self, number: int) -> bool:
        return 0 <= number < _NUMBERS and self._freed.within(number, number + 1)[0]

    def closed_rounds(self, numbers: Iterable[int]) -> tuple[ClosedRange, ...]:
        return tuple(
            ClosedRange(number, *part)
            for number in numbers
            for part in self[number].closed_rounds(0, self[number].values.stored.size)
        )

    def begin_job(self, job: Serve) -> None:
        """Values stay, and count as those of an `init`. Rounds start anew."""
        self.job = job
        back_to = {piece.segment: piece.round for piece in job.undo}
        for number, old in self.items():
            if not isinstance(old, ModelSegment):
                old.go_back_to(back_to.get(number))
                old.values.end_job()
                self[number] = new = self._for_job(old.values)
                new.log = old.log
                for lo, hi, round in old.closed_rounds(0, old.values.stored.size):
                    if round != NO_VALUE:
                        new.mark_initialised(lo, hi)

    def _for_job(self, values: Values) -> Segment:
        segment, spec = self._new_segment(values, self.job, self.everyone), values.spec
        # A job that fails may leave a round half closed. A small key's round closes all at once.
        if self.job.persistent and not spec.scratch and (slots(spec.key) > CHUNK_VALUES or spec.key.hashed):
            segment.keep_previous_round()
        return segment
