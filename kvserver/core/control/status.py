"""What the coordinator knows of its members' progress, for `kvserver status` and the metrics."""

import statistics
from collections import Counter, deque
from typing import Any

from kvserver.core.control.job.job import JobState
from kvserver.core.control.members import AnyMember, ShardMember, WorkerMember
from kvserver.core.control.store.store import Store
from kvserver.wire.control import Report

# In waves of probes, of which there are about two a second.
_RATE_WAVES = 5
_STRAGGLER_WAVES = 20
# A straggler is waited for in this many waves at least, and twice as often as the typical worker.
_STRAGGLER_WAVES_MIN = 3
_NO_REPORT = Report(False, 0, "", 0, 0)


class StatusTracker:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._reports: deque[dict[AnyMember, Report]] = deque(maxlen=_RATE_WAVES)
        self._awaited: deque[set[int]] = deque(maxlen=_STRAGGLER_WAVES)
        """For each wave, the numbers of the workers for whom others were waiting."""

    def note_wave(self, job: JobState | None) -> None:
        """Record the members' newest reports."""
        reports = {member: member.report for member in self._store.members.values() if member.report}
        self._reports.append(reports)
        if job is None:
            self._awaited.clear()
            return
        awaited_here = job.requests.awaited()
        awaited = awaited_here.union(*(report.awaited for report in reports.values()))
        # A server only sees that a host's sum is late. The host's workers know which of them is.
        late = awaited_here.union(*(report.awaited for one, report in reports.items() if one.is_worker))
        hosts = {one.hello.host for one, report in reports.items() if one.is_worker and report.awaited}
        awaited -= {one.number for one in job.workers if one.hello.host in hosts and one.number not in late}
        self._awaited.append(awaited)

    def describe(self, job: JobState | None) -> dict[str, Any]:
        counts = Counter[int | None](number for wave in self._awaited for number in wave)
        workers = [one for one in job.workers if one.present or not job.workers.elasticity] if job else []
        return {
            "generation": job.requests.boundaries.generation if job and job.requests.boundaries else 0,
            **self._store.status(),
            "straggler": _straggler(workers, counts),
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
                self._server_row(shards)
                for shards in sorted(self._store.servers.by_server, key=lambda shards: shards[0].server or 0)
            ],
        }

    def _server_row(self, shards: list[ShardMember]) -> dict[str, Any]:
        rows, first, balancer = list(map(self._row, shards)), shards[0], self._store.balancer
        return {
            "index": first.server,
            **{field: sum(row[field] for row in rows) for field in rows[0] if "bytes" in field},
            "process": first.hello.label,
            "present": all(shard.present for shard in shards),
            "shards": first.hello.shards,
            "address": first.hello.address,
            "stored_bytes": 0 if first.server is None else balancer.primary_bytes[first.server],
            "copied_bytes": 0 if first.server is None else balancer.copy_bytes[first.server],
            "leaving": first.leaving,
        }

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


def _straggler(workers: list[WorkerMember], counts: Counter[int | None]) -> int | None:
    ranked = sorted((counts[one.number], one.rank) for one in workers if one.present and one.rank is not None)
    if len(ranked) < 2:
        return None
    most, rank = ranked.pop()
    typical = statistics.median_low(count for count, _ in ranked)
    return rank if most >= max(_STRAGGLER_WAVES_MIN, 2 * typical + 1) else None
