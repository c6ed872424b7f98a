"""What a store writes to its data directory, how much of it, and when."""

import contextlib
import shutil
import signal
import time
import urllib.request
from pathlib import Path

import numpy as np
import pytest
import torch

import kvstore
from kvserver.core.control.disk import held_step
from kvserver.observe.display import headline
from kvserver.observe.metrics import Metrics
from kvserver.transport.address import LOOPBACK, Address
from tests.jobs import FORK, PATIENCE_S, eventually
from tests.server.durable.stores import Disk, ForkedStore

FIXTURES = Path(__file__).parents[2] / "state/checkpoint"
SIZE = 500_000


@pytest.fixture
def disk(tmp_path):
    return Disk(tmp_path)


@contextlib.contextmanager
def writing_at_most(disk, size_bytes):
    before = disk.written_bytes.value
    yield
    assert 0 < disk.written_bytes.value - before <= size_bytes


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGHUP], ids=lambda number: number.name)
def test_a_finished_job_and_a_publish_outlive_a_crash_or_a_closed_terminal(disk, number):
    with ForkedStore(disk) as store:
        store.job(
            lambda kv: kv.push("sum", torch.ones(3)) if kv.init("sum", torch.zeros(3)) is None else 0, 2
        )
        assert store.client(lambda kv: [kv.publish(name, {}) for name in ("a", "b", "b")]) == [1, 1, 2]
        store.client(lambda kv: kv.delete("b"))
        store.servers[0].send_signal(number)
        assert store.servers[0].wait() == (0 if number == signal.SIGHUP else -number)
    with ForkedStore(disk) as store:
        assert store.client(lambda kv: (kv.keys(), kv.pull("sum").tolist())) == (["sum", "a"], [2, 2, 2])
        assert store.client(lambda kv: [kv.publish(name, {}) for name in "abc"]) == [2, 3, 1]


def test_a_publish_writes_only_what_has_changed_and_patches_do_not_pile_up(disk):
    def publish(kv):
        weights = kv.fetch("model")[1]["w"]
        for step in range(40):
            weights[step::10] += 1
            with writing_at_most(disk, SIZE if step < 2 else 6 * SIZE):
                kv.publish("model", {"w": weights})
        return weights

    with ForkedStore(disk, servers=2) as store:
        store.client(lambda kv: kv.publish("model", {"w": torch.zeros(SIZE)}))
        weights = store.client(publish)
        eventually(lambda: disk.size_bytes() < 3 * 4 * SIZE, "the patches are replaced")
    with ForkedStore(disk) as store:
        version, state = store.client(lambda kv: kv.fetch("model"))
        assert (version, torch.equal(state["w"], weights)) == (41, True)
        store.client(lambda kv: kv.delete("model"))
        eventually(lambda: disk.size_bytes() < 10_000, "the deleted model's bytes are gone")


@pytest.mark.parametrize("kind", ["dist_sync", "dist_async"])
def test_a_job_writes_only_the_keys_and_rows_that_it_has_changed(disk, kind):
    def train(kv, ids):
        kv.init(["frozen", "small"], [torch.ones(SIZE), torch.zeros(3)])
        kv.init_table("fixed", (SIZE // 4, 4), "bfloat16")
        kv.init_table("hashed", (None, 4), expire_after_steps=3)
        kv.set_optimizer("adam", lr=0.1)
        kv.pull("frozen")
        kv.push("small", torch.ones(3))
        for name, dtype in (("fixed", torch.bfloat16), ("hashed", torch.float32)):
            kv.push(
                name,
                kvstore.Rows(ids, torch.ones(len(ids), 4, dtype=dtype) * (1 + ids[:, None] % 3).to(dtype)),
            )

    def read(kv):
        rows = [kv.read_rows(name, first).tolist() for name in ("fixed", "hashed")]
        return rows, kv.num_rows("hashed"), kv.pull("small").tolist(), kv.pull("frozen").sum().item()

    def run(store, jobs):
        for ids in jobs:
            store.job(lambda kv, ids=ids: train(kv, ids), type=kind)
        return store.client(read)

    first = torch.arange(0, SIZE // 4, 25)
    later = [first[::50], first[::70], first[::90]]
    with ForkedStore(disk, servers=2) as store:
        run(store, [first])
        with writing_at_most(disk, 100_000):
            before = run(store, later[:2])
        with pytest.raises(kvstore.CheckpointError, match="has changed since its last snapshot"):
            kvstore.create("local").load_checkpoint(disk.path)
    with ForkedStore(disk, servers=3) as store:
        assert store.client(read) == before
        after = run(store, later[2:])
    with ForkedStore(disk) as store:
        assert store.client(read) == after
    with ForkedStore(Disk(disk.path / "uninterrupted")) as store:
        assert run(store, [first, *later]) == after
    assert after[1] < before[1] == len(first)


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM], ids=lambda number: number.name)
def test_all_keys_of_a_running_job_are_saved_from_one_step(disk, number):
    names, step = ["a", "b", "c", "d"], FORK.Value("i", 0, lock=False)

    def train(kv):
        kv.init(names, [torch.zeros(size) for size in (SIZE, 3, SIZE // 5, 3)])
        kv.set_optimizer("sgd", lr=1.0)
        for step.value in range(10**6):
            for name in names:
                kv.pushpull(name, -torch.ones(kv.info(name).shape), op="mean")
                time.sleep(0.003)

    with ForkedStore(disk, "--snapshot-every=0.01", servers=2) as store:
        store.start(train, workers=2)
        eventually(lambda: step.value > 5 and disk.written_bytes.value > 3 * 5 * SIZE, "some snapshots")
        store.servers[0].send_signal(number)
        store.servers[0].wait()
    with ForkedStore(disk) as store:
        (value,) = store.client(lambda kv: {one for name in names for one in kv.pull(name).unique().tolist()})
    assert (step.value if number == signal.SIGTERM else 1) <= value <= step.value + 1


def skipping_its_first_key(kv, step):
    return [(kv, "a", 2.0)] * (step % 2 == 0) + [(kv, "b", 1.0), (kv, "c", 1.0)]


def pushing_a_key_twice(kv, step):
    kv.next_step()
    return [(kv, "a", 0.5), (kv, "b", 1.0), (kv, "a", 0.5), (kv, "c", 1.0)]


def with_a_scope_that_leaves_out_rank_0(kv, step):
    some = kv.scope("some", ranks=[1, 2])
    return [(some, "a", 1.0), (some, "b", 1.0)] * (kv.rank > 0) + [(kv, "c", 1.0)]


@pytest.mark.parametrize(
    "loop", [skipping_its_first_key, pushing_a_key_twice, with_a_scope_that_leaves_out_rank_0]
)
def test_each_save_of_an_irregular_loop_is_from_one_step(disk, tmp_path_factory, loop):
    """Each key counts the steps, except that a skipped key counts a step ahead."""

    def train(kv):
        for scope, name, _ in dict.fromkeys(loop(kv, 0)):
            scope.init(name, torch.zeros(1))
            scope.set_optimizer("sgd", lr=1.0)
        for number in range(10**6):
            step.value = number
            for scope, name, amount in loop(kv, number):
                scope.pushpull(name, torch.tensor([-amount]), op="mean")
                time.sleep(0.002 * kv.rank)

    def read(kv):
        return [scope.pull(name).item() for scope, name in zip(scopes_of(kv), "abc", strict=True)]

    def scopes_of(kv):
        return [kv.scope("some (ranks 1,2)") if "scope" in loop.__name__ else kv] * 2 + [kv]

    def copy_saves():
        for folder in (marker.parent for marker in disk.path.glob("save-*/complete")):
            if folder.name not in copies and step.value > 1:
                with contextlib.suppress(OSError):  # A newer one has replaced it.
                    shutil.copytree(folder, (copy := tmp_path_factory.mktemp("copy")) / folder.name)
                    copies[folder.name] = copy
        return len(copies)

    copies, step = {}, FORK.Value("i", 0, lock=False)
    with ForkedStore(disk, "--snapshot-every=0.01") as store:
        store.start(train, workers=3)
        eventually(lambda: copy_saves() >= 8, "some snapshots")
    for name in sorted(copies)[3:]:  # The first may be from before the keys.
        with ForkedStore(Disk(copies[name])) as store:
            a, b, c = store.client(read)
        assert (a, b) == (c + (c % 2 if loop is skipping_its_first_key else 0), c)


def test_a_save_that_is_put_off_shows_until_the_next_is_written(disk, monkeypatch):
    def train(kv):
        kv.pushpull("w", torch.ones(1))
        assert kv.rank == 0 or may_go_on.wait(PATIENCE_S)
        for _ in range(10**6):
            for handle in [kv.pushpull("w", torch.ones(1), async_op=True) for _ in range(2)]:
                handle.wait()

    monkeypatch.setattr(held_step, "HOLD_S_MAX", 0.3)
    may_go_on = FORK.Event()
    with ForkedStore(disk, "--snapshot-every=0.01") as store:
        store.start(train, workers=2)
        eventually(lambda: "put off a save" in str(store.status()["snapshot_error"]), "the error")
        may_go_on.set()
        eventually(lambda: store.status()["snapshot_error"] is None, "a save")


def test_a_later_jobs_limits_on_a_table_outlive_a_restart(disk):
    def fill(kv):
        kv.init_table("t", (None, 2))
        kv.push("t", kvstore.Rows(np.arange(50), np.ones((50, 2), np.float32)))

    def limit(kv):
        kv.init_table("t", (None, 2), max_rows=10)

    with ForkedStore(disk) as store:
        store.job(lambda kv: (kv.init("large", torch.zeros(SIZE)), fill(kv)))
        store.job(limit)
    with ForkedStore(disk) as store:
        store.job(lambda kv: kv.push("t", kvstore.Rows(np.arange(5), np.ones((5, 2), np.float32))))
        assert store.client(lambda kv: kv.num_rows("t")) == 10


def test_a_job_that_has_gone_quiet_is_saved_too(disk):
    def job(kv):
        for value in (1.0, 2.0):
            kv.pushpull("w", torch.full((3,), value))
        done.set()
        time.sleep(PATIENCE_S)

    done = FORK.Event()
    with ForkedStore(disk, "--snapshot-every=0.01") as store:
        store.start(job)
        assert done.wait(PATIENCE_S)
        for _ in range(2):
            before = set(disk.path.glob("*/complete"))
            eventually(lambda before=before: set(disk.path.glob("*/complete")) - before, "a snapshot")
    with ForkedStore(disk) as store:
        assert store.client(lambda kv: kv.pull("w").tolist()) == [2, 2, 2]


@pytest.mark.parametrize("name", ["model", "key"])
def test_a_store_goes_on_with_a_disk_that_has_room_for_it_only_twice(tmp_path, name):
    def change(value, size=SIZE):
        if name == "model":
            return store.try_client(lambda kv: kv.publish(name, {"w": torch.full((size,), value)}))
        return store.start(
            lambda kv: kv.pushpull(name + "s" * (size > SIZE), torch.full((size,), value)).sum()
        )[0].outcome()

    disk = Disk(tmp_path, room_bytes=10 * SIZE)
    with ForkedStore(disk) as store:
        assert not any(isinstance(change(value / 3), Exception) for value in range(1, 7))
        assert store.status()["snapshot_error"] is None
        refusal, status = change(7.0, 3 * SIZE), store.status()
    assert isinstance(refusal, kvstore.CheckpointError)
    assert "No space left on device" in str(refusal)
    assert "No space left on device" in headline(status)
    with contextlib.closing(Metrics(Address(LOOPBACK, 0))) as metrics:
        metrics.update(0, 0, status)
        with urllib.request.urlopen(f"http://{metrics.address}/metrics") as page:
            text = page.read().decode()
    assert "kvserver_snapshot_failed 1.0" in text
    assert f"kvserver_snapshot_age_seconds {status['snapshot_age_s']}" in text
    with ForkedStore(disk) as store:
        found = store.client(lambda kv: kv.fetch(name)[1]["w"] if name == "model" else kv.pull(name))
    assert found.unique().tolist() == [2]


def test_a_directory_of_version_0_1_is_taken_over_whole(disk):
    shutil.copytree(FIXTURES / "version_2_snapshot", disk.path, dirs_exist_ok=True)
    for version in (2, 3):
        with ForkedStore(disk) as store:
            assert store.client(lambda kv: (kv.pull("w").tolist(), kv.scope("rl").fetch("policy")[0])) == (
                [1, 2],
                version,
            )
            store.job(lambda kv: (kv.init("new", np.ones(1)), kv.scope("rl").publish("policy", {})))


def test_a_stored_data_directory_still_loads(disk):
    """It has an entry of each kind. Never rewrite the fixture."""

    def read(kv):
        version, state = kv.fetch("policy")
        rows = [kv.read_rows(name, [1, 2]).tolist() for name in ("fixed", "hashed")]
        return (
            kv.keys(),
            kv.pull("w").tolist(),
            rows,
            version,
            state["w"][:2].tolist(),
            kv.publish("gone", {}),
        )

    shutil.copytree(FIXTURES / "version_2_data_directory", disk.path, dirs_exist_ok=True)
    with ForkedStore(disk) as store:
        names, *found = store.client(read)
    assert sorted(names) == ["fixed", "frozen", "hashed", "policy", "w"]
    assert found == [[-2, -2], [[[-1, -1], [-2, -2]]] * 2, 2, [5, 0], 2]
