"""What holds for both learners."""

import socket
import warnings

import pytest
import torch
from torch import nn

import kvstore
from kvstore.distributed import (
    Communicator,
    DistributedLearner,
    WorkerDescriptor,
    block_momentum_distributed_learner,
    data_parallel_distributed_learner,
    mpi_communicator,
)
from kvstore.store import lowlevel
from tests.distributed.helpers import METHODS, Network, Weight, all_equal, fresh
from tests.jobs import Job, outcomes, successes

BOTH = pytest.mark.parametrize(
    ("factory", "options"),
    [
        (data_parallel_distributed_learner, {}),
        (
            block_momentum_distributed_learner,
            {"block_size": 1, "outer_optimizer": "sgd", "reset_sgd_momentum_after_aggregation": False},
        ),
    ],
    ids=["data parallel", "block momentum"],
)


@BOTH
def test_all_start_from_the_parameters_of_rank_0(kv, factory, options):
    assert Weight(kv, factory, start=5.0 + kv.rank, **options).value == 5


@BOTH
def test_the_warm_start_is_alone_and_ends_with_the_model_and_the_momentum_of_rank_0(kv, factory, options):
    weight = Weight(kv, factory, distributed_after=4, sgd={"momentum": 0.5}, **options)
    if kv.rank == 1:
        kv.barrier()  # Rank 0 has made a step by now, so it did not wait for this one.
    assert weight.step(-2 - 8 * kv.rank, samples=2) == 2 + 8 * kv.rank
    if kv.rank == 0:
        kv.barrier()
    assert weight.step(-1 - 8 * kv.rank, samples=2) == 4
    assert weight.learner.total_number_of_samples_seen == 4
    assert weight.step(-2 - 8 * kv.rank, samples=2) == 4 + 1 + 6
    assert weight.learner.total_number_of_samples_seen == 8


@BOTH
def test_data_may_run_out_during_the_warm_start(kv, factory, options):
    weight = Weight(kv, factory, distributed_after=3, **options)
    weight.step(-1 - kv.rank)
    assert (weight.step(0, samples=0), weight.goes_on) == (1, False)
    # In the next epoch it is still on. Now only rank 0 has data.
    for _ in range((3, 0)[kv.rank]):
        weight.step(-1)
    while weight.learner.step(0):
        pass
    assert (weight.value, weight.learner.total_number_of_samples_seen) == (4, 4)


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("batches", [(3, 8), (7, 0)])
def test_uneven_workers_end_with_one_model_and_can_go_on(kv, method, batches):
    network = Network(fresh(kv), method)
    for epoch in (1, 2):
        before = network.snapshot()
        for number in range(batches[kv.rank]):
            assert network.step(number, samples=(2, 5)[kv.rank])
        while network.step(0, samples=0):
            pass
        after = network.snapshot()
        assert all_equal(kv, after)
        assert after["samples"] == epoch * (2 * batches[0] + 5 * batches[1])
        assert after["1.weight"] != before["1.weight"]


@BOTH
@pytest.mark.parametrize("on", ["sgd", "learner"])
def test_a_learner_is_an_optimizer_to_a_scheduler(kv, factory, options, on):
    weight = Weight(kv, factory, **options)
    assert isinstance(weight.learner, DistributedLearner)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(getattr(weight, on), 0.5)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        for expected in (1, 1.5, 1.75):
            assert weight.step(-1) == expected
            scheduler.step()
    weight.learner.zero_grad()
    assert weight.parameter.grad is None


@BOTH
def test_a_refused_step_changes_nothing(kv, factory, options):
    weight = Weight(kv, factory, **options)
    for bad in ({"samples": -1}, {"samples": 1.5}, {"samples": None}, {"max_grad_norm": -1}):
        with pytest.raises(kvstore.Mismatch, match=r"(sample_count|max_grad_norm) must be"):
            weight.step(-1, **bad)
    with pytest.raises(kvstore.Mismatch, match="parameters are fixed"):
        weight.learner.add_param_group({"params": [torch.zeros(1)]})
    assert weight.step(-1) == 1


@BOTH
def test_wrong_objects_and_differing_models_are_refused(kv, factory, options):
    model = nn.Linear(1, 1 + kv.rank)
    sgd = torch.optim.SGD(model.parameters())
    for learner, more in ((model, {}), (sgd, {"communicator": kv}), (sgd, {"model": sgd})):
        with pytest.raises(TypeError, match="expected a"):
            factory(learner, **options, **more)
    with pytest.raises(kvstore.Mismatch, match=r"rank 0 has parameter 'weight' of shape \(1, 1\)"):
        factory(sgd, communicator=fresh(kv), model=model, **options)


def test_an_asynchronous_store_is_refused():
    (error,) = outcomes(lambda kv: Weight(kv, data_parallel_distributed_learner), 1, type="dist_async")
    assert isinstance(error, kvstore.Mismatch)
    assert "dist_async cannot be used with distributed learners" in str(error)


def test_state_of_any_size_travels_from_any_rank(kv):
    for size in (0, 3, 1_200_000, 3):
        states = [{7: torch.arange(size + rank), "half": torch.ones(3).half()} for rank in (0, 1)]
        torch.testing.assert_close(lowlevel.broadcast_state(kv, states[kv.rank]), states[0])
        torch.testing.assert_close(
            lowlevel.gather_states(kv, states[kv.rank]), states if kv.is_main else [None, states[1]]
        )
    assert lowlevel.broadcast_state(kv, states[0]) is states[0], "what all have already does not travel"


def test_the_communicator_joins_the_job_on_first_use_and_finalize_leaves_it():
    def script():
        rank = Communicator.rank()
        communicator = mpi_communicator()
        everyone = [WorkerDescriptor(number, socket.gethostname()) for number in range(3)]
        assert communicator is mpi_communicator()
        assert (communicator.rank(), communicator.num_workers(), Communicator.num_workers()) == (rank, 3, 3)
        assert (communicator.current_worker(), communicator.is_main()) == (everyone[rank], rank == 0)
        assert rank != 1 or communicator.workers() == everyone

        parameter = nn.Parameter(torch.zeros(()))
        learner = block_momentum_distributed_learner(torch.optim.SGD([parameter], lr=1), 3)
        assert learner.communicator() is communicator
        parameter.grad = torch.tensor(-3.0 * rank)
        learner.step(1)
        communicator.barrier()
        Communicator.finalize()
        Communicator.finalize()
        with pytest.raises(kvstore.KVStoreError, match="closed"):
            communicator.barrier()
        return Communicator.rank(), parameter.item()

    with Job(workers=3) as job:
        results = successes([worker.outcome() for worker in [job.spawn(script, rank) for rank in range(3)]])
        assert job.exit_codes() == [0]
    # The momentum is 2/3, so the step is 5/3 of the mean change.
    assert results == [(rank, pytest.approx(5)) for rank in range(3)]
