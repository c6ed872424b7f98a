"""Measures how long the network takes for a byte, which is what packing gains by each that it saves.

The rate of acknowledgements would not tell, since it also falls when the sender has little to send or is
short of CPU time. So only the time counts in which some batch was on its way, without the latency.
"""

from kvserver.limits import KIB

# So much of a batch's time goes on waking threads, on any network.
_WAKING_S = 0.0003
# A longer time is a peer's pause, and says nothing about the link.
_WAY_S_MAX = 0.2
_BATCH_BYTES_MIN = 8 * KIB
_BATCHES_A_SAMPLE = 16
_MEMORY = 0.8
_BYTE_S_MIN = 1e-12


class ByteTime:
    """One for all the links that leave a process by the same network."""

    def __init__(self) -> None:
        self.seconds = 0.0
        """Zero until it is known."""
        self._ways: list[tuple[float, float]] = []
        self._busy_s = self._bytes = self._counted_to_s = 0.0

    def carried(self, batches: list[tuple[float, int]], saved_bytes: int, queued_s: float) -> None:
        """Note when each of some batches left, and its size. The last spent `queued_s` on its way."""
        way_s = min(queued_s - _WAKING_S, _WAY_S_MAX)
        self._bytes -= saved_bytes
        for sent_s, size_bytes in batches:
            self._bytes += size_bytes
            if size_bytes > _BATCH_BYTES_MIN:
                self._ways.append((sent_s, sent_s + way_s))
        if len(self._ways) >= _BATCHES_A_SAMPLE:
            self._take_sample()

    def _take_sample(self) -> None:
        for start_s, end_s in sorted(self._ways):
            self._busy_s += max(end_s - max(start_s, self._counted_to_s), 0)
            self._counted_to_s = max(self._counted_to_s, end_s)
        self._ways.clear()
        self.seconds = max(self._busy_s / max(self._bytes, 1), _BYTE_S_MIN)
        self._busy_s *= _MEMORY
        self._bytes *= _MEMORY
