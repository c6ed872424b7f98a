"""Reading and writing all that the servers hold for a key, part by part, outside any round.

It is only meaningful while no round is open: after `Engine.settle` on every worker, and a barrier.
"""

from collections.abc import Iterator

from kvserver.core.names import COLLECTIVES
from kvserver.core.operations import Call, Key, Operation, Parcels
from kvserver.wire.control import Listing, Piece
from kvserver.wire.data import NO_ROUND, Op, Want
from kvserver.wire.parcels import State
from kvstore.engine.base import Engine


def inventory(engine: Engine) -> list[Listing]:
    """Every key of the job that users have made, whether or not this worker has used it."""
    with engine.core() as worker:
        call = worker.inventory()
    engine.wait(call)
    return [listing for listing in call.answer if listing.scope[-1:] != (COLLECTIVES,)]


def read_state(engine: Engine, key: Key, start: int, stop: int) -> list[State]:
    """The state of the flat values `start:stop`, in order, in one part for each server that has some."""
    parcels = {piece: Parcels(Want.STATE) for piece in _pieces(key, start, stop)}
    _run(engine, key, [Operation(_part(key, piece), 0, parcels=parcels[piece]) for piece in parcels])
    return [State.unpack(one.answers[piece], piece.hi - piece.lo) for piece, one in parcels.items()]


def write_state(engine: Engine, key: Key, start: int, state: State) -> None:
    """Replace the state of the flat values from `start` on. All workers must call `refresh` afterwards."""
    operations, done = [], 0
    for piece in _pieces(key, start, start + state.arrays["value"].size):
        part, done = slice(done, done + piece.hi - piece.lo), done + piece.hi - piece.lo
        payload = state._replace(arrays={name: array[part] for name, array in state.arrays.items()}).pack()
        operations.append(
            Operation(_part(key, piece), 0, Op.RESTORE, parcels=Parcels(pushes={piece: payload}))
        )
    _run(engine, key, operations)


def refresh(engine: Engine, keys: list[Key]) -> None:
    """An empty round of each key, after which a host's relay no longer serves its old copy."""
    call = Call(())
    with engine.core() as worker:
        worker.submit(call, [Operation(key, 0, Op.BROADCAST) for key in keys])
    engine.wait(call)


def _pieces(key: Key, start: int, stop: int) -> Iterator[Piece]:
    for piece in key.pieces:
        shift = piece.lo - piece.offset
        lo, hi = max(piece.lo, start + shift), min(piece.hi, stop + shift)
        if lo < hi:
            yield piece._replace(lo=lo, hi=hi)


def _part(key: Key, piece: Piece) -> Key:
    return Key.part(key.scope, key.spec, piece, NO_ROUND)


def _run(engine: Engine, key: Key, operations: list[Operation]) -> None:
    call = Call(key.scope)
    with engine.core() as worker:
        worker.submit(call, operations, advance_round=False)
    engine.wait(call)
