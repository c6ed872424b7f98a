"""What a server process is started with."""

from dataclasses import dataclass, field
from typing import NamedTuple

from kvserver.core.control.membership import Elasticity
from kvserver.limits import HEARTBEAT_TIMEOUT_S, TIMEOUT_S
from kvserver.transport.address import Address


class ShardOf(NamedTuple):
    """A process's place among those of its server."""

    group: str = ""
    shard: int = 0
    shards: int = 1
    coordinates: bool = False


@dataclass(frozen=True)
class Settings:
    """The flags of `kvserver serve`."""

    bind: Address | None = None
    join: Address | None = None
    workers: int = 1
    elasticity: Elasticity | None = None
    servers: int = 1
    data_port: int = 0
    advertise: Address | None = None
    token: str = field(default="", repr=False)
    timeout_s: float = TIMEOUT_S
    heartbeat_timeout_s: float = HEARTBEAT_TIMEOUT_S
    updater: str = ""
    encrypt: bool | None = None
    """None: a coordinator does, and any other server follows it."""
    outlasts_sigterm: bool = False
    """Whatever signals the workers signals this process too, and they need it in order to save."""
    memory_bytes_max: int | None = None
    metrics: Address | None = None
    relay: str = ""
    """The host whose workers' pushes to sum, in place of holding a shard."""
    parent: int | None = None
    """If this process ends before the job has started, so does the server."""
    journal: int | None = None
    """A descriptor that gets lines of JSON: the rank asked for by each worker that leaves in good order, and
    the error that ends the job."""
    shard_of: ShardOf = field(default_factory=ShardOf)

    @property
    def chosen_port(self) -> int:
        """The port for values, or 0 for any."""
        return self.bind.port if self.join and self.bind else self.data_port
