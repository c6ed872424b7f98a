"""Scopes of some ranks, in the simulator."""

import random

import pytest

from kvserver.core.names import name_with_ranks
from kvserver.errors import Deadlock, WorkerLost
from tests.core.scripts import barrier, init, pushpull
from tests.core.simulator import Simulator
from tests.core.test_simulated import FEW, SEEDS


def scope_of(*ranks):
    return (name_with_ranks("group", ranks),)


@pytest.mark.parametrize("seed", range(SEEDS // 5))
def test_overlapping_scopes_each_sum_their_own_ranks(seed):
    choose = random.Random(seed)
    hosts = choose.choices("abc", k=5)
    groups = {tuple(sorted(choose.sample(range(5), choose.randint(1, 5)))) for _ in range(4)}

    def script(worker):
        own, keys = [ranks for ranks in sorted(groups) if worker.rank in ranks], {}
        for ranks in own:
            keys[ranks] = yield from init(worker, [3, 50_000], scope=scope_of(*ranks))
        sums = {}
        for step in (1, 2):
            for ranks in random.Random(seed + worker.rank).sample(own, len(own)):
                for key in keys[ranks]:
                    call = pushpull(worker, key, step * 2**worker.rank)
                    sums[step, ranks, key] = call, call.operations[0].target
        for (step, ranks, _), (call, values) in sums.items():
            yield call
            assert set(values) == {step * sum(2**rank for rank in ranks)}
        for ranks in own:
            yield from barrier(worker, scope_of(*ranks))
            worker.release(scope_of(*ranks))
        yield from barrier(worker)
        return len(sums)

    simulator = Simulator(seed, hosts, servers=2, deterministic=choose.random() < 0.25)

    assert sum(simulator.run(script)) == 4 * sum(map(len, groups))
    assert not len(simulator.coordinator.store.catalog)


@pytest.mark.parametrize("seed", FEW)
def test_a_scope_outlasts_the_workers_outside_it_and_names_one_of_its_own_that_leaves(seed):
    def script(worker):
        if worker.rank == 0:
            return "left"
        (key,) = yield from init(worker, [50_000], scope=scope_of(1, 2))
        yield pushpull(worker, key)
        yield from barrier(worker, scope_of(1, 2))
        if worker.rank == 1:
            yield pushpull(worker, key)
        return "left"

    first, error, last = Simulator(seed, "aab", servers=2).run(script)

    assert first == last == "left"
    assert isinstance(error, WorkerLost)
    assert "round 2 of key 0 in scope 'group (ranks 1,2)': rank 2 left" in str(error)


@pytest.mark.parametrize("seed", FEW)
def test_workers_that_disagree_on_the_ranks_are_deadlocked(seed):
    def script(worker):
        yield from barrier(worker, scope_of(0, 1, 2) if worker.rank else scope_of(0, 1))

    for error in Simulator(seed, "abc").run(script):
        assert isinstance(error, Deadlock)
        assert "rank 0 waits for barrier in scope 'group (ranks 0,1)'" in str(error)
