"""A launcher's handles on a host and on a process there, the same for its own machine and for others."""

import contextlib
import functools
import logging
import shlex
import signal
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Protocol, TypeVar

from kvserver.background import on_daemon_thread
from kvserver.errors import KVStoreError
from kvserver.launch.machine import Facts, Machine
from kvserver.network.prober import Identity
from kvserver.network.survey import names_text

logger = logging.getLogger("kvserver")

T = TypeVar("T")
R = TypeVar("R")

# After a failed attempt to connect, the next is made no sooner than this.
RECONNECT_PAUSE_S = 10.0
_THIS_MACHINE = "this machine"


class HostLost(KVStoreError):
    """A host cannot be reached, or cannot run the job."""


class MachineConnection(Protocol):
    """The way to a `Machine`."""

    lost: str
    """Why the connection has ended, or empty."""

    def call(self, method: str, *arguments: Any, **options: Any) -> Any:
        """Call one of the machine's methods. Raises `HostLost` if the connection ends first."""

    def send_signal(self, number: int, signal_number: int) -> None:
        """Like the machine's, but it neither waits nor raises."""

    def exit_status(self, number: int) -> int | None:
        """Like the machine's, but it neither waits nor raises."""

    def close(self) -> None: ...


class LocalConnection(Machine):
    lost = ""

    def call(self, method: str, *arguments: Any, **options: Any) -> Any:
        return getattr(self, method)(*arguments, **options)

    def close(self) -> None:
        self.clear(0)


class Host:
    facts: Facts
    """Set by `connect`."""

    def __init__(
        self,
        name: str,
        open_connection: Callable[[], MachineConnection],
        variables: Mapping[str, str],
        shell: Sequence[str] = (),
        public_name: Callable[[], str] = str,
    ) -> None:
        """`variables` are set for every process there, and `public_name` is as for `Node`.

        `shell` is how the user runs a command there. It is empty for this machine.
        """
        self.name = name
        self.variables = variables
        self.shell = shell
        self.public_name = public_name
        self._open_connection = open_connection
        self._connection: MachineConnection | None = None
        self._failed_s = -RECONNECT_PAUSE_S

    @classmethod
    def local(cls, variables: Mapping[str, str]) -> "Host":
        return cls(_THIS_MACHINE, LocalConnection, variables)

    @property
    def is_connected(self) -> bool:
        return self._connection is not None and not self._connection.lost

    def connect(self) -> None:
        if self.is_connected:
            return
        self.close()
        try:
            self._connection = self._open_connection()
            self.call("set_variables", dict(self.variables))
            identity, *others = self.call("facts")
        except HostLost:
            self._failed_s = time.monotonic()
            raise
        self.facts = Facts(Identity(*identity), *others)

    def revive(self) -> bool:
        """Connect again if the connection was lost, and return whether there is one."""
        if time.monotonic() >= self._failed_s + RECONNECT_PAUSE_S:
            try:
                self.connect()
            except HostLost as error:
                logger.warning("%s", error)
        return self.is_connected

    def call(self, method: str, *arguments: Any, **options: Any) -> Any:
        """Call a method of the host's `Machine`."""
        assert self._connection is not None
        return self._connection.call(method, *arguments, **options)

    def call_unless_lost(self, method: str, *arguments: Any) -> Any:
        """Like `call`, but a lost host gives None."""
        with contextlib.suppress(HostLost):
            return self.call(method, *arguments) if self.is_connected else None
        return None

    def start(self, method: str, *arguments: Any, **options: Any) -> "Child":
        assert self._connection is not None
        return Child(self, self._connection, *self.call(method, *arguments, **options))

    def command_text(self, *command: str) -> str:
        """What the user types to run a command on this host."""
        return shlex.join([*self.shell, shlex.join(command)] if self.shell else command)

    def close(self) -> None:
        if self._connection:
            self._connection.close()


class Child:
    """A process on a host. One whose host is lost counts as killed, as it is if the host still runs."""

    def __init__(self, host: Host, connection: MachineConnection, number: int, pid: int) -> None:
        self.host = host
        self.pid = pid
        self.returncode: int | None = None
        """As of the last `poll`."""
        self._connection = connection
        self._number = number

    def poll(self) -> int | None:
        if self.returncode is None:
            lost = self._connection.lost
            self.returncode = self._connection.exit_status(self._number)
            if self.returncode is None and lost:
                self.returncode = -signal.SIGKILL
        return self.returncode

    def send_signal(self, number: int) -> None:
        self._connection.send_signal(self._number, int(number))

    def end(self) -> None:
        """Kill it and what it has started."""
        with contextlib.suppress(HostLost):
            self.returncode = self._connection.call("end", self._number)
        self.poll()

    def await_address(self) -> str:
        address: str = self._connection.call("await_address", self._number)
        return address

    @property
    def label(self) -> str:
        """What the coordinator calls it."""
        return f"pid {self.pid} on {self.host.facts.identity.hostname}"

    @property
    def was_lost(self) -> bool:
        """Whether the connection to its host ended while it ran."""
        return bool(self._connection.lost) and self._connection.exit_status(self._number) is None


def exit_text(children: Sequence[Child]) -> str:
    """How these processes ended, all in the same way, and on which hosts."""
    code, hosts = children[0].returncode or 0, dict.fromkeys(child.host.name for child in children)
    if children[0].was_lost:
        return f"was lost with {names_text(hosts)}"
    where = "" if _THIS_MACHINE in hosts else f" on {names_text(hosts)}"
    return (f"was killed by signal {-code}" if code < 0 else f"exited with status {code}") + where


def at_once(function: Callable[[T], R], items: Iterable[T]) -> list[R]:
    """Like `map`, with a thread for each item. An error is raised once all have finished."""
    items = list(items)
    if len(items) == 1:
        return [function(items[0])]
    outcomes = [on_daemon_thread(functools.partial(function, item)) for item in items]
    for outcome in outcomes:
        outcome.exception()
    return [outcome.result() for outcome in outcomes]
