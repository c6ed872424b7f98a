"""A store from `create` to the end of its process."""

import gc
import os
import queue
import sys

import numpy as np
import pytest
import torch

import kvstore
from kvstore import KVStoreError, Mismatch
from tests.jobs import (
    FORK,
    PATIENCE_S,
    SOCKETS_ONLY,
    Job,
    Worker,
    eventually,
    finish,
    logged,
    run_job,
    successes,
)
from tests.tensors import LARGE, full, same


@pytest.mark.parametrize(
    ("name", "kind"),
    [("local", "local"), ("Device", "device")]
    + [(name, "dist_sync") for name in ("dist", "DIST_SYNC", "dist_device_sync", "Dist_Sync_Device")],
)
def test_types_go_by_their_names_in_mxnet(name, kind):
    with kvstore.create(name) as kv:
        assert (kv.type, kv.rank, kv.num_workers) == (kind, 0, 1)
        same(kv.pushpull("w", [full(1), full(2)])[0], 3)


@pytest.mark.parametrize(
    ("options", "pattern"),
    [
        ({"type": "nccl"}, "'nccl'.*local, .*device, .*dist_sync"),
        ({"timeout": 0}, "timeout must be a positive"),
        ({"heartbeat_timeout": "10"}, "heartbeat_timeout must be a positive"),
        ({"rank": -1}, "rank must be a whole number"),
        ({"num_workers": 5000}, "the number of workers must be a whole number from 1 to 4,096, not 5000"),
        ({"rank": 1}, "KV_ADDRESS"),
        ({"address": "127.0.0.1:port"}, "'127.0.0.1:port' is not an address"),
    ],
)
def test_create_refuses_bad_arguments(options, pattern):
    with pytest.raises(Mismatch, match=pattern):
        kvstore.create(**options)


def test_a_job_of_one_says_so_once_and_needs_no_torch(site):
    script = """if True:
        import sys, numpy, kvstore
        for _ in range(2):
            with kvstore.create() as kv:
                print(kv.pushpull("w", numpy.ones(1), weight=2), "torch" in sys.modules)
    """
    result = finish(site.start(sys.executable, "-c", script))
    assert result.stdout == "[2.] False\n" * 2
    assert result.stderr.count("a job of one worker") == 1


def test_a_closed_store_says_so():
    with kvstore.create("local") as kv:
        scope = kv.scope("s")
        handle = scope.pushpull("w", full(1), async_op=True)
    kv.close()
    same(handle.wait(), 1)
    for call in (kv.barrier, kv.wait, lambda: kv.init("w", full(1)), lambda: scope.pull("w")):
        with pytest.raises(KVStoreError, match="closed"):
            call()


def test_a_process_is_one_worker_however_often_it_creates_a_store():
    def body(kv):
        with kvstore.create() as again, kvstore.create("local") as local:
            assert (again.rank, again.num_workers, local.num_workers) == (kv.rank, 2, 1)
            again.pushpull("w", full(1))
        same(kv.pull("w"), 2)

    run_job(body)


def test_blocking_calls_with_different_priorities_get_one_hint(caplog):
    with kvstore.create("local") as kv:
        for key in range(10):
            kv.pushpull(key, full(1), priority=7)
        for key in range(10):
            kv.pushpull(key, full(1), priority=-key, async_op=True)
        kv.pull(range(10), priority=range(10))
        assert not caplog.messages
        for key in range(10):
            kv.push(key, full(1), priority=-key)
    assert len(caplog.messages) == 1
    assert "async_op=True" in caplog.messages[0]


def test_deterministic_rounds_add_in_order_of_rank_whoever_comes_first():
    terms = torch.randn(3, LARGE, generator=torch.Generator().manual_seed(0))
    assert not torch.equal(terms[0] + terms[1] + terms[2], terms[2] + terms[1] + terms[0])

    def body(kv):
        kv.init("w", terms[0])
        for order in ((2, 1, 0), (1, 2, 0), (0, 2, 1)):
            for rank in order:
                if rank == kv.rank:
                    kv.push("w", terms[rank])
                kv.barrier()
            same(kv.pull("w"), terms[0] + terms[1] + terms[2])

    run_job(body, workers=3, servers=2, deterministic=True)


def test_a_worker_runs_ahead_until_its_push_buffer_is_full(monkeypatch):
    monkeypatch.setattr("kvstore.ops.pushpull.keyspace.PUSH_BUFFER_BYTES", 40 * LARGE)
    pushed = FORK.Value("i")

    def body(kv):
        kv.init("w", full(0, LARGE))
        if kv.rank == 1:
            eventually(lambda: "'w'" in (job.status()["workers"][0]["waiting_for"] or ""), "rank 0 waits")
            eventually(lambda: pushed.value >= 10, "the buffer fills")
            # The first push has left the buffer for the server, unless the eleventh came too soon for that.
            assert pushed.value <= 11
        value = full(0, LARGE)
        for turn in range(30):
            kv.push("w", value.fill_(turn))
            pushed.value += kv.is_main
            if kv.rank == 1:
                same(kv.pull("w"), 2 * turn)

    with Job() as job:
        successes([worker.outcome() for worker in job.start(body)])


@pytest.mark.slow
def test_a_key_of_over_2_gib():
    size = 2**31 + 12_345

    def body(kv):
        # Pages that are never written cost nothing.
        value, marks = np.zeros(size, np.uint8), [0, 2**31 - 1, 2**31, size - 1]
        value[marks] = 1, 2, 3, 4
        out = kv.pushpull("w", value, weight=2)
        return out.shape, out[marks].tolist(), np.count_nonzero(out)

    assert run_job(body, workers=1) == [((size,), [2, 4, 6, 8], 4)]


def test_threads_switch_more_often_only_while_the_store_is_in_use():
    def body(kv):
        usual_s = sys.getswitchinterval()
        handle = kv.pushpull("w", full(1), async_op=True) if kv.rank else None
        if handle:
            assert sys.getswitchinterval() < usual_s / 10
        kv.barrier()
        (handle or kv.pushpull("w", full(1), async_op=True)).wait()
        eventually(lambda: sys.getswitchinterval() == usual_s, "the usual interval is back")
        kv.pushpull("w", full(1))
        sys.setswitchinterval(0.25)
        kv.close()
        return sys.getswitchinterval()

    assert run_job(body) == [0.25, 0.25]


@pytest.mark.parametrize("collecting", [True, False])
def test_a_call_with_many_keys_leaves_the_garbage_collector_as_it_was(collecting):
    def body(kv):
        (gc.enable if collecting else gc.disable)()
        keys = list(range(2000))
        kv.pushpull(keys, [np.ones(1) for _ in keys])
        with pytest.raises(Mismatch):
            kv.pushpull(keys, [np.ones(2) for _ in keys])
        return gc.isenabled()

    assert run_job(body, workers=1) == [collecting]


def test_a_callback_that_raises_is_logged_and_harms_nothing():
    def body(kv):
        lines = queue.Queue()
        logged(lines.put)
        if kv.rank == 0:
            kv.pushpull("w", full(1), async_op=True).add_done_callback(lambda _: 1 / 0)
        kv.barrier()
        if kv.rank == 0:
            assert "callback raised" in lines.get(timeout=PATIENCE_S)
        else:
            kv.pushpull("w", full(1))
        same(kv.all_reduce(full(1)), 2)

    run_job(body)


def test_a_fork_is_harmless_and_cannot_use_the_store():
    def body(kv):
        handle = kv.pushpull("w", full(1, LARGE), async_op=True)
        assert sum(torch.utils.data.DataLoader(range(10), num_workers=2, multiprocessing_context=FORK)) == 45
        same(handle.wait(), 2)
        for call in (lambda: kv.pull("w"), lambda: kv.push("w", full(1, LARGE)), kv.barrier, kvstore.create):
            error = Worker(call, {}).outcome()
            assert isinstance(error, KVStoreError)
            assert f"process {os.getpid()}" in str(error)
            assert "forked" in str(error)
        assert Worker(kv.close, {}).outcome() is None
        same(kv.pushpull("w", full(1, LARGE)), 2)

    run_job(body)


@pytest.mark.parametrize("ending", ["pass", "1 / 0"])
def test_a_script_may_end_without_close(site, ending):
    script = f"""if True:
        import numpy, kvstore
        kv = kvstore.create()
        kv.init("w", numpy.zeros(3_000_000))
        for turn in range(3):
            kv.push("w", numpy.full(3_000_000, turn + 1.0))
        {ending}
    """

    def partner():
        with kvstore.create() as kv:
            kv.init("w", np.zeros(3_000_000))
            if ending != "pass":
                kv.barrier()
            return [set(kv.pushpull("w", np.zeros(3_000_000))[::1000]) for _ in range(3)]

    with Job() as job:
        worker = job.spawn(partner, 1)
        result = finish(site.start(sys.executable, "-c", script, env=job.servers.env(0) | SOCKETS_ONLY))
        outcome = worker.outcome()
        if ending == "pass":
            assert (result.returncode, result.stderr, job.exit_codes()) == (0, "", [0])
            assert outcome == [{1}, {2}, {3}]
        else:
            assert (result.returncode, job.exit_codes()) == (1, [1])
            assert type(outcome) is kvstore.WorkerLost
            assert "rank 0" in str(outcome)
            assert "ZeroDivisionError" in str(outcome)
