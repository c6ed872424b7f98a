"""Rounds that close on a quorum, in the simulator. Each push has a bit of its own, which the sums show."""

import os

import numpy as np
import pytest

from kvserver.core.shard.rounds import quorum
from kvserver.core.worker.operations import Operation
from kvserver.wire.data import Op
from kvserver.wire.update_rules import Quorum, Rule
from tests.core.scripts import init, submit
from tests.core.simulator import Simulator

SEEDS = range(int(os.environ.get("SIMULATOR_SEEDS", 12)))
WORKERS, ROUNDS, SIZES = 4, 4, (5, 70_000)
SUBTRACT = {"lr": 1.0}


def run(seed):
    """Return the final values, and whether any worker was late. The last round needs everyone."""

    def script(worker):
        keys, late = (yield from init(worker, SIZES)), False
        outs = [np.empty(size, np.float32) for size in SIZES]
        for round in range(ROUNDS):
            quorum = Quorum(2, 0.002) if round < ROUNDS - 1 else None
            rule, bit = Rule("sgd", SUBTRACT, quorum=quorum).pack(), -(2.0 ** (round * WORKERS + worker.rank))
            pushes = [
                Operation(key, 0, Op.SUM, source=np.full(key.size, bit, np.float32), target=out, rule=rule)
                for key, out in zip(keys, outs, strict=True)
            ]
            yield (call := submit(worker, *pushes))
            while call.undelivered:
                yield None
            late |= any(push.closed for push in pushes)
        return outs, late

    return Simulator(seed, "abcd", servers=2, elastic=(WORKERS, WORKERS)).run(script)


def check(results):
    for outs, _ in results:
        assert all((out + name == 2 ** (ROUNDS * WORKERS) - 1).all() for name, out in enumerate(outs)), (
            "a push is lost, or counts twice"
        )


@pytest.mark.parametrize("seed", SEEDS)
def test_every_push_counts_once_however_late(seed):
    check(run(seed))


def test_the_simulator_has_late_workers_and_notices_a_dropped_push(monkeypatch):
    monkeypatch.setattr(quorum, "_LATE_ROUNDS_MAX", 0)
    results = next(results for results in map(run, range(12)) if any(late for _, late in results))
    with pytest.raises(AssertionError, match="a push is lost"):
        check(results)
