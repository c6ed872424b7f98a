"""`kvserver serve`: how a job comes together, and whom it turns away."""

import gc
import socket
import threading
from pathlib import Path

import numpy as np
import pytest
import torch
import zmq
from zmq.utils.monitor import recv_monitor_message

import kvserver
import kvstore
from kvserver.cli import main
from kvserver.launch.processes import read_address
from kvserver.transport.address import Address
from kvserver.transport.auth import CurveKeys
from tests.jobs import (
    FORK,
    KVSERVER,
    PATIENCE_S,
    Job,
    eventually,
    finish,
    logged,
    successes,
    time_out_once_logged,
)

ANY_PORT = "--bind=127.0.0.1:0"


def take_part(**options):
    with kvstore.create(**{"timeout": PATIENCE_S / 2, **options}) as kv:
        return kv.rank, kv.pushpull("w", np.ones(100_000)).mean()


def has_ipv6():
    try:
        socket.create_server(("::1", 0), family=socket.AF_INET6).close()
    except OSError:
        return False
    return True


@pytest.mark.parametrize(
    ("bind", "host", "typed"),
    [
        (":0", "127.0.0.1", " tcp://127.0.0.1:{} "),
        ("localhost:0", "127.0.0.1", "localhost:{}"),
        pytest.param(
            "[::1]:0", "::1", "[::1]:{}", marks=pytest.mark.skipif(not has_ipv6(), reason="no IPv6")
        ),
    ],
)
def test_servers_print_one_line_and_exit_0_with_their_job(site, bind, host, typed):
    first = site.start(*KVSERVER, "serve", "--bind", bind, "--workers=2", "--servers=2", bufsize=0)
    line = first.stdout.readline().decode()
    port = int(line.rpartition(":")[2])
    assert line == f"listening on {Address(host, port)}\n"
    address = typed.format(port)
    second, _ = site.serve("--join", address)
    # The argument wins over the variable, and the worker without a rank gets the one that is left.
    ranked = site.spawn(lambda: take_part(address=address, rank=0), KV_RANK="1")
    unranked = site.spawn(take_part, KV_ADDRESS=address)
    assert [ranked.outcome(), unranked.outcome()] == [(0, 2), (1, 2)]
    for result in map(finish, (first, second)):
        assert (result.returncode, result.stdout, result.stderr) == (0, "", "")


def test_processes_start_in_any_order_and_say_what_they_wait_for(site):
    _, address = site.reserve()
    waiting, resolves = FORK.Event(), FORK.Event()

    def early():
        look_up = socket.getaddrinfo

        def slow_dns(host, *arguments, **options):
            if host == "coordinator.invalid" and not resolves.is_set():
                raise socket.gaierror(socket.EAI_NONAME, "Name or service not known")
            return look_up("127.0.0.1", *arguments, **options)

        socket.getaddrinfo = slow_dns
        lines = logged(lambda _: waiting.set())
        return take_part(address=f"coordinator.invalid:{address.port}"), lines[0]

    worker = site.spawn(early)
    joiner = site.start(*KVSERVER, "serve", "--join", address)
    assert f"waiting for the coordinator at {address}" in joiner.stderr.readline().decode()
    assert waiting.wait(PATIENCE_S)
    site.serve("--bind", address, "--workers=1", "--servers=2")
    read_address(joiner)
    resolves.set()
    [(result, line)] = successes([worker.outcome()])
    assert result == (0, 1)
    assert f"coordinator.invalid:{address.port} (Name or service not known); retrying" in line
    assert finish(joiner).returncode == 0


def test_waiting_for_a_coordinator_has_a_limit(site, caplog):
    _, address = site.reserve()
    with pytest.raises(kvstore.Timeout, match=rf"{address} within 0\.\d+ s: Connection refused"):
        kvstore.create(address=str(address), timeout=0.2)
    assert main(["serve", "--join", str(address), "--timeout=0.2"]) == 1
    assert f"Timeout: no coordinator answered at {address}" in caplog.text


def test_a_server_that_cannot_start_leaves_no_socket_to_the_cycle_collector(site):
    """The collector would wait for ever in the context's finalizer, at some later and random time."""
    holder, taken = site.reserve()
    holder.listen()
    _, closed = site.reserve()

    def body():
        gc.disable()
        refused = ["--bind=0.0.0.0:0"], [f"--bind={taken}"], [ANY_PORT, f"--data-port={taken.port}"]
        codes = [main(["serve", "--workers=1", *flags]) for flags in refused]
        codes.append(main(["serve", f"--join={closed}", "--timeout=0.01"]))
        return codes, {one.closed for one in gc.get_objects() if type(one) is zmq.Context}

    assert site.spawn(body).outcome() == ([1] * 4, {True})


def test_a_forming_job_turns_away_misfits_and_outlives_those_who_give_up():
    def refusal(rank, **options):
        return repr(job.spawn(lambda: take_part(**options), rank).outcome())

    def impatient():
        time_out_once_logged("1 of 2 workers")
        take_part()

    def joined(count):
        eventually(lambda: len(job.status()["workers"]) == count, f"{count} workers wait")

    with Job(2) as job:
        assert "Timeout('the wait for 1 of 2 workers (rank 1) to join" in repr(
            job.spawn(impatient, 0).outcome()
        )
        joined(0)
        killed = job.spawn(take_part, 0)
        joined(1)
        killed.kill()
        joined(0)
        first = job.spawn(take_part, 0)
        joined(1)
        assert f"Mismatch('rank 0 is already taken by pid {first.process.pid} " in refusal(0)
        assert "Mismatch('rank 2 is out of range" in refusal(2)
        assert "Mismatch('this worker has deterministic=True" in refusal(1, deterministic=True)
        assert [job.spawn(take_part, 1).outcome(), first.outcome()] == [(1, 2), (0, 2)]


def test_a_running_job_turns_away_strangers_and_goes_on(site, monkeypatch):
    running, visited = FORK.Event(), FORK.Event()

    def body(kv):
        kv.init("w", np.ones(3))
        running.set()
        visited.wait(PATIENCE_S)
        return kv.pushpull("w", np.ones(3), weight=2).tolist()

    def other_version():
        monkeypatch.setattr("kvserver.wire.framing.BANNER", b"kvserver 0.0.1 (protocol 0)")
        take_part()

    with Job(1) as job:
        [worker] = job.start(body)
        assert running.wait(PATIENCE_S)
        address, data = job.servers.address, job.status()["servers"][0]["address"]

        assert "the job is full" in str(job.spawn(take_part, 0).outcome())
        late = site.run("serve", "--join", address, "--max-memory=1G", env=job.servers.env(0))
        assert (late.returncode, "does not count memory" in late.stderr) == (1, True)

        for token in ("wrong", ""):
            error = job.spawn(take_part, 0, KV_TOKEN=token).outcome()
            assert type(error) is kvstore.AuthError
            assert f"{address} has a different token" in str(error)
        stranger = site.run("serve", "--join", address, env={"KV_TOKEN": "wrong"})
        assert (stranger.returncode, "AuthError" in stranger.stderr) == (1, True)

        error = job.spawn(other_version, 0).outcome()
        assert type(error) is kvstore.Mismatch
        assert "kvserver 0.0.1" in str(error)
        assert f"kvserver {kvserver.__version__}" in str(error)

        assert "is a server's data port" in str(job.spawn(take_part, 0, KV_ADDRESS=data).outcome())
        for port in (address, data):
            with socket.create_connection(Address.parse(port)) as browser:
                browser.sendall(b"GET / HTTP/1.1\r\n\r\n" * 10)

        visited.set()
        assert worker.outcome() == [2, 2, 2]
        assert job.exit_codes() == [0]


def test_wrong_credentials_are_refused_in_the_handshake():
    def handshake(address, **options):
        with zmq.Context() as context, context.socket(zmq.DEALER) as peer:
            for name, value in {"linger": 0, **options}.items():
                setattr(peer, name, value)
            events = zmq.EVENT_HANDSHAKE_SUCCEEDED | zmq.EVENT_HANDSHAKE_FAILED_AUTH
            with peer.get_monitor_socket(events) as monitor:
                peer.connect(f"tcp://{address}")
                assert monitor.poll(PATIENCE_S * 1000)
                return recv_monitor_message(monitor)["event"]

    with Job(1) as job:
        data = eventually(lambda: job.status()["servers"], "the server joins")[0]["address"]
        assert (
            handshake(data, plain_username=b"0", plain_password=b"wrong") == zmq.EVENT_HANDSHAKE_FAILED_AUTH
        )
        # CURVE by itself would admit whoever knows the server's public key.
        server_key = zmq.curve_public(CurveKeys.derive(job.servers.token).server_secret)
        public, secret = zmq.curve_keypair()
        keys = {"curve_serverkey": server_key, "curve_publickey": public, "curve_secretkey": secret}
        assert handshake(job.servers.address, **keys) == zmq.EVENT_HANDSHAKE_FAILED_AUTH
        assert job.spawn(take_part, 0).outcome() == (0, 1)


def test_a_token_file_serves_as_the_variable_does(site, tmp_path):
    (tmp_path / "token").write_bytes(b"\xef\xbb\xbfsesame\r\n")
    server, address = site.serve(ANY_PORT, "--workers=1", "--token-file", tmp_path / "token")
    assert type(site.spawn(take_part, KV_ADDRESS=address).outcome()) is kvstore.AuthError
    assert site.spawn(take_part, KV_ADDRESS=address, KV_TOKEN="sesame").outcome() == (0, 1)
    assert "sesame" not in finish(server).stderr


def test_off_loopback_a_token_is_required(site):
    result = site.run("serve", "--bind=0.0.0.0:0", "--workers=1")
    assert (result.returncode, result.stdout) == (1, "")
    assert "AuthError" in result.stderr
    assert "KV_TOKEN" in result.stderr


@pytest.mark.parametrize("flag", ["--bind=127.0.0.1:{}", "--data-port={}"])
def test_a_port_that_is_taken_is_named(site, flag):
    holder, address = site.reserve()
    holder.listen()
    result = site.run("serve", ANY_PORT, flag.format(address.port), "--workers=1")
    assert (result.returncode, result.stdout) == (1, "")
    assert result.stderr.endswith(f"cannot listen on {address}: Address already in use\n")
    assert "Traceback" not in result.stderr


def test_another_service_at_the_address_is_a_prompt_error(site):
    holder, address = site.reserve()
    holder.listen()

    def answer():
        with holder.accept()[0] as connection:
            connection.recv(100)
            connection.sendall(b"HTTP/1.1 400 Bad Request\r\n\r\n")

    threading.Thread(target=answer, daemon=True).start()
    with pytest.raises(kvstore.ServerLost, match=f"{address} is not a kvserver"):
        kvstore.create(address=str(address), timeout=PATIENCE_S / 2)


def test_a_data_port_that_cannot_be_reached_is_named_with_the_remedy(site):
    _, closed = site.reserve()
    _, address = site.serve(ANY_PORT, "--workers=1", "--advertise", closed)
    error = site.spawn(take_part, KV_ADDRESS=address, KV_SHM="0").outcome()
    assert type(error) is kvstore.ServerLost
    assert f"cannot connect to server 0 at {closed}" in str(error)
    assert "--advertise" in str(error)


@pytest.mark.skipif(not Path("/proc/self/maps").exists(), reason="needs /proc")
def test_a_server_that_only_sums_never_loads_torch(site):
    process, address = site.serve(ANY_PORT, "--workers=1")

    def body():
        with kvstore.create(address=address, timeout=PATIENCE_S / 2) as kv:
            for dtype in (torch.float32, torch.bfloat16):
                kv.pushpull(str(dtype), torch.ones(100_000, dtype=dtype), op="mean")
            return [Path(f"/proc/{pid}/maps").read_text() for pid in ("self", process.pid)]

    [(worker, server)] = successes([site.spawn(body).outcome()])
    assert "libtorch" in worker
    assert "libtorch" not in server
