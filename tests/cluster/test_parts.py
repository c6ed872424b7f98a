"""Host files, the spreading of workers, the schedule of measurements, and the agents' channel."""

import itertools
import re
import socket

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kvserver.errors import Mismatch
from kvserver.launch.hostfile import parse_hosts, read_hostfile, spread_workers
from kvserver.launch.remote.channel import AgentChannel
from kvserver.network.links import Flow, links_of, pairings
from kvserver.network.prober import HostSetup, Identity
from kvserver.network.report import slow_flows
from kvserver.network.responder import Responder, open_probe
from kvserver.network.survey import Node
from kvserver.transport.address import LOOPBACK, Address


@pytest.fixture
def read(tmp_path):
    def read(data):
        (tmp_path / "hosts").write_bytes(data if isinstance(data, bytes) else data.encode())
        return read_hostfile(str(tmp_path / "hosts"))

    return read


@pytest.mark.parametrize(
    "text",
    [
        pytest.param("a slots=2\nb slots=3\n", id="DeepSpeed"),
        pytest.param("# nodes\na slots=2 max_slots=8\n\nb max-slots=3  # old\nc slots=0", id="Open MPI"),
        pytest.param("a:2\nb:3\n", id="MPICH"),
        pytest.param("a\nb\na\nb\nb\n", id="PBS"),
        pytest.param("\ufeff a\tSlots = 2 \r\n\r\nb\u00a0slots=3\r\n", id="Windows"),
    ],
)
def test_host_files_as_people_have_them(read, text):
    assert list(read(text).items()) == [("a", 2), ("b", 3)]


def test_users_and_addresses_stay_as_ssh_takes_them(read):
    assert parse_hosts(" me@a, 10.0.0.1:2,fd00::1,[fd00::2]:4,") == {
        "me@a": None,
        "10.0.0.1": 2,
        "fd00::1": None,
        "fd00::2": 4,
    }
    assert read("a slots=1 user=me") == {"me@a": 1}


@pytest.mark.parametrize(
    ("data", "words"),
    [
        ("a\nb slots=two", "line 2: 'slots=two' needs a whole number"),
        ("a b", "line 1: 'b' is not understood"),
        ("a slots=1 slots=2", "'slots=2' is not understood"),
        ("-oProxyCommand=touch", "is not a host"),
        ("a user=-oProxyCommand", "is not a host"),
        ("a;reboot", "is not a host"),
        ("node[1-4]", "List each host by itself"),
        ("a:22", "looks like a port"),
        ("a:2222", "looks like a port"),
        ("# nothing", "names no host"),
        ("a slots=2".encode("utf-16"), "Save it as UTF-8"),
        ("a slots=2".encode("utf-16-le"), "Save it as UTF-8"),
    ],
)
def test_a_host_file_that_could_be_misread_is_refused_with_its_line(read, data, words):
    with pytest.raises(Mismatch, match=words):
        read(data)


@pytest.mark.parametrize(
    ("hosts", "workers", "counts"),
    [
        ("a,b", None, [1, 1]),
        ("a,b,c", 8, [3, 3, 2]),
        ("a,b,c", 2, [1, 1]),
        ("a:4,b:4", None, [4, 4]),
        ("a:4,b:4,c:4", 6, [4, 2]),
        ("a,b:4,c", 7, [2, 4, 1]),
    ],
)
def test_workers_fill_the_slots_and_are_otherwise_spread_evenly(hosts, workers, counts):
    assert spread_workers(parse_hosts(hosts), workers) == dict(zip("abc", counts, strict=False))


@settings(derandomize=True, deadline=None)
@given(st.lists(st.none() | st.integers(1, 8), min_size=1, max_size=6), st.integers(1, 40))
def test_every_worker_gets_a_host_with_room_or_the_job_is_refused(rooms, workers):
    slots = dict(zip("abcdef", rooms, strict=False))
    if None not in rooms and workers > sum(rooms):
        with pytest.raises(Mismatch, match=f"only {sum(rooms)} slots"):
            spread_workers(slots, workers)
        return
    counts = spread_workers(slots, workers)
    assert sum(counts.values()) == workers
    assert all(0 < count <= (slots[host] or workers) for host, count in counts.items())


@pytest.mark.parametrize("count", range(2, 10))
def test_every_pair_is_measured_once_and_no_host_twice_at_a_time(count):
    rounds = list(pairings(range(count)))
    assert sorted(tuple(sorted(pair)) for pairs in rounds for pair in pairs) == list(
        itertools.combinations(range(count), 2)
    )
    assert all(len({host for pair in pairs for host in pair}) == count // 2 * 2 for pairs in rounds)


@pytest.mark.parametrize(
    ("slow", "mbit", "blamed"),
    [
        ("", 0, []),
        ("ab", 5000, []),
        ("ab", 100, ["The path from a to b is slow"]),
        ("ab", 0, ["A connection from a to b opens, but its data stalls"]),
        ("c", 1000, ["The link of c () is slow"]),
    ],
    ids=["all alike", "fast enough for any job", "one path", "a wrong MTU", "one host"],
)
def test_a_slow_flow_is_blamed_on_its_host_or_its_path(slow, mbit, blamed):
    nodes = [Node(number, name, Identity(name, name, "")) for number, name in enumerate("abcd")]
    flows = [
        Flow(a, b, 125_000 * (mbit if slow and set(slow) <= {a.name, b.name} else 25_000), 1e-4)
        for a, b in itertools.permutations(nodes, 2)
    ]
    found = slow_flows(flows, links_of(flows), dict.fromkeys(nodes, HostSetup({}, {}, 2**22)))
    assert [re.split("[.:]", text)[0] for text in found] == blamed


def test_a_probe_does_not_take_another_host_at_that_address_for_the_one_it_wants():
    with Responder(Address(LOOPBACK, 0), "ours") as responder:
        address = Address(LOOPBACK, responder.port)
        with open_probe(address, "ours") as probe:
            assert probe.seen_from == LOOPBACK
        with pytest.raises(ConnectionError, match="another machine"), open_probe(address, "else"):
            pass


@pytest.mark.parametrize("fault", ["another key", "repeated", "sent back"])
def test_a_detached_jobs_messages_are_secret_and_only_the_next_genuine_one_is_taken(fault):
    ours, theirs = socket.socketpair()
    with ours, theirs:
        agent = AgentChannel(theirs.fileno(), theirs.fileno(), bytes(32), is_agent=True)
        key = bytes([fault == "another key"] * 32)
        AgentChannel(ours.fileno(), ours.fileno(), key, is_agent=fault == "sent back").send("a secret")
        data = theirs.recv(1000, socket.MSG_PEEK)
        assert b"secret" not in data
        if fault == "repeated":
            assert agent.receive(10) == ["a secret"]
            ours.sendall(data)
        with pytest.raises(ConnectionError, match="no message"):
            agent.receive(10)
