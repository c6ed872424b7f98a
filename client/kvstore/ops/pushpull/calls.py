"""Runs the calls on keys: chooses their outs, starts them, and returns a result or a handle."""

import contextlib
import gc
import logging
from collections.abc import Iterator
from typing import Any

from kvserver.core.worker.operations import Call
from kvserver.wire.data import Op
from kvstore.ops.pushpull.arguments import KeyArguments
from kvstore.ops.pushpull.handle import Handle
from kvstore.ops.pushpull.keyspace import Keyspace
from kvstore.ops.tensors.conversion import is_sparse

logger = logging.getLogger("kvstore")

_HINT_AFTER_CHANGES = 2
_MANY_KEYS = 1000
_AS_IT_IS = contextlib.nullcontext()


class Calls:
    def __init__(self, keys: Keyspace) -> None:
        self._keys = keys
        self._last_priority: float | None = None
        self._priority_changes = 0
        self._has_ignored = False

    def push(self, rows: KeyArguments, op: Op, weight: float, async_op: bool, root: int = 0) -> Any:
        self._keys.look_up(rows)
        call = Call(self._keys.scope, push_only=True)
        with _collector_paused(rows):
            copied = self._keys.submit(call, rows, op, weight, copy=not async_op, root=root)
        self._note_priority(rows, async_op)
        return None if copied else self._result_or_handle(call, None, rows, async_op)

    def exchange(
        self, rows: KeyArguments, result: Any, op: Op | None, weight: float, async_op: bool, root: int = 0
    ) -> Any:
        """Run a transfer that fills outs. A missing out defaults to the value, or else to a new tensor."""
        if result is None or _any_is_none(rows.outs):
            outs = [value if out is None else out for value, out in zip(rows.values, rows.outs, strict=True)]
            rows = rows._replace(outs=outs)
            if result is None or _any_is_none(outs):
                rows = rows._replace(outs=self._keys.new_outs(rows))
                result = _shaped(rows.outs, rows)
        call = Call(self._keys.scope)
        call.is_blocking = not async_op
        with _collector_paused(rows):
            self._keys.submit(call, rows, op, weight, root=root)
        self._note_priority(rows, async_op)
        return self._result_or_handle(call, result, rows, async_op)

    def pull(self, rows: KeyArguments, result: Any, ignore_sparse: bool, async_op: bool) -> Any:
        self._keys.look_up(rows)
        firsts = [out[0] if type(out) is list else out for out in rows.outs]
        if not (sparse := {row for row, out in enumerate(firsts) if is_sparse(out)}):
            return self.exchange(rows, result, None, 1.0, async_op)
        if ignore_sparse and not self._has_ignored:
            self._has_ignored = True
            logger.warning(
                "pull leaves the sparse out of key %r as it is. Use row_sparse_pull, or ignore_sparse=False.",
                rows.names[min(sparse)],
            )
        outs, call = self._keys.new_outs(rows), Call(self._keys.scope)
        dense = [None if row in sparse else out for row, out in enumerate(outs)]
        tables = {} if ignore_sparse else {row: outs[row] for row in sparse}
        self._keys.submit(call, rows._replace(outs=dense), None, sparse_outs=tables)
        return self._result_or_handle(call, _shaped(outs, rows), rows, async_op)

    def pull_rows(self, rows: KeyArguments, result: Any, row_ids: Any, async_op: bool) -> Any:
        self._keys.look_up(rows)
        outs = self._keys.new_outs(rows, sparse=True)
        call = Call(self._keys.scope)
        self._keys.submit_rows(call, rows._replace(outs=outs), row_ids)
        return self._result_or_handle(call, _shaped(outs, rows) if result is None else result, rows, async_op)

    def _result_or_handle(self, call: Call, result: Any, rows: KeyArguments, async_op: bool) -> Any:
        handle = Handle(self._keys.engine, call, result, rows.rows)
        return handle if async_op else handle.wait()

    def _note_priority(self, rows: KeyArguments, async_op: bool) -> None:
        if self._priority_changes >= _HINT_AFTER_CHANGES:
            return
        if async_op or rows.rows is not None:
            self._last_priority, self._priority_changes = None, 0
            return
        self._priority_changes += self._last_priority not in (None, rows.priorities[0])
        self._last_priority = rows.priorities[0]
        if self._priority_changes == _HINT_AFTER_CHANGES:
            logger.warning(
                "blocking calls with different priorities: priority only orders transfers that are under way "
                "together. Pass a list of keys, or async_op=True."
            )


def _collector_paused(rows: KeyArguments) -> contextlib.AbstractContextManager[None]:
    """Pause the garbage collector while a call with many keys creates its objects.

    Otherwise they survive the collections that their creation triggers and reach the oldest generation, which
    causes a full collection at every call.
    """
    return _without_collector() if len(rows.names) >= _MANY_KEYS and gc.isenabled() else _AS_IT_IS


@contextlib.contextmanager
def _without_collector() -> Iterator[None]:
    try:
        gc.disable()
        yield
    finally:
        gc.enable()


def _any_is_none(tensors: list[Any]) -> bool:
    return type(None) in map(type, tensors)


def _shaped(outs: list[Any], rows: KeyArguments) -> Any:
    """One out for each key, as the keys were given."""
    return outs[0] if rows.rows is None else [outs[row] for row in rows.rows]
