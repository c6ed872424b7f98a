"""Embeddings with `sparse=True`, in both update modes."""

import pytest
import torch
from torch import nn

from tests.ops.test_sparse import moved_bytes
from tests.training.harness import Run, agrees_with_ddp

ROWS, WIDTH = 20_000, 8

both_modes = pytest.mark.parametrize("on_servers", [False, True])


def train(run, model, optimizer, steps=3):
    for _ in range(steps):
        optimizer.zero_grad()
        # Few enough ids to repeat, spread over all servers.
        run.backward(model(torch.randint(20, (4, 3)) * (ROWS // 20)).square().mean())
        optimizer.step()
    return model.state_dict()


@both_modes
@pytest.mark.parametrize("kind", [nn.Embedding, nn.EmbeddingBag])
@pytest.mark.filterwarnings("ignore:Sparse invariant checks")
def test_a_table_trains_as_under_ddp(kv, kind, on_servers):
    def script(run):
        net = nn.Sequential(kind(ROWS, WIDTH, sparse=True), nn.Linear(WIDTH, 2))
        return train(run, *run.wrap(net, torch.optim.Adagrad(net.parameters(), 0.1, eps=1e-3)))

    agrees_with_ddp(kv, script, atol=1e-5, on_servers=on_servers)


@both_modes
def test_only_the_touched_rows_travel(kv, on_servers):
    run = Run(kv, on_servers=on_servers)
    net = nn.Embedding(ROWS, WIDTH, sparse=True)
    model, optimizer = run.wrap(net, torch.optim.SGD(net.parameters(), 0.1))
    before = moved_bytes(kv)
    model(torch.tensor([3, 3, ROWS - 1 - kv.rank])).sum().backward()
    optimizer.step()
    model.synchronize()
    # Two rows go up and three come down, each with its id. The replica check is four integers each way.
    assert 0 <= moved_bytes(kv) - before - 5 * (8 + 4 * WIDTH) <= 64


@both_modes
@pytest.mark.parametrize("batches", [(0, 2), (3, 1)])
def test_a_worker_without_data_stands_in(kv, batches, on_servers):
    def script(run, sparse):
        net = nn.Sequential(nn.Embedding(ROWS, WIDTH, sparse=sparse), nn.Linear(WIDTH, 2))
        model, optimizer = run.wrap(net, torch.optim.SGD(net.parameters(), 0.1))
        with model.join():
            train(run, model, optimizer, batches[run.rank])
        return train(run, model, optimizer)

    torch.testing.assert_close(script(Run(kv, on_servers=on_servers), True), script(Run(), False))


class Irregular(nn.Module):
    def __init__(self, sparse):
        super().__init__()
        self.skipped, self.penalised, self.tied = (nn.Embedding(30, 4, sparse=sparse) for _ in range(3))
        self.head = nn.Linear(4, 30)
        self.head.weight = self.tied.weight

    def forward(self, ids, skip):
        loss = self.head(self.tied(ids) + self.penalised(ids)).square().mean()
        return loss if skip else loss + self.skipped(ids).square().mean() + self.penalised.weight.norm()


@both_modes
def test_tables_that_are_unused_tied_or_given_a_dense_gradient(kv, on_servers):
    def script(run):
        net = Irregular(sparse=run.ours)
        model, optimizer = run.wrap(net, torch.optim.SGD(net.parameters(), 0.05), find_unused_parameters=True)
        for skippers in ([0, 1], [0], [], [1]):
            optimizer.zero_grad()
            run.backward(model(torch.randint(30, (5,)), run.rank in skippers))
            optimizer.step()
        return model.state_dict()

    agrees_with_ddp(kv, script, on_servers=on_servers)
