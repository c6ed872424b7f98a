"""What a model has besides the optimizer's parameters, and what else a script does with the two."""

import functools
import tempfile

import pytest
import torch
from torch import nn

import kvstore
from kvstore.distributed import block_momentum_distributed_learner, data_parallel_distributed_learner, diloco
from kvstore.training.averaging.buffers import moved_buffer, widened
from tests.distributed.helpers import Weight, all_equal, fresh
from tests.jobs import Job, eventually, successes

FACTORIES = {
    "diloco": functools.partial(diloco, sync_every=2, overlap_steps=1),
    "block momentum": functools.partial(block_momentum_distributed_learner, block_size=4),
    "data parallel": data_parallel_distributed_learner,
}
every_learner = pytest.mark.parametrize("method", FACTORIES)


def two_layers():
    return nn.Sequential(nn.Linear(1, 1), nn.Linear(1, 1))


def sgd(module):
    return torch.optim.SGD(module.parameters(), lr=0.1)


def values(model):
    return {name: tensor.tolist() for name, tensor in model.state_dict().items()}


def finish(learner):
    while learner.step(0):
        pass


def test_a_variance_stays_positive_after_one_workers_spike(kv):
    torch.manual_seed(kv.rank)
    model = nn.BatchNorm1d(1, momentum=0.3)
    optimizer = diloco(sgd(model), model, 5, 1, communicator=fresh(kv))
    for step in range(1, 13):
        model(torch.randn(64, 1) * (20 if (step, kv.rank) == (5, 1) else 1))
        optimizer.step()
        assert model.running_var > 0.5
    optimizer.synchronize()
    assert model.num_batches_tracked == 12


@pytest.mark.parametrize(
    ("sent", "mean", "present", "expected"),
    [
        (10.0, 6.0, 11.0, 7.0),
        (0.1, 0.5, 0.9, 0.9),  # A probability.
        (torch.inf, torch.inf, 3.0, 3.0),  # The least value seen.
        (8, 10, 11, 13),
        (10, 5, 0, 0),
        (True, 0.4, False, False),
    ],
)
def test_a_buffer_that_changed_while_it_travelled_takes_no_impossible_value(sent, mean, present, expected):
    buffer = torch.tensor(present)
    buffer.copy_(moved_buffer(widened(torch.tensor(mean)), widened(torch.tensor(sent)), buffer))
    assert buffer.item() == pytest.approx(expected)


@pytest.mark.parametrize("second", ["diloco", "block momentum"])
def test_two_learners_of_one_model_merge_a_buffer_once(kv, second):
    model, communicator = two_layers(), fresh(kv)
    model.register_buffer("level", torch.tensor(0.0))
    learners = [
        FACTORIES[method](sgd(layer), model=model, communicator=communicator)
        for method, layer in zip(("diloco", second), model, strict=True)
    ]
    model.level.fill_(100 * kv.rank)
    for step in range(1, 6):
        model(torch.ones(1) + kv.rank).backward()
        for learner in learners:
            learner.step(1)
        assert step < 3 or model.level == 50
    for learner in learners:
        finish(learner)
    assert all_equal(kv, values(model))


@pytest.mark.parametrize("method", ["diloco", "block momentum"])
def test_buffers_that_change_without_a_step_are_merged(kv, method):
    model = nn.BatchNorm1d(1, momentum=1)
    learner = FACTORIES[method](sgd(model), model=model, communicator=fresh(kv))
    learner.step(1)
    finish(learner)
    model(torch.full((2, 1), (2.0, 6.0)[kv.rank]))
    finish(learner)
    assert model.running_mean == 4


@every_learner
def test_parameters_that_the_optimizer_lacks_are_merged_and_saved(kv, method):
    torch.manual_seed(kv.rank)
    model, communicator = two_layers(), fresh(kv)
    model.by_hand, model.average = nn.Parameter(torch.zeros(())), nn.Parameter(torch.zeros(()), False)
    learner = FACTORIES[method](sgd(model[0]), model=model, communicator=communicator)
    assert all_equal(kv, values(model))
    plain, start = sgd(model[1]), model[1].bias.item()
    for _ in range(9):
        model[1].bias.grad = torch.tensor([-20.0 * kv.rank])
        plain.step()
        learner.step(1)
        model.by_hand.data += kv.rank
        model.average.data += 2 * kv.rank
    assert model[1].bias.item() - start == pytest.approx(9, abs=3.01), "it is merged during training"
    saved = values(model)
    with tempfile.TemporaryDirectory() as folder:
        communicator.kv.save_checkpoint(folder)
        for parameter in model.parameters():
            parameter.data.zero_()
        communicator.kv.load_checkpoint(folder)
    assert values(model) == saved
    finish(learner)
    assert all_equal(kv, values(model))
    assert (model[1].bias.item() - start, model.by_hand, model.average) == (pytest.approx(9), 4.5, 9)


@every_learner
def test_a_quantized_weight_in_the_optimizer_is_a_frozen_one(kv, method):
    model = two_layers()
    model.packed = nn.Parameter(torch.full((4,), 7 + kv.rank, dtype=torch.uint8), requires_grad=False)
    learner = FACTORIES[method](sgd(model), model=model, communicator=fresh(kv))
    for _ in range(5):
        model(torch.ones(1) + kv.rank).backward()
        learner.step(1)
    finish(learner)
    assert all_equal(kv, values(model))
    assert model.packed.tolist() == [7] * 4


@every_learner
@pytest.mark.parametrize("wrapped_first", [True, False])
@pytest.mark.parametrize("kind", ["kvstore", "torch"])
def test_a_model_that_is_wrapped_too_is_refused(kv, method, wrapped_first, kind):
    model = two_layers()

    def train():
        wrap = {"kvstore": functools.partial(kvstore.DistributedDataParallel, kv=kv)}.get(
            kind, nn.parallel.DistributedDataParallel
        )
        wrapper = wrap(model) if wrapped_first else None
        learner = FACTORIES[method](sgd(model), model=None, communicator=fresh(kv))
        (wrapper := wrapper or wrap(model))(torch.ones(1)).backward()
        learner.step(2)

    with pytest.raises(kvstore.Mismatch, match="cannot be used with a model in DistributedDataParallel"):
        train()


def test_ddp_within_each_site_is_allowed(kv):
    site, _ = torch.distributed.new_subgroups(1)
    wrapper = nn.parallel.DistributedDataParallel(two_layers(), process_group=site)
    optimizer = diloco(sgd(wrapper), wrapper.module, communicator=fresh(kv))
    wrapper(torch.ones(1) + kv.rank).backward()
    optimizer.step()
    assert not all_equal(kv, values(wrapper))
    optimizer.synchronize()
    assert all_equal(kv, values(wrapper))


def test_a_step_with_none_or_of_the_inner_optimizer_is_a_step(kv):
    weight = Weight(kv, diloco, None, 1, outer_optimizer="sgd")
    weight.parameter.grad = torch.tensor(1.0 + 2 * kv.rank)
    weight.learner.step(None)
    assert weight.value == -2
    weight.sgd.step()
    assert (weight.value, weight.learner.total_number_of_samples_seen) == (-4, 4)


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("stepped", ["sgd", "learner"])
@pytest.mark.parametrize("unscaled", [None, "sgd", "learner"])
def test_a_scaler_unscales_once_whichever_optimizer_it_is_given(kv, unscaled, stepped, fused):
    weight = Weight(kv, diloco, None, 1, outer_optimizer="sgd", sgd={"fused": fused})
    scaler = torch.amp.GradScaler("cpu", init_scale=8)
    scaler.scale(weight.parameter * 2 * kv.rank).backward()
    if unscaled:
        scaler.unscale_(getattr(weight, unscaled))
    scaler.step(getattr(weight, stepped))
    assert weight.value == -1


@pytest.mark.parametrize("method", ["block momentum", "data parallel"])
def test_a_learner_that_needs_a_count_refuses_a_step_of_the_inner_optimizer(kv, method):
    weight = Weight(kv, FACTORIES[method])
    weight.parameter.grad = torch.tensor(1.0)
    with pytest.raises(kvstore.Mismatch, match=r"Write learner.step\(sample_count\)"):
        weight.sgd.step()
    assert weight.value == 0


@every_learner
@pytest.mark.parametrize("early", [False, True])
def test_a_step_that_the_script_has_replaced_is_called(kv, method, early):
    model, calls = two_layers(), []
    inner, plain = (optimizer := sgd(model)), optimizer.step

    def replace():
        inner.step = lambda: calls.append(plain())

    if early:
        replace()
    learner = FACTORIES[method](inner, model=model, communicator=fresh(kv))
    replace()
    model(torch.ones(1)).backward()
    learner.step(1)
    assert len(calls) == 1


def test_an_optimizer_that_needs_its_closure_gets_it(kv):
    weight = nn.Parameter(torch.zeros(()))
    optimizer = diloco(torch.optim.LBFGS([weight]), None, 1, outer_optimizer="sgd", communicator=fresh(kv))

    def closure():
        optimizer.zero_grad()
        (loss := (weight - (2, 6)[kv.rank]) ** 2).backward()
        return loss

    assert optimizer.step(closure) == (4, 36)[kv.rank]
    assert weight.item() == pytest.approx(4)


def test_parameters_that_the_optimizer_lacks_are_merged_under_a_quorum():
    def body(kv):
        model = two_layers()
        optimizer, plain = diloco(sgd(model[0]), model, 2, grace=0, quorum=1), sgd(model[1])
        for step in range(12):
            if (kv.rank, step) == (1, 1):  # It skips rounds of tensors that it has never sent.
                eventually(lambda: optimizer._syncs.behind > 4, "the other worker is far ahead")
            model.zero_grad()
            model(torch.ones(1) + kv.rank).backward()
            optimizer.step()
            plain.step()
            while (kv.rank, step) == (0, 10) and optimizer._syncs.reached < 8:
                optimizer.step()
        optimizer.synchronize()
        return values(model)

    with Job(2, 1, workers_min=1) as job:
        first, second = successes([worker.outcome() for worker in job.start(body)])
    assert first == second
