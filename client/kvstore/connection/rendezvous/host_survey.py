"""Surveys the network among the hosts of torchrun, MPI or Slurm. A host's lowest rank stands for it."""

import contextlib
from collections.abc import Callable, Iterator

from kvserver.deadline import Deadline
from kvserver.network.prober import Identity, Prober
from kvserver.network.survey import Node, Ports, Survey
from kvserver.transport.interfaces import fixed_port
from kvstore.connection.rendezvous.address_exchange import AddressExchange, ServerInfo, WorkerInfo
from kvstore.connection.rendezvous.launchers import find_launch

# How much longer the workers of `kvstore check` wait, once all have met.
_CHECK_S = 60.0


@contextlib.contextmanager
def probing(exchange: AddressExchange) -> Iterator[None]:
    """Let rank 0 use this worker in a survey."""
    with contextlib.closing(Prober(exchange.own.address)) as prober:
        exchange.handlers |= prober.requests
        yield


def survey_of(exchange: AddressExchange, everyone: list[WorkerInfo]) -> Survey:
    """On rank 0. A node's number is its lowest rank."""
    nodes: dict[str, Node] = {}
    names = {one.host: one.hostname for one in everyone}
    are_distinct = len(set(names.values())) == len(names)
    for rank, one in enumerate(everyone):
        name = one.hostname if are_distinct else f"{one.hostname} (rank {rank})"
        nodes.setdefault(one.host, Node(rank, name, Identity(one.host, one.hostname, one.address)))
    nodes[everyone[0].host].public_name = lambda: exchange.store.master or ""
    return Survey(exchange.ask, list(nodes.values()), Ports(fixed_port(), "KV_PORT={}"))


def survey_launched_hosts(timeout_s: float, work: Callable[[Survey, list[str]], None]) -> None:
    """Meet the launcher's other workers, and start no server. All of them must call this.

    Rank 0 runs `work`, with the survey and the host names that the user has given the launcher.
    """
    launch, deadline = find_launch(), Deadline(timeout_s)
    assert launch is not None
    exchange = AddressExchange(launch, deadline)

    def extend_deadline() -> None:
        deadline.timeout_s += _CHECK_S

    exchange.handlers["begin_check"] = extend_deadline
    with probing(exchange):
        if launch.rank:
            exchange.check_in()
            return
        with exchange.collected() as everyone:
            exchange.ask({rank: ["begin_check"] for rank in range(launch.workers)})
            with survey_of(exchange, everyone) as survey:
                work(survey, list(filter(None, [exchange.store.master])))
            for rank in range(1, launch.workers):
                exchange.reply(rank, ServerInfo())
        exchange.await_readers()
