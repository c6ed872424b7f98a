"""Estimates the peak memory that the job's keys need on each server, and checks it against `--max-memory`."""

from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from kvserver.core.holders import Holders, Room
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
    """A copy counts as much as its primary, which it may become."""

    def __init__(self, limits_bytes: Mapping[int, int], holders: Holders, persistent: bool) -> None:
        self.limits_bytes = limits_bytes
        self.workers = 0
        self.open_pushes = 0
        """How many pushes a deterministic job keeps besides a round's total."""
        self._holders = holders
        self._persistent = persistent
        self._values: dict[Scope, Counter[ValueKind]] = {}
        self._keys: dict[Scope, int] = {}
        self._needs: dict[Scope, MemoryNeeds] = {}

    def add_keys(self, scope: Scope, layouts: Sequence[Layout], holders: Holders, what: str) -> None:
        """Count new keys. If they do not fit, raise `KVStoreError` that names `what`, and change nothing."""
        values = self._values.get(scope, Counter()) + _count(layouts, holders)
        keys = self._keys.get(scope, 0) + len(layouts)
        self._change(what, self._values | {scope: values}, self._keys | {scope: keys}, self._needs)

    def add_needs(self, scope: Scope, needs: MemoryNeeds, what: str) -> None:
        """Like `add_keys`, for optimizer or compression state. A server keeps such state once it exists."""
        needs = needs.with_those_of(self._needs.get(scope, MemoryNeeds()))
        self._change(what, self._values, self._keys, self._needs | {scope: needs})

    def remove_keys(self, scope: Scope, layouts: Sequence[Layout]) -> None:
        self._values[scope] -= _count(layouts, self._holders)
        self._keys[scope] -= len(layouts)
        if not self._keys[scope]:
            del self._values[scope], self._keys[scope]

    def remove_needs(self, is_over: Callable[[Scope], bool]) -> list[Scope]:
        """Needs outlast a scope's keys, since a worker reserves them only once. Return the scopes."""
        over = list(filter(is_over, self._needs))
        self._needs = {scope: needs for scope, needs in self._needs.items() if not is_over(scope)}
        return over

    def needs_of(self, scope: Scope) -> MemoryNeeds:
        return self._needs.get(scope, MemoryNeeds())

    def recount(self, layouts: Mapping[Scope, Sequence[Layout]], needs: Mapping[Scope, MemoryNeeds]) -> None:
        """Count these keys in place of all others, where they are now, and refuse nothing."""
        self._values = {scope: _count(own, self._holders) for scope, own in layouts.items()}
        self._keys = {scope: len(own) for scope, own in layouts.items()}
        self._needs = self._needs | dict(needs)

    def room(self, layouts: Mapping[Scope, Sequence[Layout]]) -> Room:
        """Call `recount` first."""
        costs_bytes = defaultdict[int, float](float)
        for scope, own in layouts.items():
            for layout in own:
                for piece in layout.pieces:
                    each_bytes = self._value_bytes(_kind(layout, piece, 0), self.needs_of(scope))
                    costs_bytes[piece.segment] += (piece.hi - piece.lo) * each_bytes
        spare_bytes: dict[int, float] = {
            server: limit_bytes
            - sum(self._use_bytes(server, self._values, self._keys, self._needs, taking=True))
            for server, limit_bytes in self.limits_bytes.items()
        }
        return Room(costs_bytes, spare_bytes)

    def _change(
        self,
        what: str,
        values: dict[Scope, Counter[ValueKind]],
        keys: dict[Scope, int],
        needs: dict[Scope, MemoryNeeds],
    ) -> None:
        for server, limit_bytes in self.limits_bytes.items():
            data_bytes, own_bytes = self._use_bytes(server, values, keys, needs)
            if data_bytes + own_bytes > limit_bytes:
                copies = ", copies" * (self._holders.replicas > 1)
                raise KVStoreError(
                    f"{what} does not fit. Server {server} would need {data_bytes:,} bytes for values"
                    f"{copies}, running totals and state, and {own_bytes:,} for its processes and "
                    f"messages, and has --max-memory {limit_bytes:,}. Raise that limit, or add servers."
                )
        self._values, self._keys, self._needs = values, keys, needs

    def _use_bytes(
        self,
        server: int,
        values: dict[Scope, Counter[ValueKind]],
        keys: dict[Scope, int],
        needs: dict[Scope, MemoryNeeds],
        taking: bool = False,
    ) -> tuple[int, int]:
        """For data, and for the processes. If it is `taking` segments, those may be any of the job's."""
        data_bytes, wire_bytes, loads_torch = sum(keys.values()) * _KEY_BYTES, 0, self._holders.replicas > 1
        for scope, kinds in values.items():
            own = needs.get(scope, MemoryNeeds())
            for kind, count in kinds.items():
                if kind.server == server:
                    data_bytes += round(count * self._value_bytes(kind, own))
                if kind.server == server or taking:
                    wire_bytes += count * dtype_named(kind.dtype).itemsize
                    loads_torch |= own.optimized or (kind.large and kind.dtype == "float16")
        shards = len(self._holders.sites[server].shards)
        # A worker has at most one push and one reply under way for each value.
        transit_bytes = self.workers * min(2 * wire_bytes, shards * TRANSIT_BYTES)
        return data_bytes, shards * (PROCESS_BYTES + TORCH_BYTES * loads_torch) + transit_bytes

    def _value_bytes(self, kind: ValueKind, needs: MemoryNeeds) -> float:
        dtype = dtype_named(kind.dtype)
        wide = accumulator(dtype)
        master = needs.optimized and wide != dtype
        kept_bytes = dtype.itemsize + wide.itemsize * (needs.slots + master)
        if kind.width:
            return kept_bytes + wide.itemsize * needs.row_slots / kind.width
        if self._persistent and kind.large and not kind.scratch:
            kept_bytes *= 2  # The previous round.
        # A compressed push is kept decoded.
        push_bytes = wide.itemsize if needs.compressed else dtype.itemsize
        return (
            kept_bytes + wide.itemsize + self.open_pushes * push_bytes + needs.compressed * _COMPRESSION_BYTES
        )


def _kind(layout: Layout, piece: Piece, server: int) -> ValueKind:
    spec, large = layout.spec, piece.hi - piece.lo > CHUNK_VALUES
    return ValueKind(server, spec.dtype, spec.sparse * row_values(spec), large, layout.scratch)


def _count(layouts: Sequence[Layout], holders: Holders) -> Counter[ValueKind]:
    values = Counter[ValueKind]()
    for layout in layouts:
        for piece in layout.pieces:
            for shard in holders.of[piece.segment]:
                values[_kind(layout, piece, holders.server_of[shard])] += piece.hi - piece.lo
    return values
