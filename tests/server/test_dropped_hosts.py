"""Real hosts with a server and a worker each, which are cut off and come back, or lose each other."""

import os
import subprocess
import sys

import numpy as np
import pytest

import kvstore
from benchmarks.network import INTERFACE, Network
from kvserver.coordinator_thread import CoordinatorThread
from kvserver.core.control.recovery import rejoining
from kvserver.fence_file import FenceFile
from kvserver.launch.processes import read_address
from kvserver.transport.address import LOOPBACK, Address
from kvserver.wire.records import Fence, Lineage
from tests.connection.rendezvous.test_real_launchers import needs_namespaces
from tests.jobs import FORK, KVSERVER, PATIENCE_S, Job, eventually, finish, successes
from tests.proxy import Door

WENT_ON = "it went on without the servers that have come back"


class TwoHosts:
    """Host 1 reaches the coordinator through `door`. A job that ends writes its step to `checkpoint`."""

    def __init__(self, job, site, checkpoint):
        self.job, self.door = job, Door(site, job.servers.address)
        self.step, self.last = (FORK.Value("i", value, lock=False) for value in (0, 10**9))

        def train():
            with kvstore.create(timeout=PATIENCE_S / 2) as kv:
                while kv.broadcast_object(kv.step < self.last.value):
                    kv.pushpull("w", np.ones(200_000))
                    kv.next_step()
                    self.step.value = kv.step
                checkpoint.write_text(str(kv.step))

        job.servers.add(f"--join={self.door.address}")
        self.workers = job.spawn(train, 0), job.spawn(train, 1, KV_ADDRESS=self.door.address)
        self.go_on()

    def go_on(self):
        wanted = self.step.value + 10
        eventually(lambda: self.step.value >= wanted, "further steps")

    def kill_host_0(self):
        self.job.servers.processes[0].kill()
        self.workers[0].kill()
        self.job.servers.processes[0].wait()


@pytest.fixture
def hosts(site, tmp_path, monkeypatch):
    # The door cuts only the control connections, and the coordinator is to take that for the whole host.
    monkeypatch.setattr(CoordinatorThread, "_may_be_alive", lambda self, peer: False)
    monkeypatch.setattr(rejoining, "HEARTBEAT_TIMEOUT_S", 1.0)
    with Job(2, 1, workers_min=1, flags=["--servers=2", "--replicas=2"]) as job:
        yield TwoHosts(job, site, tmp_path / "checkpoint")


@pytest.mark.parametrize(
    ("host_0", "cause"),
    [("finishes", WENT_ON), ("dies", WENT_ON), ("is replaced", "it may have gone on without the servers")],
)
def test_a_host_that_was_dropped_cannot_bring_back_the_past(hosts, host_0, cause, tmp_path, monkeypatch):
    servers = hosts.job.servers
    with hosts.door.resetting():
        eventually(lambda: len(hosts.job.status()["servers"]) == 1, "the loss of host 1")
        hosts.go_on()
        if host_0 == "finishes":
            hosts.last.value = 0
            successes([hosts.workers[0].outcome()])
            assert servers.processes[0].wait() == 0
        else:
            hosts.kill_host_0()
        if host_0 == "is replaced":
            monkeypatch.setenv("KV_STATE_DIR", str(tmp_path))
        hosts.last.value = 0
        saved = {path: path.read_text() for path in tmp_path.glob("checkpoint")}
        servers.restart_coordinator()
    error = hosts.workers[1].outcome()
    assert (type(error), cause in str(error)) == (kvstore.ServerLost, True), error
    assert servers.processes[1].wait() == 1
    assert saved == {path: path.read_text() for path in tmp_path.glob("checkpoint")}
    assert len(saved) == (host_0 == "finishes")
    assert hosts.job.status()["state"] == "forming"


def test_a_host_that_was_not_dropped_goes_on_alone(hosts, tmp_path):
    hosts.kill_host_0()
    hosts.last.value = last = hosts.step.value + 10
    hosts.job.servers.restart_coordinator()
    successes([hosts.workers[1].outcome()])
    assert (tmp_path / "checkpoint").read_text() == str(last)


def test_a_fence_that_cannot_be_moved_is_taken_down(tmp_path, monkeypatch, caplog):
    def open_it():
        return FenceFile(Address(LOOPBACK, 9091), b"key")

    monkeypatch.setenv("KV_STATE_DIR", str(tmp_path))
    first = Fence(Lineage(1, 1), (b"a", b"b"), False)
    open_it().write(first)
    file = open_it()
    assert file.fence == first
    assert FenceFile(Address(LOOPBACK, 9091), b"another job's key").fence is None
    (path,) = tmp_path.glob("*/*")
    path.with_suffix(".new").mkdir()
    file.write(first._replace(shards=(b"a",)))
    assert (open_it().fence, "KV_STATE_DIR" in caplog.text) == (None, True)
    path.write_bytes(b"\x93 damaged")
    assert open_it().fence is None


WORKER = """
import sys, numpy, kvstore
try:
    with kvstore.create(timeout=100) as kv:
        while not any(kv.all_gather_object(kv.num_workers < 3)):
            kv.pushpull("w", numpy.ones(500_000))
            kv.next_step()
            if kv.step == 2:
                print("running", flush=True)
        print(kv.pushpull("w", numpy.ones(500_000)).mean())
except kvstore.ServerLost:
    print("dropped")
"""


@needs_namespaces
def test_of_two_hosts_that_lose_each_other_one_is_dropped():
    env = {**os.environ, "KV_TOKEN": "sesame", "KV_ADDRESS": "host0"}
    options = {"env": env, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "bufsize": 0}
    first_flags = ["--bind=host0", "--workers=1:3", "--servers=3", "--replicas=2"]
    with Network(3) as network:
        servers = []
        for host, flags in zip(network.hosts, [first_flags, ["--join=host0"], ["--join=host0"]], strict=True):
            servers.append(host.popen([*KVSERVER, "serve", *flags], **options))
            read_address(servers[-1])
        team = [host.popen([sys.executable, "-c", WORKER], **options) for host in network.hosts]
        for worker in team:
            assert worker.stdout.readline() == b"running\n", finish(worker).stderr

        for host, other in zip(network.hosts[1:], network.hosts[:0:-1], strict=True):
            host.shell(f"ip neighbour replace {other.address} lladdr 02:00:00:00:01:01 dev {INTERFACE}")

        ends = [(finish(one).stdout, finish(own).returncode) for one, own in zip(team, servers, strict=True)]
        assert (ends[0], sorted(ends[1:])) == (("2.0\n", 0), [("2.0\n", 0), ("dropped\n", 1)])
