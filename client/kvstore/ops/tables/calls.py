"""Lookups and updates of many tables in one call, on ids that are already sorted and without repeats."""

import itertools
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np

from kvserver.core.placement import row_values
from kvserver.core.worker.operations import Call, Key, Operation, Payloads
from kvserver.limits import PUSH_BUFFER_BYTES, PUSH_COST_BYTES_MIN
from kvserver.wire.data import Op, Want
from kvserver.wire.dtypes import Array, from_bytes
from kvserver.wire.keys import Name
from kvserver.wire.tables import ID
from kvstore.connection.engine import Engine
from kvstore.ops.pushpull.keyspace import Keyspace
from kvstore.ops.stored.calls import begin
from kvstore.ops.tensors import sparse_rows
from kvstore.ops.tensors.sparse_rows import PushedRows


class TableKey:
    def __init__(self, keys: Keyspace, name: Name) -> None:
        self.keys = keys
        self._name = name

    @property
    def key(self) -> Key:
        """It is looked up at each use: a worker gets new records when it enters an elastic job."""
        return self.keys.table(self._name)

    def checked(self, ids: Any) -> Array:
        return sparse_rows.checked_ids(self.keys.buffers(), self.key.spec, ids)

    def count_rows(self) -> int:
        if not (key := self.key).spec.hashed:
            return key.spec.shape[0]
        payloads = Payloads(Want.ROW_COUNT)
        begin(self.keys.engine, [Operation(key, 0, payloads=payloads)])()
        return sum(int(from_bytes(answer, ID, 1)[0]) for answer in payloads.answers.values())


class RowFetch:
    """Some rows of a table, as of this worker's latest push when it was last started."""

    def __init__(self, table: TableKey, ids: Array) -> None:
        self.table = table
        self.ids = ids
        self._key = key = table.key
        if ids.size:
            sparse_rows.in_range(table.keys.buffers(), key.spec, ids[[0, -1]])
        self._asked = sparse_rows.payloads_for(key, Want.ROWS, None, ids).ids
        self._pushes = -2
        self._replies: list[tuple[Call, Payloads]] = []

    @property
    def pushes_behind(self) -> int:
        return self._key.round + self._key.clock - self._pushes

    def rows(self) -> Array:
        """Wait for them. The array is new."""
        key, ids = self._key, self.ids
        found = np.empty((ids.size, row_values(key.spec)), key.dtype)
        for call, payloads in self._replies:
            self.table.keys.engine.wait(call)
            for some, rows in sparse_rows.answers(key, payloads):
                found[slice(None) if some.size == ids.size else ids.searchsorted(some)] = rows
        return found.reshape(-1, *key.spec.shape[1:])

    def _operation(self, call: Call) -> Operation:
        """One push after the last fetch, ask only for the rows that changed. After a load, ask for all."""
        key = self._key
        patches = self.pushes_behind == 1 and not key.asynchronous and key.round != key.loaded
        payloads = Payloads(Want.CHANGED_ROWS if patches else Want.ROWS, ids=self._asked)
        self._replies = [*(self._replies if patches else ()), (call, payloads)]
        self._pushes += self.pushes_behind
        # A worker in solo mode refuses an operation that has a `fill`, as it must refuse this one.
        return Operation(key, 0, fill=lambda: None, payloads=payloads)


def start_fetches(fetches: Sequence[RowFetch]) -> None:
    """Start those that are new, or older than this worker's latest push."""
    by_engine = defaultdict(list)
    for fetch in fetches:
        if fetch.pushes_behind:
            by_engine[fetch.table.keys.engine].append(fetch)
    for engine, own in by_engine.items():
        call = _call([fetch._key for fetch in own], push_only=False)
        _submit(engine, call, [fetch._operation(call) for fetch in own])


def push_means(pushes: Sequence[tuple[TableKey, PushedRows | None]]) -> None:
    """As `push` with `op="mean"`."""
    by_engine = defaultdict(list)
    for table, pushed in pushes:
        key = table.key
        table.keys.reserve([key.spec.name])
        rows = pushed and pushed._replace(rows=pushed.rows.astype(key.dtype, copy=False))
        operation = Operation(
            key, 0, Op.MEAN, payloads=sparse_rows.payloads_for(key, Want.NOTICE, rows, None)
        )
        table.keys.rules.attach(operation)
        by_engine[table.keys.engine].append(
            (operation, max(rows.rows.nbytes if rows else 0, PUSH_COST_BYTES_MIN))
        )
    for engine, own in by_engine.items():
        call = _call([operation.key for operation, _ in own], push_only=True)
        call.buffer_bytes = sum(cost for _, cost in own)
        _submit(engine, call, [operation for operation, _ in own])
        if engine.worker.buffer_bytes > PUSH_BUFFER_BYTES:
            engine.wait(call)


def _call(keys: list[Key], *, push_only: bool) -> Call:
    levels = zip(*(key.scope for key in keys), strict=False)
    shared = itertools.takewhile(lambda names: len(set(names)) == 1, levels)
    return Call(tuple(names[0] for names in shared), push_only=push_only)


def _submit(engine: Engine, call: Call, operations: list[Operation]) -> None:
    with engine.core() as worker:
        worker.submit(call, operations)
