"""Work on a helper thread, which Python refuses once the main thread has ended."""

from collections.abc import Callable
from concurrent.futures import Executor, Future
from typing import TypeVar

T = TypeVar("T")


def start(executor: Executor, work: Callable[[], T]) -> "Future[T]":
    """In an `atexit` function, or a thread that outlives the main one, the caller does the work itself."""
    try:
        return executor.submit(work)
    except RuntimeError:
        done: Future[T] = Future()
    try:
        done.set_result(work())
    except Exception as error:
        done.set_exception(error)
    return done
