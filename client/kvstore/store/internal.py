"""What our own front ends need of a store, beyond the calls that users have."""

import weakref
from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any

from kvserver.transport.address import Address
from kvserver.wire.control import Scope
from kvstore.checkpoint import optimizer_state
from kvstore.elastic.steps import Steps
from kvstore.engine.base import Engine
from kvstore.keys import keyspace
from kvstore.state import courier
from kvstore.state.registry import registry_of
from kvstore.store.api import KVStore

# By engine, because `default_store()` and `scope()` make a new store for the same keys each time.
_USES: weakref.WeakKeyDictionary[Engine, Counter[Scope]] = weakref.WeakKeyDictionary()


def steps_of(kv: KVStore) -> Steps:
    """The step boundaries, which all stores of a job share."""
    return kv._steps


def same_job(first: KVStore, second: KVStore) -> bool:
    return first._engine is second._engine


def on_one_host(kv: KVStore) -> bool:
    """Whether no value will ever cross a network. An elastic job's newcomers may be anywhere."""
    start = kv._engine.worker.start
    return start is not None and not start.crowding and not start.elastic


def distant_servers(kv: KVStore) -> list[Address]:
    """Where this worker reaches the servers on other hosts than its own."""
    return kv._engine.distant_servers()


def numbered(kv: KVStore, name: str) -> str:
    """`name#1`, then `name#2`, and so on within a scope. Workers so match things by order of creation."""
    uses, place = _USES.setdefault(kv._engine, Counter()), (*kv._scope, name)
    uses[place] += 1
    return f"{name}#{uses[place]}"


def declare(kv: KVStore, tensors: Mapping[str, Any]) -> None:
    """Place keys for such tensors in one go, so that small ones lie side by side in this order."""
    kv._keys.introduce([kv._keys.describe(name, tensor) for name, tensor in tensors.items()])


def release(kv: KVStore) -> None:
    """Give up a scope for good. The servers free its keys once all workers have."""
    engine = kv._engine
    keyspace.release(engine, kv._scope)
    uses = _USES.get(engine, Counter())
    for place in [place for place in uses if place[: len(kv._scope)] == kv._scope]:
        del uses[place]


def release_later(kv: KVStore) -> None:
    """The same for a finalizer, which may run on any thread and in the middle of any call."""
    registry_of(kv._engine).scratch.add(kv._scope)
    kv._engine.unused.append(lambda: release(kv))


def store_optimizer_state(kv: KVStore, key: str, state: Callable[[], Mapping[str, Any]]) -> None:
    """As `set_optimizer_state`, for a state that only the main worker need make."""
    optimizer_state.put(kv._engine, kv._keys.key(key), kv._keys.rules.optimizer, state)


def note_stopping(kv: KVStore, stopping: bool) -> None:
    """While it is set, an elastic job that has too few workers does not wait for more."""
    kv._engine.worker.stopping = stopping


def load_last(kv: KVStore, name: str) -> None:
    """Have the registered state `name` load after the others, so that it decides what they share."""
    registry_of(kv._engine).last.add((kv._scope, name))


def broadcast_state(kv: KVStore, value: Any) -> Any:
    """As `broadcast_object`, for all that a checkpoint can hold, of any size."""
    return courier.broadcast(kv._engine, kv._scope, value)


def collect_states(kv: KVStore, value: Any) -> list[Any]:
    """In a fixed job: every worker's such value by rank, on the main one. Another's list has only its own."""
    return courier.collect(kv._engine, kv._scope, value)
