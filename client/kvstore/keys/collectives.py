"""The calls that all workers make together, and that are matched by their order within a scope."""

import math
from typing import Any

from kvserver.core.client.operations import Call
from kvserver.core.names import COLLECTIVES, spec_text
from kvserver.errors import Mismatch
from kvserver.wire.control import Scope
from kvserver.wire.data import Op
from kvserver.wire.dtypes import Array
from kvstore.data import plain
from kvstore.data.arguments import Columns, checked_op, checked_seconds, columns
from kvstore.engine.base import Engine
from kvstore.engine.handle import Handle
from kvstore.keys.keyspace import Keyspace


class Collectives:
    """Tensors pass through keys of its own, which are never optimized, compressed or saved."""

    def __init__(self, engine: Engine, scope: Scope) -> None:
        self._engine = engine
        self._scope = scope
        self._keys = Keyspace(engine, (*scope, COLLECTIVES))

    def all_reduce(self, value: Any, op: str) -> Handle:
        checked = checked_op(op, Op.SUM, Op.MEAN, Op.MAX, Op.MIN)
        tensors = columns("all_reduce", value, None, 0).values
        name = spec_text(self._keys.describe("a value", tensors[0]))
        call, rows = Call(self._scope), Columns([name], tensors, tensors, [math.inf], None)
        # Different shapes would go to different keys, so the coordinator compares them.
        self._keys.submit(call, rows, checked, signature=f"{op} of {name}")
        return Handle(self._engine, call, value, None)

    def copy(self, data: Array, *, sends: bool, receives: bool) -> None:
        """Fill the bytes of those who receive with those of the one worker that sends."""
        name = f"{data.size} bytes of state"
        self._keys.introduce([self._keys.describe(name, data)])
        rows = Columns([name], [data if sends else None], [data if receives else None], [0.0], None)
        # A sum of integers with one contributor is an exact copy. Unlike a broadcast, any rank can give it.
        self._keys.submit(call := Call(self._scope), rows, Op.SUM)
        self._engine.wait(call)

    def all_gather(self, channel: str, obj: object) -> dict[int, Any]:
        """Each worker's plain data by rank, without the lost."""
        payloads = self._gather(channel, plain.dumps(obj))
        return {rank: plain.loads(payload) for rank, payload in enumerate(payloads) if payload is not None}

    def broadcast(self, obj: object) -> Any:
        offer = plain.dumps(obj) if self._engine.worker.offers_values else b""
        return plain.loads(next(filter(None, self._gather("broadcast_object", offer))))

    def barrier(self, drop_after: float | None) -> None:
        drop_after_s = None if drop_after is None else checked_seconds("drop_after", drop_after)
        if drop_after_s and not self._engine.worker.elastic:
            raise Mismatch("drop_after needs an elastic job: start the servers with --workers MIN:MAX")
        with self._engine.core() as worker:
            flush = worker.flush()
        self._engine.wait(flush)
        self._gather("barrier", b"", drop_after_s)

    def _gather(
        self, channel: str, payload: bytes, drop_after_s: float | None = None
    ) -> tuple[bytes | None, ...]:
        call = Call(self._scope)
        with self._engine.core() as worker:
            worker.gather(call, channel, payload=payload, drop_after_s=drop_after_s)
        self._engine.wait(call)
        return call.answer
