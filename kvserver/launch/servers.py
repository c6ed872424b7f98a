"""Starts a job's servers on this machine, and reads what their coordinator reports."""

import contextlib
import json
import os
import secrets
import signal
import subprocess
import tempfile
import time
from typing import Any

from kvserver.errors import KVStoreError
from kvserver.launch.processes import SERVE, Children, Process, read_address, signal_all
from kvserver.launch.shards import shards_asked_for, shards_for_this_machine
from kvserver.limits import HEARTBEAT_TIMEOUT_S, SHUTDOWN_GRACE_S
from kvserver.observe.status import fetch_status
from kvserver.transport.address import LOOPBACK, Address, process_label
from kvserver.transport.auth import read_token

# A coordinator that does not answer within this long counts as lost.
_STATUS_S = 30.0
_ROLL_CALL_S = 2.0


class LocalServers:
    """A job's servers, as child processes on loopback. Use it in a `with` statement."""

    def __init__(
        self, workers: int, servers: int, port: int = 0, workers_min: int | None = None, replicas: int = 1
    ) -> None:
        self.workers = workers
        self.replicas = replicas
        self.token = read_token() or secrets.token_hex()
        size = f"{workers_min}:{workers}" if workers_min else workers
        self._shards = shards_asked_for() or shards_for_this_machine(servers)
        self.children = Children()
        self._journal = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
        self._read_bytes = 0
        self._roll_call_s = 0.0
        self._listed: set[Process] = set()
        self._entries: list[int | str | None] = []
        self._job_flags = f"--workers={size}", f"--servers={servers}", f"--replicas={replicas}"
        self.address = f"{LOOPBACK}:{port}"
        try:
            self.processes = [self._serve(0)]
            self.address = str(read_address(self.processes[0]))
            self.processes += map(self._serve, range(1, servers))
            for server in self.processes[1:]:
                read_address(server)
        except BaseException:
            self._journal.close()
            self.children.close(0)
            raise

    def __enter__(self) -> "LocalServers":
        return self

    def __exit__(self, *_: object) -> None:
        self._journal.close()
        signal_all(self.processes[:1], signal.SIGINT)  # After SIGTERM, servers would hand their keys around.
        self.children.close(SHUTDOWN_GRACE_S)

    def env(self, rank: int) -> dict[str, str]:
        """The variables by which a worker finds the job."""
        return {"KV_ADDRESS": self.address, "KV_TOKEN": self.token, "KV_RANK": str(rank)}

    def status(self, timeout_s: float = _STATUS_S) -> dict[str, Any] | None:
        """The job's status, or None if the coordinator has ended or does not answer."""
        with contextlib.suppress(KVStoreError):
            return fetch_status(Address.parse(self.address), self.token, timeout_s)
        return None

    def ranks_that_left(self) -> list[int]:
        """The `KV_RANK` of each worker that has left the job cleanly since the last call."""
        self._read_journal()
        ranks = [one for one in self._entries if isinstance(one, int)]
        self._entries = [one for one in self._entries if not isinstance(one, int)]
        return ranks

    def replace(self, index: int) -> None:
        """Start a server in place of one that has ended. Server 0 listens where it did."""
        self.children.end(self.processes[index])
        self.processes[index] = self._serve(index, subprocess.DEVNULL)

    def kill_frozen(self) -> None:
        """Kill server 0 if it does not answer, and the servers that the job has dropped. Call it often."""
        if (began_s := time.monotonic()) < self._roll_call_s:
            return
        status = self.status(HEARTBEAT_TIMEOUT_S)
        self._roll_call_s = time.monotonic() + _ROLL_CALL_S
        if status is None and time.monotonic() >= began_s + HEARTBEAT_TIMEOUT_S:
            signal_all(self.processes[:1], signal.SIGKILL)
        elif status is not None and status["state"] == "running":
            labels = {row["process"] for row in status["servers"]}
            listed = {server for server in self.processes if process_label(server.pid) in labels}
            signal_all(self._listed - listed, signal.SIGKILL)
            self._listed = listed

    def has_ended(self) -> bool:
        """Whether the coordinator has recorded the job's end."""
        self._read_journal()
        return any(not isinstance(one, int) for one in self._entries)

    def failure(self) -> str | None:
        """Why the job failed, as the coordinator recorded it, or None."""
        self._read_journal()
        return next((one for one in self._entries if isinstance(one, str)), None)

    def _read_journal(self) -> None:
        journal = self._journal.fileno()
        lines = os.pread(journal, os.fstat(journal).st_size - self._read_bytes, self._read_bytes)
        lines = lines[: lines.rfind(b"\n") + 1]
        self._read_bytes += len(lines)
        self._entries += map(json.loads, lines.splitlines())

    def _serve(self, index: int, stdout: int = subprocess.PIPE) -> Process:
        journal = self._journal.fileno()
        flags = (
            [f"--join={self.address}"]
            if index
            else [f"--bind={self.address}", *self._job_flags, f"--journal={journal}"]
        )
        command = [*SERVE, "--quiet", f"--shards={self._shards}", *flags]
        options = {"stdin": subprocess.DEVNULL, "stdout": stdout, "pass_fds": [] if index else [journal]}
        return self.children.start(command, {"KV_TOKEN": self.token}, **options)
