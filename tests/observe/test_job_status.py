"""The coordinator's rates and its straggler, from reports alone."""

import pytest

from kvserver.core.control.job_status import StatusTracker
from kvserver.core.control.membership import Membership
from kvserver.core.holders import Holders
from kvserver.wire.control import JoinServer, JoinWorker, Report

IDLE = Report(False, 0, "", 0, 0)


@pytest.fixture
def members():
    """Two hosts of two workers and a relay each, and a server."""
    members = Membership(4, 1)
    for rank, host in enumerate("aabb"):
        members.admit_worker(b"%d" % rank, JoinWorker(rank, host, "", 10, False, None))
    members.admit_server(b"server", JoinServer("c", "", "", b"", True))
    members.finalize()
    for host in "ab":
        members.admit_relay(host.encode(), JoinServer(host, "", "", b"", False, relays=True))
    return members


@pytest.mark.parametrize(
    ("waves", "straggler"),
    [
        ([((0, 1), (0,), ())] * 3, 0),
        ([((), (), (2,))] * 3, 2),
        ([((), (), (2,))] * 2, None),
        ([((), (), (rank,)) for rank in range(4)] * 5, None),
        ([((), (), (2,))] * 20 + [((), (), ())] * 20, None),
    ],
    ids=["behind a relay", "at a barrier", "a moment", "in turn", "long ago"],
)
def test_the_straggler(members, waves, straggler):
    tracker = StatusTracker(members)
    for at_server, at_relay, at_coordinator in waves:
        members.servers[0].report = IDLE._replace(awaited=at_server)
        members.relays[0].report = IDLE._replace(awaited=at_relay)
        tracker.note_wave(at_coordinator)
    assert tracker.describe(Holders([], 1))["straggler"] == straggler


def test_rates_go_by_the_members_own_clock_and_forget_the_past(members):
    tracker = StatusTracker(members)
    for wave in range(10):
        sent_bytes = 1000 * wave + 10**9 * bool(wave)
        members.workers[0].report = IDLE._replace(
            now_s=9e5 + wave / 2, sent_bytes=sent_bytes, waited_s=wave / 8
        )
        tracker.note_wave(())
    worker = tracker.describe(Holders([], 1))["workers"][0]
    assert (worker["sent_bytes_per_s"], worker["waiting_share"]) == (2000, 0.25)
