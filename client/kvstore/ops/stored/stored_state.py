"""Reads and writes a key's value and optimizer state on the servers, in parts and outside any round.

A worker uses it only while no round is open: after `settle` on every worker, followed by a barrier.
"""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from kvserver.core.worker.operations import Call, Key, Operation, Payloads
from kvserver.errors import UnknownKey
from kvserver.limits import CHUNK_VALUES
from kvserver.wire.data import LAST_CLOSED, NO_ROUND, Op, Want
from kvserver.wire.keys import Piece
from kvserver.wire.payloads import StoredState
from kvstore.connection.engine import Engine

PART_VALUES = 1024 * 1024
"""How many values of a key to transfer at a time, so that no worker ever holds a whole table."""
PendingRead = Callable[[], list[list[StoredState]]]


class Span(NamedTuple):
    """The flat values `start:stop` of a key."""

    key: Key
    start: int
    stop: int


def settle(engine: Engine, keys: Iterable[Key]) -> None:
    """Wait until the rounds of this worker's pushes of these keys have closed."""
    with engine.core():
        calls = [key.queue[-1].call for key in keys if key.queue]
    for call in calls:
        engine.wait(call, until_closed=True)


def begin_read(engine: Engine, spans: list[Span], want: Want = Want.STATE) -> PendingRead:
    """Request spans. The returned function waits, and gives for each span its parts, one per server piece."""
    return _begin_read(engine, spans, NO_ROUND, lambda _: want)


def begin_read_closed(engine: Engine, spans: list[Span]) -> PendingRead:
    """As `begin_read`, for snapshots, while rounds go on. All of a key comes from one closed round.

    A key's spans must be read in order. One that has no value, or has been deleted, lacks parts.
    """
    # The servers keep a large key as it is now, until its last span has been read.
    large = [key for key, start, _ in spans if not start and key.size > CHUNK_VALUES]
    begin(engine, [Operation(key, 0, payloads=Payloads(Want.PIN)) for key in large], UnknownKey)()
    return _begin_read(
        engine,
        spans,
        LAST_CLOSED,
        lambda key: Want.PINNED_STATE if key.size > CHUNK_VALUES else Want.STATE,
        UnknownKey,
    )


def _begin_read(
    engine: Engine, spans: list[Span], round: int, want: Callable[[Key], Want], *ignored: type[Exception]
) -> PendingRead:
    asked = [{piece: Payloads(want(span.key)) for piece in _pieces(*span)} for span in spans]
    operations = [
        Operation(_part(span.key, piece, round), 0, payloads=one)
        for span, payloads in zip(spans, asked, strict=True)
        for piece, one in payloads.items()
    ]
    wait = begin(engine, operations, *ignored)

    def finish() -> list[list[StoredState]]:
        wait()
        return [
            [
                StoredState.unpack(one.answers.pop(piece), piece.hi - piece.lo)
                for piece, one in payloads.items()
                if one.answers
            ]
            for payloads in asked
        ]

    return finish


def begin_write(engine: Engine, parts: Iterable[tuple[Key, int, StoredState]]) -> Callable[[], None]:
    """Start overwriting the state of keys, each from a flat offset. The returned function waits for it.

    If values have changed, all workers must call `refresh` afterwards.
    """
    operations = []
    for key, start, state in parts:
        done = 0
        for piece in _pieces(key, start, start + next(iter(state.arrays.values())).size):
            part, done = slice(done, done + piece.hi - piece.lo), done + piece.hi - piece.lo
            arrays = {name: array[part] for name, array in state.arrays.items()}
            payloads = Payloads(pushes={piece: state._replace(arrays=arrays).pack()})
            operations.append(Operation(_part(key, piece), 0, Op.RESTORE, payloads=payloads))
    return begin(engine, operations)


def read_state(engine: Engine, key: Key, start: int, stop: int) -> list[StoredState]:
    return begin_read(engine, [Span(key, start, stop)])()[0]


def write_state(engine: Engine, key: Key, start: int, state: StoredState) -> None:
    begin_write(engine, [(key, start, state)])()


def refresh(engine: Engine, keys: list[Key]) -> None:
    """Run an empty round of each key, so that each host's relay stops serving its cached copy."""
    call = Call(())
    with engine.core() as worker:
        worker.submit(call, [Operation(key, 0, Op.BROADCAST) for key in keys])
        for key in keys:
            key.loaded = key.round
    engine.wait(call)


def _pieces(key: Key, start: int, stop: int) -> Iterator[Piece]:
    for piece in key.pieces:
        shift = piece.lo - piece.offset
        lo, hi = max(piece.lo, start + shift), min(piece.hi, stop + shift)
        if lo < hi:
            yield piece._replace(lo=lo, hi=hi)


def _part(key: Key, piece: Piece, round: int = NO_ROUND) -> Key:
    return Key.part(key.scope, key.spec, piece, round)


def begin(engine: Engine, operations: list[Operation], *ignored: type[Exception]) -> Callable[[], None]:
    """Start operations that begin no round. The returned function waits for them."""
    call = Call(())
    with engine.core() as worker:
        worker.submit(call, operations, advance_round=False)

    def wait() -> None:
        with contextlib.suppress(*ignored):
            engine.wait(call)

    return wait
