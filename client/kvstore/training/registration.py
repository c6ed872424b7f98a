"""Puts a wrapper into the store's checkpoints for as long as the script keeps it."""

from __future__ import annotations

import contextlib
import weakref
from typing import TYPE_CHECKING, Any, Protocol

from kvserver.errors import KVStoreError

if TYPE_CHECKING:
    from kvstore import KVStore


class _Wrapper(Protocol):
    def _state_for_checkpoint(self, brief: bool) -> dict[str, Any]:
        """All workers call it together. A `brief` one leaves out what the servers hold."""

    def load_state_dict(self, state: Any, /) -> object: ...


class _WeakState:
    """The garbage collector may take the wrapper in the middle of a save or a load."""

    def __init__(self, wrapper: _Wrapper) -> None:
        self._wrapper = weakref.ref(wrapper)

    def state_dict(self, brief: bool = False) -> dict[str, Any]:
        wrapper = self._wrapper()
        return {} if wrapper is None else wrapper._state_for_checkpoint(brief)

    def brief_state_dict(self) -> dict[str, Any]:
        return self.state_dict(brief=True)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if (wrapper := self._wrapper()) is not None:
            wrapper.load_state_dict(state)


def register(kv: KVStore, name: str, wrapper: _Wrapper) -> None:
    kv.register_state(name, _WeakState(wrapper))
    weakref.finalize(wrapper, _unregister, kv, name)


def _unregister(kv: KVStore, name: str) -> None:
    with contextlib.suppress(KVStoreError):  # The store was closed first.
        kv.register_state(name, None)
