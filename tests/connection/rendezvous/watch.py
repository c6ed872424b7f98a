"""Seeing the embedded servers from outside."""

import contextlib
import os
import socket

import psutil

from tests.jobs import eventually

TAG = "LAUNCHER_TEST_TAG"
"""A variable that every process of one test inherits."""


def processes(tag=None):
    tag = tag or os.environ[TAG]
    found = []
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error):
            if process.environ().get(TAG) == tag and process.pid != os.getpid():
                found.append(process)
    return found


def servers(tag=None):
    found = []
    for process in processes(tag):
        with contextlib.suppress(psutil.Error):
            if process.cmdline()[1:4] == ["-m", "kvserver", "serve"]:
                found.append(process)
    return found


def assert_servers_end():
    eventually(lambda: not servers(), "the embedded servers end")


def listening(process):
    """Also for a process in another network namespace, which psutil would not see."""
    inodes = set()
    for link in os.scandir(f"/proc/{process.pid}/fd"):
        with contextlib.suppress(FileNotFoundError):
            inodes.add(os.readlink(link))
    with open(f"/proc/{process.pid}/net/tcp") as table:
        rows = [line.split() for line in table]
    addresses = [row[1].split(":") for row in rows if row[3] == "0A" and f"socket:[{row[9]}]" in inodes]
    return sorted([socket.inet_ntoa(bytes.fromhex(host)[::-1]), int(port, 16)] for host, port in addresses)


def describe_servers():
    """Those that listen. The servers of an earlier attempt may still be on their way out."""
    found = []
    for server in servers():
        with contextlib.suppress(psutil.Error, OSError):
            if addresses := listening(server):
                found.append(
                    {
                        "listening": addresses,
                        "cores": server.cpu_affinity(),
                        "has_torch": any("libtorch" in part.path for part in server.memory_maps()),
                        "command": " ".join(server.cmdline()),
                        "token": server.environ()["KV_TOKEN"],
                    }
                )
    return found


def free_ports(count=1):
    """The first of a run of free ports, below those that the kernel hands out by itself."""
    for first in range(20000 + os.getpid() % 1000 * 10, 32000):
        with contextlib.suppress(OSError), contextlib.ExitStack() as held:
            for port in range(first, first + count):
                held.enter_context(socket.create_server(("127.0.0.1", port)))
            return first
    raise AssertionError("no free ports")
