"""What front ends need of a store beyond the calls that users have. It is no part of the users' API.

They are functions, and not methods, so that `KVStore` and `Handle` show users only what the docs promise.
"""

import functools
import logging
import weakref
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

from kvserver.core.worker.operations import Call
from kvserver.wire.data import Op
from kvserver.wire.update_rules import Rule, unpack_rule
from kvstore.ops import inventory
from kvstore.ops.collectives.sync_points import SyncPoints
from kvstore.ops.inventory import KeyInfo
from kvstore.ops.pushpull.arguments import key_arguments
from kvstore.ops.pushpull.handle import Handle
from kvstore.ops.stored.residuals import ScopeResiduals
from kvstore.ops.tables.calls import TableKey
from kvstore.state import export, optimizer_state, transfer
from kvstore.store.api import KVStore
from kvstore.store.base import BaseStore, Keys
from kvstore.store.client import Client
from kvstore.store.job import Job

logger = logging.getLogger("kvstore")

T = TypeVar("T")


def job(kv: BaseStore) -> Job:
    return kv._session.job


# Scopes for a front end's own use


def numbered(kv: KVStore, name: str) -> str:
    """Return `name#1`, then `name#2` and so on in this scope. Workers match objects by creation order."""
    return kv._session.numbered(kv._scope, name)


def singleton(kv: KVStore, kind: type[T]) -> T:
    """The scope's one instance of `kind`, for a front end that has nowhere else to keep its state."""
    return kv._session.singleton(kv._scope, kind)


def free(kv: KVStore) -> None:
    """Release the scope permanently. The servers free its keys once all workers have released it."""
    kv._session.free_scope(kv._scope)


def free_with(kv: KVStore, owner: object) -> None:
    """Release the scope once `owner` has been garbage-collected, when the next scope is created."""
    weakref.finalize(owner, kv._session.free_scope_later, kv._scope).atexit = False


# Keys and their rounds


def declare(kv: KVStore, tensors: Mapping[str, Any]) -> None:
    """Declare keys for these tensors at once, so that small ones are adjacent and in this order."""
    kv._keys.introduce([kv._keys.describe(name, tensor) for name, tensor in tensors.items()])


def rule(kv: KVStore) -> Rule:
    """What the servers do with the scope's sums."""
    return unpack_rule(kv._keys.rules.default)


def set_rule(kv: KVStore, **fields: Any) -> None:
    kv._keys.rules.replace(**fields)


def set_optimizer_state(kv: KVStore, key: int | str, state: Callable[[], Mapping[str, Any]]) -> None:
    """Like `kv.set_optimizer_state`, but `state` is a function, which only the main worker calls."""
    optimizer_state.put(kv._session.scopes, kv._keys.key(key), kv._keys.rules.optimizer, state)


def residuals(kv: KVStore) -> ScopeResiduals:
    """What compression has left unsent in the scope."""
    return kv._session.scopes.residuals(kv._scope)


def skip_rounds(kv: KVStore, names: list[str], count: int) -> None:
    """Have the next pushes leave out `count` rounds, which a quorum has closed without this worker."""
    with kv._engine.core():
        for name in names:
            kv._keys.keys[name].round += count


def table(kv: KVStore, key: str) -> TableKey:
    """A sparse key, for `RowFetch` and `push_means`."""
    return kv._table(key)


def in_background(kv: KVStore, text: str, work: Callable[[], Any]) -> Handle:
    """Run `work`, which may use the store, on a thread of its own. `text` says what a wait for it is for."""

    def run() -> Any:
        with kv._engine.core():  # From here on, the job is in no deadlock while this thread is busy.
            pass
        return work()

    return Handle._of_work(kv._engine, Call(kv._scope, text), run)


def begin_call(kv: KVStore, text: str) -> tuple[Handle, Callable[[], None]]:
    """A handle for work of the caller's own, and the function that completes it. It fails with the job."""
    with kv._engine.core() as worker:
        worker.begin(call := Call(kv._scope, text))
    return Handle(kv._engine, call, None, None), functools.partial(kv._engine.end, call, None)


def abort(kv: KVStore, cause: BaseException) -> None:
    """Fail this worker's calls, and tell the other workers."""
    kv._engine.abort(cause)


def wait_until(handle: Handle, deadline_s: float) -> bool:
    """Return whether the call is completed by then, on the monotonic clock. It raises nothing."""
    return handle._call.done or handle._engine.wait_briefly(handle._call, deadline_s)


def is_delivered(handle: Handle) -> bool:
    """Whether the call is completed, and all of its push is sent. Under a quorum the reply may come first."""
    return handle._call.failed or (handle._call.done and not handle._call.undelivered)


# Calls that all workers make together


def broadcast_from(kv: KVStore, root: int, key: Keys, value: Any, out: Any, *, async_op: bool = False) -> Any:
    """`kv.broadcast` from any rank. Without `out` it only sends, and waits for no other rank."""
    rows = key_arguments(key, value, out, 0)
    if out is None:
        return kv._calls.push(rows, Op.BROADCAST, 1.0, async_op, root)
    return kv._calls.exchange(rows, out, Op.BROADCAST, 1.0, async_op, root)


def broadcast_state(kv: KVStore, value: Any) -> Any:
    """Like `kv.broadcast_object`, for anything that a checkpoint can hold, of any size."""
    return transfer.broadcast(kv._session.scopes, kv._scope, value)


def gather_states(kv: KVStore, value: Any) -> list[Any]:
    """Gather such values on rank 0, in a job of fixed size. Other ranks get only their own value."""
    return transfer.collect(kv._session.scopes, kv._scope, value)


def sync_points(kv: KVStore) -> SyncPoints:
    return SyncPoints(kv._engine, kv._scope)


# Listing and exporting


def list_nested(kv: Client) -> list[KeyInfo]:
    """The keys and models of the scope and of those within it, except scratch ones."""
    return inventory.infos(kv._engine, kv._scope, nested=True, with_scratch=False)


def export_keys(kv: Client, path: Path, infos: Sequence[KeyInfo]) -> int:
    """Return the number of tensors. A model that is alone in the file keeps its own names."""
    tensors: list[export.Exported] = []
    for info in infos:
        store, name = Client(kv._session, info.scope), "/".join([*info.scope, str(info.key)])
        if info.dtype is None or info.shape is None:
            tensors += export.tensors_in(store.fetch(info.key)[1], name * (len(infos) > 1))
        elif len(shape := tuple(length for length in info.shape if length is not None)) < len(info.shape):
            logger.warning("%r is a hashed table, and is left out. A worker can `export` it.", name)
        else:
            read = functools.partial(store.pull, info.key)
            tensors.append(export.Exported.whole(name, info.dtype, shape, info.nbytes, read))
    export.write_safetensors(path, tensors)
    return len(tensors)
