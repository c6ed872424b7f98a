"""Names the calling thread in a way that is the same on all workers.

Collective calls are matched by their order, which is a matter of chance where two threads make them. So each
call says which thread made it, and calls of different threads are refused instead of being mixed.
"""

from __future__ import annotations

import re
import threading
from collections.abc import Callable
from dataclasses import dataclass, field

from kvserver.core.client.operations import Call

POOL = "a pool's thread"


@dataclass
class CollectiveOrder:
    """Where a scope's collective calls stand."""

    number: int = 0
    """Of the scope that holds their keys."""
    lock: threading.RLock = field(default_factory=threading.RLock)
    last: tuple[int, Callable[[], Call | None]] = 0, lambda: None
    """The thread that made the last one, and that call."""


def caller(home: threading.Thread) -> str:
    """Empty for the thread that made the store, and for those that Python did not start, as autograd's."""
    thread = threading.current_thread()
    if thread is home or isinstance(thread, threading._DummyThread):
        return ""
    if re.fullmatch(r".*_\d+", thread.name):
        return POOL
    # Python numbers all threads, and a worker may have some that the others lack.
    stem = _stem(thread)
    alike = [other for other in threading.enumerate() if _stem(other) == stem]
    return f"thread {stem!r}" + f" number {alike.index(thread) + 1}" * (alike[0] is not thread)


def _stem(thread: threading.Thread) -> str:
    return re.sub(r"^Thread-\d+", "Thread", thread.name)
