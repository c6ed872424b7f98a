"""What a shard's clients get of its link, beside training."""

import pytest

from kvserver.core.link.flow_control import Link, Stream
from kvserver.core.link.throttle import Throttle
from kvserver.core.link.window import Window
from kvserver.wire.data import Batch, Part

LINK_BYTES_PER_S, STEP_S, MESSAGE_BYTES = 50e6, 0.001, 50_000


class Endless(Stream):
    def pending(self):
        return True

    def take(self, slice_bytes, entries):
        entries.append(Part(0, b""))
        return MESSAGE_BYTES


@pytest.mark.parametrize(("training_share", "low", "high"), [(1, 0.02, 0.04), (0.01, 0.4, 0.55)])
def test_clients_that_meet_long_queues_share_what_training_leaves(training_share, low, high):
    yielding, worker, clients = Throttle(), Link(Window()), {number: Link(Window()) for number in range(4)}
    for step in range(5000):
        # In the first second the link is full, which shows its rate.
        moved_bytes = LINK_BYTES_PER_S * STEP_S * (training_share if step >= 1000 else 1)
        worker.sent_bytes, worker.received_bytes = (
            worker.sent_bytes + moved_bytes,
            worker.received_bytes + moved_bytes,
        )
        for link in clients.values():
            if step == 2000:
                link.enqueue(Endless(0, 0))
            link.receive(Batch(link.sent_bytes // MESSAGE_BYTES, 0.0, []), step * STEP_S)
            link.window.queued_s, link.window.slice_bytes = 0.025, MESSAGE_BYTES
        yielding.drain(clients, [worker], step * STEP_S)
    for link in clients.values():
        assert low < link.sent_bytes * len(clients) / (3 * LINK_BYTES_PER_S) < high
