"""Decides for each payload whether to pack it, and how. `wire/packing.py` has the forms.

Leaving out zero halves costs less than sending them, on any network. Coding planes pays only where the bytes
that it saves would take longer on the link than the coding takes of the CPU. Both are measured all the time.
"""

import time
from dataclasses import dataclass

from kvserver import environment
from kvserver.errors import Mismatch
from kvserver.limits import KIB, MESSAGE_BYTES_MAX, MIB
from kvserver.transport.scheduling import CpuContention
from kvserver.wire.data import CARRIERS, Batch, Packing, Result
from kvserver.wire.dtypes import Buffer, opened
from kvserver.wire.packing import Packed, PlaneCoder, as_halves

_PAYLOAD_BYTES_MIN = 8 * KIB
# Coding has to gain this many times its CPU time, since the receiver needs as long again. The time for which
# the thread waits for a core comes on top.
_GAIN_MIN = 2.5
# To its peer, a process that is short of CPU time looks like a slow link. So a link counts as at most this
# many times as slow as the reverse direction.
_ASYMMETRY_MAX = 8
# The bytes saved for a second of CPU time, before it is measured. While coding does not pay, the estimate
# creeps back towards this, so that other data gets a try.
_SAVING_RATE_BEST = 1e9
_SAVING_RATE_GROWTH = 1.002
_SAVING_RATE_DECAY = 0.875
_SHARED_BYTES_MAX = 16 * MIB
_OFF, _WHERE_IT_PAYS, _ALWAYS = Packing


def packing_wanted() -> Packing:
    if environment.setting("KV_PACK").lower() == "always":
        return _ALWAYS
    try:
        return _OFF if environment.switch("KV_PACK") is False else _WHERE_IT_PAYS
    except Mismatch:
        raise Mismatch(f"KV_PACK must be 1, 0 or always, not {environment.setting('KV_PACK')!r}") from None


@dataclass(slots=True)
class _Shared:
    payload: bytes
    packed: Packed | None
    readers_left: int


class Packer:
    """For one port, and so for one thread."""

    def __init__(self) -> None:
        self._wanted = packing_wanted()
        self._coder = PlaneCoder()
        self._contention = CpuContention()
        self._saving_rate = _SAVING_RATE_BEST
        self._shared: dict[tuple[int, bytes], _Shared] = {}
        """Results that other readers will ask for, oldest first."""
        self._shared_bytes = 0

    def pack(self, batch: Batch, peers_wish: Packing, peers_byte_s: float, readers: int) -> Batch:
        """The batch as it is to travel. Up to `readers` peers get each result."""
        mode = self._wanted and peers_wish and max(self._wanted, peers_wish)
        byte_s = min(batch.byte_s, _ASYMMETRY_MAX * peers_byte_s or batch.byte_s)
        entries, saved_bytes, room_bytes = batch.entries, 0, MESSAGE_BYTES_MAX
        for place, entry in enumerate(batch.entries):
            if not isinstance(entry, CARRIERS) or entry.data is None or len(entry.data) <= _PAYLOAD_BYTES_MIN:
                continue
            data, room_bytes = entry.data, room_bytes - len(entry.data)
            if mode is _OFF or room_bytes < 0:
                data = opened(data)
            elif mode is _ALWAYS or (byte_s * _SAVING_RATE_BEST > _GAIN_MIN and self._pays(byte_s)):
                data = opened(data)
                if isinstance(entry, Result):
                    data = self._share(data, entry.weight, readers) or data
                else:
                    data = self._code(data, 1.0) or data
            elif not isinstance(data, Packed):
                data = as_halves(data) or data  # type: ignore[arg-type]
            if isinstance(data, Packed):
                saved_bytes += len(data) - len(data.data)
            if data is not entry.data:
                entries = entries.copy() if entries is batch.entries else entries
                entries[place] = entry._replace(data=data)  # type: ignore[arg-type]
        if saved_bytes or entries is not batch.entries or self._wanted is not _WHERE_IT_PAYS:
            return batch._replace(entries=entries, packing=self._wanted, saved_bytes=saved_bytes)
        return batch

    def _pays(self, byte_s: float) -> bool:
        if byte_s * self._saving_rate > _GAIN_MIN + self._contention.waits():
            return True
        self._saving_rate = min(self._saving_rate * _SAVING_RATE_GROWTH, _SAVING_RATE_BEST)
        return False

    def _code(self, payload: Buffer, weight: float) -> Packed | None:
        began_s = time.thread_time()
        packed = self._coder.pack(payload, weight)
        # Without coding, zero halves would have been left out all the same.
        is_narrow = packed.divisor == 1 and not any(packed.plane_bytes[:2])
        saved_bytes = len(payload) / (1 + is_narrow) - len(packed.data)
        found = min(max(saved_bytes, 1) / max(time.thread_time() - began_s, 1e-6), _SAVING_RATE_BEST)
        self._saving_rate = _SAVING_RATE_DECAY * self._saving_rate + (1 - _SAVING_RATE_DECAY) * found
        return packed if len(packed.data) < len(payload) else None

    def _share(self, payload: Buffer, weight: float, readers: int) -> Packed | None:
        """Code a result once for all its readers. The cache compares the bytes, so it is never stale."""
        if readers < 2:
            return self._code(payload, weight)
        name = len(payload), bytes(payload[2 :: len(payload) // 64 & ~3])
        shared = self._shared.get(name)
        if shared is None or not shared.payload.startswith(payload):
            self._drop(name)
            shared = self._shared[name] = _Shared(bytes(payload), self._code(payload, weight), readers)
            self._shared_bytes += len(payload)
            while self._shared_bytes > _SHARED_BYTES_MAX:
                self._drop(next(iter(self._shared)))
        shared.readers_left -= 1
        if not shared.readers_left:
            self._drop(name)
        return shared.packed

    def _drop(self, name: tuple[int, bytes]) -> None:
        if self._shared.pop(name, None):
            self._shared_bytes -= name[0]
