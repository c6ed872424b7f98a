"""Adds this process's identity to our log records: `role`, `rank`, and `writer`, a prefix for formats."""

import logging
import os
from collections.abc import Callable

Identity = Callable[[], tuple[str, int | None]]
"""Returns the role, and a worker's current rank or a server's index."""

_LOGGERS = ("kvserver", "kvstore", "kvstore.training")
_identities: list[Identity] = []


def add_identity(identity: Identity) -> None:
    """Add an identity for log records. A process that is in several jobs uses the first."""
    _identities.append(identity)


def remove_identity(identity: Identity) -> None:
    if identity in _identities:
        _identities.remove(identity)


def log_to_stderr(command: str) -> None:
    """Set up logging for the `kvserver` commands."""
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter(f"{command}: %(writer)s%(message)s", defaults={"writer": ""}))
    logging.basicConfig(level=logging.INFO, handlers=[handler])


def _stamp(record: logging.LogRecord) -> bool:
    role, rank = next((identity() for identity in _identities[:1]), (None, None))
    record.role, record.rank = role, rank
    record.writer = writer = "" if rank is None else f"[{role} {rank}] "
    # Without a handler, `logging` prints the bare message.
    if writer and not logging.getLogger(record.name).hasHandlers():
        record.msg = f"{writer}{record.msg}"
    return True


for _name in _LOGGERS:
    logging.getLogger(_name).addFilter(_stamp)
os.register_at_fork(after_in_child=_identities.clear)
