"""A job never hangs: each way of failing raises the error that names it, on every worker affected."""

import ctypes
import os
import re
import signal
import threading
import time

import psutil
import pytest
import torch

import kvstore
from kvserver.limits import SHUTDOWN_GRACE_S
from kvstore import Deadlock, Mismatch, ServerLost, Timeout, WorkerLost
from tests.jobs import (
    FORK,
    HEARTBEAT_S,
    PATIENCE_S,
    Job,
    eventually,
    outcomes,
    run_job,
    successes,
    time_out_once_logged,
)
from tests.tensors import LARGE, full, same


def raised(results, kind, pattern):
    assert results
    for result in results:
        assert type(result) is kind, getattr(result, "worker_traceback", result)
        assert re.search(pattern, str(result)), str(result)


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGSTOP], ids=["killed", "frozen"])
def test_a_lost_worker_is_named_to_all_whatever_they_wait_for(how):
    def body(kv):
        kv.init("w", full(0, LARGE))
        kv.barrier()
        if kv.rank == 3:
            os.kill(os.getpid(), how)
        [kv.barrier, lambda: kv.pushpull("w", full(1, LARGE)), lambda: kv.all_gather_object(1)][kv.rank]()

    with Job(4, 2) as job:
        *others, lost = job.start(body, heartbeat_timeout=HEARTBEAT_S)
        raised([worker.outcome() for worker in others], WorkerLost, rf"rank 3 \(pid {lost.process.pid} ")
        assert job.exit_codes() == [1, 1]


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGSTOP], ids=["killed", "frozen"])
@pytest.mark.parametrize("server", [0, 1])
def test_a_lost_server_is_named_to_all(server, how):
    running = FORK.Barrier(3)

    def body(kv):
        value = kv.pushpull("w", full(0, LARGE))
        running.wait(PATIENCE_S)
        while True:
            kv.pushpull("w", value)

    with Job(2, 2) as job:
        workers = job.start(body, heartbeat_timeout=HEARTBEAT_S)
        running.wait(PATIENCE_S)
        job.servers.processes[server].send_signal(how)
        raised(
            [worker.outcome() for worker in workers], ServerLost, rf"server {server}.* at 127\.0\.0\.1:\d+"
        )
        job.servers.processes[server].kill()
        assert job.exit_codes()[1 - server] == 1


@pytest.mark.parametrize(("server", "number"), [(0, signal.SIGTERM), (1, signal.SIGINT)])
def test_a_server_that_is_told_to_stop_says_so(server, number):
    def body(kv):
        if kv.is_main:
            os.kill(job.servers.processes[server].pid, number)
        while True:
            kv.barrier()

    with Job(2, 2) as job:
        raised([worker.outcome() for worker in job.start(body)], ServerLost, f"stopped by {number.name}")


def test_a_worker_that_holds_the_gil_stays_alive():
    def body(kv):
        if kv.rank == 1:
            # Unlike CDLL, PyDLL keeps the GIL during a call.
            ctypes.PyDLL(None).sleep(HEARTBEAT_S + 2)
        same(kv.pushpull("w", full(1, LARGE)), 2)

    run_job(body, heartbeat_timeout=HEARTBEAT_S)


def test_after_a_failure_every_handle_callback_and_call_has_the_error():
    def body(kv):
        kv.init("w", full(0))
        if kv.rank == 1:
            kv.barrier()
            raise ZeroDivisionError("no samples")
        called = threading.Event()
        handles = [kv.pushpull("w", full(1), async_op=True) for _ in range(2)]
        handles[1].add_done_callback(lambda _: called.set())
        kv.barrier()
        assert called.wait(PATIENCE_S)
        assert all(handle.is_completed() for handle in handles)
        later = kv.wait, kv.barrier, lambda: kv.push("w", full(1)), lambda: kv.init("new", full(1))
        for call in (handles[0].wait, lambda: handles[1].weight, *later):
            with pytest.raises(WorkerLost, match=r"rank 1 .*ZeroDivisionError: no samples"):
                call()

    survivor, failed = outcomes(body)
    successes([survivor])
    assert type(failed) is ZeroDivisionError


def test_the_cause_of_a_failure_outlasts_a_pause_of_the_coordinator():
    paused = FORK.Event()

    def body(kv):
        kv.barrier()
        if kv.rank == 1:
            job.servers.processes[0].send_signal(signal.SIGSTOP)
            threads = psutil.Process(job.servers.processes[0].pid).threads()
            eventually(
                lambda: all(psutil.Process(one.id).status() == "stopped" for one in threads), "a pause"
            )
            paused.set()
            raise ZeroDivisionError("no samples")
        kv.barrier()

    with Job() as job:
        survivor, failing = job.start(body, heartbeat_timeout=PATIENCE_S)
        assert paused.wait(PATIENCE_S)
        failing.process.join(SHUTDOWN_GRACE_S + 0.5)
        assert failing.process.is_alive(), "it went before it was heard"
        job.servers.processes[0].send_signal(signal.SIGCONT)
        raised([survivor.outcome()], WorkerLost, "ZeroDivisionError: no samples")


def test_close_raises_if_work_was_lost_and_no_call_has_said_so():
    def body(kv):
        if kv.rank == 0:
            kv.pushpull("w", full(1), async_op=True)
        kv.barrier()

    raised(outcomes(body)[:1], WorkerLost, "'w'.*rank 1 left")


WAITS = {
    "round": lambda kv: kv.pushpull("w", full(1, LARGE)),
    "barrier": lambda kv: kv.barrier(),
    "all_reduce": lambda kv: kv.all_reduce(full(1)),
    "init": lambda kv: kv.init("new", full(1)),
}


@pytest.mark.parametrize("wait", WAITS)
def test_a_worker_that_leaves_early_is_named_with_a_hint(wait):
    def body(kv):
        same(kv.pushpull("w", full(1, LARGE)), 3)
        if kv.rank:
            WAITS[wait](kv)

    leaver, *others = outcomes(body, workers=3)
    assert leaver is None
    raised(others, WorkerLost, r"rank 0 left.*model\.join\(\)")


def test_what_a_worker_pushed_before_it_left_counts():
    left = FORK.Event()

    def body(kv):
        kv.init("w", full(0, LARGE))
        kv.push("w", full(1, LARGE), async_op=True) if kv.is_main else left.wait(PATIENCE_S)
        if kv.is_main:
            kv.close()
            left.set()
        else:
            same(kv.pushpull("w", full(2, LARGE)), 3)
            same(kv.pull("w"), 3)

    with Job(2, 2) as job:
        successes([worker.outcome() for worker in job.start(body)])
        assert job.exit_codes() == [0, 0]


def test_a_deadlock_says_who_waits_for_what():
    def body(kv):
        kv.barrier() if kv.rank == 2 else kv.pushpull("ab"[kv.rank], full(1, LARGE))

    pattern = "rank 0 waits for .*'a'.*rank 1 waits for .*'b'.*rank 2 waits for barrier"
    raised(outcomes(body, workers=3, servers=2), Deadlock, pattern)


def test_a_thread_that_has_yet_to_push_is_no_deadlock():
    def body(kv):
        if kv.rank == 0:
            return kv.pushpull("b", kv.pushpull("a", full(1)))

        known = threading.Event()

        def slowly():
            kv.wait()
            known.set()
            # Longer than the proof of a deadlock takes.
            time.sleep(3.5)
            kv.pushpull("a", full(1))

        threading.Thread(target=slowly).start()
        assert known.wait(PATIENCE_S)
        return kv.pushpull("b", full(1))

    same(run_job(body), [full(3)] * 2)


@pytest.mark.parametrize("wait", ["round", "barrier"])
def test_a_long_wait_logs_whom_it_needs_and_then_times_out(wait):
    over = FORK.Event()

    def body(kv):
        kv.init("w", full(0, LARGE))
        if kv.rank == 0:
            time_out_once_logged("needs rank 1, has lasted")
        if kv.rank == 1:
            over.wait(PATIENCE_S)
            # In its turn it waits for something that cannot come, and so has to hear of the timeout.
            kv.scope("late").barrier()
        try:
            WAITS[wait](kv)
        finally:
            over.set()

    what = {"round": "'w'", "barrier": "barrier"}[wait]
    raised(outcomes(body, workers=3), Timeout, f"{what}.*needs rank 1, timed out after 0.01 s")


def test_the_limit_of_a_wait_is_the_timeout_that_was_given():
    with Job() as job:
        raised(
            [job.spawn(lambda: kvstore.create(timeout=0.5), 0).outcome()], Timeout, r"(after|within) 0\.5 s"
        )


@pytest.mark.parametrize(
    ("call", "pattern"),
    [
        (lambda kv: kv.pushpull("w", torch.ones((2, 3)[:: 1 - 2 * kv.rank])), r"'w'(?=.*\(2, 3\)).*\(3, 2\)"),
        (lambda kv: kv.all_reduce(full(1).double() if kv.rank else full(1)), "(?=.*float64).*float32"),
        (lambda kv: kv.pushpull("w", full(1), op=("sum", "mean")[kv.rank]), "'w'(?=.*sum).*mean"),
    ],
    ids=["shape", "dtype", "op"],
)
def test_workers_that_disagree_all_hear_of_it(call, pattern):
    raised(outcomes(call), Mismatch, f"(?=.*rank 0)(?=.*rank 1).*{pattern}")


def test_a_callback_that_would_block_the_store_gets_an_error():
    def body(kv):
        errors, called = [], threading.Event()

        def callback(_):
            try:
                kv.pull("w")
            except kvstore.KVStoreError as error:
                errors.append(error)
            finally:
                called.set()

        if kv.rank == 0:
            kv.pushpull("w", full(1), async_op=True).add_done_callback(callback)
        kv.barrier()
        kv.pushpull("w", full(1)) if kv.rank else called.wait(PATIENCE_S)
        kv.barrier()
        return errors

    raised(run_job(body)[0], kvstore.KVStoreError, "callback")
