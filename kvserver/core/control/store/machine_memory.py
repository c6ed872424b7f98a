"""Refuses keys and optimizer state that the servers' machines cannot hold, whatever `--max-memory` says.

`MemoryBudget` estimates the peak. This counts only values and state, so it refuses nothing that would fit.
"""

from collections import Counter
from collections.abc import Iterable, Sequence

from kvserver.core.balancer import Balancer
from kvserver.core.control.members import ShardMember
from kvserver.core.control.store.memory_budget import stored_bytes
from kvserver.core.placement import row_values
from kvserver.errors import KVStoreError
from kvserver.limits import MIB
from kvserver.wire.keys import Layout, MemoryNeeds, Spec

Machine = tuple[str, int]
"""A host, and a container on it."""
KeysWithNeeds = Iterable[tuple[Layout, MemoryNeeds]]

# However crowded a machine is, its servers may store this much.
_ROOM_BYTES_MIN = 256 * MIB
# Counting takes a pass over all keys. So a request is not checked if it is this small beside the free memory.
_SHARE_MIN = 1 / 64
# The most that a value takes with its state, relative to its own size: half precision, with four more arrays.
_GROWTH_MAX = 9


class MachineMemory:
    def __init__(self, balancer: Balancer) -> None:
        self._balancer = balancer
        self._shards: Sequence[ShardMember] = ()
        self._machine_of: dict[int, Machine] = {}
        self._free_bytes: dict[Machine, int] = {}
        self._resident_bytes = Counter[Machine]()
        self._stale_waves = 0
        """For this many waves, a report may count deleted keys as used memory."""

    def set_shards(self, shards: Sequence[ShardMember]) -> None:
        self._shards = shards
        self._machine_of = {one.number or 0: (one.hello.host, one.hello.container) for one in shards}
        self._measure()

    def note_reports(self) -> None:
        self._stale_waves = max(self._stale_waves - 1, 0)
        self._measure()

    def note_deletion(self) -> None:
        self._stale_waves = 2

    def may_be_short_of(self, added_bytes: float) -> bool:
        """A quick test of whether `check` is needed."""
        if not self._free_bytes:
            return False
        free_bytes, replicas = min(self._free_bytes.values()), self._balancer.replicas
        most_bytes = _GROWTH_MAX * self._balancer.shard_bytes.total() + replicas * added_bytes
        return added_bytes > _SHARE_MIN * free_bytes and most_bytes > max(free_bytes, _ROOM_BYTES_MIN)

    def check(self, before: KeysWithNeeds, after: KeysWithNeeds, balancer: Balancer, what: str) -> None:
        """Raise an error that names `what`, unless the keys fit `after` it, where `balancer` has put them."""
        old, new = self._count(before, balancer), self._count(after, balancer)
        for machine, free_bytes in self._free_bytes.items():
            # What else the servers have, such as the rows of hashed tables, is no room for keys.
            resident_bytes = self._resident_bytes[machine]
            held_bytes = resident_bytes if self._stale_waves else min(resident_bytes, old[machine])
            if new[machine] > max(room_bytes := free_bytes + held_bytes, _ROOM_BYTES_MIN, old[machine]):
                shard = next(one for one in self._shards if self._machine_of[one.number or 0] == machine)
                raise KVStoreError(
                    f"{what} does not fit. The machine of {shard} would need {new[machine]:,} bytes for "
                    f"values and state, and has room for {room_bytes:,}. Add servers on other machines."
                )

    def _measure(self) -> None:
        self._free_bytes, self._resident_bytes = {}, Counter()
        for shard in self._shards:
            machine = self._machine_of[shard.number or 0]
            if (free_bytes := (shard.report or shard.hello).free_bytes) is not None:
                self._free_bytes[machine] = free_bytes
                self._resident_bytes[machine] += shard.report.memory_bytes if shard.report else 0

    def _count(self, keys: KeysWithNeeds, balancer: Balancer) -> Counter[Machine | None]:
        sizes_bytes = Counter[Machine | None]()
        for layout, needs in keys:
            each_bytes = slot_bytes(layout.spec, needs)
            for piece in layout.pieces:
                for shard in balancer.targets[piece.segment]:
                    sizes_bytes[self._machine_of.get(shard)] += round((piece.hi - piece.lo) * each_bytes)
        return sizes_bytes


def slot_bytes(spec: Spec, needs: MemoryNeeds) -> float:
    """For each of a key's `slots`. A hashed table counts as if it had one row in each bucket."""
    width = row_values(spec) if spec.sparse else 0
    return stored_bytes(spec.dtype, width, needs) * (width if spec.hashed else 1)
