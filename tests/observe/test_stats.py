"""`kv.stats()`, its advice, the profiler's view of our waits, and who a log line is from."""

import logging

import numpy as np
import pytest
import torch

import kvstore
from kvserver.observe.stats import Meter, Setup, Totals, advise
from kvserver.wire.control import Start
from tests.core.coordinators import started
from tests.jobs import FORK, PATIENCE_S, Job, eventually, successes

SETUP = Setup(rank=3, workers=4, link_load_ratio=1.0, host_workers=1, compressed=False)


def test_a_meter_leaves_out_the_first_step_and_the_unfinished_one():
    meter = Meter(Totals(0, 0, 0, 0))
    meter.waited(("init", 0), 9, 9)
    assert "no step ended" in meter.stats(Totals(10, 9, 50, 50), SETUP).summary()
    meter.stepped(Totals(10, 9, 50, 50))
    assert meter.stats(Totals(11, 9, 50, 50), SETUP).step_s == 10
    for step in (1, 2):
        meter.waited(("key 'a'", 0), 0.25, 0.25)
        meter.waited(("key 'b'", 2), 0.75, 0.5)
        meter.stepped(Totals(10 + 4 * step, 9 + 2 * step, 50 + 10**8 * step, 50 + 10**6 * step))
    meter.waited(("evaluation", 0), 50, 0)

    stats = meter.stats(Totals(99, 13, 10**9, 10**9), SETUP)

    assert (stats.steps, stats.step_s, stats.compute_s, stats.wait_s) == (2, 4, 3, 1)
    assert (stats.wait_sending_s, stats.link_use, stats.sent_bytes) == (0.75, 0.5, 1e8)
    assert stats.longest_waits == (("key 'b' and 2 more", 0.75), ("key 'a'", 0.25))
    assert str(stats).startswith("Rank 3, over 2 steps: a step takes 4.00 s, of which 3.00 s is compute and")
    assert "The network is the limit, at 50.0 MB/s" in str(stats)


@pytest.mark.parametrize(
    ("setup", "wait", "sending", "rate", "words"),
    [
        ({}, 0.01, 1, 1e7, "neither more servers nor compression"),
        ({}, 0.5, 0.1, 1e7, "a slower worker"),
        ({"link_load_ratio": 0}, 0.5, 1, 1e9, "on one host"),
        ({"link_load_ratio": 4}, 0.5, 1, 1e7, "up to 4.0 times as fast. Compression would help"),
        ({}, 0.5, 1, 1e7, "More servers would not help"),
        ({}, 0.5, 1, 2e9, "compression may cost more"),
        ({"compressed": True}, 0.5, 1, 1e7, "on already"),
        ({"host_workers": 4}, 0.5, 1, 1e7, "the limit, at 40.0 MB/s"),
    ],
)
def test_advice(setup, wait, sending, rate, words):
    assert words in advise(SETUP._replace(**setup), wait, sending, rate)


@pytest.mark.parametrize(
    ("workers", "servers", "expected"),
    [("aa", "aa", 0), ("abcd", "w", 4), ("abcd", "wxyz", 1), ("abcd", "abcd", 1.5), ("aabb", "x", 2)],
)
def test_crowding_is_the_load_on_the_busiest_link(workers, servers, expected):
    start = started(workers, servers)[1][Start]
    assert start.link_load_ratio == pytest.approx(expected)


def test_a_store_of_one_process_counts_its_bytes():
    with kvstore.create("local") as kv:
        kv.pushpull("w", np.ones(1000, np.float32))
        assert (kv.stats().steps, kv.stats(reset=True).sent_bytes, kv.stats().sent_bytes) == (0, 4000, 0)


@pytest.mark.parametrize("order", ["new", "new old", "old new"])
def test_the_steps_of_a_second_training_are_counted_with_or_without_the_first_optimizer(order):
    def new_training():
        model = kvstore.DistributedDataParallel(torch.nn.Linear(2, 1), kv=kv)
        return model, kvstore.DistributedOptimizer(torch.optim.SGD(model.parameters(), lr=0.1), model)

    def step(*trainings):
        for model, optimizer in trainings:
            model(torch.ones(2)).sum().backward()
            optimizer.step()
        return kv.step

    with kvstore.create("local") as kv:
        trainings = {"old": new_training()}
        assert [step(trainings["old"]) for _ in range(3)] == [1, 2, 3]
        kv.stats(reset=True)
        trainings["new"] = new_training()
        assert [step(*map(trainings.get, order.split())) for _ in range(10)] == list(range(4, 14))
        assert kv.stats().steps == 10
        assert step(trainings[order[:3]]) == (14 if order == "new" else 13), "the last optimizer ends a step"


def test_the_key_that_a_late_worker_holds_up_shows_in_the_stats_and_the_profiler():
    go = FORK.Event()

    def body(kv):
        records = []
        logging.getLogger("kvstore").addFilter(lambda record: records.append(record))
        logging.getLogger("kvstore").warning("100%% %s", "sure")
        logging.getLogger("kvstore").propagate = False
        logging.getLogger("kvstore").warning("100%% %s", "sure")
        kv.pushpull("late", np.ones(50_000, np.float32))
        kv.next_step()
        with torch.autograd.profiler.profile() as profile:
            kv.barrier()
            if kv.rank == 1:
                go.wait(PATIENCE_S)
            kv.pushpull("late", np.ones(50_000, np.float32))
        kv.next_step()
        said = [(record.getMessage(), record.role, record.rank) for record in records]
        return kv.stats(), {event.name for event in profile.function_events}, said

    def rank_0_waits():
        return any("round 2 of key 'late'" in (one["waiting_for"] or "") for one in job.status()["workers"])

    with Job() as job:
        workers = job.start(body)
        eventually(rank_0_waits, "rank 0 waits")
        go.set()
        (stats, names, _), (_, _, said) = successes([worker.outcome() for worker in workers])

    assert (stats.steps, stats.sent_bytes, stats.received_bytes) == (1, 200_000, 200_000)
    assert dict(stats.longest_waits)["key 'late'"] > 0
    assert stats.wait_s == pytest.approx(sum(dict(stats.longest_waits).values()))
    assert 0 < stats.link_use < 1
    assert "kvstore: wait for key 'late'" in names
    assert said[:2] == [("100% sure", "worker", 1), ("[worker 1] 100% sure", "worker", 1)]
