"""Collective calls: all-reduce, gather, broadcast and barrier. They are matched by order within a scope."""

import contextlib
import math
import threading
import weakref
from collections.abc import Iterator
from typing import Any

from kvserver.core.names import COLLECTIVES, in_scope, spec_text
from kvserver.core.worker.operations import Call, Key
from kvserver.errors import Mismatch
from kvserver.features import Feature, require_compatible
from kvserver.limits import COLLECTIVE_BYTES_MAX, COLLECTIVE_KEYS_MAX
from kvserver.wire.data import Op
from kvserver.wire.dtypes import Array
from kvserver.wire.keys import Name, Scope
from kvstore.checks import checked_seconds
from kvstore.ops.collectives import plain_objects
from kvstore.ops.pushpull import thread_names
from kvstore.ops.pushpull.arguments import KeyArguments, checked_op, key_arguments
from kvstore.ops.pushpull.handle import Handle
from kvstore.ops.pushpull.keyspace import Keyspace
from kvstore.ops.scopes import Scopes


class Collectives:
    """The collective calls of one scope.

    Tensors go through internal keys, which are never optimized, compressed or saved. Those keys live in a
    numbered inner scope. When it grows too large, all workers release it at the same call and start the next.
    """

    def __init__(self, scopes: Scopes, scope: Scope) -> None:
        self._scopes = scopes
        self._engine = scopes.engine
        self._scope = scope
        self._order = scopes[scope].rules.collectives

    def all_reduce(self, value: Any, op: str) -> Handle:
        checked = checked_op(op, Op.SUM, Op.MEAN, Op.MAX, Op.MIN)
        tensors = key_arguments("all_reduce", value, None, 0).values
        with self._call() as (call, caller), self._keys() as keys:
            name = spec_text(keys.describe("a value", tensors[0]))
            rows = KeyArguments([name], tensors, tensors, [math.inf], None)
            # Different shapes would go to different keys, so the coordinator compares them.
            keys.submit(call, rows, checked, signature=f"{op} of {name}{caller and f' from {caller}'}")
        return Handle(self._engine, call, value, None)

    def broadcast_bytes(self, data: Array, root: int, *, receives: bool) -> None:
        """Overwrite `data` with rank `root`'s on the workers that pass `receives`. All workers call it."""
        name, sends = f"{data.size} bytes of state", self._engine.worker.rank_in(self._scope) == root
        rows = KeyArguments([name], [data if sends else None], [data if receives else None], [0.0], None)
        with self._keys() as keys:
            keys.introduce([keys.describe(name, data)])
            keys.submit(call := Call(self._scope), rows, Op.BROADCAST, root=root)
        self._engine.wait(call)

    def all_gather(self, channel: str, obj: object, drop_after_s: float | None = None) -> dict[int, Any]:
        """Each worker's plain data by rank. Lost workers are left out."""
        call, payload = Call(self._scope), plain_objects.dumps(obj)
        with self._engine.core() as worker:
            worker.gather(call, channel, payload=payload, drop_after_s=drop_after_s)
        self._engine.wait(call)
        return _loaded(call.answer)

    def all_gather_object(self, obj: object) -> dict[int, Any]:
        return _loaded(self._gather_for_caller("all_gather_object", plain_objects.dumps(obj)))

    def broadcast(self, obj: object) -> Any:
        offer = plain_objects.dumps(obj) if self._engine.worker.offers_values(self._scope) else b""
        return plain_objects.loads(next(filter(None, self._gather_for_caller("broadcast_object", offer))))

    def barrier(self, drop_after: float | None) -> None:
        drop_after_s = None if drop_after is None else checked_seconds("drop_after", drop_after)
        if drop_after_s and not self._engine.worker.elastic:
            require_compatible(Feature.DROP_AFTER, Feature.FIXED_SIZE)
        with self._engine.core() as worker:
            flush, held = worker.flush(), worker.held_back(self._scope)
        self._engine.wait(flush)
        own = [(key.scope, key.spec.name) for key in held]
        listed = self.all_gather("barrier", own, drop_after_s).values()
        if places := list({place: None for places in listed for place in places}):
            self._deliver_held_back(places, held)

    def _deliver_held_back(self, places: list[tuple[Scope, Name]], held: list[Key]) -> None:
        """Wait for each queued push that can be delivered: all workers have pushed the round before it."""
        with self._engine.core() as worker:
            keys = [worker.keys.get(scope, {}).get(name) for scope, name in places]
        # A worker outside a key's scope holds up none of its rounds.
        own = [
            math.inf if worker.rank_in(scope) < 0 else key.round if key else 0
            for (scope, _), key in zip(places, keys, strict=True)
        ]
        pushed = self.all_gather("barrier", own).values()
        closing = dict(zip(places, map(min, zip(*pushed, strict=True)), strict=True))
        rounds = {key: closing[key.scope, key.spec.name] + 1 for key in held}
        self._engine.run(lambda worker: worker.flush(rounds))
        self.all_gather("barrier", None)

    @contextlib.contextmanager
    def _call(self) -> Iterator[tuple[Call, str]]:
        """Yield a new `Call` for a user's collective, and the name of the calling thread."""
        call, caller, order = Call(self._scope), thread_names.caller(self._scopes.first_thread), self._order
        with order.lock:
            thread, earlier = order.last
            last = earlier()
            # The threads of a pool cannot be told apart, since any of them may get any task.
            if caller == thread_names.POOL and thread != threading.get_ident() and last and not last.done:
                raise Mismatch(
                    f"two threads make collective calls{in_scope(self._scope)} at once, which the other "
                    "workers may make in the other order. Give each thread a scope of its own."
                )
            yield call, caller
            order.last = threading.get_ident(), weakref.ref(call)

    @contextlib.contextmanager
    def _keys(self) -> Iterator[Keyspace]:
        scope = (*self._scope, str(self._order.number), COLLECTIVES)
        keys = self._scopes[scope]
        known = len(keys.keys)
        yield keys
        if len(keys.keys) > known and not self._engine.worker.solo:
            size_bytes = sum(key.size * key.dtype.itemsize for key in keys.keys.values())
            if len(keys.keys) > COLLECTIVE_KEYS_MAX or size_bytes > COLLECTIVE_BYTES_MAX:
                self._order.number += 1
                self._scopes.release(scope)

    def _gather_for_caller(self, channel: str, payload: bytes) -> tuple[bytes | None, ...]:
        with self._call() as (call, caller), self._engine.core() as worker:
            worker.gather(call, channel, f"it from {caller or 'the thread that made its store'}", payload)
        self._engine.wait(call)
        return call.answer


def _loaded(payloads: tuple[bytes | None, ...]) -> dict[int, Any]:
    return {
        rank: plain_objects.loads(payload) for rank, payload in enumerate(payloads) if payload is not None
    }
