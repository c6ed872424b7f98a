"""Builds the messages that describe the job to each worker, server and relay when it starts."""

from collections import Counter
from collections.abc import Iterator

from kvserver.core.control.key_catalog import Catalog
from kvserver.core.control.membership import AnyMember, Member, Membership
from kvserver.core.control.memory_budget import MemoryBudget
from kvserver.core.holders import Site
from kvserver.core.placement import Placer, server_shares
from kvserver.limits import FIRST_SHARD
from kvserver.wire.books import JobRecord
from kvserver.wire.control import JoinServer, JoinWorker, Serve, Start
from kvserver.wire.replicas import Route
from kvserver.wire.tickets import sender_secret


class StartMessages:
    def __init__(
        self,
        members: Membership,
        job: int = 0,
        persistent: bool = False,
        replicas: int = 1,
        record: JobRecord | None = None,
    ) -> None:
        """Create it once the members are numbered. Workers that join later are newcomers."""
        self._job, self._persistent, self._replicas = job, persistent, replicas
        self._members = members
        self.keeps = replicas > 1
        self.record = record or JobRecord(
            members.workers_wanted,
            members.elasticity.workers_min if members.elasticity else 0,
            len(members.workers),
            len(members.servers),
            any(server.hello.memory_bytes_max for server in members.servers),
        )
        self._initial_workers = members.workers[: self.record.first_workers]
        self.updater = bool(members.servers[0].hello.updater)
        self._survey()

    def _survey(self) -> None:
        """Note the servers that take keys, by index, and the share of each."""
        members = self._members
        usable = {
            own[0].server or 0: own
            for own in members.shards
            if own[0].number is not None and not own[0].leaving
        }
        self._sites = [Site("", ())] * (1 + max((shard.server or 0 for shard in members.servers), default=0))
        self.shares = [0.0] * len(self._sites)
        hosts = [own[0].hello.host for own in usable.values()]
        shares = server_shares([worker.hello.host for worker in members.present_workers], hosts)
        for (server, own), host, share in zip(usable.items(), hosts, shares, strict=True):
            self._sites[server], self.shares[server] = Site(host, [one.number or 0 for one in own]), share
        limits = {
            server: max(one.hello.memory_bytes_max or 0 for one in own) for server, own in usable.items()
        }
        self._limits_bytes = {server: limit for server, limit in limits.items() if limit}

    def catalog(self, whole_keys: bool) -> Catalog:
        # A server with a limit must not be given more than its share of a key.
        widely = len({site.host for site in self._sites if site.shards}) > 1 or self.record.limited
        placer = Placer(self.shares, whole_keys or self.updater, self._sites, widely, self._replicas)
        placer.holders.server_of |= {one.number or 0: one.server or 0 for one in self._members.servers}
        budget = (
            MemoryBudget(self._limits_bytes, placer.holders, self._persistent)
            if self.record.limited
            else None
        )
        return Catalog(placer, budget, self._members.ledger)

    def update(self, catalog: Catalog) -> bool:
        """Call it when servers have come or gone. Return whether any is left that takes keys."""
        self._survey()
        catalog.placer.holders.set_sites(self._sites)
        if catalog.memory:
            catalog.memory.limits_bytes = self._limits_bytes
        self.adjust(catalog)
        return any(self.shares)

    def adjust(self, catalog: Catalog) -> None:
        """Fit the placing and the counting of new keys to this job's workers."""
        catalog.placer.shares = self.shares
        if memory := catalog.memory:
            memory.workers = self._members.workers_wanted
            memory.open_pushes = memory.workers * self._initial_workers[0].hello.deterministic

    def for_servers(self) -> Iterator[tuple[AnyMember, Serve]]:
        """The `Serve` message for each shard and each relay."""
        for server in self._members.servers + self._members.relays:
            yield server, self._serve(server)

    def for_late(self, shard: Member[JoinServer]) -> Serve:
        members, first = self._members, self.record.first_workers
        admitted = tuple(number for number in sorted(members.active) if number >= first)
        near = tuple(one for one in admitted if members.workers[one].hello.host == shard.hello.host)
        left = tuple(number for number, worker in enumerate(members.workers) if not worker.present)
        serve = self._serve(shard)
        return serve._replace(near=serve.near + near, late=True, admitted=admitted, left=left)

    def _serve(self, server: Member[JoinServer]) -> Serve:
        members, number = self._members, server.number or 0
        groups = tuple(members.relayed[relay.hello.host] for relay in members.relays)
        near = tuple(
            sender for sender, one in enumerate(self._senders()) if one.hello.host == server.hello.host
        )
        workers, shards = self.record.first_workers, self.record.first_shards
        mode: tuple[bool, bool, int | None, bool] = False, False, None, False
        if self._initial_workers:
            first = self._initial_workers[0].hello
            mode = first.deterministic, first.asynchronous, first.max_staleness, bool(members.elasticity)
        own = members.ring_bytes(server), number if server.server is None else server.server
        serve = Serve(number, workers, shards, groups, near, *mode, *own, self._job, self._persistent)
        return serve._replace(replicated=self._replicas > 1 and not server.hello.relays)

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
        routes = self.routes_of_client(number)
        return Start(number, 0, 0, routes, False, self.updater, limited=self.record.limited, resends=True)

    def routes_of_client(self, number: int) -> tuple[Route, ...]:
        return tuple(self._route(shard, number, 0, None) for shard in self._shards())

    def routes_of(self, member: AnyMember) -> tuple[Route, ...]:
        members, sender, host = self._members, member.number or 0, member.hello.host
        if isinstance(member.hello, JoinWorker):
            relays = [relay for relay in members.relays if relay.hello.host == host]
            return tuple(self._route(shard, sender, self._job, host) for shard in self._shards() + relays)
        if member.hello.relays:
            sender += self.record.first_workers - self.record.first_shards
            return tuple(self._route(shard, sender, self._job, host) for shard in self._shards())
        return tuple(self._route(shard, FIRST_SHARD + sender, 0, None) for shard in self._shards())

    def _route(self, shard: Member[JoinServer], sender: int, job: int, host: str | None) -> Route:
        """Without a `host`, the sender uses no shared memory."""
        hello, near = shard.hello, shard.hello.host == host
        name, secret = (
            "its host's relay" if hello.relays else shard.name,
            sender_secret(hello.secret, sender, job),
        )
        ring_bytes = self._members.ring_bytes(shard) if near else 0
        return Route(name, hello.address, near, hello.mailbox * near, secret, ring_bytes, shard.number or 0)

    def _shards(self) -> list[Member[JoinServer]]:
        return [shard for shard in self._members.servers if shard.number is not None]

    def _senders(self) -> list[AnyMember]:
        return [*self._initial_workers, *self._members.relays]

    def _start(self, member: AnyMember, sender: int, local_rank: int, workers: int) -> Start:
        members = self._members
        relayed = members.relayed.get(member.hello.host, ()) if isinstance(member.hello, JoinWorker) else ()
        return Start(
            sender,
            local_rank,
            workers,
            self.routes_of(member),
            bool(relayed),
            self.updater,
            bool(members.elasticity),
            limited=self.record.limited,
            relayed_workers=max(len(relayed), 1),
            job=self._job,
            resends=self.keeps,
            replicated=self._replicas > 1,
        )

    def _link_load_ratio(self) -> float:
        """The load on the busiest link, relative to the least that more servers allow. 0 on one host."""
        members = self._members
        pushes = +members.on_host
        pushes.update({host: 1 - pushes[host] for host in members.relayed})
        held: dict[str, float] = {}
        for (host, shards), share in zip(self._sites, self.shares, strict=True):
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
