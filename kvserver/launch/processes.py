"""Starts child processes that cannot outlive their parent, and reads a new server's address."""

import contextlib
import os
import select
import signal
import subprocess
import sys
import time
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, Protocol

from kvserver.errors import KVStoreError, ServerLost, Timeout
from kvserver.transport.address import Address

Process = subprocess.Popen[bytes]

READY_PREFIX = "listening on "
SERVE = (sys.executable, "-m", "kvserver", "serve")
_SERVER_START_S = 120.0
_POLL_S = 0.02


class Pollable(Protocol):
    def poll(self) -> int | None: ...


class Children:
    """Each child leads a process group, so that ending it also ends what it has started."""

    def __init__(self) -> None:
        self._running: list[Process] = []
        reaper = [sys.executable, "-I", "-S", str(Path(__file__).with_name("reaper.py"))]
        self._reaper = subprocess.Popen(reaper, stdin=subprocess.PIPE, bufsize=0, start_new_session=True)

    def start(self, command: Iterable[str], env: Mapping[str, str], **options: Any) -> Process:
        command = list(command)
        try:
            child = subprocess.Popen(command, env={**os.environ, **env}, start_new_session=True, **options)
        except OSError as error:
            hint = ". To run a script, put `python` before it." if command[0].endswith(".py") else ""
            raise KVStoreError(f"cannot run {command[0]!r}: {error.strerror}{hint}") from None
        self._running.append(child)
        self._tell_reaper(f"+{child.pid}")
        return child

    def close(self, grace_s: float) -> None:
        """Send SIGTERM to those that still run, and SIGKILL after `grace_s`."""
        signal_all(self._running, signal.SIGTERM)
        wait_all(self._running, grace_s)
        for child in self._running.copy():
            self.end(child)
        self._reaper.communicate()

    def end(self, child: Process) -> None:
        """Kill the child's process group, even if the child has exited: DataLoader processes may remain."""
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(child.pid, signal.SIGKILL)
        child.wait()
        with contextlib.suppress(ValueError):  # Another thread has ended it too.
            self._running.remove(child)
            self._tell_reaper(f"-{child.pid}")

    def _tell_reaper(self, line: str) -> None:
        assert self._reaper.stdin is not None
        self._reaper.stdin.write(line.encode() + b"\n")


def cores() -> int:
    """The number of cores that this process and its children may use."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def signal_all(children: Iterable[Process], number: int) -> None:
    for child in children:
        if child.poll() is None:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(child.pid, number)


def wait_all(children: Sequence[Pollable], timeout_s: float) -> None:
    """Return when all have ended, or the time is up."""
    deadline_s = time.monotonic() + timeout_s
    while any(child.poll() is None for child in children) and time.monotonic() < deadline_s:
        time.sleep(_POLL_S)


def read_address(server: Process, timeout_s: float = _SERVER_START_S) -> Address:
    """Wait for a server to print its address. Its standard output must be a pipe."""
    assert server.stdout is not None
    with server.stdout:
        # Not `select`, which fails in a worker that has over a thousand files open.
        output = select.poll()
        output.register(server.stdout, select.POLLIN)
        timeout_s = min(timeout_s, _SERVER_START_S)
        if not output.poll(timeout_s * 1000):
            raise Timeout(f"a server did not start within {timeout_s:g} s")
        line = server.stdout.readline().decode()
    if not line.startswith(READY_PREFIX):
        raise ServerLost("a server did not start; its own message is above")
    return Address.parse(line.removeprefix(READY_PREFIX))
