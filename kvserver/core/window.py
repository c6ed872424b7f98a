"""How many bytes may be unacknowledged, and how large a message should be.

Bytes that have left our queue cannot be overtaken, so a window should be no larger than it takes to keep the
link busy. We steer by delay, as FAST TCP does: once a round trip, the window moves towards the size at which
a message would spend a set time in queues. All flows through a bottleneck see the same queue, so many senders
to one server keep it as short as one would.

Only the way there counts, as in LEDBAT. By the round trip, pushes and replies would each shrink for the queue
that the other had built.
"""

import math

from kvserver.limits import KIB, MESSAGE_BYTES_MAX, MIB, WINDOW_BYTES_MAX

# It must hold several messages, and cover the pauses of a Python thread on a busy host. It is the same for
# all flows: where two meet, one that aimed at a shorter queue would be starved.
_QUEUE_S = 0.025
# On a fast link that time is a lot of memory, and the CPU is the limit anyway.
_QUEUE_BYTES_MAX = 2 * MESSAGE_BYTES_MAX
# A message is this long on the sender's link, which bounds the messages a second that Python has to handle.
_MESSAGE_S = 0.008
# Each flow also claims the geometric mean of this and its window. Small windows gain more by it than large
# ones, so flows that share a link converge to equal rates.
_CLAIM_BYTES = 4 * KIB
_WINDOW_BYTES_FIRST = 256 * KIB
_WINDOW_BYTES_MIN = 32 * KIB
# The least delay is forgotten after this long, since routes change and clocks drift apart.
_BASE_AGE_S = 20.0


class Delay:
    """Tells the time that a message spent in queues from the distance, and from the offset of two clocks."""

    def __init__(self) -> None:
        self._base_s = math.inf
        self._next_base_s = math.inf
        self._expires_s = -math.inf

    def queued_s(self, sent_s: float, arrived_s: float, was_idle: bool) -> float:
        """`arrived_s` is by the peer's clock. `was_idle`: nothing else of ours was under way."""
        way_s = arrived_s - sent_s
        self._next_base_s = min(self._next_base_s, way_s)
        self._base_s = min(self._base_s, way_s)
        if was_idle and sent_s > self._expires_s:
            self._base_s, self._next_base_s = self._next_base_s, math.inf
            self._expires_s = sent_s + _BASE_AGE_S
        return way_s - self._base_s


class Window:
    def __init__(self, siblings: int = 1, ring_bytes: int = 0) -> None:
        """`siblings` windows, this one included, share the sender's link. Within a host, that is a ring."""
        self._message_bytes_max = max(MIB, ring_bytes // 8) if ring_bytes else MESSAGE_BYTES_MAX
        # What does not fit a ring goes by socket. One message may overshoot, and one be skipped at its end.
        self._size_bytes_max = ring_bytes - 2 * self._message_bytes_max if ring_bytes else WINDOW_BYTES_MAX
        self.in_shared_memory = bool(ring_bytes)
        self.inflight_bytes = 0
        self.size_bytes = float(_WINDOW_BYTES_FIRST)
        self.message_bytes = _WINDOW_BYTES_FIRST // 4
        self._message_s = siblings * _MESSAGE_S
        self._start_epoch(-math.inf)

    def has_room(self) -> bool:
        """Ask only with data to send: a short delay proves a window too small only if it held data back."""
        room = self.inflight_bytes < self.size_bytes
        self._filled |= not room
        return room

    def acknowledged(self, sent_s: float, now_s: float, queued_s: float) -> None:
        self._trips_s += now_s - sent_s
        self._queued_s += queued_s
        self._samples += 1
        if sent_s >= self._epoch_s:
            if self._filled:
                self._resize(max(self._trips_s / self._samples, 1e-6), self._queued_s / self._samples)
            self._start_epoch(now_s)

    def _start_epoch(self, now_s: float) -> None:
        self._epoch_s = now_s
        self._trips_s = self._queued_s = 0.0
        self._samples = 0
        self._filled = False

    def _resize(self, trip_s: float, queued_s: float) -> None:
        rate = self.size_bytes / trip_s
        way_s = max(trip_s - queued_s, 0.0)
        # A long link gets a longer queue, so that its window grows at a useful pace.
        queue_bytes = max(min(rate * _QUEUE_S, _QUEUE_BYTES_MAX), rate * way_s / 4)
        target = rate * way_s + queue_bytes + math.sqrt(self.size_bytes * _CLAIM_BYTES)
        size = min((self.size_bytes + target) / 2, 2 * self.size_bytes)
        self.size_bytes = min(max(size, _WINDOW_BYTES_MIN), self._size_bytes_max)
        self.message_bytes = int(min(rate * self._message_s, self.size_bytes / 2, self._message_bytes_max))
