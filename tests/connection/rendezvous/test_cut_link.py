"""Jobs on three hosts, one of whose cables is pulled in mid-transfer."""

import json
import os
import subprocess
import sys

import pytest

from benchmarks.network import INTERFACE, Network
from kvserver.launch.processes import read_address
from tests.connection.rendezvous.test_real_launchers import needs_namespaces
from tests.jobs import HEARTBEAT_S, KVSERVER, finish

WORKER = """
import json, sys, numpy, kvstore
try:
    with kvstore.create(timeout=90, heartbeat_timeout=float(sys.argv[1])) as kv:
        while kv.num_workers == 2:
            total = kv.pushpull("w", numpy.ones(500_000))
            assert set(total.tolist()) <= ({1, 2} if kv.elastic else {2})
            kv.next_step()
            if kv.step == 2:
                print("running", flush=True)
        print(json.dumps(["went on", f"with a sum of {kv.pushpull('w', numpy.ones(500_000)).mean()}"]))
except kvstore.KVStoreError as error:
    print(json.dumps([type(error).__name__, str(error)]))
"""
COORDINATOR_LOST = ("ServerLost", "the coordinator at 10.77.0.1:9091, died, froze or was cut off")


@needs_namespaces
@pytest.mark.parametrize(
    ("workers", "cut", "expected", "code"),
    [
        ("2", 2, [("WorkerLost", f"on host2) was silent for {HEARTBEAT_S} s"), COORDINATOR_LOST], 1),
        ("2", 0, [COORDINATOR_LOST, COORDINATOR_LOST], 1),
        ("1:2", 2, [("went on", "with a sum of 1.0"), COORDINATOR_LOST], 0),
    ],
    ids=["a worker's", "the server's", "a worker's in an elastic job"],
)
def test_a_cut_link_ends_in_the_promised_errors_on_both_sides(workers, cut, expected, code):
    env = {**os.environ, "KV_TOKEN": "sesame", "KV_ADDRESS": "host0"}
    options = {"env": env, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "bufsize": 0}
    with Network(3) as network:
        first, *others = network.hosts
        server = first.popen([*KVSERVER, "serve", "--bind=host0", f"--workers={workers}"], **options)
        read_address(server)
        team = [host.popen([sys.executable, "-c", WORKER, str(HEARTBEAT_S)], **options) for host in others]
        for worker in team:
            assert worker.stdout.readline() == b"running\n", finish(worker).stderr

        network.hosts[cut].shell(f"ip link set {INTERFACE} down")

        for result, (kind, words) in zip(map(finish, team), expected, strict=True):
            assert result.returncode == 0, result.stderr
            name, text = json.loads(result.stdout)
            assert (name, words in text) == (kind, True), text
        assert finish(server).returncode == code
