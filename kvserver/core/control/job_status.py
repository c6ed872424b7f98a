"""What the coordinator knows of its members' progress, for `kvserver status` and the metrics."""

import statistics
from collections import Counter, deque
from collections.abc import Iterable
from typing import Any

from kvserver.core.control.membership import AnyMember, Member, Membership, Peer
from kvserver.core.holders import Holders
from kvserver.wire.control import JoinServer, Probe, Report

# In waves of probes, of which there are about two a second.
_RATE_WAVES = 5
_STRAGGLER_WAVES = 20
# A straggler is waited for in this many waves at least, and twice as often as the typical worker.
_STRAGGLER_WAVES_MIN = 3
_NO_REPORT = Report(False, 0, "", 0, 0)


class StatusTracker:
    def __init__(self, members: Membership) -> None:
        self._members = members
        self._reports: deque[dict[AnyMember, Report]] = deque(maxlen=_RATE_WAVES)
        self._awaited: deque[set[int]] = deque(maxlen=_STRAGGLER_WAVES)
        """For each wave, the numbers of the workers for whom others were waiting."""

    def note_wave(self, awaited_here: Iterable[int]) -> None:
        """Record a wave of reports. `awaited_here` are the workers that the coordinator waits for."""
        reports = {member: member.report for member in self._members.present.values() if member.report}
        awaited = set(awaited_here).union(*(report.awaited for report in reports.values()))
        # A server only sees that a host's sum is late. The host's relay knows which worker is late.
        for relay in self._members.relays:
            if relay in reports and (late := reports[relay].awaited):
                awaited -= set(self._members.relayed[relay.hello.host]).difference(late, awaited_here)
        self._reports.append(reports)
        self._awaited.append(awaited)

    def describe(self, holders: Holders) -> dict[str, Any]:
        members = self._members
        counts = Counter[int | None](number for wave in self._awaited for number in wave)
        workers = members.present_workers if members.elasticity else members.workers
        return {
            "straggler": self._straggler(counts),
            "workers": [
                {
                    "rank": one.rank,
                    **self._row(one),
                    "step": (report := one.report or _NO_REPORT).step,
                    "round": report.round,
                    "waiting_for": (one.present and report.waiting) or None,
                    "waited_s": report.waited_s,
                    "waiting_share": min(self._rate(one, "waited_s"), 1.0),
                    "awaited_share": counts[one.number] / max(len(self._awaited), 1),
                }
                for one in workers
            ],
            "servers": [
                self._server_row(shards, holders)
                for shards in sorted(members.shards, key=lambda shards: shards[0].server or 0)
            ],
        }

    def probes(self) -> dict[Peer, Probe]:
        """The probe for each server's first shard, which carries the traffic totals of its other shards."""
        return {
            first.peer: Probe(
                sum(one.report.sent_bytes for one in others if one.report),
                sum(one.report.received_bytes for one in others if one.report),
            )
            for first, *others in self._members.shards
        }

    def _server_row(self, shards: list[Member[JoinServer]], holders: Holders) -> dict[str, Any]:
        rows, first = list(map(self._row, shards)), shards[0]
        return {
            "index": first.server,
            **{field: sum(row[field] for row in rows) for field in rows[0] if "bytes" in field},
            "process": first.hello.label,
            "present": all(shard.present for shard in shards),
            "shards": first.hello.shards,
            "address": first.hello.address,
            "stored_bytes": 0 if first.server is None else holders.primary_bytes[first.server],
            "copied_bytes": 0 if first.server is None else holders.copy_bytes[first.server],
            "leaving": first.leaving,
        }

    def _straggler(self, counts: Counter[int | None]) -> int | None:
        ranked = sorted(
            (counts[one.number], one.rank) for one in self._members.present_workers if one.rank is not None
        )
        if len(ranked) < 2:
            return None
        most, rank = ranked.pop()
        typical = statistics.median_low(count for count, _ in ranked)
        return rank if most >= max(_STRAGGLER_WAVES_MIN, 2 * typical + 1) else None

    def _row(self, member: AnyMember) -> dict[str, Any]:
        report = member.report or _NO_REPORT
        return {
            "process": member.hello.label,
            "present": member.present,
            "sent_bytes": report.sent_bytes,
            "received_bytes": report.received_bytes,
            "saved_bytes": report.saved_bytes,
            "sent_bytes_per_s": self._rate(member, "sent_bytes"),
            "received_bytes_per_s": self._rate(member, "received_bytes"),
            "memory_bytes": report.memory_bytes,
        }

    def _rate(self, member: AnyMember, counter: str) -> float:
        reports = [wave[member] for wave in self._reports if member in wave]
        if not (member.present and reports and (elapsed_s := reports[-1].now_s - reports[0].now_s) > 0):
            return 0.0
        # A server's totals fall when a worker's link is removed.
        return max(0.0, float(getattr(reports[-1], counter) - getattr(reports[0], counter)) / elapsed_s)
