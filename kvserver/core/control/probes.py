"""Asks all members for a report, in waves: the next begins only when each has answered the last."""

from collections.abc import Callable

from kvserver.core.control.deadlock import DeadlockDetector
from kvserver.core.control.job_status import StatusTracker
from kvserver.core.control.membership import Membership, Peer
from kvserver.limits import PROBE_S
from kvserver.wire.control import Control, Probe


class Probes:
    def __init__(self, members: Membership, send: Callable[[Peer, Control], None]) -> None:
        self.tracker = StatusTracker(members)
        self.deadlock = DeadlockDetector()
        self._members = members
        self._send = send
        self._unanswered: set[Peer] | None = None
        self._due_s = 0.0
        self._after_this: list[Callable[[], None]] = []
        self._after_next: list[Callable[[], None]] = []

    @property
    def is_asked_for(self) -> bool:
        return bool(self._after_next)

    def after_a_wave(self, action: Callable[[], None]) -> None:
        """Call `action` once every member has had all that was sent so far, or has been lost."""
        self._after_next.append(action)

    def begin_if_due(self, now_s: float) -> None:
        if self._unanswered is None and (self._after_next or now_s >= self._due_s):
            self._due_s, self._unanswered = now_s + PROBE_S, set(self._members.at_work())
            self._after_this, self._after_next = self._after_next, []
            probes = self.tracker.probes()
            for peer in self._members.at_work():
                self._send(peer, probes.get(peer, Probe()))

    def note_answer(self, peer: Peer) -> None:
        if self._unanswered is not None:
            self._unanswered.discard(peer)

    def finish_if_answered(self) -> bool:
        if self._unanswered is None or not self._unanswered.isdisjoint(self._members.present):
            return False
        self._unanswered = None
        while self._after_this:
            self.deadlock.reset()
            self._after_this.pop(0)()
        return True
