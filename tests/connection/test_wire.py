"""What crosses the network, and in which order. A relay rations bytes, so no test depends on time."""

import math

import pytest
import torch

import kvstore
from tests.jobs import finish
from tests.proxy import run_behind_relays
from tests.tensors import full, same

MB = 1_000_000
BULK_VALUES, SMALL_VALUES = 16 * MB, MB // 4
# A transfer that needs more than this has waited for the bulk's 64 MB.
RATION_BYTES = 26 * MB

directions = pytest.mark.parametrize("direction", ["up", "down"])


class Congestion:
    """Starts transfers that load one direction of a link, which passes half a megabyte and then stalls."""

    def __init__(self, kv, relay, direction):
        self._kv, self._direction = kv, direction
        self._values = {"bulk": full(1, BULK_VALUES), "small": full(2, SMALL_VALUES), "tiny": full(3)}
        for key, value in self._values.items():
            kv.init(key, value)
        self.lane = getattr(relay, direction)
        self.lane.allow(MB // 2)

    def start(self, key, priority):
        if self._direction == "up":
            return self._kv.push(key, self._values[key], priority, async_op=True)
        return self._kv.pull(key, priority=priority, async_op=True)

    def finish(self):
        self.lane.allow(math.inf)
        self._kv.wait()
        for key, value in self._values.items():
            same(self._kv.pull(key), value)


@directions
def test_urgent_transfers_overtake_one_that_is_under_way(site, direction):
    def body(kv, data, _):
        link = Congestion(kv, data, direction)
        bulk = link.start("bulk", -5)
        link.lane.wait_until_stalled()
        urgent = [link.start("small", -4), link.start("tiny", -4.5), kv.all_reduce(full(1), async_op=True)]
        link.lane.allow(RATION_BYTES)
        for handle in urgent:
            handle.wait()
        assert not bulk.is_completed()
        link.finish()

    run_behind_relays(site, body)


@directions
def test_equal_priorities_go_in_order_of_issue(site, direction):
    def body(kv, data, _):
        link, order = Congestion(kv, data, direction), []
        for key, priority in (("bulk", 1), ("tiny", 0), ("small", 1)):
            link.start(key, priority).add_done_callback(lambda _, key=key: order.append(key))
        link.lane.allow(RATION_BYTES)
        link.lane.wait_until_stalled()
        assert order == []
        link.finish()
        assert order == ["bulk", "small", "tiny"]

    run_behind_relays(site, body)


@directions
def test_an_earlier_transfer_of_a_key_inherits_the_priority_of_a_later_one(site, direction):
    def body(kv, data, _):
        link = Congestion(kv, data, direction)
        bulk = link.start("bulk", 0)
        link.lane.wait_until_stalled()
        earlier = link.start("small", -1)
        # Once this has overtaken the bulk, the earlier transfer has its place in a queue.
        probe = link.start("tiny", 1)
        link.lane.allow(RATION_BYTES)
        probe.wait()
        link.lane.wait_until_stalled()
        assert not earlier.is_completed()
        later = kv.pull("small", priority=1, async_op=True)
        link.lane.allow(RATION_BYTES)
        same(later.wait(), 2)
        earlier.wait()
        assert not bulk.is_completed()
        link.finish()

    run_behind_relays(site, body)


def test_a_barrier_waits_for_earlier_pushes_to_arrive(site):
    def body(kv, data, _):
        kv.init("w", full(0, BULK_VALUES))
        before = len(data.up.passed)
        kv.push("w", full(1, BULK_VALUES))
        kv.barrier()
        assert len(data.up.passed) - before >= 4 * BULK_VALUES

    run_behind_relays(site, body)


def test_only_the_values_travel(site):
    def body(kv, data, _):
        def traffic(call, *arguments, **options):
            before = len(data.up.passed), len(data.down.passed)
            call(*arguments, **options)
            kv.barrier()
            return (len(data.up.passed) - before[0]) / MB, (len(data.down.passed) - before[1]) / MB

        def megabytes(up, down):
            return pytest.approx((up, down), abs=0.02)

        value = torch.ones(MB, dtype=torch.bfloat16)
        assert traffic(kv.init, "w", value) == megabytes(2, 0)
        assert traffic(kv.pushpull, "w", value) == megabytes(2, 2)
        assert traffic(kv.pushpull, "w", [value] * 3, [value.clone(), value.clone()]) == megabytes(2, 2)
        assert traffic(kv.push, "w", None) == megabytes(0, 0)
        assert traffic(kv.push, "w", value, weight=0) == megabytes(0, 0)
        # Small keys share their headers.
        small = list(torch.ones(5000, 10))
        kv.init(range(5000), small)
        assert traffic(kv.pushpull, range(5000), small) == megabytes(0.2, 0.2)

    run_behind_relays(site, body)


def test_the_token_is_never_on_the_wire_or_in_the_log(site):
    token = "correct horse battery staple"

    def body(kv, data, control):
        kv.broadcast_object("a secret object")
        kv.init("w", torch.tensor(list(b"a plain value"), dtype=torch.uint8))
        lanes = data.up, data.down, control.up, control.down
        assert all(lane.passed for lane in lanes)
        seen = b"".join(lane.passed for lane in lanes)
        assert b"a plain value" in seen
        assert token.encode() not in seen
        assert b"a secret object" not in seen

    server = finish(run_behind_relays(site, body, token, ["--no-encrypt"]))
    assert server.returncode == 0
    assert token not in server.stderr


@pytest.mark.parametrize("connection", ["data", "control"])
def test_a_connection_that_cannot_be_made_again_is_an_error(site, connection):
    def body(kv, data, control):
        link = Congestion(kv, data, "down")
        bulk = link.start("bulk", 0)
        link.lane.wait_until_stalled()
        (data if connection == "data" else control).cut()
        with pytest.raises(kvstore.ServerLost, match=r"server 0.* at 127\.0\.0\.1"):
            bulk.wait()

    assert finish(run_behind_relays(site, body)).returncode == 1
