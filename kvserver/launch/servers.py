"""Starts a job's servers on their hosts, and reads what their coordinator reports."""

import secrets
import signal
import time
from typing import Any

from kvserver.launch.cluster import LOCAL, Cluster, JobLayout
from kvserver.launch.host import Child, at_once
from kvserver.launch.job import JobRequest
from kvserver.launch.shards import shards_asked_for
from kvserver.limits import HEARTBEAT_TIMEOUT_S, SHUTDOWN_GRACE_S
from kvserver.transport.address import Address
from kvserver.transport.auth import read_token

# A coordinator that does not answer within this long counts as lost.
_STATUS_S = 30.0
_FROZEN_CHECK_S = 2.0


class LaunchedServers:
    """The servers of one start of a job. Leaving its `with` statement ends all of the job's processes."""

    def __init__(self, job: JobRequest, layout: JobLayout) -> None:
        self.replicas = job.replicas
        self.token = read_token() or secrets.token_hex()
        self._job, self.layout = job, layout
        self._first = layout.servers[0]
        self._port = job.port
        self._next_check_s = 0.0
        self._listed: set[Child] = set()
        self._entries: list[int | str | None] = []
        try:
            self.processes = [self._serve(0)]
            self._port = Address.parse(self.processes[0].await_address()).port
            self.processes += at_once(self._serve, range(1, len(layout.servers)))
            at_once(Child.await_address, self.processes[1:])
        except BaseException:
            self._clear(0)
            raise

    def __enter__(self) -> "LaunchedServers":
        return self

    def __exit__(self, *_: object) -> None:
        self.processes[0].send_signal(signal.SIGINT)  # After SIGTERM, servers would hand their keys around.
        self._clear(SHUTDOWN_GRACE_S)

    @property
    def address(self) -> str:
        """The coordinator's."""
        return str(Address(self.layout.nodes[self._first].address, self._port))

    def env(self, rank: int) -> dict[str, str]:
        """The variables by which a worker finds the job."""
        return {"KV_ADDRESS": self.address, "KV_TOKEN": self.token, "KV_RANK": str(rank)}

    def status_command(self) -> str:
        """What the user types to see the job's status."""
        host = self._first
        program = (host.facts.python, "-m", "kvserver") if host.shell else ("kvserver",)
        return host.command_text(*program, "status", self.address, *host.call("token_flags", self.token))

    def status(self, timeout_s: float = _STATUS_S) -> dict[str, Any] | None:
        """The job's status, or None if the coordinator has ended or does not answer."""
        status: dict[str, Any] | None = self._first.call_unless_lost(
            "status", self.address, self.token, timeout_s
        )
        return status

    def ranks_that_left(self) -> list[int]:
        """The `KV_RANK` of each worker that has left the job cleanly since the last call."""
        self._read_journal()
        ranks = [one for one in self._entries if isinstance(one, int)]
        self._entries = [one for one in self._entries if not isinstance(one, int)]
        return ranks

    def replace(self, index: int) -> None:
        """Start a server in place of one that has ended. Server 0 listens where it did."""
        self.processes[index].end()
        self.processes[index] = self._serve(index, announces=False)

    def kill_frozen(self) -> None:
        """Kill server 0 if it does not answer, and the servers that the job has dropped. Call it often."""
        if (began_s := time.monotonic()) < self._next_check_s:
            return
        status = self.status(HEARTBEAT_TIMEOUT_S)
        self._next_check_s = time.monotonic() + _FROZEN_CHECK_S
        if status is None and time.monotonic() >= began_s + HEARTBEAT_TIMEOUT_S:
            self.processes[0].send_signal(signal.SIGKILL)
        elif status is not None and status["state"] == "running":
            labels = {row["process"] for row in status["servers"]}
            listed = {server for server in self.processes if server.label in labels}
            for server in self._listed - listed:
                server.send_signal(signal.SIGKILL)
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
        self._entries += self._first.call_unless_lost("read_journal") or []

    def _clear(self, grace_s: float) -> None:
        at_once(lambda host: host.call_unless_lost("clear", grace_s), self.layout.nodes)

    def _serve(self, index: int, announces: bool = True) -> Child:
        job, layout, host = self._job, self.layout, self.layout.servers[index]
        node = layout.nodes[host]
        neighbours = [other for other, one in enumerate(layout.servers) if layout.nodes[one] is node]
        data_port = 0
        if job.port and layout.spans_machines:
            data_port = job.port + 1 + neighbours.index(index) * (shards_asked_for() or 1)
        if index:
            flags = [f"--join={self.address}", f"--bind={Address(node.listen_host, data_port)}"]
        else:
            workers = f"{job.workers_min}:{len(layout.workers)}" if job.workers_min else len(layout.workers)
            flags = [f"--bind={Address(node.listen_host, self._port)}", f"--data-port={data_port}"]
            flags += f"--workers={workers}", f"--servers={len(layout.servers)}", f"--replicas={job.replicas}"
        return host.start(
            "start_server",
            [*flags, f"--advertise={Address(node.address, 0)}"],
            self.token,
            f"server {index}",
            coordinates=not index,
            sharing=0 if data_port else len(neighbours),
            announces=announces,
        )


class LocalServers(LaunchedServers):
    """A job's servers on this machine's loopback, for workers that the caller starts."""

    def __init__(self, workers: int, servers: int, workers_min: int | None = None) -> None:
        job = JobRequest([], {LOCAL: workers}, [], servers, workers_min)
        super().__init__(job, Cluster.local().lay_out(job))
