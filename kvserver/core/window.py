"""How many bytes may be unacknowledged on a link, and how large a message should be.

Bytes that have left our queue cannot be overtaken, so the window should be no larger than it takes to keep
the link busy. We steer by delay, as FAST TCP does: once a round trip, the window moves towards the size at
which a message would spend `_QUEUE_S` in queues. All flows through a bottleneck see the same queue, so many
senders to one server keep it as short as one would.
"""

import math

from kvserver.limits import KIB, MESSAGE_BYTES_MAX, MIB, WINDOW_BYTES_MAX

# Both directions together. It must cover the pauses of a Python thread on a busy host.
_QUEUE_S = 0.012
# On a fast link that time is a lot of memory, and the CPU is the limit anyway.
_QUEUE_BYTES_MAX = 2 * MIB
# Each flow also claims this much of the queue, which makes flows that share a link converge to equal rates.
_FAIR_SHARE_BYTES = 16 * KIB
_WINDOW_BYTES_FIRST = 128 * KIB
_WINDOW_BYTES_MIN = 32 * KIB
_MESSAGES_PER_WINDOW = 3
# The empty link's round trip is the least of recent ones that started on an idle link. Older ones are
# forgotten, since a route can get longer.
_BASE_AGE_S = 30.0


class Window:
    def __init__(self) -> None:
        self.size_bytes = float(_WINDOW_BYTES_FIRST)
        self.message_bytes = _WINDOW_BYTES_FIRST // _MESSAGES_PER_WINDOW
        self._base_s = math.inf
        self._next_base_s = math.inf
        self._base_expires_s = -math.inf
        self._start_epoch(-math.inf)

    def filled(self) -> None:
        """Note that the window held data back. Only then does a short delay prove it too small."""
        self._filled = True

    def acknowledged(self, sent_s: float, now_s: float, was_idle: bool) -> None:
        trip_s = max(now_s - sent_s, 1e-6)
        self._base_s = min(self._base_s, trip_s)
        self._next_base_s = min(self._next_base_s, trip_s)
        if was_idle and now_s > self._base_expires_s:
            self._base_s, self._next_base_s = self._next_base_s, math.inf
            self._base_expires_s = now_s + _BASE_AGE_S
        self._trips_s += trip_s
        self._trips += 1
        if sent_s >= self._epoch_s:
            if self._filled:
                self._resize(self._trips_s / self._trips)
            self._start_epoch(now_s)

    def _start_epoch(self, now_s: float) -> None:
        self._epoch_s = now_s
        self._trips_s = 0.0
        self._trips = 0
        self._filled = False

    def _resize(self, trip_s: float) -> None:
        rate = self.size_bytes / trip_s
        # A quarter of the empty round trip on top lets a long link's window grow at a useful pace.
        queue_bytes = min(rate * _QUEUE_S, _QUEUE_BYTES_MAX) + _FAIR_SHARE_BYTES
        target = rate * self._base_s * 1.25 + queue_bytes
        size = min((self.size_bytes + target) / 2, 2 * self.size_bytes)
        self.size_bytes = min(max(size, _WINDOW_BYTES_MIN), WINDOW_BYTES_MAX)
        self.message_bytes = min(int(min(queue_bytes, size)) // _MESSAGES_PER_WINDOW, MESSAGE_BYTES_MAX)
