"""Our wrappers, tables and sampler in an elastic job."""

import collections
import math

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

import kvstore
from kvserver.core.worker.transfers import Transfers
from kvstore.store import factory
from kvstore.training.exchange.pace import Pace
from tests.jobs import Job, logged, run_job, successes
from tests.state.elastic.helpers import die, replaced

STEPS = 8


def network(kv):
    torch.manual_seed(kv.rank + 10 * kv.joined_late)
    return nn.Sequential(nn.Linear(8, 2000), nn.BatchNorm1d(2000), nn.Linear(2000, 1))


def batch(step, rank):
    return torch.randn(4, 8, generator=torch.Generator().manual_seed(100 * step + rank))


def plain(module):
    return {name: value.tolist() for name, value in module.named_parameters()}


def fate(kv, door, victim):
    if kv.step == 2 and kv.rank == victim:
        die()
    if kv.step == 4:
        door.wait()


@pytest.mark.parametrize(("mode", "victim"), [("lazy", 0), ("lazy", 2), ("servers", 0), ("plain", 1)])
def test_training_goes_on_as_if_the_workers_had_always_been_those(mode, victim):
    def optimizer_of(module):
        return torch.optim.SGD(module.parameters(), 1e-4, momentum=0.9)

    def body(kv, door):
        model = kvstore.DistributedDataParallel(network(kv))
        optimizer = optimizer_of(model)
        if mode != "plain":
            optimizer = kvstore.DistributedOptimizer(optimizer, model, update_on_kvstore=mode == "servers")
        kv.register_state("scheduler", scheduler := torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.8))
        if mode == "plain":
            kv.register_state("optimizer", optimizer)
        timer = kvstore.StopTimer(kv, hours=1)
        kv.enter()
        while kv.step < STEPS and not timer.should_stop():
            if (kv.step, kv.rank) == (2, victim):
                model.synchronize()  # Or its last gradients might die with it.
            fate(kv, door, victim)
            optimizer.zero_grad()
            loss = model(batch(kv.step, kv.rank)).square().mean()
            loss.backward()
            optimizer.step()
            scheduler.step()
            kv.all_reduce(loss.detach())
            if mode == "plain":
                kv.next_step()
        with torch.no_grad():
            model.eval()(batch(0, 0))  # It begins with rank 0's buffers.
        return plain(model.module), model.module[1].running_mean.tolist()

    results = replaced(body)

    assert results[0] == results[1] == results[2]
    torch.manual_seed(0)
    reference = nn.Sequential(nn.Linear(8, 2000), nn.BatchNorm1d(2000), nn.Linear(2000, 1))
    optimizer = optimizer_of(reference)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.8)
    for step in range(STEPS):
        ranks = {2: {0, 1, 2} - {victim}, 3: {0, 1}, 4: {0, 1}}.get(step, {0, 1, 2})
        optimizer.zero_grad()
        (sum(reference(batch(step, rank)).square().mean() for rank in ranks) / len(ranks)).backward()
        optimizer.step()
        scheduler.step()
    for name, expected in reference.named_parameters():
        torch.testing.assert_close(torch.tensor(results[0][0][name]), expected.detach(), atol=1e-6, rtol=1e-4)


@pytest.mark.parametrize(("max_norm", "waits"), [(1e6, 1), (0.1, STEPS)], ids=["never", "always"])
def test_clipping_waits_only_if_it_must_and_a_newcomer_joins_its_hosts_sum(max_norm, waits, monkeypatch):
    monkeypatch.setattr(Pace, "wait_limit_s", lambda *_: 0.0)
    monkeypatch.setattr(factory, "host_id", lambda: "not the servers' host")

    def body(kv, door):
        model = kvstore.DistributedDataParallel(network(kv))
        optimizer = kvstore.DistributedOptimizer(torch.optim.SGD(model.parameters(), 1e-4), model)
        kv.enter()
        while kv.step < STEPS:
            if (kv.step, kv.rank) == (2, 2):
                model.synchronize()
            fate(kv, door, 2)
            optimizer.zero_grad()
            model(batch(kv.step, kv.rank)).square().mean().backward()
            model.clip_grad_norm_(max_norm)
            optimizer.step()
        return plain(model.module), kv._engine.worker.host.members, kv.stats().clip_waits

    first, second, newcomer = replaced(body)

    assert first[:2] == second[:2] == newcomer[:2]
    assert first[1:] == ((0, 1, 3), waits)
    torch.manual_seed(0)
    reference = nn.Sequential(nn.Linear(8, 2000), nn.BatchNorm1d(2000), nn.Linear(2000, 1))
    optimizer = torch.optim.SGD(reference.parameters(), 1e-4)
    for step in range(STEPS):
        ranks = range(2 if step in (2, 3, 4) else 3)
        optimizer.zero_grad()
        (sum(reference(batch(step, rank)).square().mean() for rank in ranks) / len(ranks)).backward()
        nn.utils.clip_grad_norm_(reference.parameters(), max_norm)
        optimizer.step()
    for name, expected in reference.named_parameters():
        torch.testing.assert_close(torch.tensor(first[0][name]), expected.detach(), atol=1e-6, rtol=1e-4)


def test_a_clip_that_is_missed_since_a_worker_was_lost_after_sending_its_norm_is_reported(monkeypatch):
    monkeypatch.setattr(Pace, "wait_limit_s", lambda *_: 0.0)

    def hold_gradients(transfers, call, operations, *args, submit=Transfers.submit):
        call.is_held = operations[0].priority < math.inf
        submit(transfers, call, operations, *args)

    def body(kv):
        model = kvstore.DistributedDataParallel(nn.Linear(40_000, 1, bias=False))
        optimizer = kvstore.DistributedOptimizer(torch.optim.SGD(model.parameters(), 1e-4), model)
        lines = logged()
        for step in range(6):
            if is_lost := (step, kv.rank) == (2, 1):
                Transfers.submit = hold_gradients
            optimizer.zero_grad()
            # Rank 0's gradient has a norm of 200, and the mean of both one of 100.
            model(torch.full((40_000,), 1.0 - kv.rank)).backward()
            model.clip_grad_norm_(150)
            if is_lost:
                die()
            optimizer.step()
        return [line for line in lines if "not clipped" in line]

    with Job(workers=2, workers_min=1) as job:
        survivor, _ = job.start(body)
        ((warning,),) = successes([survivor.outcome()])
    assert "a norm of 200 was not clipped to 150" in warning


def test_a_newcomer_enters_only_after_the_last_optimizer_of_a_step():
    def body(kv, door):
        table = kvstore.Embedding(50, 8, seed=1)
        models = [kvstore.DistributedDataParallel(network(kv)) for _ in range(2)]
        optimizers = [kvstore.DistributedOptimizer(torch.optim.Adam(m.parameters()), m) for m in models]
        tables = kvstore.TableOptimizer(table, "adagrad", lr=0.1)
        kv.enter()
        while kv.step < STEPS:
            fate(kv, door, 0)
            for model, optimizer in zip(models, optimizers, strict=True):
                optimizer.zero_grad()
                model(table(torch.arange(4) + kv.rank)).square().mean().backward()
                optimizer.step()
            tables.step()
        return [plain(model) for model in models], table.read_rows(range(50)).tolist(), kv.step

    first, second, newcomer = replaced(body)

    assert first == second == newcomer


@pytest.mark.parametrize("loading", ["indices", "loader", "prefetching"])
def test_no_sample_is_skipped(loading):
    samples = list(range(101))

    def body(kv, door):
        sampler = kvstore.ElasticSampler(samples, 4, kv)
        kv.register_state("seen", seen := Seen())
        kv.enter()
        while (epoch := sampler.epoch) < 2:
            batches = {
                "indices": lambda: sampler,
                "loader": lambda: DataLoader(samples, batch_sampler=sampler),
                "prefetching": lambda: sampler.load(samples, num_workers=1),
            }[loading]()
            for indices in batches:
                fate(kv, door, 0)
                for other in kv.all_gather_object(list(map(int, indices))):
                    seen.by_epoch[epoch] += other or []
                kv.next_step()
        return seen.by_epoch

    first, second, newcomer = replaced(body)

    assert first == second == newcomer
    assert [set(epoch) for epoch in first] == [set(samples)] * 2
    # Only the batch that the lost worker had trained on last is seen twice, and whatever pads the last step.
    assert 101 + 4 <= len(first[0]) <= 101 + 4 + 2
    assert len(first[1]) == 101
    assert first[0][:12] != first[1][:12]


class Seen:
    def __init__(self):
        self.by_epoch = [[], []]

    def state_dict(self):
        return {"by_epoch": self.by_epoch}

    def load_state_dict(self, state):
        self.by_epoch = state["by_epoch"]


def test_the_sampler_resumes_within_an_epoch_and_refuses_prefetching(tmp_path):
    def first(kv):
        sampler = kvstore.ElasticSampler(21, 2, kv, shuffle=False)
        with pytest.raises(kvstore.Mismatch, match=r"sampler\.load"):
            iter(DataLoader(range(21), batch_sampler=sampler, num_workers=1))
        drawn = next(iter(sampler))
        kv.save_checkpoint(tmp_path / "saved")
        return [drawn]

    def second(kv):
        sampler = kvstore.ElasticSampler(21, 2, kv, shuffle=False)
        kv.load_checkpoint(tmp_path / "saved")
        return list(sampler)

    batches = []
    for body, workers in ((first, 2), (second, 4)):
        with Job(workers, workers_min=1) as job:
            batches += successes([worker.outcome() for worker in job.start(body)])

    assert [len(own) for own in batches] == [1, 1, 3, 3, 3, 3]
    counts = collections.Counter(index for own in batches for indices in own for index in indices)
    assert counts == {**dict.fromkeys(range(20), 1), 20: 4}


@pytest.mark.parametrize("persistent", [False, True])
def test_a_sampler_under_a_loader_that_draws_ahead_resumes_without_a_gap(tmp_path, persistent):
    def run(kv, stops):
        sampler, seen = kvstore.ElasticSampler(100, 5, kv), []
        kv.load_checkpoint(tmp_path, missing_ok=True)
        loader = DataLoader(range(100), batch_sampler=sampler, num_workers=2, persistent_workers=persistent)
        while sampler.epoch < 2:
            for batch in loader:
                seen += batch.tolist()
                if len(seen) == 15:
                    break
                if stops and len(seen) == 30:
                    kv.save_checkpoint(tmp_path)
                    return seen
        return seen

    first, second = run_job(lambda kv: run(kv, True)), run_job(lambda kv: run(kv, False))
    assert sorted(first[0] + first[1] + second[0][:20] + second[1][:20]) == list(range(100))
    assert sorted(second[0][20:] + second[1][20:]) == list(range(100))
