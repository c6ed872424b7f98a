"""Places keys on servers: balanced by bytes, in pieces that are cut at chunk boundaries."""

import copy
import itertools
import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence

from kvserver.core.balancer import Balancer
from kvserver.limits import (
    CHUNK_VALUES,
    HASH_BUCKETS,
    HOST_PIECE_BYTES_MIN,
    PAGE_VALUES,
    PIECE_BYTES_MIN,
    TABLE_BLOCK_VALUES,
)
from kvserver.wire.dtypes import dtype_named
from kvserver.wire.keys import Layout, Piece, Scope, Spec


def server_shares(worker_hosts: Sequence[str], server_hosts: Sequence[str]) -> list[float]:
    """The fraction of all bytes that each server should hold, to minimise the load on the busiest link.

    With n worker hosts, a server that holds a share s of the model loads its link with 1 + (n − 2)s model
    sizes per step if it is on a worker's host, and with n·s if it has its own host. Making the two equal
    gives the optimum of the BytePS paper.
    """
    working, serving = set(worker_hosts), Counter(server_hosts)
    n, colocated, dedicated = len(working), len(serving.keys() & working), len(serving.keys() - working)
    if n < 2 or not colocated or not dedicated:
        return [1 / len(serving) / serving[host] for host in server_hosts]
    colocated_share = max(0.0, (n - dedicated) / (colocated * n + dedicated * (n - 2)))
    dedicated_share = (1 - colocated * colocated_share) / dedicated
    return [
        (colocated_share if host in working else dedicated_share) / serving[host] for host in server_hosts
    ]


def slots(spec: Spec) -> int:
    """How many values a key takes up. An empty one gets one, so that it has rounds like any other.

    A hashed table gets one for each bucket of ids.
    """
    return HASH_BUCKETS if spec.hashed else max(1, math.prod(spec.shape))


def row_values(spec: Spec) -> int:
    return math.prod(spec.shape[1:])


def block_values(spec: Spec) -> int:
    """The unit in which a key is cut. For a table it is whole rows, enough to justify one RNG per block."""
    if not spec.sparse:
        return CHUNK_VALUES
    return max(1, TABLE_BLOCK_VALUES // row_values(spec)) * row_values(spec)


def joined(pieces: Iterable[Piece]) -> tuple[Piece, ...]:
    """With the neighbours in a segment as one."""
    runs: list[Piece] = []
    for piece in sorted(pieces):
        if runs and (runs[-1].segment, runs[-1].hi) == (piece.segment, piece.lo):
            runs[-1] = runs[-1]._replace(hi=piece.hi)
        else:
            runs.append(piece)
    return tuple(runs)


class Placer:
    def __init__(self, balancer: Balancer, whole_keys: bool = False) -> None:
        self.balancer = balancer
        self.whole_keys = whole_keys
        """Each dense key is a segment by itself, as a user's updater needs."""
        self.widely = True
        """Keys are cut into smaller pieces, so that each uses every link."""
        self._pages: dict[tuple[Scope, str], dict[int, Piece]] = {}
        """By server, the piece that was last put on each page that is being filled."""
        self._keys_in = Counter[int]()

    @property
    def loads_bytes(self) -> list[int]:
        return [self.balancer.primary_bytes[server] for server in range(len(self.balancer.servers))]

    def copy(self) -> "Placer":
        """A copy for a dry run. It places keys just as this one would."""
        twin = copy.copy(self)
        twin.balancer, twin._keys_in = self.balancer.copy(), self._keys_in.copy()
        twin._pages = {kind: pages.copy() for kind, pages in self._pages.items()}
        return twin

    def place(self, scope: Scope, spec: Spec, whole: bool, numbers: Iterator[int]) -> tuple[Piece, ...]:
        """`choose` and `add` in one, for a dry run. New segments take their numbers from `numbers`."""

        def new_segment(shard: int) -> int:
            self.balancer.targets[segment := next(numbers)] = self.balancer.shards_with(shard)
            return segment

        self.add(scope, spec, pieces := self.choose(scope, spec, whole, new_segment))
        return pieces

    def close_pages(self) -> None:
        """Call it when segments may have moved."""
        self._pages = {}

    def choose(
        self, scope: Scope, spec: Spec, whole: bool, new_segment: Callable[[int], int]
    ) -> tuple[Piece, ...]:
        """A large key is spread over the servers, so that it alone keeps all links busy."""

        def alone(shard: int, start: int, end: int) -> Piece:
            return Piece(shard, new_segment(shard), end - start, 0, end - start, start)

        size, itemsize, loads_bytes = slots(spec), dtype_named(spec.dtype).itemsize, self.loads_bytes
        total_bytes, sites, idlest = (
            sum(loads_bytes) + size * itemsize,
            self.balancer.servers,
            self.balancer.idlest,
        )
        owed = [site.share * total_bytes - load for site, load in zip(sites, loads_bytes, strict=True)]
        servers = sorted((server for server in range(len(owed)) if owed[server] > 0), key=lambda s: -owed[s])
        if whole or (self.whole_keys and not spec.sparse):
            return (alone(idlest(servers[0])[0], 0, size),)
        if spec.hashed:  # Nobody knows how large it will be, so every shard gets its share.
            shares = {shard: site.share / len(site.shards) for site in sites for shard in site.shards}
            return tuple(itertools.starmap(alone, _cut(0, size, 1, shares)))
        if size <= CHUNK_VALUES and not spec.sparse:
            last = self._pages.get((scope, spec.dtype), {}).get(servers[0])
            if last is not None and last.hi + size <= PAGE_VALUES:
                return (Piece(last.server, last.segment, PAGE_VALUES, last.hi, last.hi + size, 0),)
            shard = idlest(servers[0])[0]
            return (Piece(shard, new_segment(shard), PAGE_VALUES, 0, size, 0),)
        piece_bytes_min = PIECE_BYTES_MIN if self.widely else HOST_PIECE_BYTES_MIN
        chosen, block = servers[: max(1, size * itemsize // piece_bytes_min)], block_values(spec)
        pieces: list[Piece] = []
        for server, start, end in _cut(0, size, block, {server: owed[server] for server in chosen}):
            shards = idlest(server)[: max(1, (end - start) * itemsize // HOST_PIECE_BYTES_MIN)]
            pieces += itertools.starmap(alone, _cut(start, end, block, dict.fromkeys(shards, 1.0)))
        return tuple(pieces)

    def add(self, scope: Scope, spec: Spec, pieces: Sequence[Piece]) -> None:
        balancer = self.balancer
        for piece in pieces:
            self._keys_in[piece.segment] += 1
            balancer.grow(piece.segment, (piece.hi - piece.lo) * dtype_named(spec.dtype).itemsize)
            if spec.hashed:
                balancer.hashed.add(piece.segment)
            if piece.segment_size > piece.hi - piece.lo:
                server = balancer.server_of[balancer.targets[piece.segment][0]]
                self._pages.setdefault((scope, spec.dtype), {})[server] = piece

    def remove(self, scope: Scope, layout: Layout) -> None:
        for _, segment, _, lo, hi, _ in layout.pieces:
            self.balancer.grow(segment, (lo - hi) * dtype_named(layout.spec.dtype).itemsize)
            self._keys_in[segment] -= 1
            if not self._keys_in[segment]:
                del self._keys_in[segment]
        old = self._pages.pop(kind := (scope, layout.spec.dtype), {})
        if pages := {server: last for server, last in old.items() if self.is_used(last.segment)}:
            self._pages[kind] = pages

    def is_used(self, segment: int) -> bool:
        return segment in self._keys_in


def _cut(start: int, stop: int, block: int, weights: dict[int, float]) -> Iterator[tuple[int, int, int]]:
    """Divide `start:stop` by weight, in whole blocks. Yield each owner that gets any, with its range."""
    blocks, total, first = math.ceil((stop - start) / block), sum(weights.values()), start
    for owner, so_far in zip(weights, itertools.accumulate(weights.values()), strict=True):
        end = min(stop, first + round(blocks * so_far / total) * block)
        if end > start:
            yield owner, start, end
            start = end
