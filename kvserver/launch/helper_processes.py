"""Starts a server's other processes: its extra shards, and the writer of its data directory."""

import contextlib
import functools
import subprocess
import sys
import time

from kvserver.launch.processes import SERVE, Children, Process, wait_all
from kvserver.limits import SHUTDOWN_GRACE_S
from kvserver.settings import Settings
from kvserver.transport.address import Address, process_label

# The writer is started at most this often.
_RESTART_S = 2.0


class HelperProcesses(contextlib.ExitStack):
    """They end with the `with` statement, or when this process is killed."""

    def __init__(self, settings: Settings) -> None:
        super().__init__()
        self._settings = settings
        self._shards: list[Process] = []
        self._writer: list[Process] = []
        self._writer_command: tuple[str, ...] = ()
        self._writer_due_s = 0.0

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
            self._writer_command = *module, str(coordinator), settings.data_dir
            self._start_writer()

    def startup_failure(self) -> str:
        failed = [shard for shard, process in enumerate(self._shards, 1) if process.poll()]
        return f"lost its shard {failed[0]} before the job had begun" if failed else ""

    def restart_writer(self, lost: str, has_opened: bool) -> str:
        """Start it again if it has died, or is the one that the coordinator has `lost`.

        Return a reason to give up if it has failed by itself, before the directory `has_opened` once.
        """
        for writer in self._writer:
            if (writer.poll() or 0) > 0 and not has_opened:
                return "lost the process that writes its snapshots"
            if (
                writer.poll() or lost == process_label(writer.pid)
            ) and time.monotonic() >= self._writer_due_s:
                self._children.end(writer)
                self._start_writer()
        return ""

    def _start_writer(self) -> None:
        self._writer, self._writer_due_s = [self._run(*self._writer_command)], time.monotonic() + _RESTART_S

    @functools.cached_property
    def _children(self) -> Children:
        """It is made on first use, since it starts a process of its own."""
        children = Children()
        self.callback(children.close, SHUTDOWN_GRACE_S)
        self.callback(lambda: wait_all(self._shards + self._writer, SHUTDOWN_GRACE_S))
        return children

    def _run(self, *command: str) -> Process:
        env = {"KV_TOKEN": self._settings.token}
        return self._children.start(command, env, stdin=subprocess.DEVNULL, stdout=subprocess.DEVNULL)
