"""Saving in one job of real processes, and going on in another."""

import sys
from unittest import mock

import numpy as np
import torch

import kvstore
from kvserver.launch.processes import read_address
from kvstore.state import worker_group
from tests.jobs import logged, run_job, successes
from tests.state.checkpoint.helpers import Box, assert_same

DENSE = {"large": (1_100_000, torch.float32), "half": (50_000, torch.bfloat16), 7: (5, torch.complex64)}
ROWS = 40_000


class Training:
    """Adam under a schedule on dense keys, and Adagrad on a table, all on the servers."""

    def __init__(self, kv):
        self.kv, self.tables = kv, kv.scope("tables")

    def begin(self):
        self.kv.init(list(DENSE), [torch.ones(size, dtype=dtype) for size, dtype in DENSE.values()])
        self.kv.set_optimizer("adam", lr=0.01)
        self.kv.set_hyperparameters("half", weight_decay=0.1)
        self.tables.init_table("t", (ROWS, 8), seed=1)
        self.tables.set_optimizer("adagrad", lr_decay=0.1, initial_accumulator_value=0.5)

    def take(self, steps):
        for step in steps:
            generator = torch.Generator().manual_seed(10 * step + self.kv.rank)
            if step % 7 == 0:
                self.kv.set_hyperparameters(lr=0.01 / (1 + step))
            weights = self.kv.pull(list(DENSE))
            self.kv.push(list(DENSE), [weight * torch.rand((), generator=generator) for weight in weights])
            rows = self.tables.row_sparse_pull("t", row_ids=torch.randint(ROWS, (500,), generator=generator))
            self.tables.push("t", rows * 0.1)

    def outcome(self):
        keys = [*((self.kv, name) for name in DENSE), (self.tables, "t")]
        return [(store.pull(name), store.get_optimizer_state(name)) for store, name in keys]


def test_20_steps_a_restart_on_other_servers_and_20_more_equal_40(tmp_path):
    def straight(kv):
        training = Training(kv)
        training.begin()
        training.take(range(20))
        kv.save_checkpoint(tmp_path if kv.is_main else None, extra={"step": 20})
        training.take(range(20, 40))
        return training.outcome()

    def resumed(kv):
        training = Training(kv)
        training.take(range(kv.load_checkpoint(tmp_path if kv.is_main else None)["step"], 40))
        return training.outcome()

    expected = run_job(straight, workers=3, servers=1, deterministic=True)
    assert_same(run_job(resumed, workers=3, servers=2, deterministic=True)[2], expected[0])


def test_an_asynchronous_job_resumes_as_a_synchronous_one_with_more_workers_and_large_state(tmp_path):
    def large():
        return [torch.arange(5_000_000), b"x" * 3, "y" * 17_000_000]

    names = list(range(2000))

    def save(kv):
        kv.init(["w", *names], [np.zeros(100_000), *(np.full(name % 3, name) for name in names)])
        for _ in range(1 + 5 * kv.rank):
            kv.push("w", np.ones(100_000))
        if kv.rank == 1:
            kv.pushpull("rank 1's own", np.ones(2))
        kv.register_state("box", Box(large() if kv.is_main else None), per_rank=False)
        kv.save_checkpoint(tmp_path, extra=kv.rank)
        kv.push("w", np.ones(100_000))
        kv.load_checkpoint(tmp_path)
        assert set(kv.pull("w")) == {7}

    def load(kv):
        box = Box()
        if kv.rank == 2:
            kv.register_state("box", box)
        assert kv.load_checkpoint(tmp_path) == 0
        assert_same(box.value, large() if kv.rank == 2 else None)
        assert set(kv.pull("w")) == {7}
        assert kv.pull("rank 1's own").tolist() == [1, 1]
        assert [value.tolist() for value in kv.pull(names)] == [[name] * (name % 3) for name in names]
        assert set(kv.pushpull("w", np.ones(100_000))) == {3}

    run_job(save, workers=2, servers=3, type="dist_async")
    run_job(load, workers=3, servers=1)


def test_a_load_replaces_the_copies_that_a_hosts_workers_keep(site, tmp_path):
    # Workers sum their pushes only if a server is on another host.
    script = "from kvserver import cli, server; server.host_id = lambda: 'elsewhere'; cli.main()"
    address = read_address(
        site.start(sys.executable, "-c", script, "serve", "--workers=2", "--bind=127.0.0.1:0")
    )

    def body():
        with kvstore.create(address=str(address), timeout=60) as kv:
            assert kv._engine.worker.start.neighbours
            kv.register_state("box", box := Box(kv.rank))
            kv.pushpull("w", np.ones(100_000))
            kv.save_checkpoint(tmp_path)
            kv.pushpull("w", np.zeros(100_000))
            kv.load_checkpoint(tmp_path)
            return set(kv.pull("w")), box.value

    workers = [site.spawn(body, KV_RANK=str(rank)) for rank in range(2)]
    assert successes([worker.outcome() for worker in workers]) == [({2}, 0), ({2}, 1)]


def test_a_long_save_shows_progress_and_keeps_restarting_the_others_timeout(tmp_path, monkeypatch):
    monkeypatch.setattr(worker_group, "PROGRESS_S", 0)

    def body(kv):
        kv.init(list(range(14)), [np.ones(3)] * 14)
        lines = logged()
        with mock.patch.object(kv._engine, "wait", wraps=kv._engine.wait) as wait:
            kv.save_checkpoint(tmp_path)
        return lines, wait.call_count

    (main, _), (other, waits) = run_job(body)
    assert (main[0], main[-1]) == (f"saving keys to {tmp_path}: 7%", f"saving keys to {tmp_path}: 100%")
    assert not other
    assert waits > 14, "each wait has the whole timeout, and the main worker's every sign of life ends one"
