"""Servers that outlive their jobs, and their snapshots."""

import os
import random
import shutil
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch
from torch import nn

import kvstore
from kvserver.checkpoint.directory import newest
from kvserver.checkpoint.storage import locate
from kvserver.observe.status import fetch_status
from kvserver.transport.address import Address
from tests.jobs import FORK, PATIENCE_S, alive, eventually, finish, successes

SIZE = 2_500_000


class Store:
    def __init__(self, site, *flags, servers=1):
        self.site = site
        first, self.address = site.serve("--persistent", "--bind=127.0.0.1:0", f"--servers={servers}", *flags)
        self.servers = [first, *(site.serve(f"--join={self.address}")[0] for _ in range(servers - 1))]

    def start(self, body, workers=2, **options):
        def main(rank):
            with kvstore.create(
                address=self.address, rank=rank, num_workers=workers, timeout=PATIENCE_S / 2, **options
            ) as kv:
                return body(kv)

        return [self.site.spawn(lambda rank=rank: main(rank)) for rank in range(workers)]

    def job(self, body, workers=2, **options):
        return successes([worker.outcome() for worker in self.start(body, workers, **options)])

    def client(self, body):
        def main():
            with kvstore.connect(self.address, timeout=PATIENCE_S / 2) as kv:
                return body(kv)

        return successes([self.site.spawn(main).outcome()])[0]

    def state(self):
        return self.status()["state"]

    def status(self):
        return fetch_status(Address.parse(self.address), "")

    def add_server(self):
        self.servers.append(self.site.serve(f"--join={self.address}")[0])
        self.await_servers()

    def await_servers(self):
        def are_in_place():
            status = self.status()
            indexes = [one["index"] for one in status["servers"] if one["stored_bytes"]]
            return (
                len(indexes) == len(self.servers) and not status["moving_bytes"] + status["unprotected_bytes"]
            )

        eventually(are_in_place, "every server has its share")

    def stop(self, which=0, number=signal.SIGTERM):
        self.servers[which].send_signal(number)
        ended = [finish(server) for server in self.servers]
        assert [one.returncode for one in ended] == [0] * len(ended), ended[0].stderr
        return ended[0].stderr


def steps(kv, count):
    """Adam moves every value by the same amount, which depends on its state."""
    kv.init(["large", "small"], [torch.zeros(SIZE), torch.zeros(3)])
    kv.init_table("rows", (SIZE // 4, 4), std=0)
    kv.set_optimizer("adam", lr=0.5, betas=(0.5, 0.5))
    for _ in range(count):
        gradient = 2 + kv.pull("small")[0].sin()
        rows = torch.sparse_coo_tensor([[0, SIZE // 4 - 1]], gradient.expand(2, 4), check_invariants=True)
        kv.push(["large", "rows", "small"], [gradient.expand(SIZE), rows, gradient.expand(3)], op="mean")


def values(kv):
    """The one value that each key has."""
    rows = kv.row_sparse_pull("rows", row_ids=[0, SIZE // 4 - 1]).values()
    tensors = [kv.pull("large"), rows, kv.pull("small")]
    assert all(one.max() - one.min() < 1e-3 for one in tensors), "a key is half stepped"
    return [one.flatten()[0].item() for one in tensors]


def snapshot_number(directory):
    return int(str(newest(locate(directory))).split("-")[-2])


def after(count):
    weight = nn.Parameter(torch.zeros(1))
    adam = torch.optim.Adam([weight], 0.5, (0.5, 0.5))
    for _ in range(count):
        weight.grad = 2 + weight.detach().sin()
        adam.step()
    return pytest.approx([weight.item()] * 3, abs=1e-4)


def test_jobs_of_any_size_and_kind_follow_one_another_on_the_same_keys(site):
    def train_a_model(kv, width):
        model = kvstore.DistributedDataParallel(nn.Linear(width, width), kv)
        model(torch.ones(width)).sum().backward()
        kv.all_reduce(torch.ones(width))
        steps(kv, 2)

    store = Store(site, servers=2)
    assert store.client(lambda kv: (kv.publish("policy", {"a": 1}), kv.keys())) == (1, ["policy"])
    store.job(lambda kv: train_a_model(kv, 3))
    store.job(lambda kv: train_a_model(kv, 4), workers=3, deterministic=True)
    store.job(lambda kv: steps(kv, 1), workers=1, type="dist_async")
    eventually(lambda: store.state() == "idle", "the job has ended")
    assert store.client(values) == after(5)
    assert store.client(lambda kv: (kv.delete("large"), kv.keys())[1]) == ["small", "rows", "policy"]
    assert store.job(lambda kv: kv.pushpull("large", torch.ones(2)).tolist()) == [[2, 2]] * 2
    store.stop(1, signal.SIGINT)


def test_workers_that_come_back_at_once_wait_for_their_last_job_to_end(site):
    store = Store(site, "--workers=2")

    def body(rank):
        for turn in range(4):
            with kvstore.create(address=store.address, rank=rank) as kv:
                assert kv.pushpull("sum", np.full(2, turn)).tolist() == [2 * turn] * 2
                time.sleep(0.1 * rank)

    successes([worker.outcome() for worker in [site.spawn(lambda r=rank: body(r)) for rank in range(2)]])
    store.stop()


def test_a_worker_must_say_how_large_its_job_is(site):
    store = Store(site)
    error = site.spawn(lambda: kvstore.create(address=store.address, rank=0)).outcome()
    assert isinstance(error, kvstore.Mismatch)
    assert "KV_WORKERS" in str(error)
    assert (
        site.spawn(lambda: kvstore.create(address=store.address).num_workers, KV_WORKERS="1").outcome() == 1
    )


def test_a_failed_job_leaves_closed_rounds_with_their_optimizer_state(site):
    def fail(kv):
        steps(kv, 2)
        kv.barrier()
        kv.pull("large")
        if not kv.rank:
            kv.pushpull("large", torch.ones(SIZE), op="mean")
        # Only the first server gets this push, and closes its part of the round.
        send = kv._engine._port.send
        kv._engine._port.send = lambda batches: send([one for one in batches if one[0] == 0])
        kv.push("large", torch.ones(SIZE), op="mean", async_op=True)
        pieces = kv._keys.keys["large"].pieces
        half = next(piece.hi for piece in pieces if not piece.server)
        eventually(lambda: kv._keys.keys["large"].queue[0].unreceived == SIZE - half, "half has closed")
        os.kill(os.getpid(), signal.SIGKILL)

    store = Store(site, servers=2)
    survivor, _ = [worker.outcome() for worker in store.start(fail)]
    assert isinstance(survivor, kvstore.WorkerLost)
    assert store.client(values) == after(2)
    assert store.job(lambda kv: (steps(kv, 2), values(kv))[1]) == [after(4)] * 2
    assert "a job failed, and its closed rounds are kept: rank 1" in store.stop()


def test_a_lost_server_ends_the_store(site):
    store = Store(site, servers=2)
    store.client(lambda kv: kv.keys())
    store.servers[1].kill()
    ended = finish(store.servers[0])
    assert ended.returncode == 1
    assert "ServerLost: server 1" in ended.stderr


def test_servers_join_and_leave_between_jobs(site):
    store = Store(site, servers=2)
    store.job(lambda kv: steps(kv, 2))
    store.add_server()
    (leaver := store.servers.pop(1)).terminate()
    assert finish(leaver).returncode == 0
    assert store.job(lambda kv: (steps(kv, 1), values(kv))[1], workers=3) == [after(3)] * 3
    store.stop()


def test_with_replicas_a_store_outlives_any_one_server_during_a_job_and_between_jobs(site, tmp_path):
    holder, address = site.reserve()
    flags = ["--replicas=2", f"--bind={address}", f"--data-dir={tmp_path}"]
    store, paused, go = Store(site, *flags, servers=2), FORK.Event(), FORK.Event()

    def replace(which):
        store.servers.pop(which).kill()
        if which:
            eventually(lambda: len(store.status()["servers"]) == 1, "the loss is noticed")
            store.add_server()
        else:
            store.servers.insert(0, site.serve("--persistent", "--servers=2", *flags)[0])
            store.await_servers()

    def train(kv):
        steps(kv, 2)
        paused.set()
        assert go.wait(PATIENCE_S)
        steps(kv, 1)
        return values(kv)

    team = store.start(train)
    assert paused.wait(PATIENCE_S)
    replace(0)
    go.set()
    replace(1)
    assert successes([worker.outcome() for worker in team]) == [after(3)] * 2
    assert store.client(lambda kv: kv.publish("policy", {"a": 1})) == 1
    replace(1)
    replace(0)
    assert store.client(lambda kv: (values(kv), kv.fetch("policy"))) == (after(3), (1, {"a": 1}))
    assert store.job(lambda kv: (steps(kv, 1), values(kv))[1], workers=3) == [after(4)] * 3
    store.stop(0, signal.SIGINT)
    holder.close()


def test_sigterm_writes_a_snapshot_that_any_number_of_servers_or_a_job_can_load(site, tmp_path):
    store = Store(site, f"--data-dir={tmp_path}", servers=2)
    store.job(lambda kv: steps(kv, 2))
    store.client(lambda kv: [kv.scope("rl").publish("policy", {"w": torch.full((9999,), n)}) for n in (5, 6)])
    store.stop()

    store = Store(site, f"--data-dir={tmp_path}", "--shards=3")
    version, state = store.client(lambda kv: kv.scope("rl").fetch("policy"))
    assert (version, set(state["w"].tolist())) == (2, {6})
    assert store.client(lambda kv: kv.scope("rl").publish("policy", {})) == 3
    assert store.job(lambda kv: (steps(kv, 2), values(kv))[1]) == [after(4)] * 2
    store.stop()

    with kvstore.create("local") as kv:
        kv.load_checkpoint(tmp_path)
        assert values(kv) == after(4)


def test_sigkill_at_any_moment_of_snapshots_of_a_running_job_leaves_a_whole_one(site, tmp_path):
    begun, choose, reached = FORK.Event(), random.Random(0), 0.0

    def train(kv):
        steps(kv, 1)
        kv.barrier()
        begun.set()
        steps(kv, 10**6)

    for turn in range(2):
        store = Store(site, f"--data-dir={tmp_path}", "--snapshot-every=0.01", servers=1 + turn % 2)
        if turn:
            before, reached = reached, store.client(values)[2]
            assert reached < before
        begun.clear()
        team = store.start(train)
        assert begun.wait(PATIENCE_S)
        wanted = snapshot_number(tmp_path) + 2
        eventually(lambda wanted=wanted: snapshot_number(tmp_path) >= wanted, "a snapshot of this job")
        time.sleep(choose.uniform(0, 0.5))
        processes = psutil.Process(store.servers[0].pid).children()
        store.servers[0].kill()
        assert all(isinstance(worker.outcome(), kvstore.ServerLost) for worker in team)
        eventually(lambda processes=processes: not any(map(alive, processes)), "its helpers end")


def test_a_damaged_snapshot_or_a_jobs_checkpoint_is_refused_by_name(site, tmp_path):
    store = Store(site, f"--data-dir={tmp_path / 'store'}")
    store.client(lambda kv: kv.publish("policy", {"w": np.ones(100)}))
    store.job(lambda kv: kv.init("w", np.ones(100)), workers=1)
    store.stop()
    for copy in ("model", "no snapshot"):
        shutil.copytree(
            tmp_path / "store", tmp_path / copy, ignore=shutil.ignore_patterns("save-*" * ("no" in copy))
        )
    file = max((tmp_path / "store").glob("*/00000.safetensors"))
    (model,) = (tmp_path / "model").glob("models/*/00000.safetensors")
    for one in (file, model):
        one.write_bytes(one.read_bytes()[:-1] + b"!")
    with kvstore.create("local") as kv:
        kv.save_checkpoint(tmp_path / "job")
    (tmp_path / "file").touch()
    shutil.copytree(file.parent, tmp_path / "renamed" / "best")

    for name, words in (
        ("store", f"{file} is damaged"),
        ("model", f"{model} is damaged"),
        ("no snapshot", "has lost its snapshots"),
        ("job", "a job's checkpoint"),
        ("file", "as a directory"),
        ("renamed", "best is a save that has been moved or renamed"),
    ):
        ended = site.run("serve", "--persistent", "--bind=127.0.0.1:0", f"--data-dir={tmp_path / name}")
        assert ended.returncode == 1
        assert words in ended.stderr
    assert file.exists()


@pytest.mark.parametrize("lost", ["nothing", "complete"])
def test_a_stored_snapshot_still_loads_even_if_copied_without_its_empty_file(site, tmp_path, lost):
    """Never rewrite the fixture."""
    fixture = Path(__file__).parents[1] / "state/checkpoint/version_2_snapshot"
    shutil.copytree(fixture, tmp_path / "store", ignore=shutil.ignore_patterns(lost))
    store = Store(site, f"--data-dir={tmp_path / 'store'}")
    weights, (version, state) = store.client(lambda kv: (kv.pull("w"), kv.scope("rl").fetch("policy")))
    assert (weights.tolist(), version, state["weight"].tolist(), state["step"]) == ([1, 2], 2, [[3, 4]], 5)


def test_a_store_refuses_a_second_job_and_a_second_user_of_its_directory(site, tmp_path):
    store = Store(site, f"--data-dir={tmp_path}")

    def second_job(kv):
        with pytest.raises(kvstore.KVStoreError, match="running another job"):
            kvstore.create(address=store.address, num_workers=2)

    store.job(second_job, workers=1)
    second = site.run("serve", "--persistent", "--bind=127.0.0.1:0", f"--data-dir={tmp_path}")
    assert (second.returncode, "another store is using" in second.stderr) == (1, True)
    # As a store would that has no lock.
    shutil.copytree(str(newest(locate(tmp_path))), foreign := tmp_path / "save-00000009-00000000")
    (error,) = [worker.outcome() for worker in store.start(lambda kv: kv.init("w", np.ones(1)), workers=1)]
    assert (type(error), f"{foreign} is not from this store" in str(error)) == (kvstore.CheckpointError, True)
    store.servers[0].terminate()
    ended = finish(store.servers[0])
    assert (ended.returncode, f"{foreign} is not from this store" in ended.stderr) == (1, True)


def test_names_may_pass_between_keys_and_models_during_snapshots(site, tmp_path):
    def body(kv):
        kv.init("large", np.zeros(SIZE, np.float32))
        while snapshot_number(tmp_path) < 8:
            kv.publish("x", {})
            kv.delete("x")
            kv.init("x", np.ones(1))
            kv.delete("x")

    store = Store(site, f"--data-dir={tmp_path}", "--snapshot-every=0.01")
    store.job(body, workers=1)
    assert "failed" not in store.stop()


def test_a_crowd_of_clients_can_connect_at_once(site):
    def crowd():
        with ThreadPoolExecutor(60) as pool:
            clients = list(pool.map(kvstore.connect, [store.address] * 60))
            return list(pool.map(lambda kv: (kv.keys(), kv.close()), clients))

    store = Store(site, "--workers=2")
    assert successes([site.spawn(crowd).outcome()]) == [[([], None)] * 60]
