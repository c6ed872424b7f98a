"""Measures the links between surveyed hosts, in pairs, so that no two transfers share a host's link."""

import statistics
import time
from collections.abc import Iterator, Sequence
from typing import NamedTuple, TypeVar

from kvserver.network.survey import Node, Survey

T = TypeVar("T")

# With up to eight hosts, that is every pair. With more, each host meets seven others.
_ROUNDS_MAX = 7
_MEASURING_S_MAX = 15.0


class Flow(NamedTuple):
    source: Node
    destination: Node
    bytes_per_s: float
    round_trip_s: float


class HostLink(NamedTuple):
    """A host's own link. It is at least as fast as the fastest flow through it."""

    sends_bytes_per_s: float
    receives_bytes_per_s: float
    round_trip_s: float

    @property
    def bytes_per_s(self) -> float:
        return min(self.sends_bytes_per_s, self.receives_bytes_per_s)


def measure_flows(survey: Survey) -> list[Flow]:
    flows, began_s = list[Flow](), time.monotonic()
    for pairs in list(pairings(survey.nodes))[:_ROUNDS_MAX]:
        # Whichever of the two can connect to the other measures both directions.
        calls = [(a, b) if b.is_reached_from(a) else (b, a) for a, b in pairs]
        calls = [(caller, other) for caller, other in calls if other.is_reached_from(caller)]
        rates = survey.ask(
            {caller.number: ["measure", other.target(other.address)] for caller, other in calls}
        )
        for caller, other in calls:
            (up, down), round_trip_s = rates[caller.number], other.attempts[0][caller].round_trip_s
            flows += Flow(caller, other, up, round_trip_s), Flow(other, caller, down, round_trip_s)
        if time.monotonic() > began_s + _MEASURING_S_MAX:
            break
    return flows


def links_of(flows: Sequence[Flow]) -> dict[Node, HostLink]:
    return {
        node: HostLink(
            max(flow.bytes_per_s for flow in flows if flow.source is node),
            max(flow.bytes_per_s for flow in flows if flow.destination is node),
            statistics.median_low(flow.round_trip_s for flow in flows if flow.source is node),
        )
        for node in dict.fromkeys(flow.source for flow in flows)
    }


def pairings(items: Sequence[T]) -> Iterator[list[tuple[T, T]]]:
    """The rounds of a tournament: each item meets every other once, and at most one in a round."""
    seats: list[T | None] = [*items, *[None] * (len(items) % 2)]
    for _ in range(len(seats) - 1):
        facing = zip(seats[: len(seats) // 2], reversed(seats), strict=False)
        yield [(a, b) for a, b in facing if a is not None and b is not None]
        seats.insert(1, seats.pop())
