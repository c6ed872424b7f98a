"""Chooses which end to give up when a member cannot reach a shard, though both reach the coordinator."""

import logging

from kvserver.core.control.job.job import JobState
from kvserver.core.control.members import AnyMember, ShardMember
from kvserver.core.control.store.store import CannotLeave, Store
from kvserver.errors import ServerLost

logger = logging.getLogger("kvserver")


class Partitions:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._losers: dict[frozenset[str], str] = {}
        """All members of two hosts report their loss of each other, and the same host must lose each time."""

    def drop_a_server(self, job: JobState | None, reporter: AnyMember, shard: ShardMember, text: str) -> bool:
        """Go on without the server at one end, if that is best. If not, the failure is the reporter's own."""
        store, error = self._store, ServerLost(text)
        for late in (one for one in reversed(store.servers.shards) if one.late and one in (reporter, shard)):
            if not store.is_primary(late) and store.lose(late, error):
                return True
        if store.replicas == 1 or (job and reporter.is_worker and reporter.number not in job.workers.active):
            return False
        for end in self._ends(reporter, shard):
            if not end.is_shard:
                if job and job.can_spare(end) and len(job.workers.active) > job.workers.wanted_min:
                    return False
            elif not end.hello.coordinates and store.lose(end, error):
                return True
            elif not (end.hello.coordinates or reporter.is_shard):
                return self._hand_over(end, text)
        return False

    def _hand_over(self, shard: ShardMember, text: str) -> bool:
        """It has some value's only copy, which the other servers can still fetch."""
        logger.warning("%s", text)
        try:
            self._store.leave(shard)
        except CannotLeave:
            return False
        return True

    def _ends(self, reporter: AnyMember, shard: AnyMember) -> list[AnyMember]:
        """Both, with the one to give up first."""
        own, other = reporter.hello.host, shard.hello.host
        # Of two hosts that are alike the server's loses, since a job misses a server less than a worker.
        loser = self._losers.setdefault(frozenset((own, other)), max(other, own, key=self._suspicion))
        return [reporter, shard] if loser == own else [shard, reporter]

    def _suspicion(self, host: str) -> int:
        if any(one.hello.coordinates and one.hello.host == host for one in self._store.servers.shards):
            return -1
        return sum(host in pair for pair in self._losers)
