"""Which job this process belongs to, and as which rank."""

import numbers
import os
from typing import NamedTuple

from kvserver.errors import Mismatch
from kvserver.limits import WORKERS_MAX
from kvserver.transport.address import Address
from kvserver.transport.auth import read_token


class Job(NamedTuple):
    address: Address
    token: str
    rank: int | None
    workers: int | None


def discover(address: str | None, rank: int | None, timeout_s: float) -> Job | None:
    """None: there is no job but this process."""
    if rank is None:
        rank = _variable("KV_RANK")
    elif isinstance(rank, bool) or not isinstance(rank, numbers.Integral) or not 0 <= rank < WORKERS_MAX:
        raise Mismatch(f"rank must be a whole number from 0 to {WORKERS_MAX - 1}, not {rank!r}")
    if address is None:
        address = os.environ.get("KV_ADDRESS", "").strip() or None
    if address is None:
        if rank:
            raise Mismatch(f"this is rank {rank}, but of which job? Set KV_ADDRESS, or pass address=.")
        return None
    return Job(Address.parse(address), read_token(), None if rank is None else int(rank), None)


def _variable(name: str) -> int | None:
    text = os.environ.get(name, "").strip()
    if text and not text.isdecimal():
        raise Mismatch(f"{name} must be a whole number, not {text!r}")
    return int(text) if text else None
