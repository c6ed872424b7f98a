"""`dist_async`."""

import pytest
import torch

import kvstore
from tests.jobs import FORK, Job, eventually, outcomes, run_job, time_out_once_logged


def test_pushes_are_added_as_they_arrive_and_a_barrier_covers_them():
    def body(kv):
        kv.init("w", torch.ones(100_000))
        if kv.rank == 0:
            for _ in range(20):
                kv.push("w", torch.ones(100_000))
            assert kv.pull("w").unique().tolist() == [21]
        kv.barrier()
        kv.push("w", torch.ones(100_000), weight=2)
        kv.push("w", torch.ones(100_000), op="mean", weight=5)
        kv.push("w", None)
        kv.barrier()
        return kv.type, kv.pull("w").unique().tolist()

    assert run_job(body, servers=2, type="dist_async") == [("dist_async", [27])] * 2


def test_broadcast_and_all_reduce_stay_collective_and_exact():
    def body(kv):
        for step in range(10):
            assert kv.broadcast("w", torch.full((50_000,), float(step)), None).unique().tolist() == [step]
            kv.push("w", torch.ones(50_000))
            assert kv.all_reduce(torch.ones(())).item() == 3

    run_job(body, workers=3, type="dist_async")


def test_the_others_finish_when_rank_0_finishes_first():
    def body(kv):
        kv.init("w", torch.zeros(3))
        kv.set_optimizer("sgd", lr=1)
        for _ in range(2 if kv.rank == 0 else 30):
            value = kv.pushpull("w", torch.ones(3))
        return value[0].item()

    assert run_job(body, type="dist_async", max_staleness=1)[1] == -32


def test_a_worker_is_held_back_when_it_is_more_than_max_staleness_ahead():
    done = FORK.Value("i", 0)

    def body(kv):
        kv.init("w", torch.zeros(50_000))
        if kv.rank == 0:
            for _ in range(6):
                kv.pushpull("w", torch.ones(50_000))
                done.value += 1
            return
        for pushed in range(3):
            # The push that puts rank 0 too far ahead is applied, and then does not return.
            eventually(lambda pushed=pushed: kv.pull("w").min() == pushed + 3, "rank 0 ran ahead")
            eventually(lambda pushed=pushed: done.value == pushed + 2, "rank 0 counted")
            assert kv.pull("w").unique().tolist() == [pushed + 3]
            kv.push("w", torch.zeros(50_000))

    run_job(body, servers=2, type="dist_async", max_staleness=2)


def test_a_timeout_names_the_slow_worker():
    def body(kv):
        kv.init("w", torch.zeros(3))
        if kv.rank == 0:
            time_out_once_logged("needs rank 1")
            kv.pushpull("w", torch.ones(3))
        eventually(lambda: kv.pull("w") is None, "the job failed")

    for error in outcomes(body, type="dist_async", max_staleness=0):
        assert isinstance(error, kvstore.Timeout)
        assert "push 1 of key 'w', which needs rank 1" in str(error)


def test_rows_and_half_precision_add_up():
    kv = kvstore.create("dist_async")
    kv.init("table", torch.full((4, 2), 2048.0).half(), sparse=True)
    for _ in range(4):
        touched = kv.pushpull("table", torch.tensor([[0, 0], [1, 1], [0, 0], [0, 0]]).half().to_sparse(1))
    assert (touched.indices().tolist(), touched.values().tolist()) == ([[1]], [[2052, 2052]])
    assert kv.pull("table")[:, 0].tolist() == [2048, 2052, 2048, 2048]


def test_workers_must_agree_on_the_type():
    with Job() as job:
        job.spawn(lambda: kvstore.create("dist_sync"), 0)
        eventually(lambda: job.status()["workers"], "rank 0 joins")
        error = job.spawn(lambda: kvstore.create("dist_async"), 1).outcome()
    assert type(error) is kvstore.Mismatch
    assert "this worker has dist_async=True, but rank 0" in str(error)


@pytest.mark.parametrize(
    ("type", "options"),
    [
        ("dist_sync", {"max_staleness": 1}),
        ("dist_async", {"max_staleness": -1}),
        ("dist_async", {"deterministic": True}),
    ],
)
def test_options_that_do_not_fit_are_refused(type, options):
    with pytest.raises(kvstore.Mismatch, match=next(iter(options))):
        kvstore.create(type, **options)
