"""Estimates the peak memory that the job's keys need on each server, and checks it against `--max-memory`."""

from collections import Counter
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from kvserver.errors import KVStoreError
from kvserver.limits import CHUNK_VALUES, PROCESS_BYTES, TORCH_BYTES, TRANSIT_BYTES
from kvserver.wire.control import Layout, MemoryNeeds, Scope
from kvserver.wire.dtypes import accumulator, dtype_named

# Per compressed value: a float32 residual, and the encoded result in at most 16 bits.
_COMPRESSION_BYTES = 6
# The records of a key, on its server and on the coordinator.
_KEY_BYTES = 1024


class ValueKind(NamedTuple):
    server: int
    dtype: str
    sparse: bool
    large: bool


class MemoryBudget:
    def __init__(
        self,
        limits_bytes: Mapping[int, int],
        server_of: Mapping[int, int],
        open_pushes: int = 0,
        workers: int = 0,
    ) -> None:
        """`server_of` maps shards to servers.

        `open_pushes` is how many pushes a deterministic job keeps besides a round's total.
        """
        self.limits_bytes = limits_bytes
        self._server_of = server_of
        self._shards = Counter(server_of.values())
        self._open_pushes = open_pushes
        self._workers = workers
        self._values: dict[Scope, Counter[ValueKind]] = {}
        self._keys: dict[Scope, int] = {}
        self._needs: dict[Scope, MemoryNeeds] = {}

    def add_keys(self, scope: Scope, layouts: Iterable[Layout], what: str) -> None:
        """Count new keys. If they do not fit, raise `KVStoreError` that names `what`, and change nothing."""
        values, keys = self._values.get(scope, Counter()).copy(), self._keys.get(scope, 0)
        for spec, _, pieces in layouts:
            keys += 1
            for piece in pieces:
                count = piece.hi - piece.lo
                values[
                    ValueKind(self._server_of[piece.server], spec.dtype, spec.sparse, count > CHUNK_VALUES)
                ] += count
        self._change(what, self._values | {scope: values}, self._keys | {scope: keys}, self._needs)

    def add_needs(self, scope: Scope, needs: MemoryNeeds, what: str) -> None:
        """Like `add_keys`, for optimizer or compression state. A server keeps such state once it exists."""
        needs = needs.with_those_of(self._needs.get(scope, MemoryNeeds()))
        self._change(what, self._values, self._keys, self._needs | {scope: needs})

    def remove(self, outer: Scope) -> None:
        for by_scope in (self._values, self._keys, self._needs):
            for scope in [scope for scope in by_scope if scope[: len(outer)] == outer]:
                del by_scope[scope]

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
                        data_bytes += count * self._value_bytes(kind, own)
                        wire_bytes += count * dtype_named(kind.dtype).itemsize
                        loads_torch |= own.optimized or (kind.large and kind.dtype == "float16")
            own_bytes = self._shards[server] * (PROCESS_BYTES + TORCH_BYTES * loads_torch)
            # A worker has at most one push and one reply under way for each value.
            own_bytes += self._workers * min(2 * wire_bytes, self._shards[server] * TRANSIT_BYTES)
            if data_bytes + own_bytes > limit_bytes:
                raise KVStoreError(
                    f"{what} does not fit. Server {server} would need {data_bytes:,} bytes for values, "
                    f"running totals and state, and {own_bytes:,} for its processes and messages, "
                    f"and has --max-memory {limit_bytes:,}. Raise that limit, or add servers."
                )
        self._values, self._keys, self._needs = values, keys, needs

    def _value_bytes(self, kind: ValueKind, needs: MemoryNeeds) -> int:
        dtype = dtype_named(kind.dtype)
        wide = accumulator(dtype)
        master = needs.optimized and wide != dtype
        kept_bytes = dtype.itemsize + wide.itemsize * (needs.slots + master)
        if kind.sparse:
            return kept_bytes
        # A compressed push is kept decoded.
        push_bytes = wide.itemsize if needs.compressed else dtype.itemsize
        return (
            kept_bytes
            + wide.itemsize
            + self._open_pushes * push_bytes
            + needs.compressed * _COMPRESSION_BYTES
        )
