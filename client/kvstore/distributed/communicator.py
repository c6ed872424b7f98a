"""CNTK's `Communicator` API: the ranks, the workers and a barrier, on top of a store."""

from __future__ import annotations

import socket
from collections.abc import Callable
from typing import Generic, NamedTuple, TypeVar

from kvserver.errors import Mismatch
from kvstore.store import KVStore, default_store, lowlevel

T = TypeVar("T")

_own: Communicator | None = None


class WorkerDescriptor(NamedTuple):
    global_rank: int
    host_id: str
    """The name of its host."""


class _AlsoOnTheClass(Generic[T]):
    """A method that is static in CNTK. Called on the class, it uses this process's communicator."""

    def __init__(self, method: Callable[[Communicator], T]) -> None:
        self._method = method
        self.__doc__ = method.__doc__

    def __get__(self, instance: Communicator | None, owner: type | None = None) -> Callable[[], T]:
        def call() -> T:
            # After `finalize`, reuse the old communicator: it knows its rank, and there is no job to join.
            finalized = _own if _own is not None and _own._finalized else None
            return self._method(instance or finalized or mpi_communicator())

        return call


class Communicator:
    """The workers of `kv`'s job. All construct it together, usually through `mpi_communicator()`."""

    def __init__(self, kv: KVStore) -> None:
        if not isinstance(kv, KVStore):
            raise Mismatch(f"a Communicator is made from a KVStore, not from a {type(kv).__name__}")
        self.kv = kv
        """The store, for checkpoints and for whatever else a script shares."""
        self._calls = kv.scope("communicator", checkpoint=False)
        self._finalized = False
        self._hosts = self._ask_for_hosts()

    def workers(self) -> list[WorkerDescriptor]:
        """Every worker, in order of rank. In an elastic job, all workers call it together."""
        hosts = self._ask_for_hosts() if self.kv.elastic else self._hosts
        return [WorkerDescriptor(rank, host) for rank, host in enumerate(hosts) if host is not None]

    def current_worker(self) -> WorkerDescriptor:
        return WorkerDescriptor(self.kv.rank, socket.gethostname())

    def is_main(self) -> bool:
        return self.kv.is_main

    def barrier(self) -> None:
        """Wait until all workers have got here."""
        self._calls.barrier()

    @_AlsoOnTheClass
    def rank(self) -> int:
        return self.kv.rank

    @_AlsoOnTheClass
    def num_workers(self) -> int:
        return self.kv.num_workers

    @_AlsoOnTheClass
    def finalize(self) -> None:
        """Close the store, unless the script had created it before `mpi_communicator()`."""
        self._finalized = True
        self.kv.close()

    def _ask_for_hosts(self) -> list[str | None]:
        return self._calls.all_gather_object(socket.gethostname())


def mpi_communicator() -> Communicator:
    """This process's communicator. All workers make the first call together, and it joins the job.

    No MPI library is involved: the job is the one that `kvstore.create()` finds.
    """
    global _own
    kv = default_store()
    if _own is None or lowlevel.job(_own.kv) is not lowlevel.job(kv):
        _own = Communicator(kv)
    return _own
