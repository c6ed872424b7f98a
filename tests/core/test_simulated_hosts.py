"""Whole hosts that are cut off and come back, at any message: the past must not come back with them."""

import os
import random

import numpy as np
import pytest

from kvserver.core.control.recovery import fencing, rejoining
from kvserver.core.worker.operations import Operation
from kvserver.errors import KVStoreError, ServerLost
from kvserver.wire.data import Op
from kvserver.wire.keys import Intent, Spec
from tests.core.failing_hosts import FAULTS, FailingHosts
from tests.core.scripts import each_seed, submit

SEEDS = range(int(os.environ.get("SIMULATOR_SEEDS", "150")) // 3)
STEPS = 5


class History:
    """A job in which each worker pushes a bit of its own. A step that is taken twice has other bits."""

    def __init__(self, seed):
        self.seen = {}
        self._size = random.Random(seed).choice([10, 40_000])
        self._changes_keys = seed % 2

    def script(self, worker):
        for step in range(STEPS):
            scope = (str(step * self._changes_keys),)
            if scope not in worker.keys:
                yield worker.declare(scope, Intent.INTRODUCE, [Spec("w", "int32", (self._size,))])
            values = np.full(self._size, 1 << worker.start.rank, np.int32)
            yield submit(worker, Operation(worker.keys[scope]["w"], 0, Op.SUM, 1, values, values))
            assert (self.seen.setdefault(step, values) == values).all(), "the past has come back"
            if self._changes_keys:
                worker.release(scope)
            if worker.elastic:
                yield worker.step()
        return "finished"

    def run(self, simulator, faults, after=0):
        """Strike once `after` steps have been taken."""
        simulator.run(self.script, until=lambda: len(self.seen) >= after)
        simulator.plan(faults, simulator.random.choice([30, 150]))
        return simulator.run(self.script)


def returning(seed):
    choose, history = random.Random(seed), History(seed)
    simulator = FailingHosts(seed, choose.randint(2, 4))
    history.run(simulator, choose.choices(FAULTS, k=choose.randint(1, 6)), choose.randint(0, 2))
    outcomes = simulator.bring_back_all(history.script)
    return [str(one) for one in outcomes if isinstance(one, KVStoreError)]


def test_no_step_is_taken_twice_when_dropped_hosts_come_back():
    errors = [error for own in each_seed(returning, SEEDS) for error in own]
    assert any("it went on without the servers" in error for error in errors)
    assert any("it may have gone on without the servers" in error for error in errors)


@pytest.mark.parametrize(
    ("owner", "name", "bug"),
    [
        (fencing, "_needs_those_back", lambda rejoining: True),
        (rejoining.Rejoining, "is_usable", lambda self, shard: not shard.hello.coordinates),
    ],
    ids=["it asks for no proof", "it forgets who was dropped"],
)
def test_the_simulator_notices_a_coordinator_that_trusts_a_dropped_host(monkeypatch, owner, name, bug):
    monkeypatch.setattr(owner, name, bug)
    with pytest.raises(AssertionError, match="the past has come back"):
        list(map(returning, range(300)))


@pytest.mark.parametrize(("hosts", "fault"), [(2, "kill host 0"), (3, "kill host 0"), (3, "move")])
def test_the_job_outlives_host_0_where_nothing_can_have_gone_on_without_the_others(hosts, fault):
    for seed in SEEDS[::5]:
        history = History(2 * seed)
        history._size = 40_000
        outcomes = history.run(simulator := FailingHosts(seed, hosts), [fault], after=1)
        assert (simulator.strikes, outcomes[1:]) == ([fault], ["finished"] * (hosts - 1)), seed


@pytest.mark.parametrize("elastic", [True, False], ids=["elastic", "fixed"])
def test_when_two_hosts_lose_each_other_the_job_goes_on_without_one(elastic):
    for seed in SEEDS[::3]:
        simulator = FailingHosts(seed, 3 + seed % 2, elastic)
        outcomes = History(seed).run(simulator, ["part"], after=1)
        dropped = [rank for rank, one in enumerate(outcomes) if one != "finished"]
        assert dropped in ([], [1], [2]) if elastic else not dropped, (seed, outcomes)
        assert all(isinstance(outcomes[rank], ServerLost) for rank in dropped)
        left = {one.hello.host for one in simulator.coordinator.store.servers.shards}
        assert len(left) >= len(outcomes) - (1 if elastic else 2), seed
