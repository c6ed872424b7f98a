"""Parts of a coordinator, ready for a test that needs no simulator."""

import itertools

from kvserver.core.balancer import Balancer, ServerShards
from kvserver.core.control.coordinator import Coordinator
from kvserver.core.control.log import RecordLog
from kvserver.core.control.store.catalog import Catalog
from kvserver.core.control.store.memory_budget import MemoryBudget
from kvserver.core.placement import Placer
from kvserver.wire.control import Confirm, Confirmed, JoinServer, JoinWorker


def new_placer(shards):
    """For servers of equal shares, each with these shards. Returns it, and a function that places a key."""
    balancer, numbers = Balancer(1), itertools.count()
    balancer.servers = [ServerShards(str(server), own, 1 / len(shards)) for server, own in enumerate(shards)]
    balancer.server_of = {shard: server for server, own in enumerate(shards) for shard in own}
    placer = Placer(balancer)
    return placer, lambda spec: placer.place((), spec, False, numbers)


def limited_catalog(limit_bytes):
    placer, _ = new_placer([[0]])
    catalog = Catalog(placer, RecordLog())
    catalog.memory = MemoryBudget({0: limit_bytes}, placer.balancer, catalog.needs, False)
    return catalog


def started(worker_hosts, server_hosts):
    """A coordinator whose job runs, and the last message of each kind that it has sent."""
    coordinator, sent = Coordinator(len(worker_hosts), len(server_hosts)), {}
    for rank, host in enumerate(worker_hosts):
        coordinator.receive(b"%d" % rank, JoinWorker(rank, host, "", 10, False, None, mailbox=str(rank)))
    for index, host in enumerate(server_hosts):
        coordinator.receive(b"server %d" % index, JoinServer(host, "", "", b"", not index))
    while mail := coordinator.drain():
        for peer, message in mail:
            sent[type(message)] = message
            if isinstance(message, Confirm):
                coordinator.receive(peer, Confirmed(*message))
    return coordinator, sent


def exchange(coordinator):
    """All that it has to send. Every peer confirms at once."""
    sent = []
    while mail := coordinator.drain():
        sent += mail
        for peer, message in mail:
            if isinstance(message, Confirm):
                coordinator.receive(peer, Confirmed(*message))
    return sent
