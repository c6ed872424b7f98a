"""Chooses the address and the ports that a server listens on, where a launcher or a worker starts it."""

import ipaddress
import socket
from typing import NamedTuple

import psutil

from kvserver.environment import number, setting
from kvserver.errors import Mismatch
from kvserver.transport.address import Address


class ListenOptions(NamedTuple):
    """The user's `KV_INTERFACE` and `KV_PORT`. An empty host or a port of 0 is chosen automatically."""

    host: str
    control_port: int
    data_port: int

    @classmethod
    def read(cls) -> "ListenOptions":
        port, interface = fixed_port(), setting("KV_INTERFACE")
        return cls(interface and _address_of(interface), port, port and port + 1)

    def public_host(self) -> str:
        """`host`, for a job that spans several machines."""
        if self.host and Address(self.host, 0).is_loopback:
            raise Mismatch("KV_INTERFACE names the loopback interface, but the job spans several machines")
        return self.host


def fixed_port() -> int:
    """The coordinator's port from `KV_PORT`, or 0."""
    # Kubernetes sets KV_PORT=tcp://HOST:PORT in every pod of a namespace that has a service named "kv".
    port = 0 if "://" in setting("KV_PORT") else number("KV_PORT") or 0
    if port > 65534:
        raise Mismatch(f"KV_PORT must be at most 65534, since the next port is used too, not {port}")
    return port


def own_addresses() -> dict[str, str]:
    """This machine's IPv4 addresses other than loopback, and the interface of each."""
    return {
        own.address: interface
        for interface, addresses in psutil.net_if_addrs().items()
        for own in addresses
        if own.family == socket.AF_INET and not Address(own.address, 0).is_loopback
    }


def own_address_toward(host: str | None) -> str:
    """This machine's address on the route to `host`. Empty if that is loopback, or there is no route."""
    if not host:
        return ""
    try:
        # Connecting a datagram socket picks a route and sends nothing, so any port will do.
        there = Address(host, 1).resolve()
        with socket.socket(_family(there.host), socket.SOCK_DGRAM) as probe:
            probe.connect(there)
            here = Address(*probe.getsockname()[:2])
    except OSError:
        return ""
    return "" if here.is_loopback else here.host


def bind_error(address: Address) -> OSError | None:
    """The error from trying to listen on `address`, or None if that works."""
    try:
        socket.create_server(address, family=_family(address.host)).close()
    except OSError as error:
        return error
    return None


def _family(host: str) -> socket.AddressFamily:
    return socket.AF_INET6 if ":" in host else socket.AF_INET


def _address_of(interface: str) -> str:
    try:
        address = ipaddress.ip_address(interface)
        if not address.is_unspecified and not bind_error(Address(str(address), 0)):
            return str(address)
    except ValueError:
        for own in psutil.net_if_addrs().get(interface, ()):
            if own.family == socket.AF_INET:
                return own.address
    names = ", ".join(psutil.net_if_stats())
    raise Mismatch(
        f"KV_INTERFACE is {interface!r}, which is neither an address of {socket.gethostname()} nor one of "
        f"its interfaces with an IPv4 address. Its interfaces are {names}."
    )
