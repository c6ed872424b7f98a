"""A server of several processes is one server to its users."""

import re
import signal
import socket
import urllib.request

import numpy as np
import psutil
import pytest
import torch

import kvstore
from kvserver.cli import main
from kvserver.core.placement import slots
from kvserver.launch.shards import link_mbit, shards_for
from kvserver.limits import MIB, PROCESS_BYTES
from kvserver.observe.status import fetch_status
from kvserver.transport.address import Address
from kvserver.wire.keys import Spec
from tests.core.coordinators import new_placer
from tests.jobs import PATIENCE_S, Job, alive, eventually, finish, successes

ANY_PORT = "--bind=127.0.0.1:0"
VALUES = 2_000_000


def shards_of(server, count):
    def found():
        shards = [child for child in psutil.Process(server.pid).children() if "--shard-of" in child.cmdline()]
        return len(shards) == count - 1 and sorted(shards, key=lambda shard: shard.pid)

    return eventually(found, "the shards start")


def await_end(processes):
    eventually(lambda: not any(map(alive, processes)), "the shards end")


def worker(site, address, body):
    def run():
        with kvstore.create(address=address, timeout=PATIENCE_S / 2) as kv:
            return body(kv)

    return site.spawn(run)


def test_servers_with_different_numbers_of_shards_hold_equal_shares_and_end_together(site, tmp_path):
    first, address = site.serve(ANY_PORT, "--workers=2", "--servers=2", "--shards=3", "--metrics-port=0")
    second, _ = site.serve("--join", address, env={"KV_SHARDS": "2"})
    metrics = re.search(r"http://\S+", first.stderr.readline().decode())[0]
    shards = shards_of(first, 3) + shards_of(second, 2)

    def rows():
        servers = fetch_status(Address.parse(address), "")["servers"]
        return [(one["index"], one["shards"], round(one["received_bytes"] / 1e6)) for one in servers]

    def received():
        page = urllib.request.urlopen(metrics, timeout=PATIENCE_S).read().decode()
        return round(float(re.search(r"^kvserver_received_bytes_total (\S+)", page, re.MULTILINE)[1]) / 1e6)

    def body(kv):
        assert np.array_equal(kv.pushpull("w", np.arange(VALUES)), 2 * np.arange(VALUES))
        if kv.is_main:
            eventually(lambda: rows() == [(0, 3, 16), (1, 2, 16)], "the status adds the shards up")
            eventually(lambda: received() == 16, "the metrics add the shards up")
        kv.barrier()
        trained = kv.scope("trained")
        trained.set_optimizer("sgd", lr=1, momentum=0.5)
        trained.init("table", torch.ones(VALUES, 2), sparse=True)
        trained.init("w", torch.zeros(VALUES))
        trained.push("w", torch.ones(VALUES))
        kv.save_checkpoint(tmp_path / "saved")
        trained.push("w", torch.ones(VALUES))
        kv.load_checkpoint(tmp_path / "saved")
        some = trained.row_sparse_pull("table", row_ids=torch.arange(0, VALUES, 1000))
        return trained.pushpull("w", torch.ones(VALUES)).unique().tolist(), some._values().sum().item()

    workers = [worker(site, address, body) for _ in range(2)]
    assert successes([one.outcome() for one in workers]) == [([-5], 4000)] * 2
    assert [(done.returncode, done.stdout) for done in map(finish, (first, second))] == [(0, "")] * 2
    await_end(shards)


def test_an_elastic_job_goes_on_with_shards(monkeypatch):
    def body(kv):
        assert kv.pushpull("w", torch.ones(VALUES)).unique().tolist() == [2]
        kv.barrier()
        if kv.rank:
            signal.raise_signal(signal.SIGKILL)
        return kv.pushpull("w", torch.ones(VALUES)).unique().tolist()

    monkeypatch.setenv("KV_SHARDS", "2")
    with Job(workers=2, workers_min=1) as job:
        assert [one.outcome() for one in job.start(body)] == [[1], None]
        assert job.exit_codes() == [0]


def test_a_shards_death_is_named(site):
    server, address = site.serve(ANY_PORT, "--workers=1", "--shards=2")

    def body(kv):
        shards_of(server, 2)[0].kill()
        while True:
            kv.pushpull("w", np.ones(VALUES))

    error = worker(site, address, body).outcome()
    assert isinstance(error, kvstore.ServerLost)
    assert "shard 1 of server 0" in str(error)
    assert finish(server).returncode == 1


def test_before_the_job_a_server_and_its_shards_do_not_outlive_each_other(site):
    first, address = site.serve(ANY_PORT, "--workers=1", "--servers=2", "--shards=2")
    second, _ = site.serve("--join", address, "--shards=3")
    orphans = shards_of(second, 3)
    second.kill()
    await_end(orphans)
    shards_of(first, 2)[0].kill()
    done = finish(first)
    assert done.returncode == 1
    assert "lost its shard 1 before the job had begun" in done.stderr


def test_a_server_too_many_is_refused_whole(site):
    first, address = site.serve(ANY_PORT, "--workers=1", "--shards=2")
    assert "the job is full" in site.run("serve", "--join", address, "--shards=2").stderr
    assert worker(site, address, lambda kv: kv.pushpull("w", np.ones(VALUES)).sum()).outcome() == VALUES
    assert finish(first).returncode == 0


def test_shards_take_the_ports_after_a_chosen_one(site):
    while True:
        _, address = site.reserve()
        holder = site.enter_context(socket.socket())
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        try:
            holder.bind((address.host, address.port + 1))
        except (OSError, OverflowError):
            continue
        break
    server, _ = site.serve(ANY_PORT, "--workers=1", "--shards=2", f"--data-port={address.port}")
    (shard,) = shards_of(server, 2)
    listening = eventually(
        lambda: [one for one in shard.net_connections() if one.status == "LISTEN"], "it binds"
    )
    assert [one.laddr.port for one in listening] == [address.port + 1]


def test_the_memory_limit_is_for_all_shards_together(site):
    _, address = site.serve(
        ANY_PORT, "--workers=1", "--shards=2", f"--max-memory={2 * PROCESS_BYTES + 40 * MIB}"
    )

    def body(kv):
        kv.init("fits", np.ones(VALUES, np.float32))
        kv.init("does not", np.ones(VALUES, np.float32))

    assert "'does not' of float32" in str(worker(site, address, body).outcome())


def test_the_coordinator_answers_while_its_server_is_busy(site, tmp_path, monkeypatch):
    (tmp_path / "held.py").write_text(
        "import pathlib, time\n"
        "def update(key, gradient, weight):\n"
        f"    folder = pathlib.Path({str(tmp_path)!r})\n"
        "    (folder / 'busy').touch()\n"
        "    while not (folder / 'over').exists():\n"
        "        time.sleep(0.01)\n"
        "    weight += gradient\n"
    )
    monkeypatch.chdir(tmp_path)
    _, address = site.serve(ANY_PORT, "--workers=1", "--updater=held:update")

    def body(kv):
        kv.init("w", torch.ones(3))
        handle = kv.pushpull("w", torch.ones(3), async_op=True)
        eventually((tmp_path / "busy").exists, "the server is busy")
        answer = kv.all_gather_object("heard")
        (tmp_path / "over").touch()
        return answer, handle.wait().tolist()

    assert successes([worker(site, address, body).outcome()]) == [(["heard"], [2, 2, 2])]


@pytest.mark.parametrize("seed", range(20))
def test_pieces_cover_each_key_once_and_load_a_servers_shards_evenly(seed):
    random, shards = np.random.default_rng(seed), [[0, 2, 4], [1, 3]]
    (placer, place), loads = new_placer(shards), [0] * 5
    placer.widely = bool(seed % 2)
    for name in range(100):
        spec = Spec(name, "float32", (int(10 ** random.uniform(0, 6)), 7), sparse=random.random() < 0.2)
        end = 0
        for piece in place(spec):
            assert piece.offset == end
            assert not spec.sparse or not end % 7
            end += piece.hi - piece.lo
            loads[piece.server] += piece.hi - piece.lo
        assert end == slots(spec)
    assert [load / sum(loads) for load in loads] == pytest.approx(
        [1 / 6, 1 / 4, 1 / 6, 1 / 4, 1 / 6], abs=0.02
    )


@pytest.mark.parametrize(
    ("cores", "mbit", "shards"),
    [(2, 100_000, 1), (64, 1000, 1), (8, 10_000, 2), (16, 100_000, 4), (192, 400_000, 8)],
)
def test_the_cores_and_the_link_decide(cores, mbit, shards):
    assert shards_for(cores, mbit) == shards


def test_the_link_is_the_fastest_real_card_that_tells(tmp_path):
    assert link_mbit(tmp_path) == 10_000
    for name, speed, real in [("eth0", 1000, True), ("eth1", -1, True), ("docker0", 10_000, False)]:
        (tmp_path / name / ("device" if real else "bridge")).mkdir(parents=True)
        (tmp_path / name / "speed").write_text(f"{speed}\n")
    assert link_mbit(tmp_path) == 1000


@pytest.mark.parametrize(
    ("flags", "complaint"),
    [
        ("--shards=0", "from 1 to 32"),
        ("--shards=3 --data-port=65534", "3 shards need as many ports"),
        ("--shards=2 --advertise=gateway:7000", "pass --data-port"),
    ],
)
def test_impossible_shards_are_explained(flags, complaint, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["serve", "--workers=1", *flags.split()])
    assert complaint in capsys.readouterr().err


def test_a_bad_number_in_the_environment_is_named(site):
    done = site.run("serve", "--workers=1", env={"KV_SHARDS": "many"})
    assert done.returncode == 1
    assert "KV_SHARDS must be a whole number from 1 to 32, not 'many'" in done.stderr
