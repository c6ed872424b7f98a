"""Starts a job's servers on this machine, and reads what their coordinator reports."""

import contextlib
import json
import os
import secrets
import subprocess
import tempfile
from typing import Any

from kvserver.errors import KVStoreError
from kvserver.launch.processes import SERVE, Children, Process, read_address
from kvserver.launch.shards import shards_asked_for, shards_for_this_machine
from kvserver.limits import SHUTDOWN_GRACE_S
from kvserver.observe.status import fetch_status
from kvserver.transport.address import LOOPBACK, Address
from kvserver.transport.auth import read_token

# A coordinator that does not answer within this long counts as lost.
_STATUS_S = 30.0


class LocalServers:
    """A job's servers, as child processes on loopback. Use it in a `with` statement."""

    def __init__(self, workers: int, servers: int, port: int = 0, workers_min: int | None = None) -> None:
        self.workers = workers
        self.token = read_token() or secrets.token_hex()
        size = f"{workers_min}:{workers}" if workers_min else workers
        self._shards = shards_asked_for() or shards_for_this_machine(servers)
        self.children = Children()
        self.processes: list[Process] = []
        self._journal = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
        self._read_bytes = 0
        self._entries: list[int | str] = []
        try:
            flags = f"--bind={LOOPBACK}:{port}", f"--workers={size}", f"--servers={servers}"
            journal = self._journal.fileno()
            first = self._serve(*flags, f"--journal={journal}", pass_fds=[journal])
            self.address = str(read_address(first))
            for server in [self._serve("--join", self.address) for _ in range(servers - 1)]:
                read_address(server)
        except BaseException:
            self._journal.close()
            self.children.close(0)
            raise

    def __enter__(self) -> "LocalServers":
        return self

    def __exit__(self, *_: object) -> None:
        self._journal.close()
        self.children.close(SHUTDOWN_GRACE_S)

    def env(self, rank: int) -> dict[str, str]:
        """The variables by which a worker finds the job."""
        return {"KV_ADDRESS": self.address, "KV_TOKEN": self.token, "KV_RANK": str(rank)}

    def status(self) -> dict[str, Any] | None:
        """The job's status, or None if the coordinator has ended or does not answer."""
        with contextlib.suppress(KVStoreError):
            return fetch_status(Address.parse(self.address), self.token, _STATUS_S)
        return None

    def ranks_that_left(self) -> list[int]:
        """The `KV_RANK` of each worker that has left the job cleanly since the last call."""
        self._read_journal()
        ranks = [one for one in self._entries if isinstance(one, int)]
        self._entries = [one for one in self._entries if isinstance(one, str)]
        return ranks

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

    def _serve(self, *flags: str, **options: Any) -> Process:
        command = [*SERVE, "--quiet", f"--shards={self._shards}", *flags]
        options |= {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE}
        self.processes.append(self.children.start(command, {"KV_TOKEN": self.token}, **options))
        return self.processes[-1]
