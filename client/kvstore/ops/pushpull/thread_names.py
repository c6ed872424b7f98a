"""Names the calling thread in a way that is the same on all workers.

Collective calls are matched by order, and the order is a race when two threads make them. So each call
carries its thread's name, and calls from different threads raise an error instead of being matched.
"""

import re
import threading
from collections.abc import Callable
from dataclasses import dataclass, field

from kvserver.core.worker.operations import Call

POOL = "a pool's thread"


@dataclass
class CollectiveOrder:
    """Tracks the sequence of a scope's collective calls."""

    number: int = 0
    """The number of the inner scope that holds their keys."""
    lock: threading.RLock = field(default_factory=threading.RLock)
    last: tuple[int, Callable[[], Call | None]] = 0, lambda: None
    """The id of the thread that made the last call, and a weak reference to that call."""


def caller(creator: threading.Thread) -> str:
    """The current thread's name. Empty for the store's creator and non-Python threads like autograd's."""
    thread = threading.current_thread()
    if thread is creator or isinstance(thread, threading._DummyThread):
        return ""
    if re.fullmatch(r".*_\d+", thread.name):
        return POOL
    # Ignore Python's thread numbers, which differ when one worker has more threads than another.
    stem = _stem(thread)
    alike = [other for other in threading.enumerate() if _stem(other) == stem]
    return f"thread {stem!r}" + f" number {alike.index(thread) + 1}" * (alike[0] is not thread)


def _stem(thread: threading.Thread) -> str:
    return re.sub(r"^Thread-\d+", "Thread", thread.name)
