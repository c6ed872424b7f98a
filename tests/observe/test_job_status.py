"""The coordinator's rates and its straggler, from reports alone."""

import pytest

from kvserver.core.control.status import StatusTracker
from kvserver.wire.control import Report
from tests.core.coordinators import started

IDLE = Report(False, 0, "", 0, 0)


@pytest.fixture
def coordinator():
    """Two hosts of two workers each, and a server."""
    return started("aabb", "c")[0]


@pytest.mark.parametrize(
    ("waves", "straggler"),
    [
        ([((0, 1), (0,), ())] * 3, 0),
        ([((), (), (2,))] * 3, 2),
        ([((), (), (2,))] * 2, None),
        ([((), (), (rank,)) for rank in range(4)] * 5, None),
        ([((), (), (2,))] * 20 + [((), (), ())] * 20, None),
    ],
    ids=["in a host's sum", "at a barrier", "a moment", "in turn", "long ago"],
)
def test_the_straggler(coordinator, waves, straggler):
    tracker = StatusTracker(coordinator.store)
    for at_server, at_owner, at_coordinator in waves:
        coordinator.store.servers.shards[0].report = IDLE._replace(awaited=at_server)
        coordinator.job.workers[1].report = IDLE._replace(awaited=at_owner)
        coordinator.job.requests.awaited = set(at_coordinator).copy
        tracker.note_wave(coordinator.job)
    assert tracker.describe(coordinator.job)["straggler"] == straggler


def test_rates_go_by_the_members_own_clock_and_forget_the_past(coordinator):
    tracker = StatusTracker(coordinator.store)
    for wave in range(10):
        sent_bytes = 1000 * wave + 10**9 * bool(wave)
        coordinator.job.workers[0].report = IDLE._replace(
            now_s=9e5 + wave / 2, sent_bytes=sent_bytes, waited_s=wave / 8
        )
        tracker.note_wave(coordinator.job)
    worker = tracker.describe(coordinator.job)["workers"][0]
    assert (worker["sent_bytes_per_s"], worker["waiting_share"]) == (2000, 0.25)
