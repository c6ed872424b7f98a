"""Contexts in which our own code touches a parameter without waiting, or being traced or compiled."""

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import Any, TypeVar, cast

import torch

from kvstore.torch_internals import internals

_Function = TypeVar("_Function", bound=Callable[..., Any])


class _Thread(threading.local):
    unguarded = False


_thread = _Thread()


class unguarded:
    """A context in which this thread's reads of values go through without waiting."""

    def __enter__(self) -> None:
        self._before, _thread.unguarded = _thread.unguarded, True
        self._operators = internals.no_subclass_functions()
        self._operators.__enter__()

    def __exit__(self, *exception: Any) -> None:
        self._operators.__exit__(*exception)
        _thread.unguarded = self._before


def uncompiled(function: _Function) -> _Function:
    """Keep `torch.compile` out of a function that the user's compiled code may call."""
    return cast(_Function, torch.compiler.disable(function))


@contextlib.contextmanager
def in_default_modes() -> Iterator[None]:
    """Turn off guards, autocast, tracing, dispatch modes and autograd: any read may trigger an update."""
    with (
        unguarded(),
        _untraced(),
        torch.inference_mode(False),
        torch.no_grad(),
        internals.no_autocast(),
        internals.no_function_modes(),
        internals.no_dispatch_modes(),
        internals.no_functorch(),
    ):
        yield


@contextlib.contextmanager
def _untraced() -> Iterator[None]:
    trace = internals.get_trace()
    internals.set_trace(None)
    try:
        yield
    finally:
        internals.set_trace(trace)


def is_unguarded() -> bool:
    return _thread.unguarded
