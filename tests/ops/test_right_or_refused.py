"""Calls whose sums could go wrong without anyone noticing."""

import _thread
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import kvstore
from kvserver.limits import PROBE_S
from kvstore.model import update_params
from tests.jobs import PATIENCE_S, outcomes, run_job
from tests.proxy import run_behind_relays


def test_tensors_of_one_call_that_share_memory():
    def body(kv):
        tied = torch.ones(3_000_000)
        kv.pushpull(["a", "b"], [tied, tied.detach()], priority=[1, 0])
        assert tied.unique().tolist() == [2]
        update_params([[tied], [tied]], [[tied], [tied]], lambda *_: None, 1, kv)
        assert tied.unique().tolist() == [4]
        first, second = np.ones(3_000_000), np.full(3_000_000, 10.0)
        kv.pushpull(["c", "d"], [first, second], [second, first], priority=[1, 0])
        assert (set(first), set(second)) == ({20}, {2})
        line = np.arange(3_000_000.0)
        kv.pushpull("shifted", line[:2_000_000], line[1_000_000:])
        assert (line[1_000_000:] == 2 * np.arange(2_000_000)).all()

    run_job(body)


@pytest.mark.parametrize("call", ["all_reduce", "all_gather_object"])
def test_calls_of_two_threads_that_cross_are_refused(call):
    def body(kv):
        def work(turn):
            assert turn.wait(PATIENCE_S)
            try:
                results.append(getattr(kv, call)(np.ones(1) if call == "all_reduce" else 1))
            except kvstore.KVStoreError as error:
                results.append(error)

        turns, results = [threading.Event(), threading.Event()], []
        threads = [threading.Thread(target=work, args=(turn,)) for turn in turns]
        for thread in threads:
            thread.start()
        for number in (kv.rank, 1 - kv.rank):
            turns[number].set()
            threads[number].join()
        raise results[0]

    for error in outcomes(body):
        assert isinstance(error, kvstore.Mismatch)
        assert "each thread that makes them needs a scope of its own" in str(error)


def test_threads_with_scopes_of_their_own_or_one_after_another_get_right_sums():
    def body(kv):
        def work(number):
            scope = kv.scope(f"thread {number}")
            return {scope.all_reduce(np.full(1, number)).item() for _ in range(50)}

        with ThreadPoolExecutor(2) as pool:
            assert list(pool.map(work, (1, 10))) == [{2}, {20}]
            assert [pool.submit(kv.all_reduce, np.ones(1)).result() for _ in range(9)] == [2] * 9
            if kv.rank == 0:
                handle = pool.submit(kv.all_reduce, np.ones(1), async_op=True).result()
                with (
                    ThreadPoolExecutor(1) as other,
                    pytest.raises(kvstore.Mismatch, match="two threads make"),
                ):
                    other.submit(kv.all_reduce, np.ones(1)).result()
            kv.barrier()
            assert (handle.wait() if kv.rank == 0 else pool.submit(kv.all_reduce, np.ones(1)).result()) == 2

    run_job(body)


@pytest.mark.parametrize("kind", ["new", "foreign"])
def test_a_thread_that_is_yet_to_call_is_no_deadlock(kind):
    def body(kv):
        def push_late():
            if kind == "foreign":
                kv.wait()
            begun.set()
            time.sleep(8 * PROBE_S)
            kv.push("w", np.ones(1))

        kv.init("w", np.zeros(1))
        begun = threading.Event()
        if kv.rank == 0:
            if kind == "new":
                threading.Thread(target=push_late).start()
            else:
                _thread.start_new_thread(push_late, ())
            assert begun.wait(PATIENCE_S)
        else:
            kv.pushpull("w", np.ones(1))
        kv.barrier()

    run_job(body)


@pytest.mark.parametrize("options", [{}, {"deterministic": True}], ids=str)
def test_a_mean_with_extreme_weights(options):
    def body(kv):
        kv.init_table("table", (1, 3), std=0)
        for weights, value in [((1e-46,) * 3, 1), ((2**53,) * 3, 1e25), ((1, 2**53, 1e-46), 1e25)]:
            expected = value * np.average([1, 2, 3], weights=weights)
            for key, shape in (("small", 3), ("large", 100_000), ("table", (1, 3))):
                own = np.full(shape, value * (kv.rank + 1), np.float32)
                mean = kv.pushpull(key, own, op="mean", weight=weights[kv.rank])
                np.testing.assert_allclose(mean, expected, rtol=1e-6)
        with pytest.raises(kvstore.Mismatch, match="weight must be 0 or at least 1e-200"):
            kv.push("small", own, weight=1e-300)

    run_job(body, workers=3, **options)


@pytest.mark.parametrize(
    "setting", [{"type": "1bit"}, {"type": "2bit", "threshold": 1}, {"type": "qbit", "bits": 4}], ids=str
)
def test_a_spike_does_not_leak_into_later_steps(setting):
    kv, generator = kvstore.create("local"), np.random.default_rng(0)
    kv.set_gradient_compression(setting)
    owed = np.zeros(10_000)
    for step in range(60):
        gradient = generator.standard_normal(10_000, np.float32) * (1e6 if step == 5 else 0.5)
        received = kv.pushpull("g", gradient.copy())
        owed += (gradient - received) * (step > 5)
    assert np.abs(owed).mean() < 1.5


def test_a_round_of_nothing_is_zeros_and_leaves_an_optimizers_weights():
    def body(kv):
        weights = kv.scope("weights")
        weights.set_optimizer("sgd", lr=1)
        for store, expected in ((kv, 0), (weights, 7)):
            for op in ("sum", "mean"):
                store.broadcast("w", np.full(10_000, 7.0), np.empty(10_000))
                store.push("w", None, op=op)
                assert set(store.pull("w")) == {expected}

    run_job(body)


@pytest.mark.parametrize("dtype", [">f4", ">i2", ">c16"])
def test_big_endian_arrays(dtype):
    kv, values = kvstore.create("local"), np.arange(6).reshape(3, 2).astype(dtype)
    for sparse in (False, True):
        kv.init(int(sparse), values, sparse=sparse)
        assert (kv.pull(int(sparse)) == values).all()
        kv.push(int(sparse), [values, values])
        assert (kv.pull(int(sparse), np.zeros((3, 2), dtype)) == 2 * values).all()
    assert (kv.pushpull(0, values.copy(), weight=3) == 3 * values).all()
    assert kv.row_sparse_pull(1, np.zeros((3, 2), dtype), row_ids=np.array([2], ">i8"))[2].tolist() == [8, 10]


def test_a_barrier_waits_for_a_push_behind_an_earlier_round(site):
    def body(kv, data, _):
        kv.init("w", np.zeros(100_000))
        before = len(data.up.passed)
        for _ in range(5):
            kv.push("w", np.ones(100_000))
        kv.barrier()
        assert len(data.up.passed) - before > 5 * 800_000

    run_behind_relays(site, body)


def test_a_barrier_does_not_wait_for_a_round_that_follows_it():
    def body(kv):
        kv.init("w", np.zeros(1))
        for value in (1, 2, 3)[: 3 - 2 * kv.rank]:
            kv.push("w", np.full(1, value, float))
        kv.barrier()
        for value in (2, 3) if kv.rank else ():
            kv.push("w", np.full(1, value, float))
        return kv.pull("w").item()

    assert run_job(body) == [6, 6]


@pytest.mark.parametrize("kind", ["local_allreduce_cpu", "local_allreduce_device", "local_update_cpu"])
def test_the_rest_of_mxnets_interface(kind):
    kv = kvstore.create(kind)
    assert kv.is_capable(kvstore.KVStore.OPTIMIZER)
    with pytest.raises(kvstore.Mismatch, match="unknown capability 'flying'"):
        kvstore.KVStore.is_capable("flying")
    kv.init("dense", torch.ones(3, 2))
    kv.init("table", torch.ones(3, 2), sparse=True)
    for options, expected in (({}, 0), ({"ignore_sparse": False}, 6)):
        outs = [torch.zeros(3, 2), torch.zeros(3, 2).to_sparse(1)]
        kv.pull(["dense", "table"], outs, **options)
        assert [out.sum() for out in outs] == [6, expected]
