"""A store: its servers, keys and clients, and what follows when a server joins, leaves or is lost."""

import functools
import logging
from typing import Any

from kvserver.core.balancer import Balancer, ServerShards
from kvserver.core.control.log import RecordLog
from kvserver.core.control.members import Peer, PresentMembers, ShardMember
from kvserver.core.control.outbox import Outbox
from kvserver.core.control.store.catalog import Catalog
from kvserver.core.control.store.clients import ClientRegistry
from kvserver.core.control.store.memory_budget import MemoryBudget
from kvserver.core.control.store.requests import StoreRequests
from kvserver.core.control.store.servers import Servers
from kvserver.core.placement import Placer, server_shares
from kvserver.errors import KVStoreError, Mismatch, ServerLost
from kvserver.wire.control import Control, Fail, JoinServer, Stop
from kvserver.wire.records import JobRecord, StoreRecord, Witnesses
from kvserver.wire.replicas import LogEntries, NoRoom

logger = logging.getLogger("kvserver")


class CannotLeave(ServerLost):
    """No other server has room for the keys of one that was to leave. It stays."""


class Store:
    def __init__(
        self, servers: int, replicas: int, persistent: bool, durable: bool, whole_keys: bool
    ) -> None:
        self.replicas = replicas
        self.persistent = persistent
        self.durable = durable
        """It has a data directory."""
        self.members = PresentMembers()
        self.outbox = Outbox()
        self.log = RecordLog(is_replicated=replicas > 1)
        self.servers = Servers(servers, self.members, self.log)
        self.balancer = Balancer(replicas)
        self.catalog = Catalog(Placer(self.balancer, whole_keys), self.log)
        self.replica_sets = self.catalog.replica_sets
        self.requests = StoreRequests(self.catalog, self.log, self.outbox.send, persistent)
        self.to_shards: list[Control] = []
        """Messages for all shards. They are sent before those queued for workers and clients."""
        self.clients = ClientRegistry(self.members, self.log, self.outbox, self.requests, self.to_shards)
        self.record: StoreRecord | None = None
        """Set once the store has opened."""
        self.job_record = JobRecord(0)
        """The job that the shards are to serve."""
        self.is_moving = False
        """Whether segments are on their way to other shards."""
        self._worker_hosts: list[str] = []
        self._arrived: list[list[ShardMember]] = []
        self._too_large: set[tuple[int, int]] = set()
        """Each is a hashed table's segment, and a server that has had no room for it."""
        self._is_uneven = False
        self.log.on(StoreRecord, self._apply)
        self.log.on(JobRecord, self._apply_job)

    @property
    def is_committed(self) -> bool:
        """Whether all shards have the newest log, and no message waits for one of them."""
        return not (self.log.has_changes or self.outbox.is_holding)

    @property
    def is_loaded(self) -> bool:
        return self.record is not None and self.record.is_loaded

    @property
    def is_limited(self) -> bool:
        return self.catalog.memory is not None

    def status(self) -> dict[str, Any]:
        sizes, sets = self.balancer.sizes_bytes, self.replica_sets.values() if self.replicas > 1 else ()
        lone = [one for one in sets if not any(replica.complete for replica in one.replicas)]
        return {
            "keys": len(self.catalog),
            "clients": self.clients.user_count,
            "replicas": self.replicas,
            "failovers": self.log.counters["failovers"],
            "moving_bytes": sum(sizes[segment] for segment in self.replica_sets.moving),
            "unprotected_bytes": sum(sizes[one.segment] for one in lone),
        }

    def open(self) -> None:
        """Call it once the first servers have joined."""
        self.servers.number_first()
        is_limited = any(shard.hello.memory_bytes_max for shard in self.servers.shards)
        self.log.append(StoreRecord(self.persistent, is_limited, not self.durable))
        self.log.append(self.job_record)

    def set_loaded(self, is_loaded: bool) -> None:
        assert self.record is not None
        self.log.append(self.record._replace(is_loaded=is_loaded))

    def empty(self) -> None:
        self.requests.models.clear()
        self.catalog.remove(())
        self.catalog.changed.clear()
        self.catalog.needs_whole_save = False

    def fit_to_workers(self, hosts: list[str], workers_max: int, deterministic: bool) -> None:
        """Place and count new keys for a job whose workers are on these hosts."""
        self._worker_hosts = hosts
        self._survey()
        if memory := self.catalog.memory:
            memory.workers, memory.open_pushes = workers_max, workers_max * deterministic

    def advance(self, *, may_add_servers: bool, may_promote: bool) -> None:
        sets = self.replica_sets
        while may_add_servers and self._arrived:
            self._take_in(self._arrived.pop(0))
        if sets.witnesses.groups and self.is_committed:
            self.log.append(Witnesses(()))
        sets.advance(may_promote)
        while self.is_moving and not (sets.moving or sets.witnesses.groups):
            self._finish_moves()
            sets.advance(may_promote)

    # Servers that come and go

    def admit_server(self, peer: Peer, hello: JoinServer) -> None:
        if self.record is None:
            self.servers.admit_first(peer, hello)
            return
        if hello.memory_bytes_max and not self.is_limited:
            raise Mismatch(
                "the job has started without any --max-memory, so it does not count memory. Leave it out."
            )
        if shards := self.servers.admit_late(peer, hello):
            # A shard that has no log would exit with the coordinator, so it gets one before it gets any keys.
            self.outbox.tell(shards if self.log.is_replicated else (), LogEntries(0, whole=True))
            self.outbox.after_confirmation(shards, functools.partial(self._arrived.append, shards))

    def leave(self, shard: ShardMember) -> None:
        """Move all keys off its server, and then let that exit."""
        if self.servers.have_updater:
            raise CannotLeave(f"{shard} was stopped by SIGTERM")
        if not shard.leaving:
            self.servers.set_leaving(self.servers.siblings(shard), True)
            logger.info("%s is handing over its keys", shard)
            self._rearrange()

    def can_spare(self, shard: ShardMember) -> bool:
        """Whether the store can go on without its server, and lose nothing."""
        is_extra, numbers = self.replicas > 1 or shard.late or shard.leaving, self._numbers(shard)
        return not numbers or (
            is_extra and not (self.replica_sets.lost_with(numbers) or self._loses_witnesses(numbers))
        )

    def is_primary(self, shard: ShardMember) -> bool:
        numbers = self._numbers(shard)
        return any(one.primary in numbers for one in self.replica_sets.values())

    def lose(self, shard: ShardMember, error: KVStoreError) -> bool:
        """Go on without its server, if that can be spared."""
        if not self.can_spare(shard):
            return False
        self._fail_over(self.servers.siblings(shard), str(error), Fail.of(error))
        return True

    def empty_without(self, shard: ShardMember, failure: Fail) -> None:
        """Go on without a shard that cannot be spared, by forgetting everything until it is loaded again."""
        for client in list(self.clients.values()):
            self.clients.remove(client, failure)
        self.empty()
        self.set_loaded(False)
        self._remove([shard], failure)
        self._rearrange()

    def explain(self, shard: ShardMember, error: KVStoreError) -> KVStoreError:
        """The error of a store that cannot spare this shard."""
        lost = self.replica_sets.lost_with(self._numbers(shard)) if self.replicas > 1 else []
        return ServerLost(f"{error}. {self._loss_text(lost)}") if lost else error

    def go_on_without(self, lost: list[list[ShardMember]]) -> None:
        """Drop the servers that have not connected to a restarted coordinator. The last one's own is one."""
        shards = [shard for own in lost for shard in own]
        names = " and ".join(str(own[0]) for own in lost) or "nothing"
        cause, numbers = (
            f"{names} did not come back with the coordinator",
            {one.number or 0 for one in shards},
        )
        if segments := self.replica_sets.lost_with(numbers):
            raise ServerLost(f"{cause}. {self._loss_text(segments)}")
        if self._loses_witnesses(numbers):
            raise ServerLost(f"{cause}, and the job could go on there. Restart from a checkpoint.")
        staying = tuple(one.number or 0 for one in self.servers.shards if one not in shards)
        self.replica_sets.add_witnesses([staying])
        self._fail_over(shards, cause, Fail.of(ServerLost(f"{cause}, and the job goes on without it")))
        self._rearrange()

    def note_no_room(self, report: NoRoom) -> None:
        if (shard := self.replica_sets.drop_replica(*report)) is not None:
            self._too_large.add((report.segment, server := self.balancer.server_of[shard]))
            key = self.catalog.key_text_of(report.segment)
            logger.warning("server %d has no room for a copy of %s", server, key)
            self._rearrange()

    def _take_in(self, shards: list[ShardMember]) -> None:
        if all(shard.present for shard in shards):
            self.servers.number_late(shards)
            self._too_large = {pair for pair in self._too_large if pair[1] != shards[0].server}
            logger.info("%s has joined, and takes its share", shards[0])
            self._rearrange()

    def _fail_over(self, shards: list[ShardMember], cause: str, last_message: Fail) -> None:
        self._remove(shards, last_message)
        if numbers := {shard.number for shard in shards if shard.number is not None}:
            promotions = self.replica_sets.promotions
            self.replica_sets.fail_over(numbers)
            if has_promoted := self.replica_sets.promotions > promotions:
                self.log.next_number("failovers")
            logger.warning("%s. The job goes on%s", cause, ", with the copies of its keys" * has_promoted)
            self._rearrange()

    def _finish_moves(self) -> None:
        if leavers := [shard for shard in self.servers.shards if shard.leaving]:
            logger.info("%s has left", ", ".join(one.name for one in leavers if not one.hello.shard))
            self._remove(leavers, Stop())
        if self._is_uneven:
            self._rearrange(evens=True)
            return
        self.is_moving = False
        if lone_bytes := self.status()["unprotected_bytes"]:
            logger.info("%s bytes have no copy, for want of a server", f"{lone_bytes:,}")
        else:
            logger.info("all keys and copies are in their places")

    def _remove(self, shards: list[ShardMember], last_message: Control) -> None:
        self.outbox.tell(shards, last_message)
        for shard in shards:
            self.servers.remove(shard)

    def _rearrange(self, evens: bool = False) -> None:
        """Choose where the segments ought to be. Evening out the load waits until all have their replicas."""
        self._is_uneven, self.is_moving = not evens, True
        if self._survey() and self.catalog.rearrange(self._too_large, evens=evens):
            return
        if leavers := [shard for shard in self.servers.shards if shard.leaving]:
            self.servers.set_leaving(leavers, False)
            self._rearrange()
            raise CannotLeave(
                f"{leavers[0]} was stopped by SIGTERM, and no other server has room for its keys"
            )
        raise ServerLost("no server is left that has room for the keys")

    def _survey(self) -> bool:
        """Tell the balancer which servers take keys, and their shares. Return whether there are any."""
        numbered = self.servers.numbered
        usable = {
            own[0].server or 0: own
            for own in self.servers.by_server
            if own[0].number is not None and not own[0].leaving
        }
        sites = [ServerShards("", (), 0.0)] * (1 + max((one.server or 0 for one in numbered), default=0))
        shares = server_shares(self._worker_hosts, [own[0].hello.host for own in usable.values()])
        for (server, own), share in zip(usable.items(), shares, strict=True):
            sites[server] = ServerShards(own[0].hello.host, [one.number or 0 for one in own], share)
        self.balancer.servers = sites
        self.catalog.machines.set_shards(numbered)
        self.balancer.server_of |= {one.number or 0: one.server or 0 for one in numbered}
        # A server with a limit must not be given more than its share of a key.
        self.catalog.placer.widely = len({site.host for site in sites if site.shards}) > 1 or self.is_limited
        if memory := self.catalog.memory:
            limits = {at: max(one.hello.memory_bytes_max or 0 for one in own) for at, own in usable.items()}
            memory.limits_bytes = {server: limit for server, limit in limits.items() if limit}
        return bool(usable)

    def _numbers(self, shard: ShardMember) -> set[int]:
        return {one.number for one in self.servers.siblings(shard) if one.number is not None}

    def _loses_witnesses(self, numbers: set[int]) -> bool:
        return any(map(numbers.union(self.servers.gone).issuperset, self.replica_sets.witnesses.groups))

    def _loss_text(self, segments: list[int]) -> str:
        return f"All copies of {self.catalog.key_text_of(segments[0])} are lost. Restart from a checkpoint."

    def _apply(self, record: StoreRecord) -> None:
        self.record = record
        self.catalog.placer.whole_keys |= self.servers.have_updater
        if record.is_limited and self.catalog.memory is None:
            self.catalog.memory = MemoryBudget({}, self.balancer, self.catalog.needs, self.persistent)
        self._survey()

    def _apply_job(self, record: JobRecord) -> None:
        self.job_record = record
