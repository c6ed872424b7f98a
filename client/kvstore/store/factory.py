"""`create`, and the life of a process's connection to its job."""

import atexit
import logging
import multiprocessing.util
import sys
import threading

from kvserver.errors import KVStoreError, Mismatch
from kvserver.limits import HEARTBEAT_TIMEOUT_S, TICK_S, TIMEOUT_S
from kvserver.transport.address import host_id, process_label
from kvserver.wire.control import JoinWorker
from kvstore.data.arguments import checked_count, checked_seconds
from kvstore.engine.base import Engine
from kvstore.engine.local import LocalEngine
from kvstore.engine.remote import RemoteEngine
from kvstore.job.deadline import Deadline
from kvstore.job.discovery import discover
from kvstore.store.api import KVStore

logger = logging.getLogger("kvstore")

_TYPES = {
    "local": "local",
    "local_allreduce_cpu": "local",
    "local_update_cpu": "local",
    "device": "device",
    "local_allreduce_device": "device",
    "dist_sync": "dist_sync",
    "dist_async": "dist_async",
    "dist": "dist_sync",
    "dist_device_sync": "dist_sync",
    "dist_sync_device": "dist_sync",
}
# At exit we cannot always tell success from failure, so pushes get only this long to make progress.
_EXIT_STALLED_S = 30.0


class _Connection:
    """An engine, which closes with the last store that uses it, or at exit."""

    def __init__(self, engine: Engine) -> None:
        self.engine = engine
        self._stores = 0
        self._at_exit = None
        if isinstance(engine, RemoteEngine):
            _open.append(self)
            # A `multiprocessing` child runs only these when it ends.
            self._at_exit = multiprocessing.util.Finalize(None, self._exit, exitpriority=0)

    @property
    def usable(self) -> bool:
        return not (self.engine.closed or self.engine.forked)

    @property
    def in_a_job(self) -> bool:
        return isinstance(self.engine, RemoteEngine) and not self.engine.closed

    def check_fits(self, wanted: JoinWorker) -> None:
        """That a second store with these settings can share it."""
        self.engine.check()
        joined = self.engine.hello
        if wanted.deterministic and not joined.deterministic:
            raise Mismatch("this process has already joined its job, without deterministic=True")
        if wanted.asynchronous != joined.asynchronous or wanted.max_staleness not in (
            None,
            joined.max_staleness,
        ):
            raise Mismatch("this process has already joined its job, with another type or max_staleness")

    def store(self, type: str) -> KVStore:
        self._stores += 1
        return KVStore(self.engine, type, release=self._release)

    def _release(self) -> None:
        self._stores -= 1
        if not self._stores:
            if self._at_exit is not None:
                self._at_exit.cancel()
                _open.remove(self)
            self.engine.close()

    def _exit(self) -> None:
        interactive = hasattr(sys, "ps1")
        cause = sys.exc_info()[1] or (None if interactive else getattr(sys, "last_value", None))
        if cause is not None and not (isinstance(cause, SystemExit) and not cause.code):
            self.engine.abort(cause)
        try:
            self.engine.close(_EXIT_STALLED_S)
        except KVStoreError as error:
            logger.error("at exit: %s: %s", type(error).__name__, error)


_open: list[_Connection] = []


@atexit.register
def _close_all() -> None:
    """Registered on import, it runs after the script's own functions, which may still save."""
    for connection in _open[::-1]:
        connection._exit()


_lock = threading.RLock()
_own: _Connection | None = None
"""The process's connection to its job."""


def create(
    type: str = "dist_sync",
    *,
    address: str | None = None,
    rank: int | None = None,
    token: str | None = None,
    deterministic: bool = False,
    max_staleness: int | None = None,
    timeout: float = TIMEOUT_S,
    heartbeat_timeout: float = HEARTBEAT_TIMEOUT_S,
) -> KVStore:
    """Join the job, and return once all of its workers and servers have.

    The job is at `address`, or else `KV_ADDRESS`, or else is the launcher's (torchrun, MPI, Slurm), or else
    is this process alone. The types "local" and "device" always stay in this process.

    Args:
        rank: Default: `KV_RANK`, then the launcher's, then one that is assigned.
        token: The secret of the job at that address. Default: `KV_TOKEN`.
        deterministic: Add in order of rank, so that runs repeat bit for bit. Costs the servers memory.
        max_staleness: For "dist_async": hold back a worker more than this many pushes ahead of the slowest.
        timeout: The limit in seconds on this call as a whole, and on every later wait.
        heartbeat_timeout: How many seconds a silent peer counts as alive.
    """
    global _own
    kind = _TYPES.get(type.strip().lower()) if isinstance(type, str) else None
    if kind is None:
        raise Mismatch(f"unknown store type {type!r}. The known ones are {', '.join(_TYPES)}.")
    timeout_s = checked_seconds("timeout", timeout)
    hello = _hello(kind, heartbeat_timeout, deterministic, max_staleness)
    if kind in ("local", "device"):
        return _Connection(LocalEngine(hello, timeout_s)).store(kind)
    with _lock:
        # A process is one worker, however many parts of it ask for a store.
        if address is None and rank is None and _own and _own.in_a_job:
            _own.check_fits(hello)
            return _own.store(kind)
    connection = _Connection(_join(hello, address, rank, token, timeout_s))
    with _lock:
        _own = connection
        return connection.store(kind)


def join_another(
    address: str, rank: int, token: str, timeout_s: float, heartbeat_timeout_s: float
) -> KVStore:
    """A "dist_sync" store of the job at `address`, which does not become the process's own."""
    hello = _hello("dist_sync", heartbeat_timeout_s, deterministic=False, max_staleness=None)
    return _Connection(_join(hello, address, rank, token, timeout_s)).store("dist_sync")


def default_store() -> KVStore:
    """The process's own store: the one that the script has made, or else a new one. It need not be closed."""
    with _lock:
        if _own and _own.usable:
            return KVStore(_own.engine, "dist_async" if _own.engine.hello.asynchronous else "dist_sync")
    return create()


def _hello(kind: str, heartbeat_timeout: float, deterministic: bool, max_staleness: int | None) -> JoinWorker:
    heartbeat_s = max(checked_seconds("heartbeat_timeout", heartbeat_timeout), 2 * TICK_S)
    asynchronous = kind == "dist_async"
    if max_staleness is not None and not asynchronous:
        raise Mismatch(f"max_staleness is for dist_async, and this is {kind}")
    if deterministic and asynchronous:
        raise Mismatch("dist_async cannot be deterministic: it applies pushes in order of arrival")
    staleness = None if max_staleness is None else checked_count("max_staleness", max_staleness)
    hello = JoinWorker(None, host_id(), process_label(), heartbeat_s, bool(deterministic), None)
    return hello._replace(asynchronous=asynchronous, max_staleness=staleness)


def _join(
    hello: JoinWorker, address: str | None, rank: int | None, token: str | None, timeout_s: float
) -> Engine:
    deadline = Deadline(timeout_s)
    with discover(address, rank, token, deadline, hello.heartbeat_timeout_s) as job:
        if job is None:
            return LocalEngine(hello, timeout_s)
        hello = hello._replace(rank=job.rank, expected_workers=job.workers)
        return RemoteEngine(hello, job.address, job.token, deadline)
