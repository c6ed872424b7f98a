"""Estimates the peak memory that the job's keys need on each server, and checks it against `--max-memory`."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from kvserver.core.placement import row_values
from kvserver.errors import KVStoreError
from kvserver.limits import CHUNK_VALUES, PROCESS_BYTES, TORCH_BYTES, TRANSIT_BYTES
from kvserver.wire.dtypes import accumulator, dtype_named
from kvserver.wire.keys import Layout, MemoryNeeds, Scope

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
    def __init__(
        self, limits_bytes: Mapping[int, int], server_of: Mapping[int, int], persistent: bool
    ) -> None:
        """`server_of` maps shards to servers."""
        self.limits_bytes = limits_bytes
        self.workers = 0
        self.open_pushes = 0
        """How many pushes a deterministic job keeps besides a round's total."""
        self._server_of = server_of
        self._shards = Counter(server_of.values())
        self._persistent = persistent
        self._values: dict[Scope, Counter[ValueKind]] = {}
        self._keys: dict[Scope, int] = {}
        self._needs: dict[Scope, MemoryNeeds] = {}

    def add_keys(self, scope: Scope, layouts: Sequence[Layout], what: str) -> None:
        """Count new keys. If they do not fit, raise `KVStoreError` that names `what`, and change nothing."""
        values = self._values.get(scope, Counter()) + self._count(layouts)
        keys = self._keys.get(scope, 0) + len(layouts)
        self._change(what, self._values | {scope: values}, self._keys | {scope: keys}, self._needs)

    def add_needs(self, scope: Scope, needs: MemoryNeeds, what: str) -> None:
        """Like `add_keys`, for optimizer or compression state. A server keeps such state once it exists."""
        needs = needs.with_those_of(self._needs.get(scope, MemoryNeeds()))
        self._change(what, self._values, self._keys, self._needs | {scope: needs})

    def remove_keys(self, scope: Scope, layouts: Sequence[Layout]) -> None:
        self._values[scope] -= self._count(layouts)
        self._keys[scope] -= len(layouts)
        if not self._keys[scope]:
            del self._values[scope], self._keys[scope]

    def remove_needs(self, is_over: Callable[[Scope], bool]) -> None:
        """Needs outlast a scope's keys, since a worker reserves them only once."""
        self._needs = {scope: needs for scope, needs in self._needs.items() if not is_over(scope)}

    def _count(self, layouts: Sequence[Layout]) -> Counter[ValueKind]:
        values = Counter[ValueKind]()
        for spec, _, pieces, scratch, _ in layouts:
            for piece in pieces:
                count, server = piece.hi - piece.lo, self._server_of[piece.server]
                values[
                    ValueKind(
                        server, spec.dtype, spec.sparse * row_values(spec), count > CHUNK_VALUES, scratch
                    )
                ] += count
        return values

    def _change(
        self,
        what: str,
        values: dict[Scope, Counter[ValueKind]],
        keys: dict[Scope, int],
        needs: dict[Scope, MemoryNeeds],
    ) -> None:
        for server, limit_bytes in self.limits_bytes.items():
            data_bytes, wire_bytes, loads_torch = sum(keys.values()) * _KEY_BYTES, 0, False
            for scope, kinds in values.items():
                own = needs.get(scope, MemoryNeeds())
                for kind, count in kinds.items():
                    if kind.server == server:
                        data_bytes += round(count * self._value_bytes(kind, own))
                        wire_bytes += count * dtype_named(kind.dtype).itemsize
                        loads_torch |= own.optimized or (kind.large and kind.dtype == "float16")
            own_bytes = self._shards[server] * (PROCESS_BYTES + TORCH_BYTES * loads_torch)
            # A worker has at most one push and one reply under way for each value.
            own_bytes += self.workers * min(2 * wire_bytes, self._shards[server] * TRANSIT_BYTES)
            if data_bytes + own_bytes > limit_bytes:
                raise KVStoreError(
                    f"{what} does not fit. Server {server} would need {data_bytes:,} bytes for values, "
                    f"running totals and state, and {own_bytes:,} for its processes and messages, "
                    f"and has --max-memory {limit_bytes:,}. Raise that limit, or add servers."
                )
        self._values, self._keys, self._needs = values, keys, needs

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
