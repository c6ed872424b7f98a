"""The small key-value store in which a launcher's workers exchange addresses, before they have a server."""

import contextlib
import datetime
import os
import socket
import tempfile
from collections.abc import Callable, Iterator
from concurrent.futures import wait
from pathlib import Path
from typing import Any, Protocol, TypeVar
from urllib.parse import quote

from kvserver.background import on_daemon_thread
from kvserver.deadline import Deadline
from kvserver.environment import number, private_folder, variable
from kvserver.errors import KVStoreError, Mismatch
from kvserver.transport.address import Address
from kvstore.connection.rendezvous.launchers import Launch, launcher_pid

T = TypeVar("T")

_DEFAULT_MASTER_PORT = 29500
_PREFIX = "kvstore/"
_CONNECT_S = 5.0
# A healthy store gets this long to answer even at the deadline, so that the error can name the missing ranks.
_ANSWER_S_MIN = 1.0
# This only ends threads that we have abandoned. The timeout that users see is our own deadline.
_TORCH_TIMEOUT = datetime.timedelta(hours=1)

_hosted: dict[int, Any] = {}
"""The TCPStores that this process hosts, by port.

They stay open, since other workers may already be connecting for a process group or a second job.
"""


class LauncherStore(Protocol):
    name: str
    master: str | None
    """The store's host, if it is reached over the network."""

    def get(self, key: str) -> bytes | None: ...
    def set(self, key: str, value: bytes) -> None: ...
    def delete(self, key: str) -> None: ...


def open_launcher_store(launch: Launch, deadline: Deadline) -> LauncherStore:
    return _FileStore(launch) if launch.one_host else TorchStore(launch, deadline)


def has_open_store(launch: Launch) -> bool:
    """Whether the workers have a store already, so that using it opens no port."""
    return launch.group_store is not None or _agent_has_store()


def _agent_has_store() -> bool:
    return variable("TORCHELASTIC_USE_AGENT_STORE") == "True"


class _FileStore:
    """Files in a directory that only this user can access. It needs no port, so jobs cannot collide."""

    master: str | None = None

    def __init__(self, launch: Launch) -> None:
        with self._explained():
            self._directory = private_folder()
        self._job = quote(launch.job or f"pid-{launcher_pid(launch)}", safe="")
        self.name = str(self._path("*"))

    def get(self, key: str) -> bytes | None:
        with self._explained(), contextlib.suppress(FileNotFoundError):
            return self._path(key).read_bytes()
        return None

    def set(self, key: str, value: bytes) -> None:
        draft = self._path(f"{key}.draft")
        with self._explained():
            draft.write_bytes(value)
            draft.replace(self._path(key))

    def delete(self, key: str) -> None:
        with self._explained():
            self._path(key).unlink(missing_ok=True)

    def _path(self, key: str) -> Path:
        return self._directory / f"{self._job}.{key}"

    @contextlib.contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise KVStoreError(
                f"the workers cannot meet in {tempfile.gettempdir()}: {error}. Set TMPDIR."
            ) from None


class TorchStore:
    """The store of the process group, or else the one that `init_process_group` would use."""

    def __init__(self, launch: Launch, deadline: Deadline) -> None:
        self._deadline = deadline
        self.master = variable("MASTER_ADDR") or None
        if launch.group_store is not None:
            self.name = "the process group's store"
            self._store = inner = launch.group_store
            while hasattr(inner, "underlying_store"):
                inner = inner.underlying_store
            self.master = getattr(inner, "host", self.master)
            return
        if self.master is None:
            raise Mismatch(
                f"according to {launch.launcher} this is rank {launch.rank} of {launch.workers}, and the "
                "others may be on other machines. Set MASTER_ADDR to the address of rank 0's machine, "
                "for every worker, or KV_ADDRESS if the job has dedicated servers. Open MPI passes on a "
                "variable with `-x NAME`."
            )
        port = number("MASTER_PORT")
        address = Address(self.master, _DEFAULT_MASTER_PORT if port is None else port)
        if not 0 < address.port < 65536:
            raise Mismatch(f"MASTER_PORT must be from 1 to 65535, not {address.port}")
        self.name = f"the store at {address} (MASTER_ADDR and MASTER_PORT)"
        hosts = launch.rank == 0 and not _agent_has_store()
        if not hosts:
            self._await_listener(address)
        self._store = self._open(address, hosts)
        if hosts:
            _hosted[address.port] = self._store

    def get(self, key: str) -> bytes | None:
        # Torch's `get` blocks on a missing key, even one deleted just after a `check`. `compare_set` from "?"
        # to "?" does not block: it changes nothing, and returns "?" if the key is missing.
        value: bytes = self._call(lambda: self._store.compare_set(_PREFIX + key, "?", "?"))
        return None if value in (b"?", b"") else value

    def set(self, key: str, value: bytes) -> None:
        self._call(lambda: self._store.set(_PREFIX + key, value))

    def set_default(self, key: str, value: str) -> str:
        """Set it unless it has a value, and return the one that it has."""
        stored: bytes = self._call(lambda: self._store.compare_set(_PREFIX + key, "", value))
        return stored.decode(errors="replace")

    def delete(self, key: str) -> None:
        self._call(lambda: self._store.delete_key(_PREFIX + key))

    def _await_listener(self, address: Address) -> None:
        """Wait until the port is open. Torch's own retries back off, and overrun their timeout."""
        reason = ""

        def attempt() -> bool | None:
            nonlocal reason
            try:
                socket.create_connection(address, min(_CONNECT_S, self._deadline.left_s)).close()
            except (OSError, UnicodeError) as error:
                reason = str(error)
                return None
            return True

        def advice() -> str:
            if loopback := address.misleading_loopback():
                return (
                    f"On {socket.gethostname()}, the name {address.host} resolves to the loopback address "
                    f"{loopback}. Unless rank 0 runs here, correct that in /etc/hosts."
                )
            return f"Check that rank 0 runs on {address.host}, and that its TCP port {address.port} is open."

        self._deadline.poll(attempt, lambda: f"rank 0 or its launcher to open {self.name}: {reason}", advice)

    def _open(self, address: Address, hosts: bool) -> Any:
        from torch.distributed import TCPStore  # type: ignore[attr-defined]

        # With `multi_tenant` a later `init_process_group` shares the port, if it picks the same backend.
        return self._call(
            lambda: TCPStore(
                *address,
                is_master=hosts,
                timeout=_TORCH_TIMEOUT,
                wait_for_workers=False,
                multi_tenant=True,
                use_libuv=os.environ.get("USE_LIBUV", "1") == "1",
            )
        )

    def _call(self, function: Callable[[], T]) -> T:
        """Run `function` on a thread, since a call to a frozen store ignores our deadline and Ctrl-C."""
        outcome = on_daemon_thread(function)
        if not wait([outcome], _ANSWER_S_MIN).done:
            self._deadline.poll(lambda: outcome.done() or None, lambda: f"an answer from {self.name}")
        if error := outcome.exception():
            reason = str(error).partition("\n")[0]
            raise KVStoreError(f"the workers cannot meet in {self.name}: {reason}")
        return outcome.result()
