"""Whole jobs in the simulator. To replay a failure, run its test: the seed is in its name."""

import os
import random

import numpy as np
import pytest

from kvserver.core.shard.rounds.rounds import Rounds
from kvserver.core.worker.operations import Operation
from kvserver.errors import Deadlock, Mismatch, ServerLost, WorkerLost
from kvserver.wire.data import Op
from tests.core.scripts import Workload, barrier, init, pushpull, submit
from tests.core.simulator import Simulator

SEEDS = int(os.environ.get("SIMULATOR_SEEDS", "150"))
FEW = range(max(SEEDS // 15, 1))
LAYOUTS = pytest.mark.parametrize("hosts", ["abc", "aab", "abb"])


def random_job(seed):
    choose = random.Random(seed)
    hosts = choose.choices("abc", k=choose.randint(1, 5))
    simulator = Simulator(seed, hosts, servers=choose.randint(1, 3), deterministic=choose.random() < 0.25)
    return simulator, Workload(seed, len(hosts))


@pytest.mark.parametrize("seed", range(SEEDS))
def test_every_sum_is_right_in_any_interleaving(seed):
    simulator, workload = random_job(seed)

    outcomes = simulator.run(workload.script)

    assert all(isinstance(checked, int) for checked in outcomes), outcomes
    assert simulator.coordinator.failure is None


@pytest.mark.parametrize("seed", range(SEEDS // 3))
def test_a_death_or_freeze_at_any_moment_ends_in_right_sums_or_its_name(seed):
    solo, workload = random_job(seed)
    solo.run(workload.script)
    simulator, _ = random_job(seed)
    choose = random.Random(seed)
    victim = choose.choice([name for name in solo.machines if name != "server 0"])
    strike = choose.choice([simulator.kill, simulator.frozen.add])
    # Before the start, a lost member's place is merely free again.
    started = next(step for step, event in enumerate(solo.trace) if "up" in event) + 50
    simulator.at(choose.randint(started, max(started, solo.steps)), lambda: strike(victim))

    outcomes = simulator.run(workload.script)

    for rank, outcome in enumerate(outcomes):
        if f"worker {rank}" != victim and not isinstance(outcome, int):
            assert isinstance(outcome, WorkerLost if "worker" in victim else ServerLost)
            assert victim.replace("worker", "rank").split(" on ")[0] in str(outcome)


def test_a_seed_replays_exactly():
    traces = []
    for _ in range(2):
        simulator, workload = random_job(5)
        simulator.run(workload.script)
        traces.append(simulator.trace)
    assert traces[0] == traces[1]


def test_the_simulator_notices_a_round_that_forgets_its_running_total(monkeypatch):
    def forgetful(self, one, priority, last):
        one.total = last or one.total
        complete(self, one, priority, None)

    complete = Rounds._complete
    monkeypatch.setattr(Rounds, "_complete", forgetful)
    with pytest.raises(AssertionError, match="wrong round"):
        Simulator(0, "abc").run(Workload(0, 3).script)


@LAYOUTS
@pytest.mark.parametrize("seed", FEW)
def test_workers_that_wait_for_different_things_are_deadlocked(seed, hosts):
    def script(worker):
        keys = yield from init(worker, [5, 50_000])
        if worker.rank == 2:
            yield from barrier(worker)
        else:
            yield pushpull(worker, keys[worker.rank])

    for error in Simulator(seed, hosts, servers=2).run(script):
        assert isinstance(error, Deadlock)
        assert "rank 1 waits for round 1 of key 1; rank 2 waits for barrier" in str(error)


@LAYOUTS
@pytest.mark.parametrize("seed", FEW)
def test_a_leavers_pushes_count_and_the_round_after_them_names_it(seed, hosts):
    completed = []

    def script(worker):
        (key,) = yield from init(worker, [50_000])
        if worker.rank == 1:
            for _ in range(2):
                submit(worker, Operation(key, 0, Op.SUM, source=np.ones(key.size, key.dtype)))
            return
        for _ in range(2):
            yield pushpull(worker, key)
        completed.append(worker.rank)
        yield from (None for _ in iter(lambda: len(completed), 2))
        yield pushpull(worker, key)

    first, leaver, last = Simulator(seed, hosts, servers=2).run(script)

    assert leaver is None
    for error in (first, last):
        assert isinstance(error, WorkerLost)
        assert "round 3 of key 0: rank 1 left" in str(error)


@LAYOUTS
@pytest.mark.parametrize("seed", FEW)
def test_different_ops_in_one_round_fail_everyone(seed, hosts):
    def script(worker):
        (key,) = yield from init(worker, [50_000])
        values = np.ones(key.size, key.dtype)
        yield submit(worker, Operation(key, 0, Op.MEAN if worker.rank == 2 else Op.SUM, 1, values, values))

    for error in Simulator(seed, hosts, servers=2).run(script):
        assert isinstance(error, Mismatch)
        assert "round 1 of key 0" in str(error)
        assert "same op" in str(error)


@pytest.mark.parametrize("hosts", ["abcd", "aabb"])
def test_a_host_sends_and_receives_a_key_once(hosts):
    def script(worker):
        (key,) = yield from init(worker, [100_000])
        for _ in range(10):
            yield pushpull(worker, key)

    simulator = Simulator(0, hosts)
    simulator.run(script)

    links = simulator.machines["server 0"].links.values()
    # Besides the ten rounds: the init.
    assert sum(link.received_bytes for link in links) == 400_000 * (10 * len(set(hosts)) + 1)
    assert sum(link.sent_bytes for link in links) == 400_000 * 10 * len(set(hosts))


def test_deterministic_sums_do_not_depend_on_the_interleaving():
    terms = np.random.default_rng(0).normal(size=(5, 20_000)).astype(np.float32)

    def script(worker):
        (key,) = yield from init(worker, [20_000])
        values = terms[worker.rank].copy()
        yield submit(worker, Operation(key, 0, Op.SUM, source=values, target=values))
        return values.tobytes()

    def sums(deterministic):
        return {Simulator(seed, "aabcd", 1 + seed % 3, deterministic).run(script)[0] for seed in range(10)}

    assert sums(deterministic=True) == {sum(terms).tobytes()}
    assert len(sums(deterministic=False)) > 1


@pytest.mark.parametrize("seed", FEW)
def test_small_keys_that_a_host_sends_together_keep_their_own_weight_and_data(seed):
    def script(worker):
        keys = yield from init(worker, [3, 3])
        outs = np.ones((2, 3), np.float32)
        operations = [Operation(key, 0, Op.SUM, target=out) for key, out in zip(keys, outs, strict=True)]
        if worker.rank == 0:
            operations[0] = Operation(keys[0], 0, Op.SUM, 5, outs[0], outs[0])
        yield submit(worker, *operations)
        return [(operation.total_weight, operation.has_data) for operation in operations]

    assert Simulator(seed, "abb").run(script) == [[(7, True), (3, False)]] * 3
