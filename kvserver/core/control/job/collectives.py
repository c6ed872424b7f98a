"""Barriers and object collectives: each worker sends a payload, and receives the payloads of all."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator

from kvserver.core.names import gather_text, taking_part
from kvserver.errors import Mismatch
from kvserver.wire.control import Gather
from kvserver.wire.keys import Scope

PendingCollective = dict[int, Gather]
"""The requests, by rank, that make up one collective call."""
CollectiveId = tuple[Scope, str, int]


class PendingCollectives:
    def __init__(self, active: set[int]) -> None:
        """A call needs the workers in `active`, or its scope's. The caller may change that set later."""
        self._active = active
        self._counts: defaultdict[int, Counter[tuple[Scope, str]]] = defaultdict(Counter)
        self._deadlines_s: dict[CollectiveId, float] = {}
        self._open: dict[CollectiveId, PendingCollective] = {}

    def __iter__(self) -> Iterator[PendingCollective]:
        return iter(self._open.values())

    def add(self, rank: int, request: Gather, now_s: float) -> PendingCollective | None:
        """Return the call if this request completes it."""
        counts, channel = self._counts[rank], (request.scope, request.channel)
        counts[channel] += 1
        place = (*channel, counts[channel])
        call = self._open.setdefault(place, {})
        other_rank, other = next(iter(call.items()), (rank, request))
        if other.signature != request.signature:
            raise Mismatch(
                f"call {place[2]} of {gather_text(request)}: rank {other_rank} passed {other.signature}, but "
                f"rank {rank} passed {request.signature}. All workers must make the same calls in one order, "
                "and each thread that makes them needs a scope of its own."
            )
        call[rank] = request
        if request.drop_after_s is not None:
            self._deadlines_s[place] = min(
                now_s + request.drop_after_s, self._deadlines_s.get(place, math.inf)
            )
        return self._take(place) if self._needed(call) <= call.keys() else None

    def forget(self, rank: int) -> list[PendingCollective]:
        """Return the calls that are complete, now that `rank` is no longer active."""
        self._counts.pop(rank, None)
        return [self._take(place) for place, call in list(self._open.items()) if not self.missing(call)]

    def forget_scope(self, outer: Scope) -> None:
        for counts in self._counts.values():
            for channel in [channel for channel in counts if channel[0][: len(outer)] == outer]:
                del counts[channel]

    def align_newcomers(self, newcomers: Iterable[int]) -> None:
        """Align the call counts of new workers, so that their next calls match the other workers' next."""
        for rank in newcomers:
            self._counts[rank] = self._counts[min(self._active)].copy()

    def missing(self, call: PendingCollective) -> tuple[int, ...]:
        return tuple(sorted(self._needed(call) - call.keys()))

    def overdue(self, now_s: float) -> list[PendingCollective]:
        """The calls with a deadline before `now_s`."""
        return [self._open[place] for place, deadline_s in self._deadlines_s.items() if deadline_s < now_s]

    def _needed(self, call: PendingCollective) -> set[int]:
        return taking_part(next(iter(call.values())).scope, self._active)

    def _take(self, place: CollectiveId) -> PendingCollective:
        self._deadlines_s.pop(place, None)
        return self._open.pop(place)
