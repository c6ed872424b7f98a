"""The sums of a host's workers in the simulator, while those come and go."""

import numpy as np
import pytest

from kvserver.core.shard.rounds.rounds import Rounds
from kvserver.core.worker.operations import Operation
from kvserver.core.worker.transfers import Transfers
from kvserver.wire.data import Op
from tests.core.churn import Churn
from tests.core.scripts import barrier, init, pushpull, submit
from tests.core.simulator import Simulator
from tests.core.test_simulated import FEW, SEEDS

SIZE = 100_000


class OnTwoHosts(Simulator):
    def join(self, host):
        super().join(self.random.choice("aaab"))


def received_by_rank(simulator):
    return {rank: link.received_bytes for rank, link in simulator.machines["server 0"].links.items()}


@pytest.mark.parametrize("seed", range(SEEDS))
def test_survivors_get_the_same_right_sums_whichever_neighbour_comes_or_goes(seed):
    Churn(seed, OnTwoHosts).run()


def a_repeated_push_is_added_to_the_sum_that_has_it(monkeypatch):
    def contribute(self, ranks, push, owned, real=Rounds.contribute):
        for one in self.slices.cut(push.lo, push.hi) if push.id < 0 else ():
            one.ranks &= ~ranks
        real(self, ranks, push, owned)

    monkeypatch.setattr(Rounds, "contribute", contribute)
    return "counts twice"


def nothing_is_repeated(monkeypatch):
    monkeypatch.setattr(Transfers, "_repeat", lambda self, request: None)
    return "a survivor failed: Deadlock|hangs"


@pytest.mark.parametrize("plant", [a_repeated_push_is_added_to_the_sum_that_has_it, nothing_is_repeated])
def test_a_planted_bug_is_caught(plant, monkeypatch):
    with pytest.raises(AssertionError, match=plant(monkeypatch)):
        list(map(Churn.run, (Churn(seed, OnTwoHosts) for seed in range(300))))


@pytest.mark.parametrize("seed", FEW)
def test_each_worker_sends_its_share_even_if_hosts_differ_in_size(seed):
    def script(worker):
        (key,) = yield from init(worker, [SIZE])
        yield submit(worker, Operation(key, 0, Op.SUM, source=np.ones(SIZE, np.float32)))
        yield submit(worker, Operation(key, 0, target=(out := np.zeros(SIZE, np.float32))))
        yield from barrier(worker)
        return set(out)

    simulator = Simulator(seed, "abababa")

    assert simulator.run(script) == [{7}] * 7
    received = received_by_rank(simulator)
    received[0] -= 4 * SIZE  # The init.
    for ranks in ((0, 2, 4, 6), (1, 3, 5)):
        assert sum(received[rank] for rank in ranks) == 4 * SIZE
        assert max(received[rank] for rank in ranks) < 1.2 * 4 * SIZE / len(ranks)
    assert sum(link.sent_bytes for link in simulator.machines["server 0"].links.values()) == 2 * 4 * SIZE


@pytest.mark.parametrize("seed", FEW)
def test_the_survivors_sum_again_from_the_next_step_boundary(seed):
    simulator, marks = Simulator(seed, "aaaa", elastic=(1, 4)), []

    def script(worker):
        (key,) = yield from init(worker, [SIZE])
        for step in range(4):
            call = pushpull(worker, key)
            if step == 1 and worker.start.rank == 2:
                simulator.kill("worker 2")
            yield call
            yield worker.step()
            if step and worker.rank == 0:
                marks.append(sum(received_by_rank(simulator).values()))
            yield from barrier(worker)
        return call.operations[0].total_weight

    assert simulator.run(script) == [3, 3, None, 3]
    assert marks[2] - marks[1] == 4 * SIZE
