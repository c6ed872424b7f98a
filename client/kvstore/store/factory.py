"""`create`, which joins a job and returns a `KVStore` for it."""

import threading

from kvserver.deadline import Deadline
from kvserver.environment import number
from kvserver.errors import Mismatch
from kvserver.features import Feature, require_compatible
from kvserver.limits import HEARTBEAT_TIMEOUT_S, HEARTBEAT_TIMEOUT_S_MIN, TIMEOUT_S, WORKERS_MAX
from kvserver.transport.address import host_id, process_label
from kvserver.wire.control import JoinWorker
from kvstore.checks import checked_count, checked_seconds
from kvstore.connection.engine import Engine
from kvstore.connection.local_engine import LocalEngine
from kvstore.connection.remote_engine import RemoteEngine
from kvstore.connection.rendezvous.find_job import discover
from kvstore.connection.rendezvous.job_ids import with_job_id
from kvstore.connection.rendezvous.launchers import find_launch
from kvstore.store.api import KVStore
from kvstore.store.session import Session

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

_lock = threading.RLock()
_own: Session | None = None
"""The session of the job that this process joined last."""


def create(
    type: str = "dist_sync",
    *,
    address: str | None = None,
    rank: int | None = None,
    num_workers: int | None = None,
    token: str | None = None,
    deterministic: bool = False,
    max_staleness: int | None = None,
    timeout: float = TIMEOUT_S,
    heartbeat_timeout: float = HEARTBEAT_TIMEOUT_S,
) -> KVStore:
    """Join the job, and return once all of its workers and servers have.

    The job is found from `address`, then `KV_ADDRESS`, then the launcher (torchrun, MPI, Slurm). With none of
    those, this process is a job of one worker, as it always is for the types "local" and "device".

    Args:
        rank: Default: `KV_RANK`, then the launcher's, then one that the coordinator assigns.
        num_workers: The job's size, for persistent servers. Default: `KV_WORKERS`, then the launcher's.
        token: The secret of the job at that address. Default: `KV_TOKEN`.
        deterministic: Sum in rank order, so that runs repeat bit for bit. Uses more server memory.
        max_staleness: For "dist_async": hold back a worker more than this many pushes ahead of the slowest.
        timeout: The limit in seconds on this call as a whole, and on every later wait.
        heartbeat_timeout: How many seconds a peer may be silent before it counts as lost.
    """
    global _own
    kind = _TYPES.get(type.strip().lower()) if isinstance(type, str) else None
    if kind is None:
        raise Mismatch(f"unknown store type {type!r}. The known ones are {', '.join(_TYPES)}.")
    timeout_s = checked_seconds("timeout", timeout)
    hello = join_message(kind, heartbeat_timeout, deterministic, max_staleness)
    size = number("KV_WORKERS") if num_workers is None else num_workers
    if size is not None:
        hello = hello._replace(expected_workers=checked_count("the number of workers", size, 1, WORKERS_MAX))
    if kind in ("local", "device"):
        return KVStore(Session(LocalEngine(hello, timeout_s)), kind, closes_session=True)
    with _lock:
        # A process is one worker, so further calls share the session of the first.
        if address is None and rank is None and _own and _own.in_a_job:
            _own.check_compatible(hello)
            return KVStore(_own, kind, closes_session=True)
    session = Session(_join(hello, address, rank, token, timeout_s))
    with _lock:
        _own = session
        return KVStore(session, kind, closes_session=True)


def join_another(
    address: str, rank: int, token: str, timeout_s: float, heartbeat_timeout_s: float
) -> KVStore:
    """Join the job at `address` as a "dist_sync" store. `create` and `default_store` will not reuse it."""
    # A federated tier drops its late members as a matter of course, and no member may hold up another.
    hello = join_message("dist_sync", heartbeat_timeout_s)._replace(sums_on_host=False)
    engine = _join(hello, address, rank, token, timeout_s, is_own_job=False)
    return KVStore(Session(engine), "dist_sync", closes_session=True)


def default_store(timeout: float = TIMEOUT_S) -> KVStore:
    """A store for this process's job, or else a new one with `timeout`. It need not be closed."""
    with _lock:
        if _own and _own.job.is_open:
            return KVStore(_own, "dist_async" if _own.engine.hello.asynchronous else "dist_sync")
    return create(timeout=timeout)


def has_joined() -> bool:
    """Whether this process is, or has been, a worker."""
    return _own is not None


def has_launcher() -> bool:
    """Whether torchrun, MPI or Slurm started this process, or it has a process group."""
    return find_launch() is not None


def join_message(
    kind: str, heartbeat_timeout: float, deterministic: bool = False, max_staleness: int | None = None
) -> JoinWorker:
    heartbeat_s = max(checked_seconds("heartbeat_timeout", heartbeat_timeout), HEARTBEAT_TIMEOUT_S_MIN)
    asynchronous = kind == "dist_async"
    if max_staleness is not None and not asynchronous:
        raise Mismatch(f"max_staleness is for dist_async, and this is {kind}")
    if deterministic and asynchronous:
        require_compatible(Feature.ASYNC, Feature.DETERMINISTIC)
    staleness = None if max_staleness is None else checked_count("max_staleness", max_staleness)
    hello = JoinWorker(None, host_id(), process_label(), heartbeat_s, bool(deterministic), None)
    return hello._replace(asynchronous=asynchronous, max_staleness=staleness)


def _join(
    hello: JoinWorker,
    address: str | None,
    rank: int | None,
    token: str | None,
    timeout_s: float,
    *,
    is_own_job: bool = True,
) -> Engine:
    deadline = Deadline(timeout_s)
    with discover(address, rank, token, deadline, hello.heartbeat_timeout_s) as job:
        if job is None:
            if (hello.expected_workers or 1) > 1:
                raise Mismatch(
                    f"the job is to have {hello.expected_workers} workers, but there is none to join. Set "
                    "KV_ADDRESS, or pass address=."
                )
            return LocalEngine(hello, timeout_s)
        hello = hello._replace(rank=job.rank, expected_workers=hello.expected_workers or job.workers)
        if is_own_job:
            hello = with_job_id(hello, address, deadline)
        return RemoteEngine(hello, job.address, job.token, deadline)
