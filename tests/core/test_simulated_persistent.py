"""A persistent store whose servers die, freeze, join and leave: in jobs, between them, and as they fail."""

import functools
import os
import random

import numpy as np
import pytest

from kvserver.core.control.store.catalog import Catalog
from kvserver.core.shard.contents.contents import Contents
from kvserver.core.worker.operations import Operation
from kvserver.errors import KVStoreError, ServerLost, UnknownKey, WorkerLost
from kvserver.wire.control import JoinWorker, Role
from kvserver.wire.data import Op
from kvserver.wire.keys import Intent, Spec
from kvserver.wire.update_rules import Rule
from tests.core.failing_servers import FAULTS, FailingServers, FailingServersAndConnections
from tests.core.scripts import each_seed, init, submit
from tests.core.simulator import Simulator

SEEDS = range(int(os.environ.get("SIMULATOR_SEEDS", "150")) // 2)
SIZE, ROUNDS_MAX = 25_000, 12


def train(rounds, seen, worker):
    """FTRL has state, so a value shows how many rounds have counted, and that the state has had as many."""
    (key,) = yield from init(worker, [SIZE])
    for _ in range(rounds):
        values = np.ones(SIZE, np.float32)
        yield submit(worker, Operation(key, 0, Op.MEAN, 1, values, values, rule=Rule("ftrl").pack()))
        assert values.min() == values.max(), "a mix of rounds"
        seen.append(values[0])
    return "trained"


@functools.cache
def values_by_round():
    Simulator(0, "a").run(functools.partial(train, ROUNDS_MAX, seen := [0.0]))
    return seen


def read(worker):
    try:
        yield worker.declare((), Intent.LOOK_UP, [Spec(0, "", ())])
        yield submit(worker, Operation(worker.keys[()][0], 0, target=(values := np.empty(SIZE, np.float32))))
    except UnknownKey:
        return 0.0
    assert values.min() == values.max(), "a mix of rounds"
    return values[0]


class Life:
    """Jobs of different sizes, some of which lose a worker, with a reader after some."""

    def __init__(self, seed):
        self._choose = choose = random.Random(seed)
        kind = FailingServersAndConnections if choose.random() < 0.2 else FailingServers
        replicas = choose.choice([1, 2, 2, 2])
        self.simulator = kind(seed, [], choose.randint(2, 3), replicas, persistent=True)
        self.simulator.plan(choose.choices(FAULTS, k=choose.randint(2, 8)), choose.choice([60, 200, 400]))
        self._least = self._most = 0
        """The rounds that must have counted, and those that may have."""

    def run(self):
        for _ in range(self._choose.randint(2, 3)):
            self._job()
            if self._choose.random() < 0.5:
                self._check()
        self._check()
        return self.simulator

    def _job(self):
        choose, simulator, seen = self._choose, self.simulator, []
        hosts, rounds = choose.choices("aabc", k=choose.randint(1, 3)), choose.randint(1, 3)
        hellos = [
            JoinWorker(rank, host, "simulated", 1.0, False, len(hosts)) for rank, host in enumerate(hosts)
        ]
        first, coordinator, is_doomed = len(simulator.workers), simulator.coordinator, choose.random() < 0.5

        def kill():
            if not all(worker.start for worker in simulator.workers[first:]):
                simulator.at(simulator.steps + 20, kill)
            elif first in simulator._scripts:
                simulator.kill(f"worker {first}")

        if is_doomed:
            simulator.at(simulator.steps + choose.randint(30, 300), kill)
        outcomes = self._run(hellos, functools.partial(train, rounds, seen))
        if outcomes != ["trained"] * len(hosts):
            restarted = simulator.coordinator is not coordinator or simulator._is_down
            assert is_doomed or restarted, f"the job has failed after {simulator.strikes}: {outcomes}"
            assert all(
                one in (None, "trained") or isinstance(one, WorkerLost | ServerLost) for one in outcomes
            )
        counts = [values_by_round().index(value) for value in seen]
        assert all(self._least < count <= self._most + rounds for count in counts), "a round is lost"
        self._most = max(counts, default=self._most) + (outcomes != ["trained"] * len(hosts))
        self._least = max(counts, default=self._least)

    def _check(self):
        simulator, hello = (
            self.simulator,
            JoinWorker(None, "z", "simulated", 1.0, False, None, role=Role.CLIENT),
        )
        for _ in range(10):
            self._run_until(lambda: simulator.coordinator.status()["state"] == "idle")
            (found,) = self._run([hello], read)
            if not isinstance(found, ServerLost):  # A client ends with its coordinator.
                break
        assert found in values_by_round()[self._least : self._most + 1], f"a round is lost: {found!r}"
        self._least = self._most = values_by_round().index(found)

    def _run(self, hellos, script):
        simulator, first = self.simulator, len(self.simulator.workers)
        for hello in hellos:
            simulator.add(hello)
        self._script = script
        self._run_until(lambda: all(f"worker {one}" in simulator.frozen for one in simulator._scripts))
        return [simulator.outcomes.get(place) for place in range(first, len(simulator.workers))]

    def _run_until(self, is_done):
        def until():
            failure = self.simulator.coordinator.failure
            assert failure is None, f"the store has failed after {self.simulator.strikes}: {failure}"
            return is_done()

        self.simulator.run(self._script, until)


def persistent(seed):
    return Life(seed).run()


def test_a_store_keeps_its_closed_rounds_whatever_becomes_of_one_server():
    assert {strike for one in each_seed(persistent, SEEDS) for strike in one.strikes} == set(FAULTS)


@pytest.mark.parametrize("failing", ["server 0", "server 1"])
def test_a_round_that_fails_on_the_primary_or_on_its_replica_ends_only_the_job(monkeypatch, failing):
    life, seen = Life(0), []
    life.simulator = simulator = FailingServers(0, [], 2, persistent=True)

    def close(contents, *arguments, real=Contents.close):
        if seen and any(one.contents is contents for one in simulator.machines[failing].segments.values()):
            raise KVStoreError("the table is full")
        real(contents, *arguments)

    with monkeypatch.context() as patch:
        patch.setattr(Contents, "close", close)
        hello = JoinWorker(0, "a", "simulated", 1.0, False, 1)
        (error,) = life._run([hello], functools.partial(train, 2, seen))
    assert "the table is full" in str(error)
    life._least, life._most = 1, 2
    life._check()


def _undoes_nothing(self, closed, real=Catalog.end_job):
    return real(self, closed)[:0]


@pytest.mark.parametrize(("owner", "name", "bug"), [(Catalog, "end_job", _undoes_nothing)])
def test_the_simulator_notices_a_planted_bug(monkeypatch, owner, name, bug):
    monkeypatch.setattr(owner, name, bug)
    with pytest.raises((AssertionError, KVStoreError)):
        list(map(persistent, range(300)))
