"""Weights that a script loads are the model from then on, and nothing of the old ones comes back."""

import copy
import functools
import io

import pytest
import torch
from torch import nn

import kvstore
from kvstore.distributed import (
    Communicator,
    block_momentum_distributed_learner,
    data_parallel_distributed_learner,
    diloco,
)
from tests.distributed.helpers import Network, all_equal, fresh
from tests.jobs import Job, outcomes, successes

FACTORIES = {
    "diloco": functools.partial(diloco, sync_every=3, overlap_steps=2),
    "blocks": functools.partial(diloco, sync_every=1),
    "topk": functools.partial(diloco, sync_every=2, compression={"type": "topk"}),
    "block momentum": functools.partial(block_momentum_distributed_learner, block_size=4),
    "1bit": functools.partial(block_momentum_distributed_learner, block_size=4, compression={"type": "1bit"}),
}
every_learner = pytest.mark.parametrize("method", FACTORIES)


class Line:
    def __init__(self, communicator, factory, start=0.0, shows_model=True, scripted=False):
        self.rank = communicator.kv.rank
        self.model = nn.Linear(3, 1, bias=False)
        self.model = torch.jit.script(self.model) if scripted else self.model
        self.model.weight.data.fill_(start)
        sgd = torch.optim.SGD(self.model.parameters(), lr=1)
        self.learner = factory(sgd, model=self.model if shows_model else None, communicator=communicator)

    def train(self, steps, gradient=None):
        for _ in range(steps):
            own = torch.tensor([[1.0, -3, 7]]) * (1 + self.rank)
            self.model.weight.grad = own if gradient is None else torch.full((1, 3), gradient)
            self.learner.step(1)
        return self

    def load(self, value):
        self.model.load_state_dict({"weight": torch.full((1, 3), value)})
        return self

    def finish(self):
        while self.learner.step(0):
            pass
        return self.model.weight[0].tolist()


@every_learner
@pytest.mark.parametrize("finished", [False, True])
def test_loaded_weights_stay_whether_or_not_steps_follow(kv, method, finished):
    line = Line(fresh(kv), FACTORIES[method])
    for value, steps in ((5.0, 0), (6.0, 1), (7.0, 5)):
        line.train(3)
        if finished:
            line.finish()
        assert line.load(value).train(steps, gradient=0.0).finish() == [value] * 3


@every_learner
def test_training_goes_on_from_loaded_weights_as_a_new_learner_would(kv, method):
    line = Line(fresh(kv), FACTORIES[method]).train(4).load(5.0)
    assert line.train(7).finish() == Line(fresh(kv), FACTORIES[method], start=5.0).train(7).finish()


@every_learner
def test_once_the_workers_have_finished_any_write_by_any_worker_is_a_load(kv, method):
    line = Line(fresh(kv), FACTORIES[method]).train(3)
    line.finish()
    if kv.rank == 1:
        line.model.weight.data.fill_(5)
    assert line.train(1, gradient=0.0).finish() == [5] * 3


@pytest.mark.parametrize("method", ["diloco", "block momentum"])
@pytest.mark.parametrize("options", [{"shows_model": False}, {"scripted": True}], ids=str)
@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_a_load_is_seen_without_the_model_and_in_torchscript(kv, method, options):
    assert Line(fresh(kv), FACTORIES[method], **options).train(3).load(5.0).finish() == [5] * 3


@pytest.mark.parametrize("method", ["diloco", "block momentum"])
def test_a_load_on_one_worker_reaches_the_others_while_they_train(kv, method):
    line = Line(fresh(kv), FACTORIES[method]).train(4)
    if kv.rank == 1:
        line.load(500.0)
    line.train(9, gradient=0.0)
    # Under `diloco` rank 1 has waited, so rank 0's next step may already be in its weights.
    assert kv.rank == 1 or line.model.weight.eq(500).all()
    weights = line.train(1).finish()
    assert all_equal(kv, weights)
    assert weights[1] > 500 > weights[0]


def test_a_load_on_one_worker_that_the_others_cannot_hear_of_is_named():
    def body(kv):
        line = Line(Communicator(kv), FACTORIES["diloco"]).train(1)
        (line.load(5.0) if kv.is_main else line).train(1)
        kv.barrier()

    error = outcomes(body)[0]
    assert isinstance(error, kvstore.Deadlock)
    assert "Load them on all" in str(error)


def test_loads_stay_under_a_quorum(tmp_path):
    def body(kv):
        line = Line(Communicator(kv), functools.partial(diloco, sync_every=2, grace=0.01))
        found = [line.train(5 + 9 * kv.rank).load(5.0).train(3, gradient=0.0).finish()]
        line.train(2)
        found.append((line.load(7.0) if kv.rank == 2 else line).finish())
        line.train(6).load(6.0)
        kv.save_checkpoint(tmp_path)
        line.train(3 + kv.rank)
        kv.load_checkpoint(tmp_path)
        found.append(line.finish())
        weights, state = copy.deepcopy((line.model.state_dict(), line.learner.state_dict()))
        line.train(4 + kv.rank).model.load_state_dict(weights)
        line.learner.load_state_dict(state)
        return [*found, line.train(3, gradient=0.0).finish()]

    with Job(3, 1, workers_min=1) as job:
        found = successes([worker.outcome() for worker in job.start(body)])
    assert found == [[[5] * 3, [7] * 3, [6] * 3, [6] * 3]] * 3


@pytest.mark.parametrize("method", ["diloco", "block momentum", "late"])
def test_weights_that_one_worker_swaps_and_swaps_back_change_nothing(kv, method):
    expected, network = Network(fresh(kv), method).train(range(8)), Network(fresh(kv), method)
    other = Network(fresh(kv), method, seed=1).model.state_dict()
    for step in range(8):
        network.step(step)
        if kv.is_main:
            own = copy.deepcopy(network.model.state_dict())
            network.model.load_state_dict(other)
            network.model.load_state_dict(own)
    assert network.snapshot() == expected


@pytest.mark.parametrize(
    "options", [{"num_quantization_bits": 16}, {"async_parameter_update": True}], ids=str
)
def test_no_residual_and_no_late_gradient_outlives_a_rollback(kv, options):
    line = Line(fresh(kv), functools.partial(data_parallel_distributed_learner, **options))
    assert line.train(2, gradient=1001.0).load(0.0).train(1, gradient=0.125).finish() == [-0.125] * 3


def test_a_copy_of_the_model_has_nothing_to_do_with_the_learner(kv):
    line, file = Line(fresh(kv), FACTORIES["diloco"]).train(1), io.BytesIO()
    torch.save(line.model, file)
    assert b"kvstore" not in file.getvalue()
    file.seek(0)
    for duplicate in (copy.deepcopy(line.model), torch.load(file, weights_only=False)):
        duplicate.load_state_dict({"weight": torch.ones(1, 3)})
    assert line.finish() == Line(fresh(kv), FACTORIES["diloco"]).train(1).finish()
