"""Lists, describes and deletes the keys and published models of a store."""

import contextlib
import math
from typing import NamedTuple

from kvserver.core.names import check_sendable, in_scope
from kvserver.errors import KVStoreError, Mismatch, UnknownKey
from kvserver.wire.dtypes import dtype_named
from kvserver.wire.keys import Delete, Inventory, Listed, ListMore, Name, Scope, Spec
from kvstore.connection.engine import Engine
from kvstore.ops.collectives.calls import Collectives
from kvstore.ops.pushpull.keyspace import Keyspace
from kvstore.ops.stored.calls import wait_for_rounds


class KeyInfo(NamedTuple):
    """What a store holds under a key. A published model has a `version`, and no `dtype` or `shape`.

    A hashed table's first length is None, and its `nbytes` is 0: `num_rows` counts what it holds.
    """

    key: int | str
    scope: tuple[str, ...]
    nbytes: int
    dtype: str | None = None
    shape: tuple[int | None, ...] | None = None
    sparse: bool = False
    version: int | None = None


def listed(
    engine: Engine,
    scope: Scope,
    *names: Name,
    nested: bool = False,
    with_scratch: bool = True,
    changed: bool = False,
) -> Listed:
    """The keys and published models with these names, or else all."""
    for name in names:
        check_sendable(name)
    engine.check()  # In a forked child the lock may never be released.
    text = "the list of keys"
    # A client can have one list open. A worker gets its lists whole, and its threads wait in the engine.
    with engine.listing_lock if engine.worker.is_client and not names else contextlib.nullcontext():
        parts: list[Listed] = [
            engine.request(text, lambda id: Inventory(id, scope, names, nested, with_scratch, changed))
        ]
        while parts[-1].has_more:
            parts.append(engine.request(text, ListMore))
    keys = tuple(key for part in parts for key in part.keys)
    return parts[-1]._replace(keys=keys, models=tuple(model for part in parts for model in part.models))


def infos(engine: Engine, scope: Scope, *names: Name, **options: bool) -> list[KeyInfo]:
    """`listed`, as users see it."""
    answer = listed(engine, scope, *names, **options)
    keys = [
        KeyInfo(spec.name, scope, _size_bytes(spec), spec.dtype, spec.shown_shape, spec.sparse)
        for scope, spec in answer.keys
    ]
    return keys + [KeyInfo(one.name, one.scope, one.size_bytes, version=one.version) for one in answer.models]


def _size_bytes(spec: Spec) -> int:
    return 0 if spec.hashed else math.prod(spec.shape) * dtype_named(spec.dtype).itemsize


def delete(engine: Engine, scope: Scope, names: list[Name]) -> None:
    for name in names:
        check_sendable(name)
    engine.request("keys to be deleted", lambda id: Delete(id, scope, tuple(names)))


def delete_together(keys: Keyspace, collectives: Collectives, names: list[Name]) -> None:
    """All workers call it. Each sends the request, since any may be lost, and then waits for the others."""
    engine, scope = keys.engine, keys.scope
    for name in names:
        check_sendable(name)
    wait_for_rounds(engine, [keys.keys[name] for name in names if name in keys.keys])
    for rank, theirs in collectives.all_gather("delete", names).items():
        if set(theirs) != set(names):
            raise Mismatch(
                f"delete{in_scope(scope)}: rank {engine.worker.rank_in(scope)} passed {names!r:.200}, "
                f"but rank {rank} passed {theirs!r:.200}. Nothing was deleted."
            )
    error: KVStoreError | None = None
    if not engine.worker.solo:
        try:
            delete(engine, scope, names)
        except UnknownKey as unknown:
            error = unknown
    outcomes = collectives.all_gather("delete", error is None)
    # A worker that was lost may have been the one that deleted them.
    none_lost = len(outcomes) == len(engine.worker.members(scope))
    if error is not None and none_lost and not any(outcomes.values()):
        raise error
    keys.forget(names)
