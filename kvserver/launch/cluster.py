"""A job's hosts: connects to them, tries the paths among them, and decides what runs where."""

import itertools
import logging
import threading
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from kvserver.launch.host import Host, HostLost, at_once
from kvserver.launch.job import JobRequest
from kvserver.network.prober import Request
from kvserver.network.survey import Node, Ports, Survey, names_text

logger = logging.getLogger("kvserver")

LOCAL = "localhost"
# A jump host's sshd refuses some logins while ten are unfinished.
_LOGINS_MAX = 8


class JobLayout(NamedTuple):
    """One start of a job."""

    workers: list[Host]
    """By rank."""
    servers: list[Host]
    """By index."""
    nodes: dict[Host, Node]

    @property
    def spans_machines(self) -> bool:
        return len(set(self.nodes.values())) > 1


class Cluster:
    """Use it in a `with` statement, after which nothing that it has started is left."""

    def __init__(self, hosts: Mapping[str, Host]) -> None:
        self.hosts = hosts

    @classmethod
    def local(cls, variables: Mapping[str, str] | None = None) -> "Cluster":
        """This machine alone, under the name `LOCAL`."""
        return cls({LOCAL: Host.local(variables or {})})

    def __enter__(self) -> "Cluster":
        return self

    def __exit__(self, *_: object) -> None:
        at_once(Host.close, self.hosts.values())

    def connect(self, report: Callable[[str], None]) -> list[str]:
        """Connect to all hosts, and return the names of those that fail. `report` hears of each at once."""
        logins = threading.Semaphore(_LOGINS_MAX)

        def connect(host: Host) -> None:
            try:
                with logins:
                    host.connect()
            except HostLost as error:
                report(str(error))

        at_once(connect, [host for host in self.hosts.values() if not host.is_connected])
        return [name for name, host in self.hosts.items() if not host.is_connected]

    def survey(self, port: int) -> tuple[Survey, dict[Host, Node]]:
        """A survey of the connected hosts, and each one's node. Names for the same machine share a node."""
        hosts = [host for host in self.hosts.values() if host.is_connected]
        machines: dict[str, Node] = {}
        for number, host in enumerate(hosts):
            identity = host.facts.identity
            machines.setdefault(identity.machine, Node(number, host.name, identity, host.public_name))

        def ask(requests: Mapping[int, Request]) -> dict[int, Any]:
            results = at_once(lambda number: hosts[number].call("probe", *requests[number]), requests)
            return dict(zip(requests, results, strict=True))

        nodes = {host: machines[host.facts.identity.machine] for host in hosts}
        return Survey(ask, list(machines.values()), Ports(port, "--port {}")), nodes

    def lay_out(self, job: JobRequest, is_restart: bool = False) -> JobLayout:
        """Raises if the job cannot start. An elastic job restarts without hosts that have gone."""
        absent = self.connect(lambda text: logger.error("%s", text))
        workers = [
            self.hosts[name]
            for name, count in job.workers.items()
            if name not in absent
            for _ in range(count)
        ]
        named = [self.hosts[name] for name in job.server_hosts if name not in absent]
        if absent:
            has_servers = len(named if job.server_hosts else set(workers)) >= job.replicas
            if not (is_restart and job.workers_min and len(workers) >= job.workers_min and has_servers):
                raise HostLost(f"the job cannot start without {names_text(absent)}")
            logger.warning("the job starts without %s", names_text(absent))
        candidates = named or list(dict.fromkeys(workers))
        survey, nodes = self.survey(job.port)
        wanted = list(dict.fromkeys(nodes[host] for host in candidates))
        with survey:
            # The others also connect to rank 0, if the script makes a process group.
            survey.find_paths(list(dict.fromkeys([*wanted, nodes[workers[0]]])))
        chosen = survey.choose_servers(wanted, all_needed=bool(named))
        usable = [host for node in chosen for host in candidates if nodes[host] is node]
        count = job.servers or len(usable)
        if count < job.replicas:
            raise HostLost(
                f"--replicas {job.replicas} needs as many servers, and only {usable[0].name} can run one"
            )
        layout = JobLayout(workers, list(itertools.islice(itertools.cycle(usable), count)), nodes)
        working, serving = {nodes[host] for host in workers}, {nodes[host] for host in layout.servers}
        if named and serving.isdisjoint(working) and len(serving) < len(working) and not is_restart:
            logger.info(
                "there are fewer hosts for servers than for workers, so their links limit the job. To share "
                "that load, name the workers' hosts in --server-hosts too."
            )
        return layout
