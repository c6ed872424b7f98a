"""What a launcher is asked to run."""

from typing import NamedTuple


class JobRequest(NamedTuple):
    command: list[str]
    workers: dict[str, int]
    """How many run on each host, in the order of their ranks."""
    server_hosts: list[str]
    """With none, the servers are on those of the workers' hosts that all can reach."""
    servers: int | None = None
    """By default, one on each of those hosts."""
    workers_min: int | None = None
    """Set for an elastic job."""
    replicas: int = 1
    port: int = 0
    """The coordinator's. If it is fixed, and the job spans machines, values use the ports after it."""
    max_restarts: int = 0

    @property
    def host_names(self) -> list[str]:
        return list(dict.fromkeys([*self.server_hosts, *self.workers]))
