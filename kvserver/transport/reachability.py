"""Checks for a server with a plain socket, which unlike ZeroMQ reports why a connection fails."""

import logging
import math
import random
import socket
import threading
import time
from collections.abc import Callable
from typing import NamedTuple

from kvserver.errors import Mismatch, ServerLost, Timeout
from kvserver.limits import WAIT_LOG_S
from kvserver.transport.address import Address

logger = logging.getLogger("kvserver")

_ATTEMPT_S = 5.0
_PAUSE_S = 0.1
_PROBE_S = 1.0
_FIRST_LOG_S = 1.0
_JITTER = random.SystemRandom()  # Not the script's own generator, whose numbers must not change.
# The start of a ZMTP 3.1 greeting, which makes the other end send all of its own.
_GREETING_START = b"\xff" + bytes(8) + b"\x7f\x03"
_GREETING_BYTES = 64


class NetworkPath(NamedTuple):
    coordinator: Address
    """The resolved address."""
    interface: str
    """This host's address on the route to the coordinator."""


def find(
    address: Address, timeout_s: float, began_s: float, check: Callable[[], None] = lambda: None
) -> NetworkPath:
    """Wait for a coordinator to appear at `address`, and log a warning at intervals. `check` may raise."""
    log_s = _FIRST_LOG_S
    while True:
        check()
        try:
            return probe_coordinator(address, min(_ATTEMPT_S, timeout_s))
        except OSError as error:
            reason = error.strerror or str(error)
        waited_s = time.monotonic() - began_s
        if waited_s >= timeout_s:
            raise Timeout(f"no coordinator answered at {address} within {timeout_s:g} s: {reason}")
        if waited_s >= log_s:
            logger.warning(
                "waiting for the coordinator at %s (%s); retrying for up to %g s", address, reason, timeout_s
            )
            log_s += WAIT_LOG_S
        time.sleep(_PAUSE_S * _JITTER.uniform(0.5, 1.5))


def probe_coordinator(address: Address, timeout_s: float = _ATTEMPT_S) -> NetworkPath:
    """Check once that a coordinator listens at `address`.

    Raises `OSError` if nothing answers, and `ServerLost` if something other than a coordinator does.
    """
    resolved = address.resolve()
    with socket.create_connection(resolved, timeout_s) as connection, connection.makefile("rb") as incoming:
        connection.sendall(_GREETING_START)
        greeting = incoming.read(_GREETING_BYTES)
        interface = connection.getsockname()[0]
    # A port forwarder with nothing behind it hangs up, and a socket that connects to itself hears an echo.
    # A coordinator that has too many new connections at once cuts some of them short.
    if not greeting or (greeting.startswith(_GREETING_START[:1]) and len(greeting) < _GREETING_BYTES):
        raise ConnectionError("the connection was closed")
    if greeting[12:17] == b"PLAIN":
        raise ServerLost(f"{address} is a server's data port. Use the address that the coordinator printed.")
    if greeting[12:17] != b"CURVE":
        raise ServerLost(f"the program listening at {address} is not a kvserver coordinator")
    return NetworkPath(resolved, interface)


def probe_data_port(address: Address, timeout_s: float = _ATTEMPT_S) -> None:
    """Raises `OSError` unless a server answers there."""
    with socket.create_connection(address, timeout_s) as connection:
        if connection.recv(1) != _GREETING_START[:1]:
            raise ConnectionError("another program answers there")


class DataPortProbe:
    """Tells a server that has died from one whose control connections are being reset, by its data port."""

    def __init__(self, data_address: str, coordinator: Address) -> None:
        self._data_address, self._coordinator = data_address, coordinator
        self._has_answered = True
        self._due_s = 0.0

    def may_be_alive(self) -> bool:
        """False if the last attempt has failed. It does not wait, but begins another in the background."""
        if time.monotonic() >= self._due_s:
            self._due_s = math.inf
            try:
                threading.Thread(target=self._probe, name="kvserver-knock", daemon=True).start()
            except RuntimeError:  # Python is shutting down.
                self._probe()
        return self._has_answered

    def _probe(self) -> None:
        try:
            probe_data_port(Address.parse(self._data_address).beside(self._coordinator), _PROBE_S)
            self._has_answered = True
        except (OSError, Mismatch):
            self._has_answered = False
        self._due_s = time.monotonic() + _PAUSE_S
