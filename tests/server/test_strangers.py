"""What peers without the token, and messages that no correct peer sends, can do to a server."""

import contextlib
import socket
import struct

import msgpack
import numpy as np
import psutil
import pytest
import zmq

import kvstore
from kvserver.core.link.resumption import Conversation
from kvserver.errors import ProtocolError
from kvserver.limits import CONTROL_FRAME_BYTES_MAX, DATA_FRAME_BYTES_MAX, MIB, UNAUTHENTICATED_MAX
from kvserver.observe.status import fetch_status
from kvserver.transport.address import Address
from kvserver.transport.auth import CurveKeys
from kvserver.transport.cipher import Cipher
from kvserver.wire.control import AskStatus, Fail, Gather, JobSettings, Leave, Status, Stop
from kvserver.wire.framing import BANNER, decode_control, encode_control
from tests.jobs import FORK, PATIENCE_S, SOCKETS_ONLY, eventually, finish, successes

TOKEN = "sesame"


class Visited:
    """A job of one worker, which holds a key while the test pays its visit."""

    def __init__(self, site, *flags):
        env = {"KV_TOKEN": TOKEN, **SOCKETS_ONLY}
        self._server, address = site.serve("--bind=127.0.0.1:0", "--workers=1", *flags, env=env)
        running, self._over = FORK.Event(), FORK.Event()

        def body():
            with kvstore.create(address=address, timeout=PATIENCE_S / 2) as kv:
                kv.init("w", np.arange(3.0))
                running.set()
                self._over.wait(PATIENCE_S)
                return kv.pull("w").tolist(), kv.pushpull("w", np.ones(3), weight=2).tolist()

        self._worker = site.spawn(body, **env)
        assert running.wait(PATIENCE_S)
        self.control = Address.parse(address)
        self.data = Address.parse(fetch_status(self.control, TOKEN)["servers"][0]["address"])
        self.process = psutil.Process(self._server.pid)

    def connections(self):
        return sum(one.status != psutil.CONN_LISTEN for one in self.process.net_connections())

    def finish(self):
        """Check that the job is unharmed, and return the server's log."""
        self._over.set()
        assert successes([self._worker.outcome()]) == [([0, 1, 2], [2, 2, 2])]
        result = finish(self._server)
        assert result.returncode == 0, result.stderr
        return result.stderr


def greeting(mechanism):
    return b"\xff" + bytes(8) + b"\x7f\x03\x01" + mechanism.ljust(52, b"\0")


def frame_start(size, flags=0x04):
    """Of a command, unless the flags say otherwise."""
    return struct.pack(">BQ", flags | 0x02, size)


def sent(site, address, data):
    connection = site.enter_context(socket.create_connection(address, PATIENCE_S / 2))
    with contextlib.suppress(ConnectionError):
        connection.sendall(data)
    return connection


def read_to_the_end(connection):
    data = b""
    with contextlib.suppress(ConnectionError):
        while more := connection.recv(4096):
            data += more
    return data


@pytest.mark.parametrize("flags", [(), ("--encrypt",)], ids=["plain", "encrypted"])
def test_strangers_are_hung_up_on_and_only_a_few_can_linger(site, flags):
    job = Visited(site, *flags)
    ports = [(job.control, b"CURVE", CONTROL_FRAME_BYTES_MAX)]
    ports.append((job.data, b"CURVE" if flags else b"PLAIN", DATA_FRAME_BYTES_MAX))
    before = job.connections()

    for address, mechanism, frame_bytes in ports:
        for data in (
            b"GET / HTTP/1.1\r\n\r\n" * 10,
            greeting(b"NULL"),
            # The protocol's second version has no handshake at all.
            b"\xff" + bytes(8) + b"\x7f\x01\x05" + b"\x00\x010" + b"\x00\x05hello",
            greeting(mechanism) + frame_start(2 * frame_bytes),
            greeting(mechanism) + frame_start(2**62),
            greeting(mechanism) + (frame_start(1000, flags=0x01) + bytes(1000)) * 1000,
        ):
            assert len(read_to_the_end(sent(site, address, data))) <= len(greeting(mechanism))

    # Each of these leaves the largest frame that is allowed unfinished.
    for address, mechanism, frame_bytes in ports:
        data = greeting(mechanism) + frame_start(frame_bytes) + bytes(frame_bytes - 1)
        crowd = [sent(site, address, data) for _ in range(4 * UNAUTHENTICATED_MAX)]
        for connection in crowd[: 2 * UNAUTHENTICATED_MAX]:
            read_to_the_end(connection)
    eventually(lambda: job.connections() <= before + 2 * UNAUTHENTICATED_MAX + 2, "the crowd is cut down")
    assert fetch_status(job.control, TOKEN)["state"] == "running"

    log = job.finish()
    assert "refused a connection" in log
    assert "does not speak this protocol" in log
    assert "too many have connected" in log
    assert len(log.splitlines()) < 40


def test_many_workers_can_connect_at_once_and_a_crowd_of_strangers_displaces_none(site):
    workers = UNAUTHENTICATED_MAX + 4
    server, address = site.serve("--bind=127.0.0.1:0", f"--workers={workers}")
    joined, visited = FORK.Barrier(workers + 1), FORK.Event()

    def body():
        with kvstore.create(address=address, timeout=PATIENCE_S / 2, heartbeat_timeout=60) as kv:
            kv.pushpull("first", np.ones(1))
            joined.wait(PATIENCE_S)
            visited.wait(PATIENCE_S)
            return kv.pushpull("w", np.ones(1)).item()

    team = [site.spawn(body, **SOCKETS_ONLY) for _ in range(workers)]
    joined.wait(PATIENCE_S)
    control = Address.parse(address)
    for port in (control, Address.parse(fetch_status(control, "")["servers"][0]["address"])):
        crowd = [sent(site, port, b"") for _ in range(4 * workers)]
        read_to_the_end(crowd[0])
    visited.set()

    assert successes([worker.outcome() for worker in team]) == [workers] * workers
    assert finish(server).returncode == 0


def test_bad_control_messages_are_refused_and_logged_and_outsiders_command_nothing(site):
    job = Visited(site)
    good = encode_control(Gather(0, (), "barrier", "", b"payload"))

    with zmq.Context() as context, context.socket(zmq.DEALER) as peer:
        peer.linger, peer.rcvtimeo = 0, PATIENCE_S * 1000
        CurveKeys.derive(TOKEN).dial(peer)
        peer.connect(job.control.endpoint)
        orders = Fail("ServerLost", "stop"), Stop(), Leave()
        for frames in ([encode_control(JobSettings(False))], [b"hello"], [good[:-3]]):
            peer.send_multipart(frames)
        for frames in ([BANNER + b"\n" + msgpack.packb([999])], [good] * 3, [good]):
            peer.send_multipart(frames)
        peer.send(b"kvserver 0.0.1 (protocol 0)\n" + good)
        conversation = Conversation(lambda *frames: peer.send_multipart(frames))
        for message in (*orders, AskStatus()):
            conversation.send(encode_control(message))
        assert type(decode_control(peer.recv())) is JobSettings
        assert peer.recv() == BANNER + b"\n"
        answer = decode_control(peer.recv_multipart()[0])
        assert (type(answer), answer.job["state"]) == (Status, "running")

    reasons = (
        "not from kvserver",
        "malformed msgpack",
        "malformed message (999,)",
        "3 frames",
        "no number",
        "0.0.1",
    )
    for line, reason in zip(job.finish().splitlines(), reasons, strict=True):
        assert line.startswith("kvserver serve: [server 0] refused")
        assert reason in line


@pytest.mark.parametrize(
    "spoil",
    [
        lambda header, payload: [header[:-1], payload],
        lambda header, payload: [header, payload[:-4]],
        lambda header, payload: [header],
        lambda header, payload: [b"\xc1" * 100],
    ],
    ids=["short header", "short payload", "no payload", "noise"],
)
def test_a_members_bad_batch_ends_the_job_with_a_named_error_and_no_crash(site, spoil):
    server, address = site.serve("--bind=127.0.0.1:0", "--workers=1")

    def body():
        with kvstore.create(address=address, timeout=PATIENCE_S / 2) as kv:
            kv.init("w", np.zeros(4096))
            seal = Cipher.seal
            Cipher.seal = lambda cipher, parts: seal(cipher, spoil(*parts) if parts[1:] else parts)
            kv.pushpull("w", np.ones(4096))

    error = site.spawn(body, **SOCKETS_ONLY).outcome()
    assert type(error) is ProtocolError
    assert "refused a message on data connection 0" in str(error)
    result = finish(server)
    assert result.returncode == 1
    assert "refused a message" in result.stderr
    assert "Traceback" not in result.stderr


def test_messages_larger_than_a_frame_arrive_whole(site):
    _, address = site.serve("--bind=127.0.0.1:0", "--workers=1")
    # Each segment is opened by its key's name, and so many such names make a header of several frames.
    names = [f"{number:04}" * 1000 for number in range(2 * DATA_FRAME_BYTES_MAX // 4000)]

    def body():
        with kvstore.create(address=address, timeout=PATIENCE_S / 2) as kv:
            values = [np.full(4097, number % 50, np.int8) for number in range(len(names))]
            sums = kv.pushpull(names, values, weight=2)
            blob = bytes(range(256)) * (MIB // 256)
            return [set(one.tolist()) for one in sums], kv.broadcast_object(blob) == blob

    [(sums, same)] = successes([site.spawn(body, **SOCKETS_ONLY).outcome()])
    assert sums == [{2 * (number % 50)} for number in range(len(names))]
    assert same
