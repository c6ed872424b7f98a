"""Congestion control: how many bytes may be unacknowledged, and how large a slice should be.

An urgent message cannot overtake bytes that have left our queue, so the window should be just large enough to
keep the link busy. It is controlled by delay, as in FAST TCP: once per round trip, it moves towards the size
at which a message would spend a set time in queues. All flows through a bottleneck see the same queue, so
many senders to one server keep it as short as one sender would.

Only the one-way delay counts, as in LEDBAT. With round-trip delay, pushes would slow down for a queue that
replies had built, and the other way round.
"""

import math

from kvserver.core.link.byte_time import ByteTime
from kvserver.limits import KIB, MESSAGE_BYTES_MAX, WINDOW_BYTES_MAX

# The target time in queues. It must fit several messages, and cover the pauses of a Python thread on a busy
# host. Where flows meet, one that aims at a shorter queue is starved, so all pushes and replies use this one.
QUEUE_S = 0.025
# The target of a client, or of a segment that is being moved. Training is meant to starve those.
BACKGROUND_QUEUE_S = 0.008
# The target of a round's total on its way to a replica. Every reply waits for it, and it passes two full
# queues: behind one server's replies, and behind the pushes to the other. At the usual one, pushes outrun it.
URGENT_QUEUE_S = 0.06
# Caps the queue on a fast link, where that time means a lot of memory and the CPU is the limit anyway.
_QUEUE_BYTES_MAX = 2 * MESSAGE_BYTES_MAX
# A slice is the geometric mean of this and what the link carries in a second: 64 KiB at 50 Mbit, 256 KiB at
# 1 Gbit. Larger ones hold up what is more urgent, and smaller ones cost more CPU time than their bytes do.
_SLICE_SCALE_BYTES = 850
_SLICE_BYTES_FIRST = 64 * KIB
_SLICE_BYTES_MIN = 16 * KIB
# A message may hold up to two slices.
SLICE_BYTES_MAX = MESSAGE_BYTES_MAX // 2
# Slices are powers of two, so that those of all workers line up. They change only when this far off.
_SLICE_SLACK = 1.6
# All workers send a slice to its server at once, and its replies all leave at once. Such a burst looks like a
# queue, and a window that gave way would let other links idle. So it holds a few slices for each link.
_SLICES_A_LINK = 4
_SLICES_MIN_MAX = 32
# Each flow adds the geometric mean of this and its window to its target. Small windows gain more by that than
# large ones, so flows that share a link converge to equal rates.
_CLAIM_BYTES = 4 * KIB
_WINDOW_BYTES_FIRST = 256 * KIB
# The minimum delay is forgotten after this long, since routes change and clocks drift apart.
_BASE_AGE_S = 20.0


class Delay:
    """Estimates a message's time in queues, leaving out the link's latency and the offset of the clocks."""

    def __init__(self) -> None:
        self._base_s = math.inf
        self._next_base_s = math.inf
        self._expires_s = -math.inf

    def queued_s(self, sent_s: float, arrived_s: float, was_idle: bool) -> float:
        """`arrived_s` is by the peer's clock. `was_idle` means that no other batch was unacknowledged."""
        way_s = arrived_s - sent_s
        self._next_base_s = min(self._next_base_s, way_s)
        self._base_s = min(self._base_s, way_s)
        if was_idle and sent_s > self._expires_s:
            self._base_s, self._next_base_s = self._next_base_s, math.inf
            self._expires_s = sent_s + _BASE_AGE_S
        return way_s - self._base_s


class Window:
    def __init__(self, siblings: int = 1, ring_bytes: int = 0, byte_time: ByteTime | None = None) -> None:
        """`siblings` windows, this one included, share the sender's link and its `byte_time`.

        `ring_bytes` is the size of the shared-memory ring, if the peer is on the same host.
        """
        self.in_shared_memory = bool(ring_bytes)
        self.byte_time = byte_time or ByteTime()
        self.target_s = QUEUE_S
        self.queued_s = 0.0
        """The time in queues of the last batch that was acknowledged."""
        self.inflight_bytes = 0
        self.size_bytes = float(_WINDOW_BYTES_FIRST)
        self.slice_bytes = _SLICE_BYTES_FIRST
        if ring_bytes:
            # Leave room for two messages: one may overshoot the window, and the ring may skip as much at its
            # end. A message that does not fit in the ring goes by socket.
            self.slice_bytes = 1 << (ring_bytes // 8).bit_length() - 1
            self.size_bytes = ring_bytes - 4 * self.slice_bytes
        self.peers_slice_bytes = 0
        """A window that never fills knows nothing of the link's rate. That of the other end may."""
        self._ideal_slice_bytes = float(self.slice_bytes)
        self._siblings = siblings
        self.links = 1
        """How many links share it."""
        self._start_epoch(-math.inf)

    def acknowledged(self, sent_s: float, now_s: float, queued_s: float) -> None:
        self.queued_s = queued_s
        self._trips_s += now_s - sent_s
        self._queued_s += queued_s
        self._samples += 1
        if sent_s >= self._epoch_s:
            if self.was_full and not self.in_shared_memory:
                self._resize(max(self._trips_s / self._samples, 1e-6), self._queued_s / self._samples)
            self._start_epoch(now_s)

    def _start_epoch(self, now_s: float) -> None:
        self._epoch_s = now_s
        self._trips_s = self._queued_s = 0.0
        self._samples = 0
        self.was_full = False
        """Set by the links when it holds data back. Only then is the window resized."""

    def _resize(self, trip_s: float, queued_s: float) -> None:
        rate = self.size_bytes / trip_s
        way_s = max(trip_s - queued_s, 0.0)
        # A high-latency link gets a longer queue, so that its window grows fast enough.
        queue_bytes = max(min(rate * self.target_s, _QUEUE_BYTES_MAX), rate * way_s / 4)
        target = rate * way_s + queue_bytes + math.sqrt(self.size_bytes * _CLAIM_BYTES)
        size = min((self.size_bytes + target) / 2, 2 * self.size_bytes)
        self._resize_slices(rate)
        self.size_bytes = min(max(size, self._least_bytes()), WINDOW_BYTES_MAX)

    def _least_bytes(self) -> int:
        if self.target_s < QUEUE_S:
            return self.slice_bytes
        if self._siblings > 1:
            return max(self.slice_bytes, _SLICES_A_LINK * self.peers_slice_bytes)
        return self.slice_bytes * min(_SLICES_A_LINK * (self.links - 1) + 1, _SLICES_MIN_MAX)

    def _resize_slices(self, rate: float) -> None:
        ideal_bytes = math.sqrt(rate * self._siblings * _SLICE_SCALE_BYTES)
        ideal_bytes = self._ideal_slice_bytes = (3 * self._ideal_slice_bytes + ideal_bytes) / 4
        if not 1 / _SLICE_SLACK < ideal_bytes / self.slice_bytes < _SLICE_SLACK:
            self.slice_bytes = min(max(1 << round(math.log2(ideal_bytes)), _SLICE_BYTES_MIN), SLICE_BYTES_MAX)
