"""Contexts in which our own code touches a parameter without waiting, or being traced or compiled."""

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import Any, TypeVar, cast

import torch

_Function = TypeVar("_Function", bound=Callable[..., Any])


class _Thread(threading.local):
    unguarded = False


_thread = _Thread()


class unguarded:
    """A context in which this thread's reads of values go through without waiting."""

    def __enter__(self) -> None:
        self._before, _thread.unguarded = _thread.unguarded, True
        self._operators = torch._C.DisableTorchFunctionSubclass()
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
        torch._C._DisableAutocast(),
        torch._C.DisableTorchFunction(),
        torch._C._DisableTorchDispatch(),
        torch._C._DisableFuncTorch(),
    ):
        yield


@contextlib.contextmanager
def _untraced() -> Iterator[None]:
    trace = torch._C._get_tracing_state()
    torch._C._set_tracing_state(None)  # type: ignore[attr-defined]
    try:
        yield
    finally:
        torch._C._set_tracing_state(trace)  # type: ignore[attr-defined]


def is_unguarded() -> bool:
    return _thread.unguarded
