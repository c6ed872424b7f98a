"""All that a launcher does on one machine. It calls this directly on its own, and through ssh on others."""

import contextlib
import itertools
import json
import os
import signal
import socket
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable
from typing import IO, Any, NamedTuple

from kvserver.errors import KVStoreError
from kvserver.launch.processes import SERVE, Children, Process, cores, read_address, signal_all
from kvserver.launch.shards import shards_asked_for, shards_for_this_machine
from kvserver.network.prober import Identity, Prober
from kvserver.observe.status import fetch_status
from kvserver.transport.address import Address
from kvserver.transport.auth import read_token


class Facts(NamedTuple):
    identity: Identity
    cores: int
    python: str


class Machine:
    """Its public methods take and return plain data, and may be called from several threads.

    Processes go by numbers, since a long job may see a pid twice.
    """

    def __init__(
        self, address: str = "", watch: Callable[[int, Process, str, bool], None] | None = None
    ) -> None:
        """`watch` must read each new process's output from pipes. It gets its number, it, its label, and
        whether it is a worker.

        Without it, processes share our output. `address` is as for `Prober`.
        """
        self._prober = Prober(address)
        self._watch = watch
        self._lock = threading.Lock()
        self._numbers = itertools.count()
        self._processes: dict[int, Process] = {}
        self._children: Children | None = None
        self._journal: IO[bytes] | None = None
        self._journal_read_bytes = 0
        self._held = contextlib.ExitStack()

    def facts(self) -> Facts:
        return Facts(Identity.of_this_host(self._prober.address), cores(), sys.executable)

    def set_variables(self, variables: dict[str, str]) -> None:
        os.environ.update(variables)

    def probe(self, name: str, *arguments: Any) -> Any:
        return self._prober.requests[name](*arguments)

    def start_worker(
        self, command: list[str], env: dict[str, str], defaults: dict[str, str], label: str
    ) -> tuple[int, int]:
        """Return its number and its pid. `defaults` are variables that yield to those already set."""
        pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE} if self._watch else {}
        return self._start(command, {**defaults, **os.environ, **env}, label, True, **pipes)

    def start_server(
        self, flags: list[str], token: str, label: str, *, coordinates: bool, sharing: int, announces: bool
    ) -> tuple[int, int]:
        """`sharing` servers divide this machine's cores. With 0, the server chooses its number of shards.

        If it `announces` its address, call `await_address`.
        """
        flags = (
            [*flags, f"--shards={shards_asked_for() or shards_for_this_machine(sharing)}"]
            if sharing
            else flags
        )
        descriptors = []
        if coordinates:
            self._journal = self._journal or self._held.enter_context(tempfile.TemporaryFile(buffering=0))  # noqa: SIM115
            descriptors.append(self._journal.fileno())
        return self._start(
            [*SERVE, "--quiet", *flags, *(f"--journal={journal}" for journal in descriptors)],
            {"KV_TOKEN": token},
            label,
            False,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE if announces else subprocess.DEVNULL,
            pass_fds=descriptors,
        )

    def await_address(self, number: int) -> str:
        return str(read_address(self._processes[number]))

    def exit_status(self, number: int) -> int | None:
        return self._processes[number].poll()

    def send_signal(self, number: int, signal_number: int) -> None:
        signal_all([self._processes[number]], signal.Signals(signal_number))

    def end(self, number: int) -> int:
        """Kill a process and what it has started, and return its exit status."""
        with self._lock:
            assert self._children is not None
            self._children.end(self._processes[number])
        return self._processes[number].returncode

    def status(self, address: str, token: str, timeout_s: float) -> dict[str, Any] | None:
        """The job's status, or None if the coordinator has ended or does not answer."""
        with contextlib.suppress(KVStoreError):
            return fetch_status(Address.parse(address), token, timeout_s)
        return None

    def read_journal(self) -> list[int | str | None]:
        """What the coordinator has recorded since the last call."""
        if self._journal is None:
            return []
        journal, start = self._journal.fileno(), self._journal_read_bytes
        lines = os.pread(journal, os.fstat(journal).st_size - start, start)
        lines = lines[: lines.rfind(b"\n") + 1]
        self._journal_read_bytes += len(lines)
        return list(map(json.loads, lines.splitlines()))

    def reserve_port(self, host: str) -> int:
        """Reserve a port for torch's store. The store can bind it, and the kernel gives it to nobody else."""
        reservation = self._held.enter_context(socket.socket())
        reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        reservation.bind((host, 0))
        port: int = reservation.getsockname()[1]
        return port

    def token_flags(self, token: str) -> list[str]:
        """The flags that give `kvserver status` the token, in a file that only this user can read."""
        if self._watch is None and token == read_token():
            return []
        # A file without a name is gone with this process, even after SIGKILL.
        nameless = os.path.isdir("/proc/self/fd")
        file = self._held.enter_context(
            (tempfile.TemporaryFile if nameless else tempfile.NamedTemporaryFile)("w")
        )
        file.write(token)
        file.flush()
        return ["--token-file", f"/proc/{os.getpid()}/fd/{file.fileno()}" if nameless else file.name]

    def clear(self, grace_s: float) -> None:
        """End all processes, as `Children.close` does, and release what one start of a job has held."""
        with self._lock:
            if self._children:
                self._children.close(grace_s)
            self._children, self._journal, self._journal_read_bytes = None, None, 0
            self._prober.close()
            self._held.close()

    def _start(
        self, command: list[str], env: dict[str, str], label: str, is_worker: bool, **options: Any
    ) -> tuple[int, int]:
        with self._lock:
            self._children = self._children or Children()
            process = self._children.start(
                command, env, stderr=subprocess.PIPE if self._watch else None, **options
            )
            self._processes[number := next(self._numbers)] = process
        if self._watch:
            self._watch(number, process, label, is_worker)
        return number, process.pid
