"""The process that stands for a launcher on another machine. What it starts ends when its connection does."""

import contextlib
import functools
import os
import socket
import struct
import subprocess
import sys
import threading
from concurrent.futures import Future, wait
from typing import IO, Any, NoReturn

from kvserver.background import on_daemon_thread
from kvserver.errors import KVStoreError
from kvserver.launch.machine import Machine
from kvserver.launch.processes import Process
from kvserver.launch.remote.channel import AgentChannel
from kvserver.limits import KIB, SHUTDOWN_GRACE_S
from kvserver.wire.control import Fail

STDIN, STDOUT, STDERR = 0, 1, 2
# How long the two sides of a detached job wait for each other's next step.
HAND_OVER_S = 150.0
HOST_NUMBER = struct.Struct("!I")
"""What a detached agent sends first, so that its launcher knows which key to try."""

_OUTPUT_BYTES = 64 * KIB
# Processes block once so many pieces of their output have yet to be printed, as they would on a full pipe.
_UNPRINTED_MAX = 32
# A process's last words should come before the news of its exit, but its children may hold its pipes.
_LAST_OUTPUT_S = 0.5


class Agent(Machine):
    def __init__(self, channel: AgentChannel) -> None:
        super().__init__(_login_address(), self._watch_process)
        self._channel = channel
        self._room = threading.Semaphore(_UNPRINTED_MAX)
        self._is_clearing = False
        self._watchers: list[Future[None]] = []
        self._detached: list[tuple[socket.socket, AgentChannel]] = []

    def serve(self, silence_s: float) -> NoReturn:
        os.environ.setdefault("PYTHONUNBUFFERED", "1")
        self._channel.start_heartbeats()
        with contextlib.suppress(OSError):
            kind = ""
            while kind != "goodbye":
                kind, *fields = self._channel.receive(silence_s)
                if kind == "call":
                    on_daemon_thread(functools.partial(self._answer, *fields))
                elif kind == "printed":
                    self._room.release()
        super().clear(0)
        os._exit(0)  # Threads may be stuck in writes to the lost launcher.

    def clear(self, grace_s: float) -> None:
        """Also send the rest of all output."""
        super().clear(grace_s)
        # What is left is bounded by the pipes, so it need not wait for room.
        self._is_clearing = True
        wait(self._watchers, SHUTDOWN_GRACE_S)
        self._is_clearing, self._watchers = False, []

    def start_detached(self, module: str, order: Any, log: str = os.devnull) -> str:
        """Run a module in a process that outlives us, send it `order`, and return its log's full path."""
        ours, theirs = socket.socketpair()
        try:
            with theirs, open(log, "ab") as output:
                streams: dict[str, Any] = {"stdin": theirs, "stdout": output, "stderr": output}
                subprocess.Popen([sys.executable, "-m", module], start_new_session=True, **streams)
        except OSError as error:
            raise KVStoreError(f"cannot write {os.path.abspath(log)}: {error.strerror}") from None
        self._detached.append((ours, AgentChannel(ours.fileno(), ours.fileno())))
        self._detached[-1][1].send(order)
        return os.path.abspath(log)

    def hear_from_detached(self) -> list[Any]:
        """The next message from the first process that was detached here."""
        return self._detached[0][1].receive(HAND_OVER_S)

    def _answer(self, serial: int, method: str, arguments: list[Any], options: dict[str, Any]) -> None:
        try:
            self._channel.send("result", serial, getattr(self, method)(*arguments, **options))
        except Exception as error:
            self._channel.send("error", serial, *Fail.of(error))

    def _watch_process(self, number: int, process: Process, label: str, is_worker: bool) -> None:
        # A server's standard output has only its address.
        pipes = {STDERR: process.stderr} | ({STDOUT: process.stdout} if is_worker else {})
        copies = [on_daemon_thread(functools.partial(self._copy, *pipe, label)) for pipe in pipes.items()]

        def report_exit() -> None:
            status = process.wait()
            wait(copies, _LAST_OUTPUT_S)
            self._channel.send("exit", number, status)

        self._watchers += *copies, on_daemon_thread(report_exit)

    def _copy(self, descriptor: int, pipe: IO[bytes] | None, label: str) -> None:
        """Send whole lines, each with the label. A carriage return ends one too, as in a progress bar."""
        assert pipe is not None
        prefix, rest, data = f"[{label}] ".encode(), b"", b"."
        with pipe:
            while data:
                data = os.read(pipe.fileno(), _OUTPUT_BYTES)
                lines, rest = (rest + data).splitlines(keepends=True), b""
                if lines and not lines[-1].endswith((b"\n", b"\r")):
                    rest = lines.pop()
                if rest and (not data or len(rest) >= _OUTPUT_BYTES):
                    lines, rest = [*lines, rest + b"\n"], b""
                if lines:
                    while not (self._room.acquire(timeout=_LAST_OUTPUT_S) or self._is_clearing):
                        pass
                    self._channel.send("output", descriptor, b"".join(prefix + line for line in lines))


def serve_login(silence_s: float) -> NoReturn:
    """Serve the launcher at the other end of ssh's standard input and output."""
    channel = AgentChannel(os.dup(STDIN), os.dup(STDOUT))
    os.dup2(STDERR, STDOUT)  # A stray `print` must not end up among the messages.
    Agent(channel).serve(silence_s)


def _serve_detached() -> NoReturn:
    """Connect to a detached launcher, and serve it."""
    (host, port, number, key, silence_s), *_ = AgentChannel(STDIN, STDIN).receive(HAND_OVER_S)
    connection = socket.create_connection((host, port), silence_s)
    connection.settimeout(None)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    connection.sendall(HOST_NUMBER.pack(number))
    Agent(AgentChannel(connection.fileno(), connection.fileno(), key, is_agent=True)).serve(silence_s)


def _login_address() -> str:
    """The address at which ssh reached this machine, unless that was loopback."""
    address = "".join(os.environ.get("SSH_CONNECTION", "").split()[2:3]).removeprefix("::ffff:")
    return "" if address == "::1" or address.startswith("127.") or "%" in address else address


if __name__ == "__main__":
    _serve_detached()
