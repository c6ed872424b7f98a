"""Clients beside a job, and persistent servers after one that fails, in any interleaving."""

import os
import random

import numpy as np
import pytest

from kvserver.core.control.phases import StorePhase
from kvserver.core.shard import clients
from kvserver.core.shard.rounds.undo import Undo
from kvserver.core.worker.operations import Operation
from kvserver.errors import JobEnded, UnknownKey
from kvserver.wire.control import JoinWorker, Role, Stop
from kvserver.wire.data import Op
from kvserver.wire.keys import Intent, Spec
from tests.core.scripts import init, submit
from tests.core.simulator import Simulator

SEEDS = int(os.environ.get("SIMULATOR_SEEDS", "150")) // 5
SIZE, ROUNDS, WORKERS = 300_000, 5, 2


def add_client(simulator):
    simulator.add(JoinWorker(None, "elsewhere", "simulated", 1.0, False, None, role=Role.CLIENT))


def train(worker, seen, size=SIZE):
    (key,) = yield from init(worker, [size])
    for round in range(1, ROUNDS + 1):
        values = np.full(size, round, np.float32)
        yield submit(worker, Operation(key, 0, Op.MEAN, source=values, target=values))
        seen.append(round)
    return "trained"


def read(worker, size=SIZE):
    """The round that the key is at, or None if it has no value."""
    try:
        worker.keys.clear()
        yield worker.declare((), Intent.LOOK_UP, [Spec(0, "", ())])
        values = np.empty(size, np.float32)
        yield submit(worker, Operation(worker.keys[()][0], 0, target=values))
    except UnknownKey:
        return None
    assert values.min() == values.max(), "a mix of rounds"
    return values[0]


def beside_a_job(seed):
    choose, seen = random.Random(seed), []
    simulator = Simulator(seed, "ab", servers=choose.randint(2, 3))

    def script(worker):
        if not worker.is_client:
            return (yield from train(worker, seen))
        while True:
            least = max(seen, default=0)
            assert ((yield from read(worker)) or 0) >= least, "an old round"

    for _ in range(3):
        add_client(simulator)
    strike = choose.choice([simulator.kill, simulator.frozen.add])
    simulator.at(choose.randint(1, 1500), lambda: strike(f"worker {WORKERS}"))
    outcomes = simulator.run(script)
    assert outcomes[:WORKERS] == ["trained"] * WORKERS
    assert [type(outcome) for outcome in outcomes[WORKERS + 1 :]] == [JobEnded] * 2


def after_a_failure(seed):
    choose, seen, found = random.Random(seed), [], []
    servers = choose.randint(2, 3)
    simulator = Simulator(seed, "ab", servers, persistent=True)
    coordinator = simulator.coordinator

    def script(worker):
        if worker.is_client:
            found.append((yield from read(worker)))
            coordinator.receive(b"server 0", Stop())
        else:
            yield from train(worker, seen)

    def watch():
        if "worker 1" in simulator.frozen and coordinator.status()["state"] == "idle":
            add_client(simulator)
            return
        if len(seen) >= WORKERS and "worker 1" not in simulator.frozen and choose.random() < 0.02:
            simulator.kill("worker 1")
        simulator.at(simulator.steps + 1, watch)

    simulator.at(1, watch)
    simulator.run(script, until=lambda: found)
    assert max(seen) <= found[0] <= max(seen) + 1


@pytest.mark.parametrize("seed", range(SEEDS))
def test_clients_read_whole_rounds_and_the_job_outlives_one_that_dies_or_freezes(seed):
    beside_a_job(seed)


@pytest.mark.parametrize("seed", range(SEEDS))
def test_a_failed_job_leaves_its_key_at_a_closed_round(seed):
    after_a_failure(seed)


def test_the_simulator_notices_a_read_in_mid_round(monkeypatch):
    closed_round = clients.ClientService._closed_round
    monkeypatch.setattr(
        clients.ClientService, "_closed_round", lambda *args: min(closed_round(*args) or 0, 0)
    )
    with pytest.raises(AssertionError, match="a mix of rounds"):
        list(map(beside_a_job, range(100)))


def test_the_simulator_notices_a_round_that_is_not_undone(monkeypatch):
    monkeypatch.setattr(Undo, "begin", lambda self, round: None)
    with pytest.raises(AssertionError, match="a mix of rounds"):
        list(map(after_a_failure, range(30)))


@pytest.mark.parametrize("seed", range(SEEDS // 3))
def test_stopping_right_after_a_job_keeps_the_pushes_that_its_host_was_summing(seed):
    simulator = Simulator(seed, "aa", persistent=True)
    coordinator = simulator.coordinator

    def script(worker):
        (key,) = yield from init(worker, [SIZE])
        yield submit(worker, Operation(key, 0, Op.SUM, source=np.ones(SIZE, np.float32)))

    def watch():
        if (job := coordinator.job) and len(job.workers) == 2 and not job.workers.present:
            coordinator.receive(b"server 0", Stop())
        else:
            simulator.at(simulator.steps + 1, watch)

    simulator.at(1, watch)
    simulator.run(script, until=lambda: coordinator.phase in (StorePhase.STOPPING, StorePhase.OVER))
    (segment,) = simulator.machines["server 0"].segments.values()
    assert set(segment.contents.stored.tolist()) == {WORKERS}
