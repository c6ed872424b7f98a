"""Places keys on servers: balanced by bytes, in pieces that are cut at chunk boundaries."""

import copy
import itertools
import math
from collections import Counter
from collections.abc import Iterator, Sequence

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


class Placer:
    def __init__(
        self,
        shares: Sequence[float],
        whole_keys: bool = False,
        shards: Sequence[Sequence[int]] = (),
        widely: bool = True,
    ) -> None:
        """With `whole_keys`, each dense key is a segment by itself, as a user's updater needs.

        `shards` lists the shard numbers of each server. `widely` cuts smaller pieces, to use every link.
        """
        self._whole_keys = whole_keys
        self.loads_bytes = [0] * len(shares)
        self.shares = shares
        self._shards = shards or [[server] for server in range(len(shares))]
        self.server_of = {shard: server for server, own in enumerate(self._shards) for shard in own}
        self._shard_loads_bytes = dict.fromkeys(self.server_of, 0)
        self._piece_bytes_min = PIECE_BYTES_MIN if widely else HOST_PIECE_BYTES_MIN
        self._segments = 0
        self._pages: dict[tuple[int, Scope, str], Piece] = {}
        """The piece that was last put on each page that is being filled."""
        self._keys_on_page = Counter[int]()

    def copy(self) -> "Placer":
        """A copy for a dry run. It places keys just as this one would."""
        twin = copy.copy(self)
        twin.loads_bytes = self.loads_bytes.copy()
        twin._pages, twin._shard_loads_bytes = self._pages.copy(), self._shard_loads_bytes.copy()
        twin._keys_on_page = self._keys_on_page.copy()
        return twin

    def place(self, scope: Scope, spec: Spec, whole: bool = False) -> tuple[Piece, ...]:
        """Place a key. A large one is spread over the servers, so that it alone keeps all links busy."""
        size, itemsize = slots(spec), dtype_named(spec.dtype).itemsize
        total_bytes = sum(self.loads_bytes) + size * itemsize
        owed = [share * total_bytes - load for share, load in zip(self.shares, self.loads_bytes, strict=True)]
        servers = sorted((server for server in range(len(owed)) if owed[server] > 0), key=lambda s: -owed[s])
        if whole or (self._whole_keys and not spec.sparse):
            pieces = [self._alone(self._idlest(servers[0])[0], 0, size)]
        elif spec.hashed:  # Nobody knows how large it will be, so every shard gets its share.
            shares = {
                shard: self.shares[server] / len(self._shards[server])
                for shard, server in self.server_of.items()
            }
            pieces = list(itertools.starmap(self._alone, _cut(0, size, 1, shares)))
        elif size <= CHUNK_VALUES and not spec.sparse:
            pieces = [self._on_page(servers[0], scope, spec.dtype, size)]
        else:
            chosen, block = servers[: max(1, size * itemsize // self._piece_bytes_min)], block_values(spec)
            pieces = []
            for server, start, end in _cut(0, size, block, {server: owed[server] for server in chosen}):
                shards = self._idlest(server)[: max(1, (end - start) * itemsize // HOST_PIECE_BYTES_MIN)]
                pieces += itertools.starmap(self._alone, _cut(start, end, block, dict.fromkeys(shards, 1.0)))
        self._load(pieces, itemsize)
        return tuple(pieces)

    def remove(self, scope: Scope, layout: Layout) -> list[int]:
        """Return the segments that are now unused. A page is, once all of its keys have been removed."""
        self._load(layout.pieces, -dtype_named(layout.spec.dtype).itemsize)
        first = layout.pieces[0]
        if (others := self._keys_on_page.pop(first.segment, 1) - 1) > 0:
            self._keys_on_page[first.segment] = others
            return []
        page = self.server_of[first.server], scope, layout.spec.dtype
        if page in self._pages and self._pages[page].segment == first.segment:
            del self._pages[page]
        return [piece.segment for piece in layout.pieces]

    def _load(self, pieces: Sequence[Piece], itemsize: int) -> None:
        for piece in pieces:
            self._shard_loads_bytes[piece.server] += (piece.hi - piece.lo) * itemsize
            self.loads_bytes[self.server_of[piece.server]] += (piece.hi - piece.lo) * itemsize

    def _idlest(self, server: int) -> list[int]:
        return sorted(self._shards[server], key=self._shard_loads_bytes.__getitem__)

    def _new_segment(self) -> int:
        self._segments += 1
        return self._segments - 1

    def _alone(self, shard: int, start: int, end: int) -> Piece:
        return Piece(shard, self._new_segment(), end - start, 0, end - start, start)

    def _on_page(self, server: int, scope: Scope, dtype: str, size: int) -> Piece:
        last = self._pages.get((server, scope, dtype))
        if last is None or last.hi + size > PAGE_VALUES:
            shard, segment, lo = self._idlest(server)[0], self._new_segment(), 0
        else:
            shard, segment, lo = last.server, last.segment, last.hi
        piece = self._pages[server, scope, dtype] = Piece(shard, segment, PAGE_VALUES, lo, lo + size, 0)
        self._keys_on_page[segment] += 1
        return piece


def _cut(start: int, stop: int, block: int, weights: dict[int, float]) -> Iterator[tuple[int, int, int]]:
    """Divide `start:stop` by weight, in whole blocks. Yield each owner that gets any, with its range."""
    blocks, total, first = math.ceil((stop - start) / block), sum(weights.values()), start
    for owner, so_far in zip(weights, itertools.accumulate(weights.values()), strict=True):
        end = min(stop, first + round(blocks * so_far / total) * block)
        if end > start:
            yield owner, start, end
            start = end
