"""Includes a model or optimizer wrapper in the store's checkpoints, without keeping it alive."""

import contextlib
import weakref
from collections.abc import Iterable
from typing import Any, Protocol

from torch import Tensor

from kvserver.errors import KVStoreError
from kvstore.store import KVStore, match_layouts


class _Wrapper(Protocol):
    def _state_for_checkpoint(self, brief: bool) -> dict[str, Any]:
        """All workers call it together. With `brief`, leave out the state that the servers hold."""

    def _load_from_checkpoint(self, state: dict[str, Any]) -> None: ...

    def _parameters_in_checkpoint(self) -> Iterable[Tensor]:
        """The wrapper's parameters. The checkpoint may leave out the frozen ones."""


class _WeakState:
    """Refers to the wrapper weakly. It may be garbage-collected in the middle of a save or a load."""

    def __init__(self, wrapper: _Wrapper, loads_lazily: bool, loads_last: bool) -> None:
        self.loads_last = loads_last
        self.loads_lazily = loads_lazily
        self._wrapper = weakref.ref(wrapper)

    def parameters(self) -> Iterable[Tensor]:
        wrapper = self._wrapper()
        return () if wrapper is None else wrapper._parameters_in_checkpoint()

    def state_dict(self, brief: bool = False) -> dict[str, Any]:
        wrapper = self._wrapper()
        return {} if wrapper is None else wrapper._state_for_checkpoint(brief)

    def brief_state_dict(self) -> dict[str, Any]:
        return self.state_dict(brief=True)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if (wrapper := self._wrapper()) is not None:
            wrapper._load_from_checkpoint(state)
            match_layouts(wrapper)


def register(
    kv: KVStore, name: str, wrapper: _Wrapper, *, loads_lazily: bool = False, loads_last: bool = False
) -> None:
    """With `loads_lazily` the wrapper is given `LazyTensor`s. With `loads_last` it loads after all others."""
    kv.register_state(name, _WeakState(wrapper, loads_lazily, loads_last), per_rank=False)
    # Not at exit, when the script may still save.
    weakref.finalize(wrapper, _unregister, kv, name).atexit = False


def _unregister(kv: KVStore, name: str) -> None:
    with contextlib.suppress(KVStoreError):  # The store was closed first.
        kv.register_state(name, None)
