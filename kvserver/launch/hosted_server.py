"""The server process that a worker starts for its host.

Before the job starts, the server exits when that worker does. After that, it exits when the job ends.
"""

import contextlib
import errno
import logging
import multiprocessing.util
import os
import signal
import subprocess
import tempfile
import threading
import time
from collections.abc import Iterator

from kvserver.deadline import Deadline
from kvserver.errors import KVStoreError, Timeout
from kvserver.launch.processes import SERVE, read_address
from kvserver.limits import HEARTBEAT_TIMEOUT_S, SHUTDOWN_GRACE_S
from kvserver.transport.address import Address
from kvserver.transport.interfaces import bind_error

logger = logging.getLogger("kvstore")

# After a restart, the failed job's server may hold a fixed port for this long.
_PORT_WAIT_S = HEARTBEAT_TIMEOUT_S + 2 * SHUTDOWN_GRACE_S


class HostedServer:
    def __init__(self, flags: list[str], token: str, launcher_pid: int) -> None:
        with _on_cores_of(launcher_pid):
            self._process = subprocess.Popen(
                [*SERVE, "--quiet", "--outlast-sigterm", f"--parent={os.getpid()}", *flags],
                env={**os.environ, "KV_TOKEN": token, "TMPDIR": tempfile.gettempdir()},
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                # Launchers signal a worker's whole process group, some even after a normal exit.
                start_new_session=True,
            )
        self._reaper = threading.Thread(target=self._process.wait, name="kvstore-server", daemon=True)
        self._reaper.start()

    def address(self, deadline: Deadline) -> Address:
        return read_address(self._process, deadline.left_s)

    def stop(self) -> None:
        self._process.send_signal(signal.SIGINT)

    def await_end_at_exit(self, timeout_s: float) -> None:
        """Make this process wait at exit until the server has ended.

        Otherwise the server could be killed early: a container stops when its script ends, and Slurm clears a
        node once its tasks have ended.
        """

        def linger() -> None:
            awaited = f"the other workers to finish with this host's server (pid {self._process.pid})"
            try:
                Deadline(timeout_s).poll(lambda: not self._reaper.is_alive() or None, lambda: awaited)
            except Timeout as error:
                logger.error("at exit: %s", error)

        # A negative priority runs after this worker itself has left the job.
        multiprocessing.util.Finalize(None, linger, exitpriority=-1)


def await_ports(addresses: list[Address], deadline: Deadline) -> None:
    """Wait a while for fixed ports that are in use. Other bind errors are left for the server to report."""
    until_s = time.monotonic() + _PORT_WAIT_S
    taken: list[str] = []

    def attempt() -> bool | None:
        errors = {str(address): bind_error(address) for address in addresses if address.port}
        taken[:] = [name for name, error in errors.items() if error and error.errno == errno.EADDRINUSE]
        if taken and time.monotonic() > until_s:
            raise KVStoreError(f"cannot listen on {taken[0]}: {os.strerror(errno.EADDRINUSE)}")
        return None if taken else True

    deadline.poll(attempt, lambda: f"{' and '.join(taken)} to become free")


@contextlib.contextmanager
def _on_cores_of(pid: int) -> Iterator[None]:
    """Let children started in this block also use the cores of process `pid`.

    A launcher may pin each worker to one core, and a child inherits the cores of the thread that starts it.
    """
    if not hasattr(os, "sched_getaffinity"):
        yield
        return
    own = os.sched_getaffinity(0)
    with contextlib.suppress(OSError):
        os.sched_setaffinity(0, own | os.sched_getaffinity(pid))
    try:
        yield
    finally:
        with contextlib.suppress(OSError):
            os.sched_setaffinity(0, own)
