"""Tells the members what has changed, in an order that is safe. Each step waits until the last is confirmed.

1. The shards get the log's new records, so nobody acts on a decision that a later coordinator would not find.
2. The workers hear which shards are gone, since a dropped shard may be all that a later coordinator finds.
3. The shards hear of new jobs, clients and replica sets.
4. Workers and clients hear of those too, and get their answers. So none reaches a shard that is unprepared.
"""

from collections.abc import Sequence

from kvserver.core.control.job.job import JobState
from kvserver.core.control.members import AnyMember, Peer
from kvserver.core.control.outbox import Mail
from kvserver.core.control.start_messages import StartMessages
from kvserver.core.control.store.store import Store
from kvserver.core.placement import joined
from kvserver.wire.control import Admit, AdmitClient, Control, Left
from kvserver.wire.keys import Free
from kvserver.wire.replicas import Placement, ShardsGone


class Announcer:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._outbox = store.outbox
        self._has_log: set[Peer] = set()
        self._gone_told = self._server_changes_told = 0
        self._state_told: tuple[int, ...] | None = None

    @property
    def has_told_of_gone(self) -> bool:
        """Whether the shards that are left know of all that have gone. Until then, the store stands still."""
        return self._gone_told == len(self._store.servers.gone)

    @property
    def has_undone(self) -> bool:
        """Whether all shards have undone the last job's unfinished rounds."""
        record, shards = self._store.job_record, self._store.servers.numbered
        return not record.undo or (
            not self._outbox.is_blocked and all(one.job == record.number for one in shards)
        )

    def drain(self, job: JobState | None) -> Mail:
        """Return what may be sent now."""
        store, outbox, mail = self._store, self._outbox, []
        if store.log.is_replicated and store.record is not None:
            mail += self._replicate_log()
            if not (self.has_told_of_gone or outbox.is_blocked):
                self._gone_told, workers = len(store.servers.gone), job.workers.present if job else []
                mail += [(one.peer, ShardsGone(tuple(store.servers.gone))) for one in workers]
                mail += outbox.block_on(workers)
        mail += outbox.release()
        if not outbox.is_holding:
            outbox.queue(self._stages(job if store.job_record.first_workers else None))
            mail += outbox.release()
        return mail + outbox.take_urgent()

    def _replicate_log(self) -> Mail:
        log, shards = self._store.log, self._store.servers.numbered
        if not log.has_changes:
            return []
        changes, has_log, self._has_log = log.take_changes(), self._has_log, {one.peer for one in shards}
        mail: Mail = [(one.peer, changes if one.peer in has_log else log.whole()) for one in shards]
        return mail + self._outbox.block_on(shards)

    def _stages(self, job: JobState | None) -> list[tuple[Mail, Sequence[AnyMember]]]:
        store, sets = self._store, self._store.replica_sets
        state = store.job_record.number, store.members.changes, store.servers.changes
        pieces = store.catalog.freed_pieces
        has_news = state != self._state_told or sets.has_changes or sets.freed or pieces or store.to_shards
        if store.record is None or not has_news:
            return []
        messages, changes = StartMessages(store, job), sets.take_changes()
        free = [Free(tuple(sets.freed), joined(pieces))] if sets.freed or pieces else []
        new_clients = [client for client in store.clients.values() if client.job is None]
        stages: list[Mail] = [[], []]
        for shard in (shards := store.servers.numbered):
            clients = store.clients.values() if shard.job is None else new_clients
            news = self._news(shard, messages, changes)
            news += [AdmitClient(client.number or 0, client.hello.role) for client in clients]
            for message in store.to_shards:
                news.append(
                    messages.admit(shard, message.newcomers) if isinstance(message, Admit) else message
                )
            stages[0] += [(shard.peer, message) for message in news + free]
        for sender in [*(job.workers.present if job else ()), *store.clients.values()]:
            news = self._news(sender, messages, changes)
            if job and sender.is_worker and job.workers.on_host[sender.hello.host] > 1:
                news += free  # It may have a share of those segments.
            stages[1] += [(sender.peer, message) for message in news]
        self._state_told, self._server_changes_told = state, store.servers.changes
        sets.freed.clear()
        pieces.clear()
        store.to_shards.clear()
        return [(stages[0], _confirming(stages[0], shards)), (stages[1], ())]

    def _news(self, member: AnyMember, messages: StartMessages, changes: Placement) -> list[Control]:
        store, is_new, number = self._store, member.job is None, self._store.job_record.number
        news: list[Control] = []
        if member.job != number and member.is_shard:
            news.append(messages.serve(member))
        if is_new and not member.is_shard:
            news.append(messages.start(member))
        if is_new and member.is_worker and store.log.is_replicated and store.servers.gone:
            news.append(ShardsGone(tuple(store.servers.gone)))
        member.job = number
        # A restarted coordinator does not know who has heard what.
        placement = store.replica_sets.whole() if is_new or self._state_told is None else changes
        if not member.is_shard:
            moved = tuple(
                one._replace(replicas=(), frozen=False) for one in placement.replica_sets if one.term
            )
            placement = placement._replace(replica_sets=moved)
        needs_peers = is_new and member.is_shard and store.replicas > 1
        if needs_peers or self._server_changes_told != store.servers.changes:
            placement = placement._replace(routes=messages.routes(member))
        return [*news, placement] if placement.replica_sets or placement.freed or placement.routes else news


def _confirming(mail: Mail, members: Sequence[AnyMember]) -> Sequence[AnyMember]:
    """Nothing depends on their having freed a segment, or having heard that someone has left."""
    return members if any(not isinstance(message, Free | Left) for _, message in mail) else ()
