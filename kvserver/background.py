"""Runs work on a helper thread, or on the calling thread once Python is shutting down."""

from collections.abc import Callable
from concurrent.futures import Executor, Future
from typing import TypeVar

T = TypeVar("T")


def start(executor: Executor, work: Callable[[], T]) -> "Future[T]":
    """Submit `work` to `executor`, or run it here if the executor refuses.

    Executors refuse work after the main thread has ended: in an `atexit` function, or in a thread that
    outlives it.
    """
    try:
        return executor.submit(work)
    except RuntimeError:
        done: Future[T] = Future()
    try:
        done.set_result(work())
    except Exception as error:
        done.set_exception(error)
    return done
