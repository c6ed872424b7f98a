"""The collectives that a host's GPUs make, on Gloo: reduce-scatter, the store between hosts, and gather."""

import contextlib
import os

import pytest
import torch
import torch.distributed as dist
from torch import nn

import kvstore
from kvstore.store import factory
from kvstore.training.exchange import host_group, scattered
from tests.jobs import Job, successes

STEPS = 5


class Network(nn.Module):
    """Only rank 1 uses `rare`, and nobody `unused`. The order of declaration is not that of use."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.last, self.rare, self.unused = nn.Linear(203, 201), nn.Linear(203, 203), nn.Linear(203, 203)
        self.first = nn.Conv2d(20, 203, 3).to(memory_format=torch.channels_last)

    def forward(self, rank, step):
        x = torch.randn(2, 20, 3, 3, generator=torch.Generator().manual_seed(10 * step + rank))
        x = self.first(x).flatten(1).tanh()
        return self.last(self.rare(x) if rank == 1 else x).square().mean()


def sgd(model):
    return torch.optim.SGD(model.parameters(), 0.1, momentum=0.9, weight_decay=0.1)


def on_hosts(hosts, body, tmp_path, monkeypatch):
    monkeypatch.setitem(host_group.BACKENDS, "cpu", "ProcessGroupGloo")

    def main(rank):
        if len(set(hosts)) > 1:
            factory.host_id = lambda: hosts[rank]
        dist.init_process_group("gloo", (tmp_path / "group").as_uri(), world_size=len(hosts), rank=rank)
        with kvstore.create(timeout=60) as kv:
            return body(kv)

    with Job(len(hosts)) as job:
        return [worker.outcome() for worker in [job.spawn(lambda r=r: main(r), r) for r in range(len(hosts))]]


@pytest.mark.parametrize(("hosts", "uses_group"), [("abab", True), ("aaa", True), ("aab", False)])
def test_training_gives_the_weights_of_one_process(hosts, uses_group, tmp_path, monkeypatch):
    def scatter(self, real=scattered.ScatteredCall.scatter):
        scatters.append(self.group.keys[0])
        real(self)

    def body(kv):
        model = kvstore.DistributedDataParallel(Network())
        optimizer = kvstore.DistributedOptimizer(sgd(model), model)
        for step in range(STEPS):
            # A worker that has run out of data could not take part in the collectives.
            with model.join() if step == 2 else contextlib.nullcontext():
                optimizer.zero_grad()
                model(kv.rank, step).backward()
                if step % 2:
                    model.clip_grad_norm_(0.01)
                optimizer.step()
            if kv.rank == 0:
                model.module.last.weight.sum().item()  # One worker alone may read, and in any order.
        dist.destroy_process_group()  # The last means may still be on their way.
        return {name: one.tolist() for name, one in model.module.named_parameters()}, len(scatters)

    scatters = []
    monkeypatch.setattr(scattered.ScatteredCall, "scatter", scatter)
    first, *others = successes(on_hosts(hosts, body, tmp_path, monkeypatch))

    assert all(other == first for other in others)
    assert first[1] == uses_group * (STEPS - 1) * (4 if len(set(hosts)) > 1 else 1)
    optimizer = sgd(expected := Network())
    for step in range(STEPS):
        optimizer.zero_grad()
        (sum(expected(rank, step) for rank in range(len(hosts))) / len(hosts)).backward()
        if step % 2:
            nn.utils.clip_grad_norm_(expected.parameters(), 0.01)
        optimizer.step()
    for name, one in expected.named_parameters():
        torch.testing.assert_close(torch.tensor(first[0][name]), one.detach(), atol=1e-6, rtol=1e-4)


def test_a_workers_death_ends_all_waits(tmp_path, monkeypatch):
    def body(kv):
        model = kvstore.DistributedDataParallel(Network())
        for step in range(STEPS):
            if (step, kv.rank) == (2, 1):
                os._exit(1)
            model(kv.rank, step).backward()

    first, dead, *others = on_hosts("aabb", body, tmp_path, monkeypatch)

    assert dead is None
    assert all(isinstance(error, kvstore.WorkerLost) for error in (first, *others))


def test_a_read_of_a_mean_during_backward_is_refused(tmp_path, monkeypatch):
    def body(kv):
        model = kvstore.DistributedDataParallel(network := Network())
        model(1, 0).backward()
        network.first.weight.register_hook(lambda _: print(network.last.weight.grad))
        model(1, 1).backward()

    errors = on_hosts("aabb", body, tmp_path, monkeypatch)

    assert any("'last.weight' is read during backward()" in str(error) for error in errors)
