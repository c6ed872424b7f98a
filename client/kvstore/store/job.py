"""`Job`: what a front end may know of this worker's job, and tell it. `lowlevel.job` returns it."""

from kvserver.features import Feature, job_features
from kvserver.transport.address import Address
from kvstore.checks import checked_seconds
from kvstore.ops.scopes import Scopes
from kvstore.state.steps import Steps


class Job:
    """All stores and scopes of one job share one."""

    def __init__(self, scopes: Scopes, steps: Steps) -> None:
        self._scopes = scopes
        self._engine = engine = scopes.engine
        start, hello = engine.worker.start, engine.hello
        assert start is not None
        self.steps = steps
        self.features = job_features(
            elastic=engine.worker.elastic, asynchronous=hello.asynchronous, deterministic=hello.deterministic
        )
        """For `require_compatible`."""
        self.is_persistent = start.persistent
        """Whether the store may have keys from earlier jobs."""
        self.on_one_host = not start.link_load_ratio and not start.elastic
        """Whether no value will ever cross a network. False if elastic: workers may join from any host."""

    @property
    def has_plain_rounds(self) -> bool:
        """Whether every round has the same workers, whose pushes may be added in any order."""
        return self.features == (Feature.FIXED_SIZE,)

    @property
    def summing_host(self) -> str | None:
        """This worker's host, unless it has been told not to sum its pushes with others there."""
        return self._engine.hello.host if self._engine.hello.sums_on_host else None

    @property
    def timeout_s(self) -> float:
        return self._engine.waits.timeout_s

    @property
    def host_workers(self) -> int:
        """How many workers share one copy of a dense key on this host's link."""
        return max(len(self._engine.worker.host.members), 1)

    @property
    def is_open(self) -> bool:
        """False once the store is closed, and in a forked child."""
        return not (self._engine.closed or self._engine.forked)

    @property
    def is_solo(self) -> bool:
        """Whether this worker has yet to enter its elastic job, or has left it."""
        return self._engine.worker.solo is not None

    @property
    def is_loading_checkpoint(self) -> bool:
        return self._scopes.is_loading

    @property
    def sent_bytes(self) -> int:
        """All the payload that this worker has sent, after compression and before packing."""
        return sum(link.sent_bytes for link in list(self._engine.worker.transfers.links.values()))

    def remote_servers(self) -> list[Address]:
        """The addresses of the servers on other hosts."""
        return self._engine.remote_servers()

    def set_timeout(self, timeout_s: float) -> None:
        """Change the limit on every later wait."""
        self._engine.waits.timeout_s = checked_seconds("timeout", timeout_s)

    def note_clipping(self, *, waited: bool) -> None:
        """Count a clipped step for `kv.stats()`, and whether it had to wait for all gradients."""
        self._engine.note_clipping(waited)

    def note_stopping(self, stopping: bool) -> None:
        """While `stopping` is set, an elastic job that has too few workers does not wait for more."""
        self._engine.worker.stopping = stopping
