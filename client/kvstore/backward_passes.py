"""What we need to know of the running backward pass, and a way to learn it from torch's public names."""

import functools
import inspect
import itertools
import threading
from collections.abc import Callable
from typing import Any, NamedTuple


class BackwardPasses(NamedTuple):
    task: Callable[[], int]
    """A number for the innermost pass of this thread, or -1 outside any."""
    running_node: Callable[[], Any]
    """In a callback: the node of an outer pass that started the pass that has just ended, if any."""
    fills_all_gradients: Callable[[], bool]
    """False under `torch.autograd.grad`, and under `backward(inputs=...)`."""
    call_at_end: Callable[[Callable[[], None]], None]


class _Running(threading.local):
    def __init__(self) -> None:
        self.tasks = [(-1, True)]
        self.callbacks: list[Callable[[], None]] = []


@functools.cache
def watch_backward_passes() -> BackwardPasses:
    """Wrap the two functions that start a pass. It then runs on one thread, and ends with the outermost."""
    import torch

    running, numbers = _Running(), itertools.count()

    def watched(start: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(start)
        def run(*args: Any, **kwargs: Any) -> Any:
            inputs = inspect.signature(start).bind(*args, **kwargs).arguments.get("inputs")
            running.tasks.append((next(numbers), inputs is None))
            try:
                with torch.autograd.set_multithreading_enabled(False):
                    result = start(*args, **kwargs)
            except BaseException:
                running.callbacks.clear()
                raise
            finally:
                running.tasks.pop()
            while running.callbacks and len(running.tasks) == 1:
                running.callbacks.pop(0)()
            return result

        return run

    def call_at_end(callback: Callable[[], None]) -> None:
        if len(running.tasks) == 1:
            raise RuntimeError(
                "with this torch, kvstore sees only a backward pass that loss.backward() starts"
            )
        running.callbacks.append(callback)

    torch.autograd.backward = watched(torch.autograd.backward)
    torch.autograd.grad = watched(torch.autograd.grad)
    return BackwardPasses(
        lambda: running.tasks[-1][0], lambda: None, lambda: running.tasks[-1][1], call_at_end
    )
