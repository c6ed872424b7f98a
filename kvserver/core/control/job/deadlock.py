"""Detects a deadlocked job from the replies to the coordinator's probes.

A report is `idle` if its sender is blocked and every batch that it sent has been acknowledged. A wave is one
report from every member. One wave of idle reports proves nothing, as they are taken at different moments.
But if the next wave shows that nobody has done anything since, then at some moment between the two all
members were blocked with no message in transit.
"""

from collections.abc import Sequence

from kvserver.wire.control import Report

# Two waves would be proof. The extra ones give a thread that has not used its store yet time to make a call.
_WAVES = 4


class DeadlockDetector:
    def __init__(self) -> None:
        self._activity: list[int] = []
        self._waves = 0

    def reset(self) -> None:
        """Call when the coordinator itself has done something that may wake a worker."""
        self._waves = 0

    def proven_by(self, wave: Sequence[Report]) -> bool:
        """Take one report from every member, each asked for after the previous wave was complete."""
        activity = [report.activity for report in wave]
        if not all(report.idle for report in wave):
            self._waves = 0
        else:
            self._waves = self._waves + 1 if activity == self._activity else 1
        self._activity = activity
        return self._waves >= _WAVES
