"""The raw store in an elastic job."""

import os
import signal

import numpy as np
import psutil
import pytest

import kvstore
from tests.jobs import FORK, PATIENCE_S, Job, eventually, logged, outcomes, successes
from tests.state.elastic.helpers import PausePoint, die, joining, replaced, waits_to_enter

SIZE = 100_000


def run(body, workers=3, workers_min=1, **options):
    with Job(workers, 2, workers_min=workers_min) as job:
        results = successes([worker.outcome() for worker in job.start(body, **options)])
        assert job.exit_codes() == [0, 0]
    return results


def place(kv):
    return kv.rank, kv.num_workers, kv.is_main, kv.generation


@pytest.mark.parametrize("victim", [0, 2])
@pytest.mark.parametrize("end", ["dies", "raises", "leaves"])
def test_rounds_close_without_a_lost_worker_and_ranks_change_at_the_boundary(victim, end):
    def body(kv):
        first = kv.rank
        everyone = kv.pushpull("g", np.full(SIZE, first * 6.0), op="mean")
        kv.next_step()
        if first == victim:
            if end == "raises":
                with pytest.raises(ZeroDivisionError), kv:
                    raise ZeroDivisionError
            return die() if end == "dies" else None
        handle = kv.pushpull("g", np.full(SIZE, first * 6.0), op="mean", async_op=True)
        means = {*everyone.tolist()}, {*handle.wait().tolist()}, handle.weight
        calls = kv.all_gather_object(first), kv.broadcast_object(first), kv.all_reduce(np.ones(1)).item()
        copied = {*kv.broadcast("b", np.full(SIZE, first), np.empty(SIZE, np.int64)).tolist()}
        kv.init("late", np.full(SIZE, first))
        before = place(kv)
        kv.next_step()
        return means, calls, copied, {*kv.pull("late").tolist()}, before, place(kv), kv.step

    results = run(body)

    survivors = [rank for rank in range(3) if rank != victim]
    lowest, gathered = survivors[0], [None if rank == victim else rank for rank in range(3)]
    for new, old in enumerate(survivors):
        assert results[old] == (
            ({6.0}, {3.0 * sum(survivors)}, 2),
            (gathered, lowest, 2),
            {lowest},
            {lowest},
            (old, 3, old == 0, 0),
            (new, 2, new == 0, 1),
            2,
        )


class Counter:
    count = 0

    def state_dict(self):
        return {"count": self.count}

    def load_state_dict(self, state):
        self.count = state["count"]


@pytest.mark.parametrize("victim", [0, 1])
def test_a_newcomer_runs_the_same_script_and_gets_the_state(victim, tmp_path):
    def body(kv, pause):
        counter, weights = Counter(), np.full(SIZE, 500.0 if kv.joined_late else 100.0)
        kv.init("w", weights)
        kv.pull("w", weights)
        kv.broadcast("b", np.full(3, kv.rank), np.empty(3, np.int64))
        kv.barrier()
        kv.set_optimizer("sgd", lr=1)
        kv.register_state("counter", counter)
        assert kv.load_checkpoint(tmp_path / "none", missing_ok=not kv.joined_late) is None
        kv.enter()
        entered = kv.step, counter.count, {*kv.pull("w").tolist()}, kv.joined_late
        while kv.step < 6:
            if kv.step == 1:
                kv.set_hyperparameters(lr=2)
                if kv.rank == victim:
                    die()
            if kv.step == 3:
                pause.wait()
            kv.pushpull("w", np.ones(SIZE), weights)
            counter.count += 10
            kv.next_step()
        return entered, {*weights.tolist()}, kv.pull("b").tolist(), counter.count, place(kv)

    results = replaced(body)

    # Steps 0 to 5 sum over 3, 2, 2, 2, 3 and 3 workers.
    assert [result[0] for result in results] == [(0, 0, {100}, False)] * 2 + [(4, 40, {85}, True)]
    assert [result[1:4] for result in results] == [({73}, [0, 0, 0], 60)] * 3
    assert [result[4] for result in results] == [(rank, 3, rank == 0, 2) for rank in range(3)]


def test_compression_follows_the_number_of_workers_and_reaches_a_newcomer():
    def body(kv, pause):
        kv.enter()
        sums = {}
        while kv.step < 4:
            if kv.step == 0:
                kv.set_gradient_compression({"type": "2bit", "threshold": 0.5})
            if kv.step == 1 and kv.rank == 0:
                die()
            if kv.step == 2:
                pause.wait()
            sums[kv.step] = {*kv.pushpull("g", np.full(SIZE, 0.9, np.float32)).tolist()}
            kv.next_step()
        return sums

    everything = {0: {1.5}, 1: {1}, 2: {1}, 3: {1.5}}
    assert replaced(body) == [everything, everything, {3: {1.5}}]


def test_a_frozen_worker_is_told_that_it_was_dropped_and_changes_nothing():
    pause = PausePoint()

    def body(kv):
        kv.pushpull("g", np.ones(SIZE))
        if kv.rank == 0:
            os.kill(os.getpid(), signal.SIGSTOP)
            return kv.pushpull("g", np.full(SIZE, 1000.0))
        first = kv.pushpull("g", np.ones(SIZE))
        pause.wait()
        return {*first.tolist(), *kv.pushpull("g", np.ones(SIZE)).tolist()}

    with Job(3, workers_min=1) as job:
        frozen = job.spawn(joining(body, heartbeat_timeout=5), 0)
        others = [job.spawn(joining(body), rank) for rank in (1, 2)]
        with pause.held():
            process = psutil.Process(frozen.process.pid)
            eventually(lambda: process.status() == psutil.STATUS_STOPPED, "it freezes")
            process.resume()
            error = frozen.outcome()
        assert type(error) is kvstore.WorkerLost
        assert "was dropped from the job" in str(error)
        assert [worker.outcome() for worker in others] == [{2}, {2}]


def test_below_the_minimum_the_job_waits_and_says_so():
    said = FORK.Event()

    def body(kv):
        logged(lambda text: "for 1 more to join: 1 are left of at least 2" in text and said.set())
        kv.enter()
        if kv.rank == 1 and not kv.joined_late:
            die()
        if not kv.joined_late:
            kv.next_step()
        return kv.step, kv.all_reduce(np.ones(1)).item()

    with Job(2, workers_min=2) as job:
        survivor, _ = job.start(body)
        assert said.wait(PATIENCE_S)
        assert "1 more to join" in job.status()["waiting_for"]
        assert [job.spawn(joining(body), 1).outcome(), survivor.outcome()] == [(1, 2), (1, 2)]


def test_the_wait_below_the_minimum_ends_at_the_timeout(monkeypatch):
    monkeypatch.setattr("kvstore.connection.waiting.WAIT_LOG_S", 0.2)  # How often a wait looks at its limit.

    def body(kv):
        # It falls once the shortage is known, but outlasts the proof of a deadlock, which this is not.
        logged(lambda text: "1 more to join" in text and setattr(kv._engine.waits, "timeout_s", 3))
        return kv.rank or kv.next_step()

    with Job(2, workers_min=2) as job:
        error, _ = (worker.outcome() for worker in job.start(body))

    assert type(error) is kvstore.Timeout
    assert "1 more to join" in str(error)


def test_a_job_starts_without_its_last_workers_after_the_wait(site):
    _, address = site.serve("--bind=127.0.0.1:0", "--workers=1:5", "--start-wait=0.2")
    assert site.spawn(joining(place), KV_ADDRESS=address).outcome() == (0, 1, True, 0)


def test_an_anchored_job_needs_its_rank_0(site):
    def body(kv):
        kv.enter()
        return kv.pushpull("g", np.ones(1)) if kv.rank else die()

    server, address = site.serve("--bind=127.0.0.1:0", "--workers=1:5", "--start-wait=0", "--anchored")
    early = site.spawn(joining(body), KV_ADDRESS=address)
    eventually(
        lambda: "forming" in (text := site.run("status", address).stdout) and "\n- " in text, "it joins"
    )
    site.spawn(joining(body), KV_ADDRESS=address, KV_RANK="0")

    assert type(early.outcome()) is kvstore.WorkerLost
    assert server.wait(PATIENCE_S) == 1


def test_a_barrier_drops_those_who_come_too_late():
    passed = FORK.Event()

    def body(kv):
        if kv.rank == 1:
            assert passed.wait(PATIENCE_S)
            with pytest.raises(kvstore.WorkerLost, match="came too late for barrier"):
                kv.barrier()
            return None
        kv.barrier(drop_after=0.3)
        passed.set()
        return kv.pushpull("g", np.ones(1)).item()

    assert run(body, workers=2) == [1, None]


def test_newcomers_that_are_refused_or_go_wrong_harm_nobody():
    pause = PausePoint()

    def veteran(kv):
        if kv.rank:
            return None
        kv.init("w", np.zeros(3))
        kv.register_state("counter", Counter())
        while kv.step < 2 or not done.is_set():
            kv.push("w", np.ones(3))
            kv.next_step()
            running.set()
        pause.wait()
        return kv.step

    def pushes_early(kv):
        kv.init("w", np.zeros(3))
        kv.push("w", np.ones(3))

    def other_shape(kv):
        kv.init("w", np.zeros(4))
        kv.enter()

    def other_state(kv):
        kv.enter()

    running, done = FORK.Event(), FORK.Event()
    with Job(2, workers_min=1) as job:
        main, _ = job.start(veteran)
        assert running.wait(PATIENCE_S)
        for body, kind, text in [
            (pushes_early, kvstore.KVStoreError, "Call kv.enter()"),
            (other_shape, kvstore.Mismatch, "expected float64 of shape (3,), got float64 of shape (4,)"),
            (other_state, kvstore.Mismatch, "only the others registered state 'counter'"),
        ]:
            error = job.spawn(joining(body), 1).outcome()
            assert (type(error), text in str(error)) == (kind, True), error
        error = job.spawn(joining(place, type="dist_async"), 1).outcome()
        assert "dist_async cannot be used with an elastic job" in str(error)
        done.set()
        with pause.held():
            last = job.spawn(joining(other_state), 1)
            waits_to_enter(job)
            assert "the job is full" in str(job.spawn(joining(place), 1).outcome())
        assert type(last.outcome()) is kvstore.JobEnded
        assert main.outcome() >= 2
        assert job.exit_codes() == [0]


class Fatal(Counter):
    """Its tensor kills rank 0 as that is about to be sent or saved."""

    def __init__(self, kv, monkeypatch, module):
        self.values = np.full(3_000_000, 0 if kv.joined_late else 7, np.float32)
        if kv.rank == 0:
            monkeypatch.setattr(f"kvstore.{module}.raw_bytes", lambda array: die())

    def state_dict(self):
        return {"values": self.values}

    def load_state_dict(self, state):
        self.values = state["values"]


def test_the_state_comes_from_the_next_rank_if_its_sender_dies(monkeypatch):
    pause = PausePoint()

    def body(kv):
        if kv.rank == 2 and not kv.joined_late:
            return None
        kv.register_state("state", state := Fatal(kv, monkeypatch, "state.transfer"))
        kv.enter()
        if not kv.joined_late:
            kv.next_step()
            pause.wait()
            kv.next_step()
        kv.next_step()
        return place(kv)[:2], {*state.values.tolist()}

    with Job(3, workers_min=1) as job:
        workers = job.start(body)
        with pause.held():
            workers.append(job.spawn(joining(body), 2))
            waits_to_enter(job)
        assert [worker.outcome() for worker in workers] == [None, ((0, 2), {7}), None, ((1, 2), {7})]


def test_a_checkpoint_passes_to_the_next_rank_if_its_writer_dies(monkeypatch, tmp_path):
    def body(kv):
        kv.register_state("state", state := Fatal(kv, monkeypatch, "state.checkpoint.save_states"))
        kv.next_step()
        kv.save_checkpoint(tmp_path / "saved", extra=kv.rank)
        kv.next_step()
        state.values = np.zeros(1)
        return kv.load_checkpoint(tmp_path / "saved"), {*state.values.tolist()}, kv.step

    assert run(body) == [None, (1, {7}, 1), (1, {7}, 1)]


def test_workers_that_wait_for_one_another_are_still_deadlocked():
    with Job(2, workers_min=1) as job:
        errors = [one.outcome() for one in job.start(lambda kv: kv.barrier() if kv.rank else kv.next_step())]

    assert [type(error) for error in errors] == [kvstore.Deadlock] * 2
    assert "rank 0 waits for the next step boundary; rank 1 waits for barrier" in str(errors[0])


def test_a_lost_server_ends_an_elastic_job():
    pause = PausePoint()

    def body(kv):
        kv.pushpull("g", np.ones(SIZE))
        pause.wait()
        while True:
            kv.pushpull("g", np.ones(SIZE))

    with Job(2, 2, workers_min=1) as job:
        workers = job.start(body)
        with pause.held():
            job.servers.processes[1].kill()
            job.servers.processes[1].wait()
        assert [type(worker.outcome()) for worker in workers] == [kvstore.ServerLost] * 2


@pytest.mark.parametrize("signalled", [{1}, {0}, {0, 1, 2}])
def test_sigterm_stops_only_those_who_got_it(signalled, tmp_path):
    def body(kv):
        timer, first = kvstore.StopTimer(kv, on_sigterm=True), kv.rank
        while kv.step < 3:
            total = kv.pushpull("g", np.ones(1)).item()
            kv.next_step()
            if first in signalled:
                signal.raise_signal(signal.SIGTERM)
            if timer.should_stop():
                break
        kv.save_checkpoint(tmp_path / str(first))
        return kv.step, total

    assert run(body) == [(1, 3) if rank in signalled else (3, 2) for rank in range(3)]
    assert os.listdir(tmp_path) == [str(min({0, 1, 2} - signalled, default=0))]


def test_in_a_fixed_job_steps_are_only_counted():
    def body(kv):
        kv.enter()
        for _ in range(kv.rank + 1):
            kv.next_step()
        with pytest.raises(kvstore.Mismatch, match="needs an elastic job"):
            kv.barrier(drop_after=1)
        return kv.step, kv.generation, kv.elastic, kv.joined_late

    assert outcomes(body) == [(1, 0, False, False), (2, 0, False, False)]
