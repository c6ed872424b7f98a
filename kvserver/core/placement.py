"""Places keys on servers: balanced by bytes, in pieces that are cut at chunk boundaries."""

import copy
import functools
import itertools
import math
from collections import Counter
from collections.abc import Iterator, Sequence

from kvserver.core.holders import Holders, Site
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
        sites: Sequence[Site] = (),
        widely: bool = True,
        replicas: int = 1,
    ) -> None:
        """With `whole_keys`, each dense key is a segment by itself, as a user's updater needs.

        By default each server has one shard. `widely` cuts smaller pieces, to use every link.
        """
        self._whole_keys = whole_keys
        self.shares = shares
        self.holders = Holders(
            sites or [Site(str(server), [server]) for server in range(len(shares))], replicas
        )
        self.segments = 0
        """How many there have been."""
        self._piece_bytes_min = PIECE_BYTES_MIN if widely else HOST_PIECE_BYTES_MIN
        self._pages: dict[tuple[Scope, str], dict[int, Piece]] = {}
        """By server, the piece that was last put on each page that is being filled."""
        self._keys_in = Counter[int]()

    @property
    def loads_bytes(self) -> list[int]:
        return [self.holders.primary_bytes[server] for server in range(len(self.shares))]

    def copy(self) -> "Placer":
        """A copy for a dry run. It places keys just as this one would."""
        twin = copy.copy(self)
        twin.holders, twin._keys_in = self.holders.copy(), self._keys_in.copy()
        twin._pages = {kind: pages.copy() for kind, pages in self._pages.items()}
        return twin

    def close_pages(self) -> None:
        """Call it when segments may have moved."""
        self._pages = {}

    def place(self, scope: Scope, spec: Spec, whole: bool = False) -> tuple[Piece, ...]:
        """Place a key. A large one is spread over the servers, so that it alone keeps all links busy."""
        size, itemsize, loads_bytes = slots(spec), dtype_named(spec.dtype).itemsize, self.loads_bytes
        total_bytes, idlest = sum(loads_bytes) + size * itemsize, self.holders.idlest
        owed = [share * total_bytes - load for share, load in zip(self.shares, loads_bytes, strict=True)]
        servers = sorted((server for server in range(len(owed)) if owed[server] > 0), key=lambda s: -owed[s])
        alone = functools.partial(self._alone, spec)
        if whole or (self._whole_keys and not spec.sparse):
            pieces = [alone(idlest(servers[0])[0], 0, size)]
        elif spec.hashed:  # Nobody knows how large it will be, so every shard gets its share.
            shares = {
                shard: share / len(site.shards)
                for share, site in zip(self.shares, self.holders.sites, strict=True)
                for shard in site.shards
            }
            pieces = list(itertools.starmap(alone, _cut(0, size, 1, shares)))
        elif size <= CHUNK_VALUES and not spec.sparse:
            pieces = [self._on_page(servers[0], scope, spec.dtype, size)]
        else:
            chosen, block = servers[: max(1, size * itemsize // self._piece_bytes_min)], block_values(spec)
            pieces = []
            for server, start, end in _cut(0, size, block, {server: owed[server] for server in chosen}):
                shards = idlest(server)[: max(1, (end - start) * itemsize // HOST_PIECE_BYTES_MIN)]
                pieces += itertools.starmap(alone, _cut(start, end, block, dict.fromkeys(shards, 1.0)))
        self.count(spec, pieces)
        return tuple(pieces)

    def count(self, spec: Spec, pieces: Sequence[Piece]) -> None:
        """Count a key whose segments have their holders."""
        for piece in pieces:
            self._keys_in[piece.segment] += 1
            self.holders.grow(piece.segment, (piece.hi - piece.lo) * dtype_named(spec.dtype).itemsize)

    def remove(self, scope: Scope, layout: Layout) -> list[int]:
        """Return the segments that are now unused. A page is, once all of its keys have been removed."""
        unused, kind = [], (scope, layout.spec.dtype)
        for _, segment, _, lo, hi, _ in layout.pieces:
            self.holders.grow(segment, (lo - hi) * dtype_named(layout.spec.dtype).itemsize)
            self._keys_in[segment] -= 1
            if not self._keys_in[segment]:
                del self._keys_in[segment]
                self.holders.remove(segment)
                unused.append(segment)
        pages = {
            server: last for server, last in self._pages.pop(kind, {}).items() if last.segment not in unused
        }
        if pages:
            self._pages[kind] = pages
        return unused

    def _new_segment(self, shard: int, hashed: bool = False) -> int:
        self.holders.add(self.segments, shard, hashed)
        self.segments += 1
        return self.segments - 1

    def _alone(self, spec: Spec, shard: int, start: int, end: int) -> Piece:
        return Piece(shard, self._new_segment(shard, spec.hashed), end - start, 0, end - start, start)

    def _on_page(self, server: int, scope: Scope, dtype: str, size: int) -> Piece:
        pages = self._pages.setdefault((scope, dtype), {})
        if (last := pages.get(server)) is None or last.hi + size > PAGE_VALUES:
            shard = self.holders.idlest(server)[0]
            segment, lo = self._new_segment(shard), 0
        else:
            shard, segment, lo = last.server, last.segment, last.hi
        pages[server] = Piece(shard, segment, PAGE_VALUES, lo, lo + size, 0)
        return pages[server]


def _cut(start: int, stop: int, block: int, weights: dict[int, float]) -> Iterator[tuple[int, int, int]]:
    """Divide `start:stop` by weight, in whole blocks. Yield each owner that gets any, with its range."""
    blocks, total, first = math.ceil((stop - start) / block), sum(weights.values()), start
    for owner, so_far in zip(weights, itertools.accumulate(weights.values()), strict=True):
        end = min(stop, first + round(blocks * so_far / total) * block)
        if end > start:
            yield owner, start, end
            start = end
