"""A call's plan: all that stays the same while a script makes that call again and again.

Making one checks the keys against the op and the scope's optimizer. Replaying it only binds tensors to keys.
"""

from typing import Any, NamedTuple

import numpy as np

from kvserver.core.worker.operations import Key, Operation, Payloads
from kvserver.features import Feature, conflict
from kvserver.wire.data import Op
from kvserver.wire.dtypes import to_bytes
from kvserver.wire.keys import Spec
from kvserver.wire.tables import ID
from kvserver.wire.update_rules import PER_ROW, STATE_NAMES, UPDATER
from kvstore.ops.pushpull.arguments import KeyArguments
from kvstore.ops.pushpull.scope_settings import ScopeSettings
from kvstore.ops.pushpull.shared_storage import rows_sharing_memory
from kvstore.ops.tensors import sparse_rows
from kvstore.ops.tensors.conversion import CallTensors, is_sparse

Memory = tuple[Any, Any, Any, Any]
"""An operation's source, target and fill, and a function that makes its payloads from its key."""


class Purpose(NamedTuple):
    """What a plan depends on besides its keys."""

    op: Op | None
    has_whole_weight: bool
    optimizer: str

    @property
    def combines(self) -> bool:
        return self.op is not None and self.op is not Op.BROADCAST


class Plan:
    def __init__(
        self, buffers: CallTensors, specs: list[Spec], purpose: Purpose, rules: ScopeSettings
    ) -> None:
        """Raises `Mismatch` if one of the keys does not suit the purpose."""
        self.keys: list[Key] = []
        """Set once all of them are declared."""
        self._specs = specs
        self._op, self._combines = purpose.op, purpose.combines
        self._rules = rules
        # An updater takes a key whole, so its values must be on the host from the start.
        self._is_for_updater = self._combines and purpose.optimizer == UPDATER
        if self._combines:
            _check_arithmetic(buffers, specs, purpose)
        else:
            check_shaped(buffers, specs)

    def bind(
        self,
        buffers: CallTensors,
        rows: KeyArguments,
        sparse_outs: dict[int, Any],
        *,
        sends: bool,
        copy: bool,
    ) -> list[Memory]:
        """Check the call's tensors, and find the memory to send and to fill. Nothing is changed yet."""
        shared, snapshot = rows_sharing_memory(rows), copy or self._is_for_updater
        memory: list[Memory] = []
        for row, (spec, value, out) in enumerate(zip(self._specs, rows.values, rows.outs, strict=True)):
            if spec.sparse and self._combines:
                memory.append(_rows(buffers, spec, value, out, sends))
            elif out is value is not None and sends and not snapshot and row not in shared:
                memory.append((*buffers.in_place(spec, value), None))
            else:
                memory.append(_dense(buffers, spec, value, out, sends, snapshot or row in shared))
        for row, out in sparse_outs.items():
            everything = np.arange(self._specs[row].shape[0], dtype=ID)
            payloads = sparse_rows.prepare(buffers, self._specs[row], None, out, everything)
            memory[row] = None, None, None, payloads
        return memory

    def operations(self, memory: list[Memory], priorities: list[float], weight: float) -> list[Operation]:
        operations = []
        for key, priority, (source, target, fill, make_payloads) in zip(
            self.keys, priorities, memory, strict=True
        ):
            operations.append(operation := Operation(key, priority, self._op, weight, source, target, fill))
            if make_payloads:
                operation.payloads, own_fill = make_payloads(key)
                operation.fill = fill or own_fill
        for operation in operations if self._rules.default and self._combines else ():
            self._rules.attach(operation)
            if self._is_for_updater:
                whole, (piece,) = operation.source, operation.key.pieces
                assert whole is None or isinstance(whole, np.ndarray)
                operation.payloads = Payloads(pushes={} if whole is None else {piece: to_bytes(whole)})
        return operations


def check_shaped(buffers: CallTensors, specs: list[Spec]) -> None:
    for spec in specs:
        if spec.sparse and spec.hashed:
            raise buffers.refusal(spec.name, sparse_rows.HASHED_TEXT)


def _dense(buffers: CallTensors, spec: Spec, value: Any, out: Any, sends: bool, snapshot: bool) -> Memory:
    source = None
    if value is not None and sends:
        source = buffers.source(spec, value, snapshot)
    elif value is not None:
        buffers.check(spec, value)
    return (source, None, None, None) if out is None else (source, *buffers.target(spec, out), None)


def _rows(buffers: CallTensors, spec: Spec, value: Any, out: Any, sends: bool) -> Memory:
    """For a push of sparse rows. Dense outs get the whole table."""
    pushed = None if value is None else sparse_rows.read_rows(buffers, spec, value)
    target = fill = None
    if out is not None and not spec.hashed and not is_sparse(out[0] if type(out) is list else out):
        (target, fill), out = buffers.target(spec, out), None
    return None, target, fill, sparse_rows.prepare(buffers, spec, pushed if sends else None, out, None)


def _check_arithmetic(buffers: CallTensors, specs: list[Spec], purpose: Purpose) -> None:
    optimizer = purpose.optimizer
    for spec in specs:
        if "int" in spec.dtype and (purpose.op is Op.MEAN or not purpose.has_whole_weight):
            problem = "a mean or a fractional weight would not be exact. Convert it to a float type."
        elif "int" in spec.dtype and optimizer not in ("", UPDATER):
            problem = f"{optimizer} needs floats. Keep it in a scope without an optimizer."
        elif "complex" in spec.dtype and purpose.op in (Op.MAX, Op.MIN):
            problem = "complex numbers have no order"
        elif not spec.sparse and PER_ROW in STATE_NAMES.get(optimizer, ()):
            problem = f"{optimizer} needs a table. Make it with `init_table`, or `init(..., sparse=True)`."
        elif spec.sparse and optimizer == UPDATER and (reason := conflict(Feature.UPDATER, Feature.TABLES)):
            problem = reason
        else:
            continue
        raise buffers.refusal(spec.name, f"it is {'sparse ' * spec.sparse}{spec.dtype}, and {problem}")
