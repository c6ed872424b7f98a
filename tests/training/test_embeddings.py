"""Ordinary dense embeddings, alone and tied to the output layer: only the touched rows travel."""

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from tests.ops.test_sparse import moved_bytes
from tests.training.harness import LanguageModel, Run, Spy, adamw, agrees_with_ddp, bucket_of

WORDS, WIDTH = LanguageModel.WORDS, LanguageModel.WIDTH
TABLE_BYTES = WORDS * WIDTH * 4
tied_or_not = pytest.mark.parametrize("tied", [False, True])


def train(run, model, optimizer, tokens=(40,) * 4, set_to_none=True):
    for count in tokens:
        optimizer.zero_grad(set_to_none)
        run.backward(model(torch.randint(WORDS, (count,))).square().sum() / 40)
        optimizer.step()
    return model.state_dict(), [parameter.grad.clone() for parameter in model.parameters()]


@tied_or_not
@pytest.mark.parametrize("options", [{}, {"lazy": False}, {"on_servers": True}], ids=str)
def test_the_numbers_are_ddps(kv, tied, options):
    def script(run):
        net = LanguageModel(tied)
        return run.train(*run.wrap(net, adamw(net.parameters())), steps=4)

    agrees_with_ddp(kv, script, atol=1e-5, **options)


@pytest.mark.parametrize(("tied", "tables"), [(False, 0), (True, 2)])
def test_what_travels(kv, tied, tables):
    run = Run(kv)
    model, optimizer = run.wrap(LanguageModel(tied))
    train(run, model, optimizer)
    before = moved_bytes(kv)
    train(run, model, optimizer, [40])
    assert tables <= (moved_bytes(kv) - before) / TABLE_BYTES < tables + 0.05


def test_an_embedding_with_most_rows_touched_travels_whole(kv):
    run = Run(kv)
    model, optimizer = run.wrap(LanguageModel(tied=False))
    before = moved_bytes(kv)
    train(run, model, optimizer, [4 * WORDS])
    assert 2 <= (moved_bytes(kv) - before) / TABLE_BYTES < 2.05


def test_the_output_layers_part_leaves_first_and_only_rows_last(kv):
    spy = Spy(kv.scope("tied"))
    run = Run(spy)
    model, optimizer = run.wrap(LanguageModel())
    train(run, model, optimizer, [40])
    spy.calls.clear()
    early = []
    model.module.middle.weight.register_hook(lambda _: early.extend(spy.gradients()))
    train(run, model, optimizer, [40])
    assert [name for name, *_ in early] == ["tokens.weight"]
    priorities = {name: priority for name, priority, _ in spy.gradients()}
    assert (
        priorities["tokens.weight"]
        == priorities["rows of tokens.weight"]
        > priorities[bucket_of("middle.weight", 1, 33 * 32)]
    )


@tied_or_not
@pytest.mark.parametrize("set_to_none", [True, False])
def test_workers_may_choose_differently(kv, tied, set_to_none):
    def script(run):
        tokens = [(40, 40), (40, 2 * WORDS), (0, 40), (2 * WORDS, 0), (40, 40)]
        return train(run, *run.wrap(LanguageModel(tied)), [pair[run.rank] for pair in tokens], set_to_none)

    agrees_with_ddp(kv, script, atol=1e-4)


def accumulated(run, model):
    with model.no_sync():
        run.loss(model).backward()
    return run.loss(model)


def penalised(run, model):
    return run.loss(model) + model.module.tokens.weight.square().mean()


def with_a_gradient_penalty(run, model):
    loss = run.loss(model)
    (gradient,) = torch.autograd.grad(loss, model.module.tokens.weight, retain_graph=True)
    return loss * gradient.norm()


def with_a_hook(run, model):
    if not model.module.tokens.weight._backward_hooks:
        model.module.tokens.weight.register_hook(lambda gradient: gradient / gradient.norm())
    return run.loss(model)


def in_autocast(run, model):
    with torch.autocast("cpu"):
        return run.loss(model)


def checkpointed(run, model):
    return checkpoint(lambda x: model.module(x), torch.randn(4, 8), use_reentrant=False).sum() + run.loss(
        model
    )


def twice(run, model):
    return run.loss(model) + run.loss(model)


LOSSES = [accumulated, penalised, with_a_gradient_penalty, with_a_hook, in_autocast, checkpointed, twice]


@tied_or_not
@pytest.mark.parametrize("loss", LOSSES)
def test_other_losses(kv, tied, loss):
    def script(run):
        model, optimizer = run.wrap(LanguageModel(tied))
        for step in range(4):
            optimizer.zero_grad()
            run.backward(loss(run, model) if step != 1 else run.loss(model))
            optimizer.step()
        return model.state_dict()

    agrees_with_ddp(kv, script, atol=1e-5)


@pytest.mark.parametrize("sparse", [False, True])
def test_a_table_that_is_tied_by_a_function_or_not_used(kv, sparse):
    class Net(nn.Module):
        def __init__(self, sparse):
            super().__init__()
            self.tokens, self.unused = nn.Embedding(WORDS, WIDTH, sparse=sparse), nn.Embedding(WORDS, WIDTH)
            self.bag, self.head = nn.EmbeddingBag(WORDS, WIDTH), nn.Linear(WIDTH, WORDS)
            self.head.weight = self.tokens.weight

        def forward(self, ids):
            hidden = self.tokens(ids) + (self.bag(ids[None]) if kv.rank else 0)
            return (hidden @ self.tokens.weight.T).softmax(-1)[:, :2] + self.head.bias[:2]

    def script(run):
        model, optimizer = run.wrap(Net(sparse and run.ours), find_unused_parameters=True)
        for _ in range(3):
            optimizer.zero_grad()
            run.backward(model(torch.randint(WORDS, (9,))).square().sum())
            optimizer.step()
        assert model.module.unused.weight.grad is None
        return model.state_dict()

    agrees_with_ddp(kv, script, atol=1e-5)


@tied_or_not
@pytest.mark.parametrize("batches", [(0, 3), (3, 1)])
def test_a_worker_without_data_stands_in(kv, batches, tied):
    def script(run):
        net = LanguageModel(tied)
        model, optimizer = run.wrap(net, torch.optim.SGD(net.parameters(), 0.1))
        with model.join():
            run.train(model, optimizer, batches[run.rank])
        return run.train(model, optimizer)

    agrees_with_ddp(kv, script, atol=1e-5)


def test_compression_may_be_switched_on_and_off(kv):
    def script(run):
        model, optimizer = run.wrap(LanguageModel())
        for compression in (None, {"type": "fp16"}, None):
            if run.ours:
                model.kv.set_gradient_compression(compression)
            run.train(model, optimizer, 2)
        return model.state_dict()

    agrees_with_ddp(kv.scope("switched"), script, atol=1e-3)


@pytest.mark.parametrize("differs", [False, True])
def test_at_the_start_only_parameters_that_differ_are_sent(kv, differs):
    torch.manual_seed(0)
    net = LanguageModel()
    net.tokens.requires_grad_(False)
    expected = {name: tensor.clone() for name, tensor in net.state_dict().items()}
    if kv.rank == 1:
        nn.init.zeros_(net.middle.weight)
        net.tokens.weight.data[-1, -1] *= 1 + differs * 2**-23
    before = moved_bytes(kv)
    Run(kv).wrap(net)
    assert (moved_bytes(kv) - before > TABLE_BYTES) is differs
    torch.testing.assert_close(net.state_dict(), expected, rtol=0, atol=0)
