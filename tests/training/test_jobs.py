"""Stories that need a job of their own, because it ends, or has another size."""

import io
import os

import pytest
import torch
from torch import nn

import kvstore
from tests.jobs import Job, Worker, outcomes, run_job, successes
from tests.training.harness import Spy, mlp, sgd


def wrapped(net, kv=None):
    model = kvstore.DistributedDataParallel(net, kv)
    return model, kvstore.DistributedOptimizer(sgd(net.parameters()), model)


def train(model, optimizer, batches):
    for batch in batches:
        optimizer.zero_grad()
        model(batch).square().mean().backward()
        optimizer.step()


@pytest.mark.parametrize("then", ["leaves", "waits at a barrier"])
def test_uneven_batches_outside_join_point_there(then):
    def body(kv):
        train(*wrapped(mlp()), torch.ones(3 + 2 * kv.rank, 4, 8))
        if then != "leaves":
            kv.barrier()

    error = outcomes(body)[1]
    assert isinstance(error, kvstore.WorkerLost if then == "leaves" else kvstore.Deadlock)
    assert "join()" in str(error)


def test_a_half_updated_model_cannot_be_read_after_a_worker_died():
    def body(kv):
        model, optimizer = wrapped(mlp())
        train(model, optimizer, torch.ones(2 - kv.rank, 4, 8))
        kv.barrier()
        if kv.rank == 1:
            os._exit(1)
        for _ in range(2):
            with pytest.raises(kvstore.WorkerLost, match="rank 1"):
                model.state_dict()
        return "refused"

    assert outcomes(body) == ["refused", None]


@pytest.mark.parametrize(("job_is", "calls"), [("on one host", 2), ("on two hosts", 3), ("elastic", 3)])
def test_gradients_share_large_calls_only_where_no_network_can_carry_them(job_is, calls, monkeypatch):
    net = nn.Sequential(*(nn.Linear(1024, 1024, bias=False) for _ in range(3)))  # 4 MiB each.

    def body(kv):
        spy = Spy(kv)
        model = kvstore.DistributedDataParallel(net, spy)
        model(torch.ones(1024)).sum().backward()
        return sum(isinstance(keys, list) for keys, *_ in spy.calls)

    with Job(workers=1, workers_min=1 if job_is == "elastic" else None) as job:
        if job_is == "on two hosts":
            monkeypatch.setattr("kvstore.store.factory.host_id", lambda: "another host")
        assert successes([worker.outcome() for worker in job.start(body)]) == [calls]


def test_three_workers_on_thirds_match_one_process_also_after_close():
    torch.manual_seed(0)
    net, batches = mlp(), torch.randn(4, 6, 8)

    def body(kv):
        train(*wrapped(net), batches[:, kv.rank :: 3])
        kv.close()
        return net.state_dict()

    results = run_job(body, workers=3, servers=2)

    def alone():
        train(net, sgd(net.parameters()), batches)
        return net.state_dict()

    (expected,) = successes([Worker(alone, {}).outcome()])
    for result in results:
        torch.testing.assert_close(result, expected)
        torch.testing.assert_close(result, results[0], rtol=0, atol=0)


def test_three_workers_finish_one_after_another_inside_join():
    def body(kv):
        torch.manual_seed(kv.rank)
        model, optimizer = wrapped(nn.Sequential(mlp(), nn.BatchNorm1d(8)))
        with model.join():
            for step in range((1, 4, 2)[kv.rank]):
                model.module[0][0].requires_grad_(step < 2)  # Those who have finished follow that too.
                train(model, optimizer, [torch.randn(4, 8)])
        return model.state_dict()

    first, *others = run_job(body, workers=3)
    assert first["module.1.num_batches_tracked"] == 4
    torch.testing.assert_close(others, [first] * 2, rtol=0, atol=0)


def test_without_a_job_the_script_trains_alone_and_its_wrapper_can_be_saved_whole():
    def body():
        nets, batches = [], torch.randn(4, 4, 8)
        for _ in range(2):
            torch.manual_seed(0)
            nets.append(mlp())
        train(nets[0], sgd(nets[0].parameters()), batches)
        model, optimizer = wrapped(nets[1])
        assert model.kv.num_workers == 1
        train(model, optimizer, batches[:2])
        torch.save((model, optimizer), file := io.BytesIO())
        model, optimizer = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
        train(model, optimizer, batches[2:])
        torch.testing.assert_close(model.module.state_dict(), nets[0].state_dict())
        return "done"

    assert successes([Worker(body, {}).outcome()]) == ["done"]
