"""One host's part in a survey of the network: it listens on the job's ports, and connects to the others'."""

import contextlib
import functools
import importlib.metadata
import platform
import secrets
import socket
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

from kvserver.background import results_within
from kvserver.network.responder import ANSWER_S, CONNECT_S, Responder, measure_both_ways, open_probe
from kvserver.transport.address import Address, host_id
from kvserver.transport.interfaces import ListenOptions, own_address_toward, own_addresses
from kvserver.transport.tcp_buffers import buffer_bytes_max

Request: TypeAlias = Sequence[Any]
"""The name of one of `Prober.requests`, and its arguments. These and the results are plain data."""
Ask: TypeAlias = Callable[[Mapping[int, Request]], dict[int, Any]]
"""Gives hosts, by their numbers, a request each, to work on at the same time. It returns the results."""

_RESOLVE_S = 3.0


class Listening(NamedTuple):
    key: str
    """What a probe must present."""
    interfaces: dict[str, str]
    """The interface of each address that the host may be reached at, with the likeliest first."""
    ports: list[int | str]
    """For each port that was asked for: the one that it listens on, or why it cannot."""


class ProbeTarget(NamedTuple):
    host: str
    port: int
    key: str


class Attempt(NamedTuple):
    error: str
    """Empty if the connection worked."""
    sent_from: str = ""
    seen_from: str = ""
    """It differs from `sent_from` behind NAT."""
    round_trip_s: float = 0.0


class HostSetup(NamedTuple):
    """What `kvstore check` compares among hosts."""

    versions: dict[str, str]
    loopback_names: dict[str, str]
    """The host names that resolve to a loopback address here, and that address."""
    buffer_bytes: int
    """The most that a TCP connection may have in flight, or 0 if that is not known."""


class Prober:
    def __init__(self, address: str) -> None:
        """`address` is this host's on the network that the user has named, or empty if that is not known."""
        self.address = address
        self._responders = contextlib.ExitStack()

    @property
    def requests(self) -> dict[str, Callable[..., Any]]:
        return {one.__name__: one for one in (self.listen, self.dial, self.measure, self.setup, self.close)}

    def listen(self, ports: list[int], neighbour: str) -> Listening:
        """Answer probes until `close`. `neighbour` is another host's address, or empty."""
        self.close()
        interfaces, chosen = own_addresses(), ListenOptions.read().public_host()
        first = chosen or self.address or own_address_toward(neighbour)
        # Other networks are tried only if the user has not chosen one.
        addresses = [first] if chosen else filter(None, [first, *interfaces])
        key, bound = secrets.token_hex(16), list[int | str]()
        for port in ports:
            try:
                responder = Responder(Address(chosen or ("::" if ":" in first else "0.0.0.0"), port), key)
                bound.append(self._responders.enter_context(responder).port)
            except OSError as error:
                bound.append(error.strerror or str(error))
        return Listening(key, {address: interfaces.get(address, "") for address in addresses}, bound)

    def dial(self, targets: list[Sequence[Any]]) -> list[Attempt]:
        attempts = [functools.partial(_attempt, ProbeTarget(*target)) for target in targets]
        return results_within(attempts, CONNECT_S + ANSWER_S, Attempt("timed out"))

    def measure(self, target: Sequence[Any]) -> tuple[float, float]:
        """The bytes per second to the target, and from it. They are 0 if the transfer stalls or breaks."""
        host, port, key = target
        return measure_both_ways(Address(host, port), key)

    def setup(self, names: list[str]) -> HostSetup:
        versions = {"Python": ".".join(platform.python_version_tuple()[:2])}
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions["torch"] = importlib.metadata.version("torch").partition("+")[0]
        lookups = [Address(name, 0).misleading_loopback for name in names]
        found = zip(names, results_within(lookups, _RESOLVE_S, ""), strict=True)
        return HostSetup(versions, {name: address for name, address in found if address}, buffer_bytes_max())

    def close(self) -> None:
        self._responders.close()


class Identity(NamedTuple):
    """What a host says of itself before a survey."""

    machine: str
    """Equal for processes that can reach each other on loopback."""
    hostname: str
    address: str
    """See `Prober`."""

    @classmethod
    def of_this_host(cls, address: str) -> "Identity":
        return cls(host_id(), socket.gethostname(), address)


def _attempt(target: ProbeTarget) -> Attempt:
    try:
        with open_probe(Address(target.host, target.port), target.key) as probe:
            return Attempt("", probe.connection.getsockname()[0], probe.seen_from, probe.round_trip_s)
    except OSError as error:
        return Attempt(error.strerror or str(error))
