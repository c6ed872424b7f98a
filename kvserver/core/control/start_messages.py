"""Builds the messages that describe the job to each worker, server and relay when it starts."""

from collections import Counter
from collections.abc import Iterator

from kvserver.core.control.key_catalog import Catalog
from kvserver.core.control.membership import AnyMember, Membership
from kvserver.core.control.memory_budget import MemoryBudget
from kvserver.core.placement import Placer, server_shares
from kvserver.wire.control import JoinWorker, Route, Serve, Start
from kvserver.wire.tickets import sender_secret


class StartMessages:
    def __init__(self, members: Membership, job: int = 0, persistent: bool = False) -> None:
        """Create it once the members are numbered. Workers that join later are newcomers."""
        self._job, self._persistent = job, persistent
        self._members = members
        self._initial_workers = list(members.workers)
        self.updater = bool(members.servers[0].hello.updater)
        self._server_hosts = server_hosts = [shards[0].hello.host for shards in members.shards]
        self.shares = server_shares([worker.hello.host for worker in members.workers], server_hosts)

    def catalog(self, whole_keys: bool) -> Catalog:
        shards = self._members.shards
        limits_bytes = {
            server: limit
            for server, (first, *_) in enumerate(shards)
            if (limit := first.hello.memory_bytes_max)
        }
        placer = Placer(
            self.shares,
            whole_keys or self.updater,
            [[shard.number or 0 for shard in own] for own in shards],
            # A server with a limit must not be given more than its share of a key.
            widely=len(set(self._server_hosts)) > 1 or bool(limits_bytes),
        )
        budget = MemoryBudget(limits_bytes, placer.server_of, self._persistent) if limits_bytes else None
        return Catalog(placer, budget)

    def adjust(self, catalog: Catalog) -> None:
        """Fit the placing and the counting of new keys to this job's workers."""
        catalog.placer.shares = self.shares
        if memory := catalog.memory:
            memory.workers = self._members.workers_wanted
            memory.open_pushes = memory.workers * self._initial_workers[0].hello.deterministic

    def for_servers(self) -> Iterator[tuple[AnyMember, Serve]]:
        """The `Serve` message for each shard and each relay."""
        members = self._members
        groups = tuple(members.relayed[relay.hello.host] for relay in members.relays)
        hosts = [member.hello.host for member in self._senders()]
        workers, servers = len(self._initial_workers), len(members.servers)
        mode: tuple[bool, bool, int | None, bool] = False, False, None, False
        if self._initial_workers:
            first = self._initial_workers[0].hello
            mode = first.deterministic, first.asynchronous, first.max_staleness, bool(members.elasticity)
        for number, server in enumerate(members.servers + members.relays):
            near = tuple(sender for sender, host in enumerate(hosts) if host == server.hello.host)
            own = members.ring_bytes(server), number if server.server is None else server.server
            yield (
                server,
                Serve(number, workers, servers, groups, near, *mode, *own, self._job, self._persistent),
            )

    def for_senders(self) -> Iterator[tuple[AnyMember, Start]]:
        """The `Start` message for each initial worker and each relay."""
        on_host, link_load_ratio = Counter[str](), self._link_load_ratio()
        for sender, member in enumerate(self._senders()):
            start = self._start(member, sender, on_host[member.hello.host], len(self._initial_workers))
            yield member, start._replace(link_load_ratio=link_load_ratio)
            on_host[member.hello.host] += 1

    def for_newcomer(self, newcomer: AnyMember, number: int) -> Start:
        """The `Start` message for a late worker. Until it has entered, it acts as the last rank."""
        on_host = self._members.on_host
        start = self._start(newcomer, number, on_host[newcomer.hello.host] - 1, on_host.total())
        return start._replace(late=True, link_load_ratio=self._link_load_ratio())

    def for_client(self, number: int) -> Start:
        routes = tuple(
            Route(one.name, one.hello.address, False, "", sender_secret(one.hello.secret, number, 0))
            for one in self._members.servers
        )
        return Start(number, 0, 0, routes, False, self.updater, limited=self._limited)

    @property
    def _limited(self) -> bool:
        return any(server.hello.memory_bytes_max for server in self._members.servers)

    def _senders(self) -> list[AnyMember]:
        return [*self._initial_workers, *self._members.relays]

    def _start(self, member: AnyMember, sender: int, local_rank: int, workers: int) -> Start:
        members = self._members
        relay = members.relay_of(member) if isinstance(member.hello, JoinWorker) else None
        routes = tuple(
            Route(
                "its host's relay" if server is relay else server.name,
                server.hello.address,
                server.hello.host == member.hello.host,
                server.hello.mailbox,
                sender_secret(server.hello.secret, sender, self._job),
                members.ring_bytes(server),
            )
            for server in [*members.servers, *([relay] if relay else [])]
        )
        job = self.updater, bool(members.elasticity)
        start = Start(
            sender, local_rank, workers, routes, bool(relay), *job, limited=self._limited, job=self._job
        )
        return start._replace(relayed_workers=len(members.relayed[member.hello.host])) if relay else start

    def _link_load_ratio(self) -> float:
        """The load on the busiest link, relative to the least that more servers allow. 0 on one host."""
        members = self._members
        pushes = +members.on_host
        pushes.update({host: 1 - pushes[host] for host in members.relayed})
        held: dict[str, float] = {}
        for host, share in zip(self._server_hosts, self.shares, strict=True):
            held[host] = held.get(host, 0.0) + share
        if len(hosts := pushes.keys() | held.keys()) < 2:
            return 0.0
        total = pushes.total()
        loads = [
            pushes[host] * (1 - held.get(host, 0.0)) + (total - pushes[host]) * held.get(host, 0.0)
            for host in hosts
        ]
        return max(loads) / max(pushes.values(), default=1)
