"""`update_on_kvstore=True`."""

import copy
import functools

import pytest
import torch
from torch import nn

import kvstore
from tests.jobs import FORK, PATIENCE_S, outcomes, run_job
from tests.training.harness import (
    Run,
    Spy,
    adamw,
    agrees_with_ddp,
    assert_same_on_all_ranks,
    logged,
    mlp,
    rank_0_first,
    sgd,
)

agrees = functools.partial(agrees_with_ddp, on_servers=True, atol=1e-5)

OPTIMIZERS = {
    "SGD": {"momentum": 0.9, "nesterov": True},
    "Adam": {"eps": 1e-3, "amsgrad": True},
    "AdamW": {"eps": 1e-3, "lr": torch.tensor(0.01)},
    "Adagrad": {"eps": 1e-3, "initial_accumulator_value": 0.1},
    "RMSprop": {"eps": 1e-2, "momentum": 0.5, "centered": True},
}


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_groups_a_scheduler_and_accumulation_give_the_weights_and_state_of_ddp(kv, name):
    def script(run):
        net = mlp()
        weights, biases = ([p for p in net.parameters() if p.ndim == ndim] for ndim in (2, 1))
        groups = [{"params": weights, "weight_decay": 0.1}, {"params": biases}]
        inner = getattr(torch.optim, name)(groups, **copy.deepcopy(OPTIMIZERS[name]))
        model, optimizer = run.wrap(net, inner)
        scheduler = torch.optim.lr_scheduler.OneCycleLR(
            optimizer, [0.002, 0.02], total_steps=8, cycle_momentum=name != "Adagrad"
        )
        losses = []
        for _ in range(6):
            optimizer.zero_grad()
            with model.no_sync():
                run.loss(model).backward()
            losses.append(run.loss(model))
            run.backward(losses[-1])
            optimizer.step()
            scheduler.step()
        assert bool(vars(inner)["state"]) != run.ours
        state = optimizer.state_dict()["state"]
        return losses, model.state_dict(), state

    agrees(kv, script)


def test_weights_that_have_arrived_stay_out_until_the_step(kv):
    def script(run):
        model, optimizer = run.wrap(mlp())
        run.train(model, optimizer)
        optimizer.zero_grad()
        run.backward(run.loss(model))
        if run.ours:
            model.synchronize()
        before = copy.deepcopy(model.module)
        optimizer.step()
        return before.state_dict(), run.train(model, optimizer)

    agrees(kv, script)


def test_a_step_does_not_wait_and_gradients_keep_their_priorities(kv):
    spy = Spy(kv)
    run = Run(spy, hold_back=False, on_servers=True)
    model, optimizer = run.wrap(mlp())
    run.step(model, optimizer)
    spy.calls.clear()
    optimizer.zero_grad()
    loss = run.loss(model)
    with rank_0_first():
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    priorities = {name: priority for name, priority, _ in spy.gradients()}
    assert priorities["0.weight"] > priorities["2.weight"]
    assert_same_on_all_ranks(model.parameters())


def test_a_kept_state_dict_is_up_to_date_after_each_step(kv):
    def script(run):
        model, optimizer = run.wrap(mlp())
        kept = model.state_dict()
        with logged() as messages:
            run.step(model, optimizer)
        assert not run.ours or run.rank or "aliases" in messages[0]
        return copy.deepcopy(kept)

    agrees(kv, script)


class Branches(nn.Module):
    def __init__(self):
        super().__init__()
        self.always, self.sometimes, self.never = (nn.Linear(8, 8) for _ in range(3))

    def forward(self, x, both):
        return self.sometimes(self.always(x)) if both else self.always(x)


def test_unused_and_frozen_parameters(kv):
    def script(run):
        net = Branches()
        model, optimizer = run.wrap(net, find_unused_parameters=True)
        for step in range(5):
            net.always.bias.requires_grad_(step != 2)
            optimizer.zero_grad()
            run.backward(model(torch.randn(4, 8), step % 3 == run.rank).square().mean())
            optimizer.step()
        return model.state_dict()

    # torch's DDP cannot freeze a parameter in mid-run.
    torch.testing.assert_close(script(Run(kv, on_servers=True)), script(Run(kv)))


def test_weights_state_and_groups_that_the_script_changes_reach_the_servers(kv):
    def script(run):
        net = nn.Sequential(
            nn.Unflatten(1, (2, 2, 2)), nn.Conv2d(2, 3, 2, padding=1), nn.Flatten(), nn.Linear(27, 8)
        ).to(memory_format=torch.channels_last)
        model, optimizer = run.wrap(net, adamw(net[1].parameters()))
        optimizer.add_param_group({"params": list(net[3].parameters()), "lr": 0.03})
        saved = copy.deepcopy((run.train(model, optimizer), optimizer.state_dict()))
        run.train(model, optimizer)
        model.load_state_dict(saved[0])
        optimizer.load_state_dict(copy.deepcopy(saved[1]))
        run.step(model, optimizer)
        with torch.no_grad():
            net[3].weight.clamp_(-0.1, 0.1)
        return saved[1]["state"], run.train(model, optimizer)

    agrees(kv, script)


def test_state_from_before_wrapping_moves_to_the_servers(kv):
    def script(run):
        inner = sgd((net := mlp()).parameters())
        for parameter in net.parameters():
            inner.state[parameter]["momentum_buffer"] = torch.ones_like(parameter)
        return run.train(*run.wrap(net, inner))

    agrees(kv, script)


def test_optimizers_on_the_servers_and_on_the_workers_share_a_model(kv):
    def script(run):
        net = mlp()
        model, first = run.wrap(net, adamw(net[0].parameters()))
        others = [sgd(net[2].parameters()), sgd(net[4].parameters())]
        if run.ours:
            others = [kvstore.DistributedOptimizer(one, model, one is others[1]) for one in others]
        for _ in range(3):
            model.zero_grad()
            run.backward(run.loss(model))
            for optimizer in (first, *others):
                optimizer.step()
        return model.state_dict()

    agrees(kv, script)


@pytest.mark.parametrize("batches", [(2, 4), (3, 0)])
def test_join(kv, batches):
    def script(run):
        net = mlp()
        model, optimizer = run.wrap(net, torch.optim.SGD(net.parameters(), 0.1))
        with model.join():
            run.train(model, optimizer, batches[run.rank])
        return copy.deepcopy(model.state_dict()), run.train(model, optimizer)

    agrees(kv, script)


def alone():
    model = kvstore.DistributedDataParallel(nn.Linear(2, 1), kvstore.create("local"))
    return model, kvstore.DistributedOptimizer(sgd(model.parameters()), model, True)


def backward(model):
    model(torch.ones(2)).backward()


def new_rate(model, optimizer):
    optimizer.param_groups[0]["lr"] = 0.5
    optimizer.step()


def new_weights(model, optimizer):
    nn.init.ones_(model.module.bias)
    optimizer.step()


def late_accumulation(model, optimizer):
    with model.no_sync():
        backward(model)
    optimizer.step()


def scaled_step(model, optimizer):
    scaler = torch.amp.GradScaler("cpu")
    scaler.scale(torch.ones(()))
    scaler.step(optimizer)


@pytest.mark.parametrize(
    ("mistake", "text"),
    [
        (new_rate, "changing lr from 0.1 to 0.5"),
        (new_weights, "changing parameter 'bias'"),
        (late_accumulation, "last backward pass in no_sync"),
        (scaled_step, "GradScaler"),
        (lambda model, _: nn.utils.clip_grad_norm_(model.parameters(), 1), "clipping"),
        (
            lambda model, _: (model.synchronize(), nn.utils.clip_grad_value_(model.parameters(), 1)),
            "clipping",
        ),
        (lambda _, optimizer: optimizer.zero_grad(), "skipping step"),
        (lambda model, _: backward(model), "accumulating gradients outside no_sync"),
        (lambda _, optimizer: optimizer.state_dict(), "saving the optimizer"),
    ],
)
def test_what_comes_too_late_raises(mistake, text):
    model, optimizer = alone()
    backward(model)
    with pytest.raises(RuntimeError, match=f"{text}.*default mode"):
        mistake(model, optimizer)


def test_what_cannot_run_on_the_servers_is_refused():
    model, optimizer = alone()
    with pytest.raises(kvstore.Mismatch, match="NAdam cannot run on the servers"):
        kvstore.DistributedOptimizer(torch.optim.NAdam(model.parameters()), model, True)
    with pytest.raises(ValueError, match="in one wrapped model"):
        kvstore.DistributedOptimizer(sgd([*model.parameters(), *mlp().parameters()]), model, True)
    with pytest.raises(ValueError, match="already on the servers"):
        kvstore.DistributedOptimizer(optimizer.optimizer, model)
    with pytest.raises(TypeError, match="state_dict"):
        copy.deepcopy(optimizer)


def test_weights_changed_on_one_worker_only_end_the_job():
    def body(kv):
        model = kvstore.DistributedDataParallel(nn.Linear(2, 1), kv)
        optimizer = kvstore.DistributedOptimizer(sgd(model.parameters()), model, True)
        if kv.rank == 0:
            nn.init.ones_(model.module.bias)
        backward(model)
        optimizer.step()
        model.synchronize()

    errors = outcomes(body)
    assert all(isinstance(error, kvstore.KVStoreError) for error in errors)
    assert "This worker changed parameter 'bias'" in str(errors[0])


def test_an_asynchronous_store_refuses_the_default_mode():
    with kvstore.create("dist_async") as kv:
        model = kvstore.DistributedDataParallel(nn.Linear(2, 1), kv)
        with pytest.raises(ValueError, match="update_on_kvstore=True"):
            kvstore.DistributedOptimizer(sgd(model.parameters()), model)
        with pytest.raises(RuntimeError, match="update_on_kvstore=True"):
            backward(model)
        table = kvstore.DistributedDataParallel(nn.Embedding(4, 2, sparse=True), kv)
        with pytest.raises(ValueError, match=r"kvstore\.Embedding"):
            kvstore.DistributedOptimizer(sgd(table.parameters()), table, True)


def test_on_an_asynchronous_store_one_worker_trains_while_the_other_stands_still(tmp_path):
    rank_0_is_done = FORK.Event()

    def body(kv):
        net = nn.Linear(1, 1, bias=False)
        nn.init.zeros_(net.weight)
        net.register_buffer("mark", torch.tensor(kv.rank + 1))
        model = kvstore.DistributedDataParallel(net, kv)
        optimizer = kvstore.DistributedOptimizer(torch.optim.SGD(model.parameters(), 1), model, True)
        seen = []
        with model.join():
            net.mark += kv.rank + 1
            assert kv.rank == 0 or rank_0_is_done.wait(PATIENCE_S)
            for _ in range(3 - kv.rank):
                model(-torch.ones(1)).backward()
                optimizer.step()
                seen.append(net.weight.item())
            rank_0_is_done.set()
        seen.append(net.weight.item())
        # A checkpoint has the steps that the main worker has not seen, and loading it undoes later ones.
        for finish in (kv.save_checkpoint, kv.load_checkpoint):
            if kv.rank == 1:
                model(-torch.ones(1)).backward()
                optimizer.step()
            finish(tmp_path)
        with model.join():
            model(-torch.ones(1)).backward()
            optimizer.step()
        return seen, net.weight.item(), net.mark.item()

    assert run_job(body, type="dist_async") == [([1, 2, 3, 5], 8, 2), ([4, 5, 5], 8, 2)]
