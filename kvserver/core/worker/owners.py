"""Divides each key among the workers of a host. Each owns a share, and sums the pushes to it."""

from typing import NamedTuple

from kvserver.core.names import ranks_of
from kvserver.limits import CHUNK_VALUES, MIB, RUN_BYTES_MAX
from kvserver.wire.keys import Piece, Scope

# Each part costs a message to its owner and one back, so a smaller piece is not cut.
SHARE_BYTES_MIN = 2 * MIB


class End(NamedTuple):
    """One end of a connection within the host. Two workers have two: one for the share of each."""

    generation: int
    neighbour: int
    """The number of the worker at the other end, which may be this one."""
    serves: bool
    """Whether the share is this worker's."""


class Shares(NamedTuple):
    """A key's pieces, cut so that each has one owner."""

    owners: "Owners"
    pieces: list[Piece]
    ends: list[End]


class Owners:
    def __init__(self, generation: int, members: tuple[int, ...]) -> None:
        self.generation = generation
        self.members = members
        self.are_open = True
        """Once it is cleared, this worker sends whatever it begins straight to the servers."""

    def among(self, scope: Scope) -> tuple[int, ...]:
        ranks = ranks_of(scope)
        return tuple(one for one in self.members if one in ranks) if ranks else self.members

    def divide(self, scope: Scope, pieces: tuple[Piece, ...], itemsize: int) -> Shares | None:
        """None if this worker is the only one here to take part in the scope."""
        if len(members := self.among(scope)) < 2:
            return None
        shares = Shares(self, [], [])
        for piece in pieces:
            size = piece.hi - piece.lo
            count = max(1, min(len(members), size * itemsize // SHARE_BYTES_MIN))
            edges = [size * part // count // CHUNK_VALUES * CHUNK_VALUES for part in range(count)] + [size]
            # Segments are numbered in a row, so those that are too small to cut go to the owners in turn. So
            # do the stretches of a page, within which small keys can share a request.
            first = piece.segment + piece.lo * itemsize // RUN_BYTES_MAX
            for part in range(count):
                lo, hi = edges[part : part + 2]
                shares.pieces.append(
                    piece._replace(lo=piece.lo + lo, hi=piece.lo + hi, offset=piece.offset + lo)
                )
                shares.ends.append(End(self.generation, members[(first + part) % len(members)], False))
        return shares
