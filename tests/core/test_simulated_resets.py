"""Connections that break at any message, and are made again, change nothing."""

import os
import random
from collections import defaultdict, deque

import numpy as np
import pytest

from kvserver.core import resumption
from kvserver.core.client.operations import Operation
from kvserver.core.resumption import ResumableBatches
from kvserver.errors import KVStoreError
from kvserver.transport.control import Conversation
from kvserver.wire.data import Op
from kvserver.wire.framing import decode_control, encode_control
from tests.core.scripts import Workload, barrier, init, submit
from tests.core.simulator import Simulator

SEEDS = int(os.environ.get("SIMULATOR_SEEDS", "150")) // 3
BACK = {"up": "down", "down": "up", "control": "control"}


class DataLane(deque):
    """One direction of a connection, with the end that sends into it."""

    def __init__(self):
        super().__init__()
        self.end = ResumableBatches()

    def append(self, batch):
        super().append(self.end.outgoing(batch))

    def repeat(self):
        super().extend(self.end.again())

    def arrive(self, batch):
        return batch if self.end.incoming(batch) else None


class ControlLane(deque):
    def __init__(self):
        super().__init__()
        self.end = Conversation(lambda *frames: deque.append(self, frames))
        self.repeat = self.end.repeat

    def append(self, message):
        self.end.send(encode_control(message))

    def extend(self, messages):
        for message in messages:
            self.append(message)

    def arrive(self, frames):
        return decode_control(frames[0]) if self.end.is_next(list(frames[1:])) else None


class Lanes(defaultdict):
    def __missing__(self, ends):
        return self.setdefault(ends, ControlLane() if ends[2] == "control" else DataLane())


class BreakingSimulator(Simulator):
    def __init__(self, *args, **options):
        super().__init__(*args, **options)
        self.at(5, self._break)

    def _new_queues(self):
        return Lanes()

    def _break(self):
        self.at(self.steps + self.random.randint(5, 60), self._break)
        source, target, plane = ends = self.random.choice(list(self._queues))
        for lane in (self._queues[ends], self._queues[target, source, BACK[plane]]):
            lane.clear()
            # libzmq makes a control connection again by itself, so new messages may come before the old.
            if plane == "control":
                self.at(self.steps + self.random.randint(1, 2), lane.repeat)
            else:
                lane.repeat()

    def _is_over(self):
        return self.steps + 2 < min(self._faults) and super()._is_over()

    def _deliver(self, source, name, plane):
        lane = self._queues[source, name, plane]
        if (message := self._queues[name, source, BACK[plane]].arrive(lane.popleft())) is not None:
            lane.appendleft(message)
            super()._deliver(source, name, plane)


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


@pytest.mark.parametrize(
    ("name", "bug"), [("accept", lambda self, number: True), ("unconfirmed", lambda self: iter(()))]
)
def test_the_simulator_notices_a_message_that_comes_twice_or_never(monkeypatch, name, bug):
    monkeypatch.setattr(resumption.Resumable, name, bug)
    with pytest.raises((AssertionError, KVStoreError, KeyError)):
        list(map(run, range(10)))
