"""The memory that peers without the token can make a server hold: `python -m benchmarks.strangers`.

It starts a server of its own on loopback. Each connection sends all but the last byte of the largest frame
that the port allows, and stays open.
"""

import contextlib
import resource
import socket
import struct
import time
from pathlib import Path

from kvserver.launch.servers import LocalServers
from kvserver.limits import CONTROL_FRAME_BYTES_MAX, DATA_FRAME_BYTES_MAX, KIB
from kvserver.transport.address import Address

CONNECTIONS = 1000
WORKERS = 4


def peak_mib(pid: int) -> float:
    status = Path(f"/proc/{pid}/status").read_text()
    return int(status.partition("VmHWM:")[2].split()[0]) / KIB


def unfinished_handshake(mechanism: bytes, frame_bytes: int) -> bytes:
    greeting = b"\xff" + bytes(8) + b"\x7f\x03\x01" + mechanism.ljust(52, b"\0")
    return greeting + struct.pack(">BQ", 0x06, frame_bytes) + bytes(frame_bytes - 1)


def main() -> None:
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    with LocalServers(WORKERS, 1) as job, contextlib.ExitStack() as held:
        while not (status := job.status()) or not status["servers"]:
            time.sleep(0.1)
        pid = job.processes[0].pid
        before_mib = peak_mib(pid)
        for address, data in (
            (job.address, unfinished_handshake(b"CURVE", CONTROL_FRAME_BYTES_MAX)),
            (status["servers"][0]["address"], unfinished_handshake(b"PLAIN", DATA_FRAME_BYTES_MAX)),
        ):
            for _ in range(CONNECTIONS):
                connection = held.enter_context(socket.create_connection(Address.parse(address)))
                with contextlib.suppress(ConnectionError):
                    connection.sendall(data)
        assert job.status() is not None, "the server no longer answers"
        grown_mib = peak_mib(pid) - before_mib
        print(f"{CONNECTIONS:,} connections to each port: the server's peak grew by {grown_mib:.0f} MiB")


if __name__ == "__main__":
    main()
