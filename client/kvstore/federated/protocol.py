"""The protocol between an aggregator and the members of its tier (trainers or lower aggregators).

A tier is one elastic job. Its aggregator hosts the server and is rank 0, and everybody else joins late.
All of them make these calls, over and over:

1. `next_step`, at which new members enter and get the `ModelLayout` and the compression.
2. `broadcast_object`: an `Announcement`, or None if the aggregator is still waiting, and then back to 1.
3. Members get the model: by a broadcast if one is announced, or else by a pull if they lack it.
4. The members train. A `barrier` drops those who are late, before they have sent anything.
5. `all_gather_object`: each member's `RoundReport`.
6. Unless no report has samples, all push their change, weighted by their samples. The aggregator's weight is
0.

The last announcement has no round: everybody takes the model, and leaves after the barrier.
"""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from kvserver.transport.auth import chosen_token
from kvstore.checks import checked_seconds
from kvstore.store import KVStore, join_another

MODEL_SCOPE = "model"
LAYOUT_STATE = "layout"
AVERAGING = "sgd", {"lr": 1.0}

JOIN_TIMEOUT_S = 60.0
REJOIN_TIMEOUT_S = 300.0


class Announcement(NamedTuple):
    round: int | None
    """None: training is over."""
    optimizer: tuple[str, dict[str, Any]]
    """The name and the settings of what the server applies to the mean change. They go with each push."""
    broadcast: bool
    """Whether the aggregator has a new model, which it now broadcasts."""
    top: bool
    """Whether the result of the pushes is the next model, so that members can pull while they push."""
    timed: bool
    """Whether a member may be dropped for being late."""


class RoundReport(NamedTuple):
    samples: float
    wait_s: float = 0.0
    """Set by a site with no trainers: how long the top should keep the round open if all sites are empty."""
    left_out: tuple[str, ...] = ()
    """The members, here or in a lower tier, whose update was left out as not finite, each with the reason."""

    @classmethod
    def total(cls, reports: Iterable[Any]) -> "RoundReport | None":
        """The sum of what `all_gather_object` has returned. None if no member has reported."""
        present = [cls(*report) for report in reports if report is not None]
        if not present:
            return None
        left_out = tuple(text for one in present for text in one.left_out)
        return cls(sum(one.samples for one in present), min(one.wait_s for one in present), left_out)


@dataclass(frozen=True)
class JoinOptions:
    """The token and the time limits of one connection to a tier."""

    token: str = field(repr=False)
    timeout_s: float
    heartbeat_timeout_s: float

    @classmethod
    def checked(cls, token: str | None, timeout: float, heartbeat_timeout: float) -> "JoinOptions":
        return cls(
            chosen_token(token),
            checked_seconds("timeout", timeout),
            checked_seconds("heartbeat_timeout", heartbeat_timeout),
        )

    def join(self, address: str, rank: int) -> KVStore:
        return join_another(address, rank, self.token, self.timeout_s, self.heartbeat_timeout_s)
