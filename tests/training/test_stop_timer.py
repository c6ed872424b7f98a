"""`StopTimer`."""

import os
import signal
import time
import types

import numpy as np
import pytest

import kvstore
from kvstore.training import stop_timer
from tests.jobs import FORK, run_job


@pytest.fixture
def clock(monkeypatch):
    clock = types.SimpleNamespace(now_s=5000.0)
    monkeypatch.setattr(stop_timer, "time", types.SimpleNamespace(monotonic=lambda: clock.now_s))
    return clock


def test_time_adds_up_over_runs_without_the_time_between_them(tmp_path, clock):
    answers = []
    for _ in range(3):
        kv = kvstore.create("local")
        timer = kvstore.StopTimer(kv, hours=1)
        clock.now_s += 77
        if kv.load_checkpoint(tmp_path, missing_ok=True) is None:
            timer.load_state_dict({})
        answers.append((timer.elapsed, timer.expired))
        clock.now_s += 2000
        answers.append(timer.should_stop())
        kv.save_checkpoint(tmp_path, extra=True)
        clock.now_s += 86400
    assert answers == [(0, False), False, (2000, False), True, (4000, True), True]


@pytest.mark.parametrize("hours", [-1, float("nan"), "1"])
def test_a_limit_must_be_a_number_of_hours(hours):
    with pytest.raises(kvstore.Mismatch, match="hours must be a number"):
        kvstore.StopTimer(kvstore.create("local"), hours)


def test_all_workers_stop_at_one_step(tmp_path, clock):
    def first_stop(timer, step):
        return next(number for number in range(100) if (step(number), timer.should_stop())[1])

    def body(kv):
        # Without a limit nobody else is asked, or these calls would wait for the other ranks.
        for hours in (0, None) if kv.rank == 1 else ():
            assert not kvstore.StopTimer(kv, hours).should_stop()

        def tick(number):
            clock.now_s += 500 * kv.rank

        # Rank 0 holds this round open while all ask.
        kv.init("gradient", np.zeros(100_000))
        handle = None if kv.is_main else kv.pushpull("gradient", np.ones(100_000), async_op=True)
        timer = kvstore.StopTimer(kv, hours=1)
        assert first_stop(timer, tick) == 3
        assert (timer.expired, timer.terminated, timer.elapsed) == (True, False, 4000)
        assert (handle.wait() if handle else kv.pushpull("gradient", np.ones(100_000)))[0] == 3

        def preempt(number):
            if (number, kv.rank) == (5, 2):
                os.kill(os.getpid(), signal.SIGTERM)

        timer = kvstore.StopTimer(kv, on_sigterm=True)
        assert first_stop(timer, preempt) == 5
        assert (timer.expired, timer.terminated) == (False, True)

        started = FORK.Event()
        child = FORK.Process(target=lambda: (started.set(), [time.sleep(0.1) for _ in range(300)]))
        child.start()
        started.wait()
        child.terminate()
        child.join()
        assert child.exitcode == -signal.SIGTERM
        timer.close()
        assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL

    run_job(body, workers=3)
