"""Runs calls locally, as in a job of one worker, while a worker is outside its elastic job.

This lets a worker that joins late run the start of the same script that the others ran long before.
"""

from kvserver.core.names import unknown_key
from kvserver.core.placement import slots
from kvserver.core.worker.operations import Call, FlatArray, Key, Operation, read_range, write_all
from kvserver.errors import KVStoreError, UnknownKey
from kvserver.wire.data import Op
from kvserver.wire.dtypes import Array
from kvserver.wire.keys import Layout, Name, Piece, Scope, Spec

InitialValues = dict[Name, FlatArray | bytes | None]
"""Initial values: an array, a packed seed for a table, or None for zeros."""

ENTER_FIRST = "This worker joined an elastic job that was running, and must call kv.enter() first."


class SoloMode:
    def __init__(self, keys: dict[Scope, dict[Name, Key]]) -> None:
        self._keys = keys
        self._values: dict[Key, Array | None] = {}
        """The keys that exist only here."""

    def declare(self, scope: Scope, rank: int, specs: list[Spec], values: InitialValues) -> None:
        if unknown := [spec.name for spec in specs if not spec.dtype]:
            raise UnknownKey(f"{unknown_key(scope, unknown[0], rank)} {ENTER_FIRST}")
        for spec in specs:
            size, value = slots(spec), values.get(spec.name)
            key = Key(scope, Layout(spec, True, (Piece(0, 0, size, 0, size, 0),)))
            self._keys.setdefault(scope, {})[spec.name] = key
            self._values[key] = (
                None if value is None or isinstance(value, bytes) else read_range(value, 0, size)
            )

    def covers(self, operations: list[Operation]) -> bool:
        """Whether these run locally. Pulls of the job's own keys change nothing, and go to the servers."""
        return any(one.op is not None or one.key in self._values for one in operations)

    def perform(self, call: Call, operations: list[Operation]) -> None:
        for operation in operations:
            unknown = operation.op is None and self._values.get(operation.key) is None
            if unknown or (operation.payloads and operation.fill):
                raise KVStoreError(f"{operation.key} cannot be read yet. {ENTER_FIRST}")
        call.operations = operations
        for operation in operations:
            key, source = operation.key, operation.source
            value = self._values.get(key) if source is None else read_range(source, 0, key.size)
            if operation.op is Op.BROADCAST and key in self._values:
                self._values[key] = value
            if operation.target is not None and value is not None:
                write_all(operation.target, value)
                if operation.fill is not None:
                    operation.fill()
            operation.total_weight, operation.has_data = operation.weight, operation.source is not None
            operation.source = operation.target = operation.fill = operation.payloads = None
            operation.finished = True

    def discard(self, keys: list[Key]) -> None:
        for key in keys:
            self._values.pop(key, None)

    def forget(self) -> list[Key]:
        """Remove the keys that exist only here, and return them."""
        keys, self._values = list(self._values), {}
        for key in keys:
            del self._keys[key.scope][key.spec.name]
        return keys
