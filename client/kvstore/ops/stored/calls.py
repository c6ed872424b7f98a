"""Calls that begin no round, and the waits around them.

A worker reads or writes a key's stored state only while no round is open: after `wait_for_rounds` on every
worker, followed by a barrier.
"""

import functools
from collections.abc import Callable, Iterable

from kvserver.core.worker.operations import Call, Key, Operation
from kvserver.wire.data import Op
from kvstore.connection.engine import Engine


def wait_for_rounds(engine: Engine, keys: Iterable[Key]) -> None:
    """Wait until the rounds of this worker's pushes of these keys have closed."""
    with engine.core():
        calls = [key.queue[-1].call for key in keys if key.queue]
    for call in calls:
        engine.wait(call, until_closed=True)


def refresh(engine: Engine, keys: list[Key]) -> None:
    """Run an empty round of each key, so that no host's owners go on serving their copy."""
    call = Call(())
    with engine.core() as worker:
        worker.submit(call, [Operation(key, 0, Op.BROADCAST) for key in keys])
        for key in keys:
            key.loaded = key.round
    engine.wait(call)


def begin(engine: Engine, operations: list[Operation]) -> Callable[[], None]:
    """Start operations that begin no round. The returned function waits for them."""
    call = Call(())
    with engine.core() as worker:
        worker.submit(call, operations, advance_round=False)
    return functools.partial(engine.wait, call)
