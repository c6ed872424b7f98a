"""Starts the process that loads and writes a persistent server's snapshots.

It is a client, so the disk never holds up a round, and only the coordinator's machine needs the directory.
"""

import contextlib
import subprocess
import sys

from kvserver.launch.processes import Children, Process, wait_all
from kvserver.limits import SHUTDOWN_GRACE_S
from kvserver.settings import Settings
from kvserver.transport.address import Address


class SnapshotProcess(contextlib.ExitStack):
    """It ends with the `with` statement, or when this process is killed."""

    def __init__(self, settings: Settings) -> None:
        super().__init__()
        self._settings = settings
        self._process: Process | None = None

    def start(self, coordinator: Address) -> None:
        if (directory := self._settings.data_dir) is None:
            return
        children = Children()
        self.callback(children.close, 0)
        command = [sys.executable, "-m", "kvstore.cli.snapshots", str(coordinator), directory]
        self._process = children.start(
            command, {"KV_TOKEN": self._settings.token}, stdin=subprocess.DEVNULL, stdout=subprocess.DEVNULL
        )
        self.callback(wait_all, [self._process], SHUTDOWN_GRACE_S)

    def failure(self) -> str:
        return "lost the process that writes its snapshots" if self._process and self._process.poll() else ""
