"""Runs work on a helper thread, or on the calling thread once Python is shutting down."""

import threading
from collections.abc import Callable, Iterable
from concurrent.futures import Executor, Future, wait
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


def on_daemon_thread(work: Callable[[], T]) -> "Future[T]":
    """Run work that may never return, such as a name lookup, without holding up Ctrl-C or the exit."""
    outcome: Future[T] = Future()

    def run() -> None:
        try:
            outcome.set_result(work())
        except Exception as error:
            outcome.set_exception(error)

    threading.Thread(target=run, name="kvstore-helper", daemon=True).start()
    return outcome


def results_within(works: Iterable[Callable[[], T]], timeout_s: float, late: T) -> list[T]:
    """Run all at once. `late` stands for the result of each that has not finished in time."""
    outcomes = list(map(on_daemon_thread, works))
    wait(outcomes, timeout_s)
    return [outcome.result() if outcome.done() else late for outcome in outcomes]
