"""The settings of a server process."""

from dataclasses import dataclass, field
from typing import NamedTuple

from kvserver.core.control.job.workers import Elasticity
from kvserver.limits import HEARTBEAT_TIMEOUT_S, RESTART_WAIT_S, SNAPSHOT_EVERY_S, TIMEOUT_S
from kvserver.transport.address import Address


class ShardOf(NamedTuple):
    """Which of its server's shards a process is."""

    group: str = ""
    shard: int = 0
    shards: int = 1
    coordinates: bool = False


@dataclass(frozen=True)
class Settings:
    """The flags of `kvserver serve`."""

    bind: Address | None = None
    join: Address | None = None
    workers: int | None = 1
    """None: a persistent server takes jobs of any size."""
    persistent: bool = False
    data_dir: str | None = None
    snapshot_every_s: float = SNAPSHOT_EVERY_S
    elasticity: Elasticity | None = None
    servers: int = 1
    replicas: int = 1
    restart_wait_s: float = RESTART_WAIT_S
    data_port: int = 0
    advertise: Address | None = None
    token: str = field(default="", repr=False)
    timeout_s: float = TIMEOUT_S
    heartbeat_timeout_s: float = HEARTBEAT_TIMEOUT_S
    updater: str = ""
    encrypt: bool | None = None
    """With None, a coordinator encrypts, and any other server follows its coordinator."""
    outlasts_sigterm: bool = False
    """Keep serving after the first SIGTERM. The workers get it too, and need the server in order to save."""
    memory_bytes_max: int | None = None
    metrics: Address | None = None
    parent: int | None = None
    """The parent's pid. If the parent exits before the job has started, so does the server."""
    journal: int | None = None
    """A file descriptor to which the coordinator writes lines of JSON.

    They give the requested rank of each worker that leaves cleanly, and at the end the job's error, or null.
    """
    shard_of: ShardOf = field(default_factory=ShardOf)

    @property
    def chosen_port(self) -> int:
        """The data port that the user fixed, or 0 for any free one."""
        return self.bind.port if self.join and self.bind else self.data_port
