"""`TableOptimizer` against torch's optimizers, on a local store."""

import pytest
import torch
from torch import nn, optim

import kvstore
from tests.tables.test_modules import IDS, ROWS, WIDTH, pair


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        (optim.SGD, {"momentum": 0.9, "weight_decay": 0.1}),
        (optim.Adam, {"amsgrad": True}),
        (optim.AdamW, {}),
        (optim.Adagrad, {"lr_decay": 0.1, "initial_accumulator_value": 0.5}),
        (optim.RMSprop, {"centered": True}),
    ],
)
def test_touched_rows_follow_torch_under_a_scheduler_and_the_others_stay(kv, kind, settings):
    ours, theirs = pair(kv, "Embedding")
    expected = theirs.weight.detach().clone()
    for module, optimizer in [
        (ours, kvstore.TableOptimizer(ours, kind.__name__, **settings)),
        (theirs, kind(theirs.parameters(), **settings)),
    ]:
        cycles = kind is not optim.Adagrad
        scheduler = optim.lr_scheduler.OneCycleLR(optimizer, 0.1, 10, cycle_momentum=cycles)

        def closure(module=module, optimizer=optimizer):
            optimizer.zero_grad()
            loss = (module(IDS[:5]) - 3).square().mean() + (module(IDS[3:]) - 4).square().mean()
            loss.backward()
            return loss

        for _ in range(10):
            assert optimizer.step(closure) > 0
            scheduler.step()
    expected[IDS] = theirs.weight.detach()[IDS]
    torch.testing.assert_close(ours.read_rows(range(ROWS)), expected)


def test_groups_and_clearing_gradients(kv):
    first, second, third = tables = [kvstore.Embedding(ROWS, WIDTH, kv=kv, std=0) for _ in range(3)]
    groups = [{"params": nn.Sequential(first, first)}, {"params": [second], "lr": 2}]
    optimizer = kvstore.TableOptimizer(groups, "sgd", lr=torch.tensor(1.0))
    optimizer.add_param_group({"params": third, "clip_gradient": 0.5})

    def backward():
        sum(table(IDS[0]).sum() for table in tables).backward()

    for set_to_none in (True, False):
        backward()
        optimizer.zero_grad(set_to_none)
    backward()
    optimizer.param_groups[2]["lr"] = -1
    with pytest.raises(kvstore.Mismatch, match="lr must be"):
        optimizer.step()
    optimizer.param_groups[2]["lr"] = 1
    optimizer.step()
    optimizer.step()
    assert [table.read_rows(IDS[0]).unique().tolist() for table in tables] == [[-1], [-2], [-0.5]]


def test_a_state_dict_carries_the_settings(kv):
    table = kvstore.Embedding(ROWS, WIDTH, kv=kv, std=0)
    saved = kvstore.TableOptimizer(table, "sgd", lr=3).state_dict()
    with pytest.raises(kvstore.Mismatch, match="with sgd, and this one has adam"):
        kvstore.TableOptimizer(table, "adam").load_state_dict(saved)
    optimizer = kvstore.TableOptimizer(table, "sgd", lr=1)
    optimizer.load_state_dict(saved)
    table(IDS[0]).sum().backward()
    optimizer.step()
    assert table.read_rows(IDS[0]).tolist() == [-3] * WIDTH


def scaled_step(table):
    scaler = torch.amp.GradScaler("cpu")
    scaler.scale(table(IDS).sum()).backward()
    scaler.step(kvstore.TableOptimizer(table, "sgd"))


@pytest.mark.parametrize(
    ("call", "text"),
    [
        (lambda table: kvstore.TableOptimizer(table, "lion"), "unknown optimizer 'lion'"),
        (lambda table: kvstore.TableOptimizer(table, "sgd", betas=(0, 0)), "no setting 'betas'"),
        (lambda table: kvstore.TableOptimizer(table.parameters(), "sgd"), "found no kvstore.Embedding"),
        (lambda _: kvstore.TableOptimizer(nn.Embedding(2, 2).parameters(), "sgd"), "not a Parameter"),
        (lambda table: kvstore.TableOptimizer([{"params": table}] * 2, "sgd"), "more than one"),
        (scaled_step, "GradScaler"),
    ],
)
def test_refusals(kv, call, text):
    with pytest.raises(kvstore.Mismatch, match=text):
        call(kvstore.Embedding(ROWS, WIDTH, kv=kv))
