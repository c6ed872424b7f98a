"""Compression in jobs that end, or are of a special kind."""

import math

import pytest
import torch

import kvstore
from benchmarks import network
from benchmarks.runner import measure
from benchmarks.scenario import Scenario
from tests.jobs import Job, outcomes, run_job, successes
from tests.ops import test_compression as stories
from tests.ops.test_compression import ONE_BIT, TWO_BIT
from tests.proxy import run_behind_relays
from tests.server.test_neighbours import start_on_hosts


@pytest.mark.parametrize("other", [None, {"type": "2bit", "threshold": 0.25}])
def test_workers_that_disagree_get_an_error_with_both_settings(other):
    def body(kv):
        kv.set_gradient_compression(TWO_BIT if kv.is_main else other)
        kv.pushpull("w", torch.ones(10_000))

    for error in outcomes(body):
        assert isinstance(error, kvstore.Mismatch)
        assert all(text in str(error) for text in ("'w'", f"compression {TWO_BIT}", f"compression {other}"))


def test_with_a_hosts_sum_the_same_values_hold():
    def body(kv):
        stories.test_two_bits_give_the_reference_values(kv.scope("reference"), size=70_001, sign=1)
        stories.test_an_overflow_reaches_all_and_leaves_nothing_behind(
            kv.scope("overflow"), ONE_BIT, bad=torch.inf
        )
        stories.test_other_floats_are_compressed_and_keep_their_dtype(kv.scope("half"), torch.bfloat16)
        stories.test_a_servers_optimizer_gets_compressed_gradients_and_returns_exact_weights(
            kv.scope("optimizer"), compression_first=True
        )
        kv.set_gradient_compression({"type": "fp16"})
        assert kv.pushpull("near the top", torch.tensor(60_000.0), op="mean", weight=8).item() == 60_000

    with Job(workers=4) as job:
        successes([worker.outcome() for worker in start_on_hosts(job, body, "aaab")])


@pytest.mark.parametrize("direction", ["up", "down"])
def test_an_urgent_key_overtakes_a_compressed_one_that_is_under_way(site, direction):
    def body(kv, data, _):
        kv.set_gradient_compression({"type": "qbit", "bits": 8})
        bulk, small, lane = torch.ones(16_000_000), torch.ones(100_000), getattr(data, direction)
        lane.allow(500_000)
        handle = kv.pushpull("bulk", bulk, priority=-1, async_op=True)
        lane.wait_until_stalled()
        urgent = kv.pushpull("small", small, async_op=True)
        lane.allow(12_000_000)
        assert urgent.wait().unique().tolist() == [1]
        assert not handle.is_completed()
        lane.allow(math.inf)
        assert (handle.wait() == 1).all()

    run_behind_relays(site, body)


def test_an_asynchronous_store_adds_compressed_pushes_and_returns_exact_values():
    def body(kv):
        start = torch.arange(20_000.0)
        kv.set_gradient_compression(TWO_BIT)
        kv.init("w", start)
        for _ in range(5):
            kv.push("w", torch.full_like(start, 0.25))
        kv.barrier()
        return (kv.pull("w") - start).unique().tolist()

    assert run_job(body, servers=2, type="dist_async") == [[2]] * 2


def test_an_updater_gets_the_decoded_gradient():
    with kvstore.create("local") as kv:
        kv.set_gradient_compression(ONE_BIT)
        kv.set_updater(lambda key, gradient, weight: weight.sub_(gradient))
        kv.init("w", torch.arange(4.0))
        assert kv.pushpull("w", torch.tensor([3.0, 1, -1, -5])).tolist() == [-2, -1, 5, 6]


def test_a_checkpoint_has_the_residuals_of_workers_and_servers(tmp_path):
    def body(kv):
        inner = kv.scope("scratch", checkpoint=False, inherit_compression=True)
        kv.set_gradient_compression(TWO_BIT)

        def step():
            # The first value waits on the workers, and the second on the server.
            return [one.pushpull("w", torch.tensor([0.25, 0.5 * kv.is_main])).tolist() for one in (kv, inner)]

        held, released = [[0, 0]] * 2, [[1, 1]] * 2
        assert step() == held
        kv.save_checkpoint(tmp_path)
        assert [step(), step(), step()] == [released, held, released]
        kv.load_checkpoint(tmp_path)
        assert kv.pull("w").tolist() == [0, 0]
        assert step() == released
        kv.load_checkpoint(tmp_path)
        assert [step(), step()] == [released, held]

        kv.set_gradient_compression(None)
        kv.load_checkpoint(tmp_path)
        kv.set_gradient_compression(TWO_BIT)  # A script may set it after the load.
        assert step() == released
        kv.set_gradient_compression({**TWO_BIT, "threshold": 0.45})
        kv.load_checkpoint(tmp_path)
        assert step() == held, "those of another setting are dropped"

    run_job(body)


@pytest.mark.skipif(not network.available(), reason="needs root or `unshare -Urn`")
@pytest.mark.parametrize(("contender", "ratio"), [("kvstore-1bit", 25), ("kvstore-2bit", 14)])
def test_an_interface_carries_a_fraction_of_the_bytes_each_way(contender, ratio):
    scenario = Scenario("exchange", "2x4000000", light=True, hosts=2, dedicated=1, rate_mbit=None, steps=2)
    (record,) = measure("", scenario, [contender], turns=1, run="test")
    assert max(record.host_sent_bytes, record.host_received_bytes) <= record.model_bytes / ratio
