"""Which congestion control the data connections use, on a real long path."""

import sys
from pathlib import Path

import pytest

from benchmarks import network
from tests.jobs import KVSERVER, eventually

WORKER = """
import os, sys, time, numpy, kvstore
kv = kvstore.create(timeout=100)
# Any traffic could lose a packet before the test has looked.
while not os.path.exists(sys.argv[1]):
    time.sleep(0.01)
while True:
    kv.pushpull("g", numpy.ones(200_000))
"""
DATA_PORT = 9092


@pytest.mark.skipif(not network.available(), reason="needs network namespaces")
def test_a_long_path_has_reno_until_it_loses_a_packet(tmp_path):
    if "bbr" not in Path("/proc/sys/net/ipv4/tcp_allowed_congestion_control").read_text():
        pytest.skip("this kernel has no BBR")
    with network.Network(2, rate_mbit=100, delay_ms=10, congestion="bbr") as hosts:
        server, worker = hosts.hosts
        env = ["env", f"KV_ADDRESS={server.address}:9091", "KV_TOKEN=secret", "KV_PACK=0"]
        flags = [f"--bind={server.address}", f"--data-port={DATA_PORT}", "--workers=1"]
        server.popen([*env, *KVSERVER, "serve", *flags])
        worker.popen([*env, sys.executable, "-c", WORKER, str(tmp_path / "go")])

        def algorithms():
            return worker.shell(f"ss -Hti state established dport = :{DATA_PORT}").split()

        eventually(lambda: "reno" in algorithms(), "Reno takes over")
        (tmp_path / "go").touch()
        worker.shell(f"tc qdisc replace dev {network.INTERFACE} root tbf rate 20mbit burst 8kb limit 8kb")
        eventually(lambda: "bbr" in algorithms(), "BBR comes back")
