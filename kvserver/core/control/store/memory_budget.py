"""Estimates the peak memory that the job's keys need on each server, and checks it against `--max-memory`."""

import functools
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from kvserver.core.balancer import Balancer, Capacity
from kvserver.core.placement import row_values
from kvserver.errors import KVStoreError
from kvserver.limits import CHUNK_VALUES, PROCESS_BYTES, TORCH_BYTES, TRANSIT_BYTES
from kvserver.wire.dtypes import accumulator, dtype_named
from kvserver.wire.keys import Layout, MemoryNeeds, Piece, Scope

# Per compressed value: a float32 residual, and the encoded result in at most 16 bits.
_COMPRESSION_BYTES = 6
# The records of a key, on its server and on the coordinator.
_KEY_BYTES = 1024


class ValueKind(NamedTuple):
    server: int
    dtype: str
    width: int
    """Of a table's rows. 0 for a dense key."""
    large: bool
    scratch: bool


class MemoryBudget:
    """A replica counts as much as its primary, which it may become."""

    def __init__(
        self,
        limits_bytes: Mapping[int, int],
        balancer: Balancer,
        needs: dict[Scope, MemoryNeeds],
        persistent: bool,
    ) -> None:
        self.limits_bytes = limits_bytes
        self.workers = 0
        self.open_pushes = 0
        """How many pushes a deterministic job stores besides a round's total."""
        self.needs = needs
        self._balancer = balancer
        self._persistent = persistent
        self._values: dict[Scope, Counter[ValueKind]] = {}
        self._keys = 0

    def check_keys(self, scope: Scope, layouts: Sequence[Layout], balancer: Balancer, what: str) -> None:
        """Raise an error that names `what`, unless these new keys fit where `balancer` has put them."""
        values = self._values.get(scope, Counter()) + _count(layouts, balancer)
        self._check(what, self._values | {scope: values}, self._keys + len(layouts), self.needs)

    def check_needs(self, scope: Scope, needs: MemoryNeeds, what: str) -> None:
        self._check(what, self._values, self._keys, self.needs | {scope: needs})

    def count(self, scope: Scope, layout: Layout, sign: int) -> None:
        """Add a key, or with a `sign` of -1 take it away."""
        values, own = self._values.pop(scope, Counter()), _count([layout], self._balancer)
        if values := values + own if sign > 0 else values - own:
            self._values[scope] = values
        self._keys += sign

    def needs_of(self, scope: Scope) -> MemoryNeeds:
        return self.needs.get(scope, MemoryNeeds())

    def recount(self, layouts: Mapping[Scope, Sequence[Layout]]) -> None:
        """Count all keys anew, where the balancer now wants them."""
        self._values = {scope: _count(own, self._balancer) for scope, own in layouts.items()}

    def capacity(self, layouts: Mapping[Scope, Sequence[Layout]]) -> Capacity:
        """Call `recount` first."""
        costs_bytes = defaultdict[int, float](float)
        for scope, own in layouts.items():
            for layout in own:
                for piece in layout.pieces:
                    each_bytes = self._value_bytes(_kind(layout, piece, 0), self.needs_of(scope))
                    costs_bytes[piece.segment] += (piece.hi - piece.lo) * each_bytes
        spare_bytes: dict[int, float] = {
            server: limit_bytes
            - sum(self._use_bytes(server, self._values, self._keys, self.needs, taking=True))
            for server, limit_bytes in self.limits_bytes.items()
        }
        return Capacity(costs_bytes, spare_bytes)

    def _check(
        self, what: str, values: dict[Scope, Counter[ValueKind]], keys: int, needs: dict[Scope, MemoryNeeds]
    ) -> None:
        for server, limit_bytes in self.limits_bytes.items():
            data_bytes, own_bytes = self._use_bytes(server, values, keys, needs)
            if data_bytes + own_bytes > limit_bytes:
                copies = ", copies" * (self._balancer.replicas > 1)
                raise KVStoreError(
                    f"{what} does not fit. Server {server} would need {data_bytes:,} bytes for values"
                    f"{copies}, running totals and state, and {own_bytes:,} for its processes and "
                    f"messages, and has --max-memory {limit_bytes:,}. Raise that limit, or add servers."
                )

    def _use_bytes(
        self,
        server: int,
        values: dict[Scope, Counter[ValueKind]],
        keys: int,
        needs: dict[Scope, MemoryNeeds],
        taking: bool = False,
    ) -> tuple[int, int]:
        """For data, and for the processes. If it is `taking` segments, those may be any of the job's."""
        data_bytes, wire_bytes, loads_torch = keys * _KEY_BYTES, 0, self._balancer.replicas > 1
        for scope, kinds in values.items():
            own = needs.get(scope, MemoryNeeds())
            for kind, count in kinds.items():
                if kind.server == server:
                    data_bytes += round(count * self._value_bytes(kind, own))
                if kind.server == server or taking:
                    wire_bytes += count * dtype_named(kind.dtype).itemsize
                    loads_torch |= own.optimized or (kind.large and kind.dtype == "float16")
        shards = len(self._balancer.servers[server].shards)
        # A worker has at most one push and one reply under way for each value.
        transit_bytes = self.workers * min(2 * wire_bytes, shards * TRANSIT_BYTES)
        return data_bytes, shards * (PROCESS_BYTES + TORCH_BYTES * loads_torch) + transit_bytes

    def _value_bytes(self, kind: ValueKind, needs: MemoryNeeds) -> float:
        dtype = dtype_named(kind.dtype)
        wide = accumulator(dtype)
        own_bytes = stored_bytes(kind.dtype, kind.width, needs)
        if kind.width:
            return own_bytes
        if self._persistent and kind.large and not kind.scratch:
            own_bytes *= 2  # The previous round.
        # A compressed push is stored decoded.
        push_bytes = wide.itemsize if needs.compressed else dtype.itemsize
        return (
            own_bytes + wide.itemsize + self.open_pushes * push_bytes + needs.compressed * _COMPRESSION_BYTES
        )


@functools.lru_cache(maxsize=256)
def stored_bytes(dtype_name: str, width: int, needs: MemoryNeeds) -> float:
    """For one value with its optimizer's state. `width` is that of a table's rows, and 0 for a dense key."""
    wide = accumulator(dtype := dtype_named(dtype_name))
    arrays = needs.slots + (needs.optimized and wide != dtype) + (needs.row_slots / width if width else 0)
    return dtype.itemsize + wide.itemsize * arrays


def _kind(layout: Layout, piece: Piece, server: int) -> ValueKind:
    spec, large = layout.spec, piece.hi - piece.lo > CHUNK_VALUES
    return ValueKind(server, spec.dtype, spec.sparse * row_values(spec), large, layout.scratch)


def _count(layouts: Sequence[Layout], balancer: Balancer) -> Counter[ValueKind]:
    values = Counter[ValueKind]()
    for layout in layouts:
        for piece in layout.pieces:
            for shard in balancer.targets[piece.segment]:
                values[_kind(layout, piece, balancer.server_of[shard])] += piece.hi - piece.lo
    return values
