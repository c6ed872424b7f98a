"""Finds the job that this process belongs to, and its rank in it."""

import contextlib
import functools
import logging
import numbers
from collections.abc import Iterator
from typing import NamedTuple

from kvserver.deadline import Deadline
from kvserver.environment import number, setting
from kvserver.errors import Mismatch
from kvserver.limits import WORKERS_MAX
from kvserver.transport.address import Address
from kvserver.transport.auth import chosen_token
from kvstore.connection.rendezvous.dedicated_servers import comparing_addresses, explaining_restarts
from kvstore.connection.rendezvous.embedded_servers import embed
from kvstore.connection.rendezvous.launchers import find_launch

logger = logging.getLogger("kvstore")


class JobLocation(NamedTuple):
    address: Address
    token: str
    rank: int | None
    workers: int | None
    """The number of workers that the launcher started, if they are the whole job."""


@contextlib.contextmanager
def discover(
    address: str | None, rank: int | None, token: str | None, deadline: Deadline, heartbeat_s: float
) -> Iterator[JobLocation | None]:
    """Yield the job for the `with` block to join, or None if this process is a job by itself."""
    if rank is None:
        rank = number("KV_RANK")
    elif isinstance(rank, bool) or not isinstance(rank, numbers.Integral) or not 0 <= rank < WORKERS_MAX:
        raise Mismatch(f"rank must be a whole number from 0 to {WORKERS_MAX - 1}, not {rank!r}")
    else:
        rank = int(rank)
    token = chosen_token(token)
    if is_from_variable := address is None:
        address = setting("KV_ADDRESS") or None

    if address is not None:
        # An explicit rank may mean that the job spans several launches, so the launcher is then ignored.
        launch = find_launch() if rank is None else None
        rank, workers = (launch.rank, launch.workers) if launch else (rank, None)
        coordinator = Address.parse(address)
        with contextlib.ExitStack() as watching:
            if launch and is_from_variable:
                watching.enter_context(comparing_addresses(launch, deadline))
            if launch:
                watching.enter_context(explaining_restarts(coordinator, deadline))
            yield JobLocation(coordinator, token, rank, workers)
    elif (launch := find_launch()) and launch.workers > 1:
        with embed(launch, deadline, heartbeat_s) as (coordinator, shared):
            yield JobLocation(coordinator, shared, launch.rank if rank is None else rank, launch.workers)
    elif rank:
        raise Mismatch(f"rank {rank} was given, but no job to join. Set KV_ADDRESS, or pass address=.")
    else:
        if launch is None:
            _warn_single_worker()
        yield None


@functools.cache
def _warn_single_worker() -> None:
    logger.warning("no KV_ADDRESS and no launcher found: this is a job of one worker")
