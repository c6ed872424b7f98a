"""`kvstore check` names what has been planted, however it is started, and finds nothing where nothing is."""

import re
import time

import pytest

import kvserver
from kvserver.launch.processes import read_address
from tests.cluster.lab import INTERFACE, needs_lab
from tests.jobs import finish

pytestmark = needs_lab

CHECK = "python", "-m", "kvstore", "check"
NAMES = ["host1", "host2", "host3"]


def problems(result):
    found = re.findall(r"^PROBLEM: (.*)$", result.stdout, re.MULTILINE)
    assert result.returncode == bool(found), result.stderr
    return found


def assert_named(result, *patterns):
    found = problems(result)
    assert len(found) == len(patterns), result.stdout
    for pattern in patterns:
        assert any(re.search(pattern, text) for text in found), result.stdout


def slow_down(lab, name):
    lab.hosts[name].shell(f"tc qdisc replace dev {INTERFACE} root tbf rate 10mbit burst 32kb limit 64kb")


def check_as_a_job(lab, names=NAMES, **env):
    first, *others = map(finish, lab.as_torchrun(CHECK, names, **env))
    assert not any(other.stdout for other in others)
    return first


def test_a_sound_cluster_gets_its_figures_and_advice_in_under_a_minute(make_lab):
    lab, began_s = make_lab(rate_mbit=100), time.monotonic()
    result = finish(lab.start(*CHECK, "--hosts", "host1,host2,host3", "--model-size=1G", "--compute=2"))

    assert time.monotonic() - began_s < 60
    assert not problems(result)
    rows = re.findall(
        r"^(host\d) +10\.77\.0\.\d on eth0 +(\d+) Mbit/s +(\d+) Mbit/s", result.stdout, re.MULTILINE
    )
    assert [name for name, *_ in rows] == NAMES
    assert all(50 < int(rate) < 150 for _, *rates in rows for rate in rates), result.stdout
    *_, servers, method = result.stdout.splitlines()
    assert re.match("Servers: run 3, one on each worker's host. With 3 .* 1.33 times as fast", servers)
    assert re.match(r"Method: at \d+ Mbit/s, 1,024 MiB .* Use diloco", method)
    assert not lab.processes()


@pytest.mark.parametrize("through_ssh", [True, False], ids=["with --hosts", "as a job"])
def test_a_blocked_port_a_loopback_name_nat_and_a_slow_link_are_named(make_lab, through_ssh):
    lab, names = make_lab(5, ssh=through_ssh, rate_mbit=100), [*NAMES, "host4"]
    lab.name_itself_loopback("host1")
    lab.firewall("host2", "tcp dport 7001 drop")
    slow_down(lab, "host3")
    lab.hide_behind_nat("host4", "host5")
    if through_ssh:
        result = finish(lab.start(*CHECK, "--hosts", ",".join(names), "--port=7000"))
    else:
        result = check_as_a_job(lab, names, KV_PORT="7000")

    assert_named(
        result,
        "On host1, the name host1 resolves to the loopback address 127.0.1.1.*/etc/hosts",
        r"cannot connect to host2 at 10.77.0.3:7001 on eth0 \(timed out\). Open TCP port 7001",
        r"The link of host3 \(eth0\) is slow: it sends [\d.]+ Mbit/s",
        "cannot connect to host4 at 192.168.5.2:7001.*behind NAT: .* arrive from 10.77.0.6",
    )


def test_another_version_is_named(lab):
    lab.replace_file("host2", kvserver.__file__, "__version__ = '0.0.9'")
    result = finish(lab.start(*CHECK, "--hosts", "host1,host2"))
    assert_named(result, "host2 has another version, kvserver 0.0.9.*Install the same")

    for result in map(finish, lab.as_torchrun(CHECK, NAMES[:2])):
        assert result.returncode == 1
        assert "rank 1 on host2 has another version, kvserver 0.0.9" in result.stderr


def test_another_torch_and_a_tcp_buffer_that_is_too_small_for_a_long_path_are_named(make_lab):
    lab = make_lab(2, delay_ms=20)
    (fake := lab.folder / "site/torch-1.0.dist-info").mkdir(parents=True)
    (fake / "METADATA").write_text("Name: torch\nVersion: 1.0\n")
    lab.hosts["host1"].shell(f"mount -t tmpfs tmpfs {fake.parent}")
    for host in lab.hosts.values():
        host.shell("echo 4096 16384 131072 > /proc/sys/net/ipv4/tcp_wmem")
    path = f"{lab.env.get('PYTHONPATH', '')}:{fake.parent}"
    result = finish(lab.start(*CHECK, "--hosts", "host1,host2", PYTHONPATH=path))

    buffers = r"from host{} .* round trip of \d+ ms, .* sysctl -w net.ipv4.tcp_wmem="
    assert_named(result, "versions of torch differ: .* on host1; 1.0 on host2", *map(buffers.format, "12"))


@pytest.mark.parametrize("planted", ["blocked", "slow"])
def test_with_servers_that_run_it_tries_each_of_them(make_lab, planted):
    lab, env = make_lab(4, ssh=False, rate_mbit=200), {"KV_TOKEN": "sesame", "KV_ADDRESS": "host3"}
    if planted == "blocked":
        lab.accept_only("host4", "22")
    else:
        slow_down(lab, "host4")
    servers = [
        lab.kv("serve", f"{flags} --data-port 9092", on=name, **env)
        for name, flags in [("host3", "--bind host3 --workers 2 --servers 2"), ("host4", "--join host3")]
    ]
    for server in servers:
        read_address(server)

    if planted == "blocked":
        for result in map(finish, lab.as_torchrun(CHECK, NAMES[:2], **env)):
            assert_named(
                result, r"connect to the server at 10.77.0.5:9092 \(pid \d+ on host4\).*Open TCP port 9092"
            )
    else:
        result = check_as_a_job(lab, NAMES[:2], **env)
        assert_named(result, r"server at 10.77.0.5:9092 \(pid \d+ on host4\) is slow")
        assert "Servers: run 2" in result.stdout
        assert [finish(server).returncode for server in servers] == [0, 0]
