"""Hashed tables in jobs of real processes."""

import pytest
import torch
from safetensors.torch import load_file
from torch import nn

import kvstore
from kvserver.limits import MIB, PROCESS_BYTES
from tests.jobs import FORK, PATIENCE_S, Job, run_job, successes
from tests.server.test_persistent import Store
from tests.state.elastic.helpers import die, replaced

POOL = torch.randint(-(2**63), 2**63 - 1, (300,), generator=torch.Generator().manual_seed(0))


class Run:
    """A table that admits and expires, a small one with a limit, and one with a fixed length."""

    def __init__(self, kv, seed=0):
        torch.manual_seed(seed)
        self.kv = kv
        bags = {
            "rare": kvstore.EmbeddingBag(None, 4, kv=kv, min_count=2, expire_after_steps=3),
            "few": kvstore.EmbeddingBag(None, 3, kv=kv, max_rows=60),
            "fixed": kvstore.EmbeddingBag(70_000, 3, kv=kv),
        }
        self.tables = kvstore.EmbeddingBagCollection(bags)
        self.optimizer = kvstore.TableOptimizer(self.tables, "rowwise_adagrad", lr=0.1)

    def batch(self, step):
        generator = torch.Generator().manual_seed(10 * step + self.kv.rank)
        ids = POOL[torch.randint(len(POOL), (20, 2), generator=generator)]
        return {"rare": ids, "few": ids, "fixed": ids % 70_000}

    def train(self, steps, ahead=0):
        for step in steps:
            if ahead:
                self.tables.prefetch(self.batch(step + ahead))
            sum((one + 1).sin().sum() for one in self.tables(self.batch(step)).values()).backward()
            self.optimizer.step()
        return self.contents()

    def contents(self):
        ids = {"rare": POOL, "few": POOL, "fixed": POOL % 70_000}
        return [
            (table.num_rows(), table.read_rows(ids[name]).tolist()) for name, table in self.tables.items()
        ]


def test_neither_prefetching_nor_a_resume_under_other_servers_changes_a_bit(tmp_path):
    def first(kv):
        run = Run(kv)
        run.train(range(5))
        kv.save_checkpoint(tmp_path)
        expected = run.train(range(5, 10))
        return expected, [Run(kv.scope(str(ahead))).train(range(10), ahead) == expected for ahead in (1, 3)]

    def second(kv):
        run = Run(kv, seed=1)
        run.train(range(2))
        kv.load_checkpoint(tmp_path)
        return run.train(range(5, 10)), Run(kv.scope("whole")).train(range(10))

    expected, prefetched = run_job(first, 2, 3)[0]

    assert prefetched == [True, True]
    assert 0 < expected[0][0] < 200
    assert expected[1][0] == 60
    assert run_job(second, 2, 2) == [(expected, expected)] * 2


def test_a_prefetch_brings_again_only_the_rows_that_have_changed():
    def body(kv):
        table = kvstore.Embedding(None, 256)
        optimizer = kvstore.TableOptimizer(table, "sgd", lr=1)
        table(POOL[10 * kv.rank : 10 * kv.rank + 10]).sum().backward()
        table.prefetch(POOL)
        kv.wait()
        links = kv._engine.worker.transfers.links.values()
        before = sum(link.received_bytes for link in links)
        optimizer.step()
        rows = table(POOL)
        received = sum(link.received_bytes for link in links) - before
        return received, torch.equal(rows, table.read_rows(POOL))

    assert run_job(body, 2, 2) == [(20 * (8 + 4 * 256), True)] * 2


@pytest.mark.parametrize("kind", ["dist_sync", "dist_async"])
def test_rows_that_were_prefetched_before_a_load_are_not_used_after_it(tmp_path, kind):
    def body(kv):
        tables = [kvstore.Embedding(length, 1, std=0) for length in (None, 3)]
        optimizer, ids = kvstore.TableOptimizer(tables, "sgd", lr=1), torch.arange(3)
        kv.save_checkpoint(tmp_path)
        for one in ids:
            sum(table(one) for table in tables).backward()
            optimizer.step()
        for table in tables:
            table.prefetch(ids)
        kv.load_checkpoint(tmp_path)
        return [table(ids).flatten().tolist() for table in tables]

    assert run_job(body, 2, 2, type=kind) == [[[0, 0, 0]] * 2] * 2


def test_clipping_counts_a_hashed_table():
    def body(kv):
        model = kvstore.DistributedDataParallel(
            nn.Sequential(kvstore.Embedding(None, 1, std=0), nn.Linear(1, 1, False))
        )
        nn.init.ones_(model.module[1].weight)
        optimizer = kvstore.TableOptimizer(model, "sgd", lr=1)
        model(torch.tensor([-5] * 3 + [2**62] * 8 * kv.rank)).sum().backward()
        norm = float(model.clip_grad_norm_(1.0))
        optimizer.step()
        return norm, model.module[0].read_rows([-5, 2**62]).flatten().tolist()

    assert run_job(body, 2, 2) == [(5, pytest.approx([-0.6, -0.8]))] * 2


def test_a_client_looks_rows_up_while_training_runs_and_makes_none():
    started, done = FORK.Event(), FORK.Event()

    def body(kv):
        table = kvstore.Embedding(None, 2, name="users", std=0)
        optimizer = kvstore.TableOptimizer(table, "sgd", lr=1)
        while not kv.broadcast_object(done.is_set()):
            (-table(POOL[:50]).sum()).backward()
            optimizer.step()
            started.set()
        return table.num_rows()

    def read():
        assert started.wait(PATIENCE_S)
        with kvstore.connect(timeout=PATIENCE_S / 2) as client:
            users, seen = client.scope("users#1"), set()
            while len(seen) < 3:
                rows = users.read_rows("weight", POOL[:60])
                assert not rows[50:].any()
                (value,) = rows[:50].unique().tolist()
                seen.add(value)
            return users.num_rows("weight")

    with Job(2, 2) as job:
        workers, counted = job.start(body), job.spawn(read, 0).outcome()
        done.set()
        assert successes([counted, *(worker.outcome() for worker in workers)]) == [50] * 3


def test_dist_async_applies_each_push_and_saves_and_exports(tmp_path):
    def body(kv):
        table = kvstore.Embedding(None, 2, std=0, expire_after_steps=100)
        optimizer = kvstore.TableOptimizer(table, "sgd", lr=1)
        for _ in range(2 + 3 * kv.rank):
            table.prefetch(POOL)
            (-table(POOL[: 200 + 100 * kv.rank]).sum()).backward()
            optimizer.step()
        kv.save_checkpoint(tmp_path / "run")
        step = table(POOL).sum()
        step.backward()
        optimizer.step()
        kv.load_checkpoint(tmp_path / "run")
        table.export(path := tmp_path / f"{kv.rank}.safetensors")
        exported = dict(
            zip(load_file(path)["ids"].tolist(), load_file(path)["rows"][:, 0].tolist(), strict=True)
        )
        return [exported[id] for id in POOL.tolist()], table(POOL)[:, 0].tolist()

    assert run_job(body, 2, 2, type="dist_async") == [([7] * 200 + [5] * 100,) * 2] * 2


def test_a_newcomer_to_an_elastic_job_trains_the_same_tables():
    def body(kv, door):
        run = Run(kv, seed=kv.joined_late)
        kv.enter()
        while kv.step < 7:
            if kv.step == 2 and kv.rank == 0:
                die()
            if kv.step == 4:
                door.wait()
            run.tables.prefetch(run.batch(kv.step + 1))
            sum(one.sin().sum() for one in run.tables(run.batch(kv.step)).values()).backward()
            run.optimizer.step()
        return run.contents()

    first, second, newcomer = replaced(body)

    assert first == second == newcomer


def test_tables_outlive_a_job_and_a_restart_of_their_servers(site, tmp_path):
    store = Store(site, f"--data-dir={tmp_path}", servers=2)
    expected = store.job(lambda kv: (Run(kv).train(range(4)), Run(kv.scope("whole")).train(range(8)))[1])
    store.stop()

    assert (
        Store(site, f"--data-dir={tmp_path}").job(lambda kv: Run(kv, seed=1).train(range(4, 8))) == expected
    )


def test_a_full_server_ends_the_job_with_the_cause(site):
    _, address = site.serve("--bind=127.0.0.1:0", "--workers=1", f"--max-memory={PROCESS_BYTES + 64 * MIB}")

    def body():
        with kvstore.create(address=address, timeout=PATIENCE_S / 2) as kv:
            kv.init_table("t", (None, 256), std=0)
            for first in range(0, 200_000, 2000):
                kv.push("t", kvstore.Rows(torch.arange(first, first + 2000), torch.ones(2000, 256)))
                kv.num_rows("t")

    error = site.spawn(body).outcome()
    assert isinstance(error, kvstore.KVStoreError)
    assert "key 't': the table is full" in str(error)
