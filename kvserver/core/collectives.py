"""Barriers and the object calls: each worker hands in a payload, and all get all of them."""

from collections import Counter
from collections.abc import Iterator

from kvserver.core.names import in_scope
from kvserver.errors import Mismatch
from kvserver.wire.control import Gather, Scope

Call = dict[int, Gather]
"""The requests, by rank, that make up one collective call."""


class Collectives:
    def __init__(self, workers: int) -> None:
        self._workers = workers
        self._counts: Counter[tuple[Scope, str, int]] = Counter()
        self._open: dict[tuple[Scope, str, int], Call] = {}

    def __iter__(self) -> Iterator[Call]:
        return iter(self._open.values())

    def add(self, rank: int, request: Gather) -> Call | None:
        """Return the call if this request completes it."""
        self._counts[request.scope, request.channel, rank] += 1
        place = (request.scope, request.channel, self._counts[request.scope, request.channel, rank])
        call = self._open.setdefault(place, {})
        other_rank, other = next(iter(call.items()), (rank, request))
        if other.signature != request.signature:
            raise Mismatch(
                f"call {place[2]} of {gather_text(request)}: rank {other_rank} passed {other.signature}, but "
                f"rank {rank} passed {request.signature}. All workers must make the same calls in one order."
            )
        call[rank] = request
        return self._open.pop(place) if len(call) == self._workers else None

    def missing(self, call: Call) -> tuple[int, ...]:
        return tuple(rank for rank in range(self._workers) if rank not in call)


def gather_text(request: Gather) -> str:
    return request.channel + in_scope(request.scope)
