"""Connections that break at any message, and are made again, change nothing."""

import os
import random

import numpy as np
import pytest

from kvserver.core.link import resumption
from kvserver.core.worker.operations import Operation
from kvserver.errors import KVStoreError
from kvserver.wire.data import Op
from tests.core.breaking import BreakingSimulator
from tests.core.scripts import Workload, barrier, init, submit
from tests.core.simulator import Simulator

SEEDS = int(os.environ.get("SIMULATOR_SEEDS", "150")) // 3


def run(seed):
    choose = random.Random(seed)
    hosts = choose.choices("abc", k=choose.randint(1, 5))
    simulator = BreakingSimulator(seed, hosts, servers=choose.randint(1, 3))
    outcomes = simulator.run(Workload(seed, len(hosts)).script)
    assert all(isinstance(checked, int) for checked in outcomes), outcomes
    assert simulator.coordinator.failure is None


@pytest.mark.parametrize("seed", range(SEEDS))
def test_every_sum_is_right(seed):
    run(seed)


@pytest.mark.parametrize("seed", range(SEEDS // 5))
def test_a_deterministic_job_keeps_its_bits(seed):
    terms = np.random.default_rng(0).normal(size=(4, 100_000)).astype(np.float32)

    def script(worker):
        (key,) = yield from init(worker, [100_000])
        values = np.zeros(key.size, np.float32)
        for _ in range(4):
            values += terms[worker.rank]
            yield submit(worker, Operation(key, 0, Op.MEAN, source=values, target=values))
            yield from barrier(worker)
        return values.tobytes()

    broken = BreakingSimulator(seed, "abcd", 2, deterministic=True)
    assert broken.run(script) == Simulator(seed, "abcd", 2, deterministic=True).run(script)


def take_every_message(self, counters, is_next=resumption.Conversation.is_next):
    is_next(self, counters)
    return True


@pytest.mark.parametrize(("name", "bug"), [("is_next", take_every_message), ("repeat", lambda self: None)])
def test_the_simulator_notices_a_message_that_comes_twice_or_never(monkeypatch, name, bug):
    monkeypatch.setattr(resumption.Conversation, name, bug)
    with pytest.raises((AssertionError, KVStoreError, KeyError)):
        list(map(run, range(10)))
