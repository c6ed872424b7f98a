"""Turns one checked call of a store into operations of the core, declaring its keys on first use."""

from typing import Any

from kvserver.core.names import key_text, mismatch_text
from kvserver.core.operations import Call, Key, Operation
from kvserver.errors import Mismatch
from kvserver.limits import PUSH_BUFFER_BYTES, PUSH_COST_BYTES_MIN
from kvserver.wire.control import Intent, Name, Scope, Spec
from kvserver.wire.data import Op
from kvstore.arguments import Columns, check_sendable
from kvstore.engine.base import Engine
from kvstore.tensors import Buffers, new_tensor, place_of


class Keyspace:
    """The keys of one scope."""

    def __init__(self, engine: Engine, scope: Scope) -> None:
        self._engine = engine
        self._scope = scope
        with engine.core() as worker:
            self._rank = worker.rank
            self._keys = worker.keys.setdefault(scope, {})

    def describe(self, name: Name, value: Any) -> Spec:
        return self._buffers().describe(name, value)

    def init(self, rows: Columns) -> None:
        buffers, new, values = self._buffers(), [], {}
        for name, value in zip(rows.names, rows.values, strict=True):
            spec = buffers.describe(name, value)
            if name not in self._keys:
                new.append(spec)
                if self._rank == 0:
                    values[name] = buffers.source(spec, value)
            elif spec != (known := self._keys[name].spec):
                raise Mismatch(mismatch_text(self._scope, self._rank, known, spec))
        if ready := buffers.commit():
            ready()
        self._declare(Intent.INIT, new, rows, values)

    def look_up(self, rows: Columns) -> None:
        """Make sure that keys which others have initialised are known here."""
        self._declare(
            Intent.LOOK_UP, [Spec(name, "", ()) for name in rows.names if name not in self._keys], rows
        )

    def new_outs(self, rows: Columns) -> list[Any]:
        """The outs, with a new tensor for each that is missing: of the kind that its key was first given."""
        if any(out is None for out in rows.outs):
            unknown = [name for name, out in zip(rows.names, rows.outs, strict=True) if out is None]
            self.look_up(Columns(unknown, [None] * len(unknown), [None] * len(unknown), [], None))
        return [
            new_tensor(self._keys[name].spec, self._keys[name].place) if out is None else out
            for name, out in zip(rows.names, rows.outs, strict=True)
        ]

    def submit(
        self,
        call: Call,
        rows: Columns,
        op: Op | None,
        weight: float = 1.0,
        copy: bool = False,
        signature: str = "",
    ) -> bool:
        """Start the transfers, introducing unknown keys. An error leaves everything as it was.

        With `copy`, the values are copied if the push buffer has room. Return whether they were.
        With a `signature`, the call is a collective one, and all workers must give the same.
        """
        self._engine.check()
        buffers, keys = self._buffers(), self._keys
        specs = [
            keys[name].spec if name in keys else buffers.describe(name, out if value is None else value)
            for name, value, out in zip(rows.names, rows.values, rows.outs, strict=True)
        ]
        if op is Op.MEAN or op is Op.MAX or op is Op.MIN or not weight.is_integer():
            self._check_arithmetic(specs, op, weight)
        silent = weight == 0 or (op is Op.BROADCAST and self._rank != 0)
        if copy:
            cost = sum(
                max(keys[name].size * keys[name].dtype.itemsize, PUSH_COST_BYTES_MIN) for name in rows.names
            )
            copy = self._engine.worker.buffer_bytes + cost <= PUSH_BUFFER_BYTES
            call.buffer_bytes = cost if copy else 0

        memory: list[tuple[Any, Any, Any]] = []
        for spec, value, out in zip(specs, rows.values, rows.outs, strict=True):
            if out is value and value is not None and not silent:
                memory.append(buffers.in_place(spec, value))
                continue
            source = None
            if value is not None and silent:
                buffers.check(spec, value)
            elif value is not None:
                source = buffers.source(spec, value, copy)
            memory.append((source, None, None) if out is None else (source, *buffers.target(spec, out)))

        self._declare(Intent.INTRODUCE, [spec for spec in specs if spec.name not in keys], rows)
        operations = [
            Operation(keys[name], priority, op, weight, *parts)
            for name, priority, parts in zip(rows.names, rows.priorities, memory, strict=True)
        ]
        ready = buffers.commit()
        call.gated = ready is not None
        with self._engine.core() as worker:
            worker.submit(call, operations)
            if signature:
                worker.gather(call, "all_reduce", signature)
        if ready is not None:
            self._engine.release_after(ready, call)
        return copy

    def _buffers(self) -> Buffers:
        return Buffers(self._scope, self._rank)

    def _check_arithmetic(self, specs: list[Spec], op: Op | None, weight: float) -> None:
        for spec in specs:
            if "int" in spec.dtype and (op is Op.MEAN or not weight.is_integer()):
                problem = "a mean or a fractional weight would not be exact. Convert it to a float type."
            elif "complex" in spec.dtype and op in (Op.MAX, Op.MIN):
                problem = "complex numbers have no order"
            else:
                continue
            raise Mismatch(
                f"{key_text(self._scope, spec.name)}, rank {self._rank}: it is {spec.dtype}, and {problem}"
            )

    def _declare(self, intent: Intent, specs: list[Spec], rows: Columns, values: Any = None) -> None:
        if not specs:
            return
        for spec in specs:
            check_sendable(spec.name)
        with self._engine.core() as worker:
            call = worker.declare(self._scope, intent, specs, values)
        self._engine.wait(call)
        for name, value, out in zip(rows.names, rows.values, rows.outs, strict=True):
            key: Key | None = self._keys.get(name)
            tensor = out if value is None else value
            if key is not None and key.place is None and tensor is not None:
                key.place = place_of(tensor[0] if type(tensor) is list else tensor)
