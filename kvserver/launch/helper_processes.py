"""Starts a server's other processes: its extra shards, and the one that loads and writes its snapshots.

The latter is a client, so the disk never delays a round, and only the coordinator's host needs the directory.
"""

import contextlib
import functools
import subprocess
import sys

from kvserver.launch.processes import SERVE, Children, Process, wait_all
from kvserver.limits import SHUTDOWN_GRACE_S
from kvserver.settings import Settings
from kvserver.transport.address import Address


class HelperProcesses(contextlib.ExitStack):
    """They end with the `with` statement, or when this process is killed."""

    def __init__(self, settings: Settings) -> None:
        super().__init__()
        self._settings = settings
        self._shards: list[Process] = []
        self._snapshots: list[Process] = []

    def start(self, coordinator: Address, data: Address) -> None:
        """`data` is the first shard's address. With a fixed port, the others use the ports after it."""
        settings = self._settings
        group, _, shards, _ = settings.shard_of
        flags = ["--quiet", f"--join={coordinator}", f"--updater={settings.updater}"]
        flags += [f"--timeout={settings.timeout_s}", f"--heartbeat-timeout={settings.heartbeat_timeout_s}"]
        flags += ["--encrypt"] * bool(settings.encrypt) + ["--outlast-sigterm"] * settings.outlasts_sigterm
        for shard in range(1, shards):
            own = [f"--bind={Address(data.host, settings.chosen_port and data.port + shard)}"]
            own += ["--shard-of", group, str(shard), str(shards), str(int(settings.join is None))]
            if public := settings.advertise:
                own.append(f"--advertise={Address(public.host, public.port and public.port + shard)}")
            self._shards.append(self._run(*SERVE, *flags, *own))
        if settings.data_dir is not None:
            module = sys.executable, "-m", "kvstore.cli.snapshots"
            self._snapshots.append(self._run(*module, str(coordinator), settings.data_dir))

    def startup_failure(self) -> str:
        failed = [shard for shard, process in enumerate(self._shards, 1) if process.poll()]
        return f"lost its shard {failed[0]} before the job had begun" if failed else ""

    def failure(self) -> str:
        return "lost the process that writes its snapshots" * any(one.poll() for one in self._snapshots)

    @functools.cached_property
    def _children(self) -> Children:
        """It is made on first use, since it starts a process of its own."""
        children = Children()
        self.callback(children.close, SHUTDOWN_GRACE_S)
        self.callback(lambda: wait_all(self._shards + self._snapshots, SHUTDOWN_GRACE_S))
        return children

    def _run(self, *command: str) -> Process:
        env = {"KV_TOKEN": self._settings.token}
        return self._children.start(command, env, stdin=subprocess.DEVNULL, stdout=subprocess.DEVNULL)
