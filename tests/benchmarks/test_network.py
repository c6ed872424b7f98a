"""The hosts and links that the benchmarks, and other tests, rely on."""

import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from benchmarks.network import Network, NetworkError, available

pytestmark = pytest.mark.skipif(not available(), reason="needs root or `unshare -Urn`")

SINK = """
import socket
server = socket.create_server(("", 9000))
print(flush=True)
connection, _ = server.accept()
while connection.recv(1 << 20):
    pass
"""
SOURCE = """
import socket, time
start = time.monotonic()
connection = socket.create_connection(("host0", 9000))
connection.sendall(bytes({size}))
connection.shutdown(socket.SHUT_WR)
connection.recv(1)
print(time.monotonic() - start)
"""


def transfer(network, size):
    """Send from host 1 to host 0. Its time gets only lower bounds, which a busy machine cannot break."""
    network.hosts[0].popen([sys.executable, "-c", SINK], stdout=subprocess.PIPE).stdout.readline()
    source = network.hosts[1].popen([sys.executable, "-c", SOURCE.format(size=size)], stdout=subprocess.PIPE)
    return float(source.communicate(timeout=30)[0])


def test_bytes_are_counted_on_their_own_links_only():
    with Network(3) as network, Network(2) as twin:
        transfer(network, 5_000_000)
        receiver, sender, bystander = (host.counters() for host in network.hosts)
        assert 5_000_000 < sender.sent_bytes < 6_000_000
        assert 5_000_000 < receiver.received_bytes < 6_000_000
        assert max(*bystander, *twin.hosts[0].counters()) < 10_000


def test_the_rate_can_be_changed():
    with Network(2, rate_mbit=1000) as network:
        network.set_rate(20)
        assert transfer(network, 1_000_000) > (1_000_000 - 256 * 1024) * 8 / 20e6


def test_delay_is_added_in_both_directions():
    with Network(2, delay_ms=50) as network:
        # One round trip opens the connection, and one closes it.
        assert transfer(network, 1) > 4 * 0.049


def test_hosts_share_neither_name_nor_memory():
    with Network(2, congestion="reno") as network:
        first, second = network.hosts
        first.shell("touch /dev/shm/mine")
        seen = second.shell("hostname", "ls /dev/shm", "cat /proc/sys/net/ipv4/tcp_congestion_control")
        assert seen.split() == ["host1", "reno"]


def test_a_failed_set_up_says_why_and_leaves_nothing():
    before = psutil.Process().children()
    with pytest.raises(NetworkError, match="nonesuch"), Network(2, congestion="nonesuch"):
        pass
    assert psutil.Process().children() == before


def test_nothing_outlives_a_killed_owner():
    script = """
import time
from benchmarks.network import Network
with Network(2, delay_ms=1) as network:
    network.hosts[0].popen(["sh", "-c", "echo; exec sleep 60"], stdout=-1).stdout.readline()
    print(flush=True)
    time.sleep(60)
"""
    root = Path(__file__).parents[2]
    with subprocess.Popen([sys.executable, "-c", script], cwd=root, stdout=subprocess.PIPE) as owner:
        owner.stdout.readline()
        children = psutil.Process(owner.pid).children(recursive=True)
        owner.kill()
    assert len(children) == 5  # The switch, two hosts, the relay and the sleeper.
    _, left = psutil.wait_procs(children, timeout=5)
    assert [child for child in left if child.status() != psutil.STATUS_ZOMBIE] == []
