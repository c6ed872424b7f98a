"""Decides when a shard may send to its clients, so that they use the link only as far as training does not.

Their windows aim at a shorter queue than training's. That alone is not enough on a slow link, where even the
smallest windows of a few clients add up to a large share. So once they have met a long queue, they get a
share of training's bytes round-robin, and what training leaves of half the highest rate seen on the link.
"""

from collections.abc import Iterable, Mapping

from kvserver.core.link.flow_control import Link, drain
from kvserver.core.link.window import BACKGROUND_QUEUE_S, QUEUE_S
from kvserver.limits import KIB
from kvserver.wire.data import Batch

_SHARE = 0.03
# How much credit can be saved up: as a time on the link, and at least.
_SAVED_S = 0.02
_SAVED_BYTES_MIN = 64 * KIB
# Training counts as using the link for this long after its last bytes.
_TRAINING_S = 0.25
_LONG_QUEUE_S = 0.015
_RATIONED_S = 1.0
_PERIOD_S = 0.5
_PEAK_DECAY = 0.99


class Throttle:
    def __init__(self) -> None:
        self.holds_back = False
        """While it is set, `drain` must be called again soon."""
        self._training_until_s = self._rationed_until_s = 0.0
        self._training_bytes = 0
        self._now_s = self._period_began_s = 0.0
        self._period_bytes = self._period_training_bytes = 0.0
        self._peak_bytes_per_s = self._training_bytes_per_s = 0.0
        self._credit_bytes = 0.0
        self._last_served = 0

    def drain(
        self, clients: Mapping[int, Link], workers: Iterable[Link], now_s: float
    ) -> list[tuple[int, Batch]]:
        self._earn(workers, now_s)
        training = now_s < self._training_until_s
        for link in clients.values():
            if training and link.window.queued_s > _LONG_QUEUE_S:
                self._rationed_until_s = now_s + _RATIONED_S
            link.window.target_s, link.window.queued_s = BACKGROUND_QUEUE_S if training else QUEUE_S, 0.0
        self.holds_back = bool(clients) and training and now_s < self._rationed_until_s
        before = sum(link.sent_bytes for link in clients.values())
        batches = self._ration(clients, now_s) if self.holds_back else drain(clients, now_s)
        self._period_bytes += sum(link.sent_bytes for link in clients.values()) - before
        return batches

    def _earn(self, workers: Iterable[Link], now_s: float) -> None:
        total = sum(one.sent_bytes + one.received_bytes for one in workers if not one.window.in_shared_memory)
        # After a time without clients, and so without calls, the counters say nothing about the present.
        new_bytes = max(total - self._training_bytes, 0) / 2 if now_s < self._now_s + _RATIONED_S else 0
        if new_bytes:
            self._training_until_s = now_s + _TRAINING_S
        self._period_bytes += new_bytes
        self._period_training_bytes += new_bytes
        if (period_s := now_s - self._period_began_s) >= _PERIOD_S:
            self._peak_bytes_per_s = max(self._peak_bytes_per_s * _PEAK_DECAY, self._period_bytes / period_s)
            self._training_bytes_per_s = self._period_training_bytes / period_s
            self._period_began_s, self._period_bytes, self._period_training_bytes = now_s, 0, 0
        used_bytes_per_s = max(self._training_bytes_per_s, self._period_training_bytes / _TRAINING_S)
        spare_bytes = max(self._peak_bytes_per_s / 2 - used_bytes_per_s, 0) * (now_s - self._now_s)
        most_bytes = max(self._peak_bytes_per_s * _SAVED_S, _SAVED_BYTES_MIN)
        self._credit_bytes = min(self._credit_bytes + _SHARE * new_bytes + spare_bytes, most_bytes)
        self._now_s, self._training_bytes = now_s, total

    def _ration(self, clients: Mapping[int, Link], now_s: float) -> list[tuple[int, Batch]]:
        batches = []
        for number in sorted(clients, key=lambda number: (number <= self._last_served, number)):
            link = clients[number]
            sent_bytes = link.sent_bytes
            if self._credit_bytes > 0 and link.may_send():
                self._last_served = number
                batches.append((number, link.next_batch(now_s)))
            batches += [(number, batch) for batch in link.flush_notices(now_s)]
            self._credit_bytes -= link.sent_bytes - sent_bytes
        return batches
