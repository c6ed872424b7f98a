"""The learners in a job that loses rank 0 and takes in a newcomer."""

import pytest
import torch

from kvstore.distributed import Communicator, block_momentum_distributed_learner
from tests.distributed.helpers import Network
from tests.state.elastic.helpers import die, replaced

BOUNDARIES = 7


def fate(kv, door):
    if kv.step == 2 and kv.rank == 0:
        die()
    if kv.step == 4:
        door.wait()


@pytest.mark.parametrize(
    ("method", "options"),
    [("data parallel", {}), ("late", {"num_quantization_bits": 4, "distributed_after": 8})],
)
def test_data_parallel_workers_keep_one_model_and_one_optimizer(method, options):
    def body(kv, door):
        network = Network(Communicator(kv), method, seed=kv.joined_late, **options)
        kv.enter()
        while kv.step < BOUNDARIES:
            fate(kv, door)
            network.step(kv.step)
        assert not network.step(0, samples=0)
        moments = [state["exp_avg"].tolist() for state in network.learner.state.values()]
        return network.snapshot(), moments, len(network.learner.communicator().workers())

    first, second, newcomer = replaced(body)

    assert first == second == newcomer
    workers_by_step = [3, 3, 2, 2, 2, 3, 3]
    # The warm start is the first step, and counts its samples once.
    assert first[0]["samples"] == 4 * sum(workers_by_step) - 4 * bool(options)
    assert first[2] == 3


def test_block_momentum_goes_on_with_the_momentum_that_the_servers_hold():
    def body(kv, door):
        weight = torch.nn.Parameter(torch.tensor(100.0 * kv.joined_late))
        learner = block_momentum_distributed_learner(
            torch.optim.SGD([weight], lr=1), 6, use_nestrov_momentum=False, communicator=Communicator(kv)
        )
        kv.enter()
        while kv.step < BOUNDARIES:
            if not learner.synchronized:  # So rank 0 dies within a block.
                fate(kv, door)
            weight.grad = torch.tensor(-1.0 - kv.rank)
            learner.step(1)
        return weight.item(), learner.total_number_of_samples_seen

    first, second, newcomer = replaced(body, servers=1)

    assert first == second == newcomer
    weight = momentum = 0
    for workers, ranks in [(3, (0, 1, 2))] * 2 + [(3, (1, 2))] + [(2, (0, 1))] * 2 + [(3, (0, 1, 2))] * 2:
        beta = (1 - 1 / workers) ** (len(ranks) / workers)  # The block of the lost worker was short.
        change = sum(6 / workers * (1 + rank) for rank in ranks)
        momentum = beta * momentum + (1 - beta) * workers * change
        weight += momentum / workers
    assert first == (pytest.approx(weight), 6 * BOUNDARIES - 2)
