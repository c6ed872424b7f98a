"""Builds the messages that describe the store and its job to each shard, worker and client."""

from collections import Counter

from kvserver.core.control.job.job import JobState
from kvserver.core.control.members import AnyMember, ShardMember
from kvserver.core.control.store.store import Store
from kvserver.limits import FIRST_SHARD, MIB, RING_BYTES_MAX, RING_BYTES_MIN
from kvserver.wire.control import Admit, Serve, Start
from kvserver.wire.replicas import Route
from kvserver.wire.tickets import sender_secret


class StartMessages:
    """It describes one moment. `job` is the one in the store's `job_record`, or None between jobs."""

    def __init__(self, store: Store, job: JobState | None) -> None:
        self._store, self._job, self._record = store, job, store.job_record
        self._shards = store.servers.numbered
        self._workers = job.workers if job else []
        first = range(self._record.first_workers)
        self._neighbours = job.workers.neighbours(first, store.servers) if job else {}
        self._on_host = job.workers.on_host if job else Counter[str]()
        self._ranks_given = Counter[str]()
        self._load_ratio = self._link_load_ratio()

    def serve(self, shard: ShardMember) -> Serve:
        store, record, workers, host = self._store, self._record, self._workers, shard.hello.host
        first, number = record.first_workers, shard.number or 0
        admitted = tuple(one for one in sorted(self._job.workers.active) if one >= first) if self._job else ()
        hello = workers[0].hello if workers else None
        return Serve(
            number=number,
            workers=first,
            near=tuple(one for one in (*range(first), *admitted) if workers[one].hello.host == host),
            deterministic=bool(hello and hello.deterministic),
            asynchronous=bool(hello and hello.asynchronous),
            max_staleness=hello.max_staleness if hello else None,
            elastic=bool(record.workers_min),
            ring_bytes=self._ring_bytes(shard),
            server=number if shard.server is None else shard.server,
            job=record.number,
            persistent=store.persistent,
            undo=record.undo,
            replicated=store.replicas > 1,
            admitted=admitted,
            left=tuple(rank for rank, one in enumerate(workers) if not one.present),
        )

    def admit(self, shard: ShardMember, newcomers: tuple[int, ...]) -> Admit:
        near = tuple(one for one in newcomers if self._workers[one].hello.host == shard.hello.host)
        return Admit(newcomers, near, self._ring_bytes(shard))

    def start(self, member: AnyMember) -> Start:
        """For a client or a worker. Call it for a job's first workers in the order of rank."""
        store, host, sender = self._store, member.hello.host, self._sender_number(member)
        start = Start(sender, 0, 0, self.routes(member), (), store.servers.have_updater)
        start = start._replace(persistent=store.persistent, resends=True)
        if member.is_client or self._job is None:
            return start
        # Until a worker that comes late has entered, it acts as the last rank.
        is_late = sender >= self._record.first_workers
        self._ranks_given[host] += 1
        return start._replace(
            local_rank=(self._on_host if is_late else self._ranks_given)[host] - 1,
            workers=self._on_host.total() if is_late else self._record.first_workers,
            neighbours=self._neighbours.get(sender, ()),
            elastic=bool(self._record.workers_min),
            late=is_late,
            link_load_ratio=self._load_ratio,
            job=self._record.number,
            resends=self._job.resends,
            replicated=store.replicas > 1,
            durable=store.durable,
        )

    def routes(self, member: AnyMember) -> tuple[Route, ...]:
        """Shards and clients outlast jobs, and use no shared memory."""
        sender, is_in_job = self._sender_number(member), not (member.is_shard or member.is_client)
        routes = []
        for shard in self._shards:
            hello, near = shard.hello, is_in_job and shard.hello.host == member.hello.host
            secret = sender_secret(hello.secret, sender, self._record.number * is_in_job)
            ring_bytes = self._ring_bytes(shard) * near
            routes.append(
                Route(
                    shard.name,
                    hello.address,
                    near,
                    hello.mailbox * near,
                    secret,
                    ring_bytes,
                    shard.number or 0,
                )
            )
        return tuple(routes)

    def _sender_number(self, member: AnyMember) -> int:
        return (member.number or 0) + FIRST_SHARD * member.is_shard

    def _ring_bytes(self, shard: ShardMember) -> int:
        """The shared memory, each way, between a shard and each of the workers on its host."""
        neighbours = self._on_host[shard.hello.host] * max(shard.hello.shards, 1)
        share_bytes = 2 * RING_BYTES_MAX // MIB // max(neighbours, 2) * MIB
        return max(share_bytes, RING_BYTES_MIN) if shard.hello.mailbox else 0

    def _link_load_ratio(self) -> float:
        """The load on the busiest link, relative to the least that more servers allow. 0 on one host."""
        pushes = +self._on_host
        for group in set(self._neighbours.values()):
            if (host := self._workers[group[0].number].hello.host) in pushes:
                pushes[host] = max(pushes[host] - len(group) + 1, 1)
        held: dict[str, float] = {}
        for host, shards, share in self._store.balancer.servers:
            if shards:
                held[host] = held.get(host, 0.0) + share
        if len(hosts := pushes.keys() | held.keys()) < 2:
            return 0.0
        total = pushes.total()
        loads = [
            pushes[host] * (1 - held.get(host, 0.0)) + (total - pushes[host]) * held.get(host, 0.0)
            for host in hosts
        ]
        return max(loads) / max(pushes.values(), default=1)
