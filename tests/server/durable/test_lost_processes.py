"""Only a signal stops a store: not the loss or the pause of one of its processes."""

import os
import signal
import time

import psutil
import pytest
import torch

import kvstore
from kvserver.checkpoint.storage import Location
from tests.jobs import FORK, HEARTBEAT_S, PATIENCE_S, eventually, successes
from tests.server.durable.stores import Disk, ForkedStore
from tests.server.test_persistent import Store, after, steps, values


def writer_of(store):
    children = psutil.Process(store.servers[0].pid).children()
    return next(one for one in children if "kvstore.cli.snapshots" in one.cmdline())


def test_a_writer_that_is_killed_or_frozen_is_started_again(site, tmp_path):
    store = Store(site, f"--data-dir={tmp_path}")
    assert store.client(lambda kv: kv.publish("policy", {"a": 1})) == 1
    for version, number in enumerate([signal.SIGKILL, signal.SIGSTOP], 2):
        writer_of(store).send_signal(number)
        assert store.client(lambda kv, version=version: kv.publish("policy", {"a": version})) == version
    store.stop()
    with ForkedStore(Disk(tmp_path)) as again:
        assert again.client(lambda kv: kv.fetch("policy")) == (3, {"a": 3})


def test_what_a_lost_server_held_is_loaded_again_and_only_the_running_job_ends(site, tmp_path):
    store, begun = Store(site, f"--data-dir={tmp_path}", servers=2), FORK.Event()
    store.job(lambda kv: (steps(kv, 2), kv.publish("policy", {"w": torch.ones(10**6)})), workers=1)
    team = store.start(lambda kv: (steps(kv, 1), begun.set(), steps(kv, 10**6)))
    assert begun.wait(PATIENCE_S)
    store.servers.pop().kill()
    for error in [worker.outcome() for worker in team]:
        assert (type(error), "loaded again" in str(error)) == (kvstore.ServerLost, True)
    assert store.client(lambda kv: (values(kv), kv.fetch("policy")[0])) == (after(2), 1)
    store.add_server()
    assert store.job(lambda kv: (steps(kv, 1), values(kv))[1]) == [after(3)] * 2
    store.stop()


@pytest.mark.parametrize("which", [0, 1])
def test_a_paused_server_is_waited_for(tmp_path, which):
    def job(kv):
        steps(kv, 1)
        begun.set()
        assert paused.wait(PATIENCE_S)
        steps(kv, 1)
        return values(kv)

    begun, paused = FORK.Event(), FORK.Event()
    with ForkedStore(Disk(tmp_path), servers=2) as store:
        team = store.start(job, workers=2, heartbeat_timeout=HEARTBEAT_S)
        assert begun.wait(PATIENCE_S)
        store.servers[which].send_signal(signal.SIGSTOP)
        paused.set()
        time.sleep(12)
        store.servers[which].send_signal(signal.SIGCONT)
        assert successes([worker.outcome() for worker in team]) == [after(2)] * 2
        eventually(lambda: store.status()["state"] == "idle", "the job has ended")
        assert [one["present"] for one in store.status()["servers"]] == [True] * 2


class SlowForModels(Disk):
    """Each write of a model takes a while, and does not end while `is_stuck` is set."""

    def __init__(self, path):
        super().__init__(path)
        self.is_stuck = FORK.Value("i", False, lock=False)

    def install(self, server_pid):
        def write(location, chunks, real=Location._write):
            if "/models/" in str(location.path):
                self.has_struck.value = True
                time.sleep(0.5)
                eventually(lambda: not self.is_stuck.value, "the disk works again")
            real(location, chunks)

        Location._write = write


def publish():
    with kvstore.connect() as kv:
        return kv.publish("policy", {"a": torch.ones(100)})


def test_a_delete_that_a_dead_job_has_left_waiting_spares_the_next_jobs_key(tmp_path):
    def delete(kv):
        kv.init("w", torch.ones(1))
        is_deleting.set()
        kv.delete("w")

    def go_on(kv):
        kv.pushpull("w", torch.full((1,), 2.0))
        disk.is_stuck.value = False
        return kv.publish("later", {}), kv.pull("w").item()

    disk, is_deleting = SlowForModels(tmp_path), FORK.Event()
    disk.is_stuck.value = True
    with ForkedStore(disk) as store:
        publisher = store.spawn(publish)
        eventually(lambda: disk.has_struck.value, "a write")
        (doomed,) = store.start(delete)
        assert is_deleting.wait(PATIENCE_S)
        time.sleep(0.5)  # Nothing shows that its request has arrived.
        doomed.kill()
        assert (store.job(go_on), publisher.outcome()) == ((1, 2), 1)


def test_a_signal_during_a_publish_stops_the_store(tmp_path):
    disk = SlowForModels(tmp_path)
    with ForkedStore(disk) as store:
        store.spawn(publish)
        eventually(lambda: disk.has_struck.value, "a write")
        server = psutil.Process(store.servers[0].pid)
        os.kill(server.pid, signal.SIGTERM)
        eventually(lambda: not server.is_running() or server.status() == psutil.STATUS_ZOMBIE, "the exit")
    with ForkedStore(Disk(tmp_path)) as again:
        assert again.client(lambda kv: kv.publish("policy", {"a": 2})) in (1, 2)
