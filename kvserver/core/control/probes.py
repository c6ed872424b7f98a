"""Asks all members for a report, in waves: the next begins only when each has answered the last."""

from kvserver.core.control.members import AnyMember
from kvserver.core.control.store.store import Store
from kvserver.limits import PROBE_S
from kvserver.wire.control import Probe, Report


class Probes:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._unanswered: set[AnyMember] | None = None
        self._due_s = 0.0

    def begin_if_due(self, now_s: float) -> None:
        if now_s >= self._due_s and self.begin():
            self._due_s = now_s + PROBE_S

    def begin(self) -> bool:
        if self._unanswered is not None:
            return False
        # A server's first shard serves its metrics, so it is told the traffic of the others.
        probes = {
            first: Probe(
                sum(one.report.sent_bytes for one in others if one.report),
                sum(one.report.received_bytes for one in others if one.report),
            )
            for first, *others in self._store.servers.by_server
        }
        members = [one for one in self._store.members.values() if one.job is not None and not one.is_client]
        self._unanswered = set(members)
        for member in members:
            self._store.outbox.send(member.peer, probes.get(member, Probe()))
        return True

    def note(self, member: AnyMember, report: Report) -> None:
        member.report = report
        if self._unanswered is not None:
            self._unanswered.discard(member)

    def finish_if_answered(self) -> bool:
        if self._unanswered is None or any(member.present for member in self._unanswered):
            return False
        self._unanswered = None
        return True
