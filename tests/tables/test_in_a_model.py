"""Calls on a whole model reach the tables in it."""

import copy
import io

import pytest
import torch
from torch import nn

import kvstore
from tests.jobs import run_job

IDS = torch.tensor([1, 3, 3])


def model_with_a_table(kv):
    return nn.Sequential(nn.Sequential(kvstore.Embedding(10, 4, kv=kv)), nn.Linear(4, 1))


def test_zero_grad_drops_its_gradient(kv):
    model = model_with_a_table(kv)
    optimizer, before = kvstore.TableOptimizer(model, "sgd", lr=1), model[0][0].read_rows(IDS)
    model(IDS).sum().backward()
    torch.optim.SGD(model.parameters()).zero_grad()
    assert model[0][0].grad is not None
    model.zero_grad()
    optimizer.step()
    assert torch.equal(model[0][0].read_rows(IDS), before)


def test_requires_grad_freezes_and_thaws_it(kv):
    model = model_with_a_table(kv)
    assert not model.requires_grad_(False)(IDS).requires_grad
    assert model.requires_grad_()[0](IDS).requires_grad


@pytest.mark.parametrize("clip", [nn.utils.clip_grad_norm_, nn.utils.clip_grad_value_])
def test_torchs_clipping_points_to_ours(kv, clip):
    model = model_with_a_table(kv)
    model(IDS).sum().backward()
    with pytest.raises(RuntimeError, match=r"model\.clip_grad_norm_"):
        clip(model.parameters(), 1)
    clip(list(model.parameters()), 1)
    model[0].requires_grad_(False)
    clip(model.parameters(), 1)


@pytest.mark.parametrize("norm_type", [2, 1, float("inf")])
def test_our_clipping_is_torchs_over_the_mean_gradients(norm_type):
    batches = [torch.tensor([1, 3, 3]), torch.tensor([3, 7])]

    def body(kv):
        torch.manual_seed(0)
        plain = nn.Sequential(nn.Embedding(10, 4), nn.Linear(4, 1))
        table = kvstore.Embedding.from_pretrained(plain[0].weight.detach(), freeze=False, kv=kv)
        model = kvstore.DistributedDataParallel(nn.Sequential(table, copy.deepcopy(plain[1])), kv)
        optimizers = [torch.optim.SGD(model.parameters(), 1), kvstore.TableOptimizer(model, "sgd", lr=1)]
        optimizers.append(torch.optim.SGD(plain.parameters(), 1))
        for _ in range(3):
            model.zero_grad()
            plain.zero_grad()
            model(batches[kv.rank]).square().sum().backward()
            sum(plain(batch).square().sum() / 2 for batch in batches).backward()
            expected = nn.utils.clip_grad_norm_(plain.parameters(), 0.1, norm_type)
            torch.testing.assert_close(model.clip_grad_norm_(0.1, norm_type), expected)
            for optimizer in optimizers:
                optimizer.step()
        torch.testing.assert_close(table.read_rows(range(10)), plain[0].weight.detach())
        torch.testing.assert_close(model.module[1].state_dict(), plain[1].state_dict())

    run_job(body, servers=2)


def test_a_state_dict_cannot_be_saved_as_if_it_were_whole(kv):
    model = model_with_a_table(kv)
    for save in (copy.deepcopy, lambda state: torch.save(state, io.BytesIO())):
        with pytest.raises(TypeError, match=r"lacks the table 'table#1'.*kv\.save_checkpoint"):
            save(model.state_dict())
        save(dict(model.state_dict()))
    model.load_state_dict(model.state_dict())


@pytest.mark.parametrize("registered", ["model", "optimizer"])
def test_tables_built_in_another_order_are_refused(tmp_path, registered):
    def build(kv, order):
        tables = {name: kvstore.Embedding(10, 4, kv=kv) for name in order}
        model = nn.ModuleDict(sorted(tables.items()))
        if registered == "model":
            kv.register_state("model", model)
        return model, registered == "optimizer" and kvstore.TableOptimizer(model, "sgd", lr=1)

    with kvstore.create("local") as kv:
        rows = build(kv, "ab")[0]["a"].read_rows(IDS)
        kv.save_checkpoint(tmp_path / "saved")
    with kvstore.create("local") as kv:
        model, _ = build(kv, "ab")
        kv.load_checkpoint(tmp_path / "saved")
        assert torch.equal(model["a"].read_rows(IDS), rows)
    with kvstore.create("local") as kv:
        build(kv, "ba")
        with pytest.raises(kvstore.KVStoreError, match="in the same order"):
            kv.load_checkpoint(tmp_path / "saved")


def test_too_many_dimensions_are_refused_with_the_limit(kv):
    with pytest.raises(kvstore.Mismatch, match=r"it has 66 dimensions, and a key may have (64|32)"):
        kv.init_table("t", (3, *[1] * 65))
    kv.init_table("t", (3, 1))
