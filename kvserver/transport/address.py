"""Parses and resolves network addresses, and identifies the host that a process runs on."""

import ipaddress
import os
import re
import socket
from pathlib import Path
from typing import NamedTuple

from kvserver.errors import Mismatch

DEFAULT_PORT = 9091
LOOPBACK = "127.0.0.1"

_WILDCARDS = {"0.0.0.0": LOOPBACK, "::": "::1"}
_OPENLY_LOCAL = re.compile(r"[\d.]+|.*:.*|.*localhost.*|ip6-loopback", re.IGNORECASE)
_FORM = re.compile(
    r"(?:tcp://)?(?:\[(?P<v6>[0-9a-f:.]+(?:%[\w.-]+)?)\]|(?P<host>[\w.-]*|\*))(?::(?P<port>[0-9]{1,5}))?/?",
    re.IGNORECASE,
)


class Address(NamedTuple):
    host: str
    port: int

    @classmethod
    def parse(cls, text: str, default_port: int = DEFAULT_PORT) -> "Address":
        """Accepts `host:port`, `host`, `:port`, `[::1]:port` and `*:port`, with or without `tcp://`."""
        match = _FORM.fullmatch(text.strip()) if isinstance(text, str) else None
        port = int(match["port"] or default_port) if match else -1
        if not match or not any(match.groups()) or port > 65535 or (match["host"] or "").isdigit():
            raise Mismatch(f"{text!r} is not an address: write HOST:PORT, as in 10.0.0.1:9091 or [::1]:9091")
        host = match["v6"] or match["host"] or LOOPBACK
        return cls("0.0.0.0" if host == "*" else host, port)

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"

    @property
    def endpoint(self) -> str:
        return f"tcp://{self}"

    def resolve(self) -> "Address":
        """Look up the IP address, which ZeroMQ needs to bind. IPv4 is preferred, so both ends agree on it.

        That matters for names that have both kinds of address, such as `localhost`.
        """
        try:
            found = socket.getaddrinfo(self.host, self.port, type=socket.SOCK_STREAM)
        except UnicodeError as error:
            raise OSError(f"not a host name: {error}") from None
        return Address(str(min(found, key=lambda info: info[0] != socket.AF_INET)[4][0]), self.port)

    @property
    def is_loopback(self) -> bool:
        """The address must already be resolved."""
        return ipaddress.ip_address(self.host).is_loopback

    def misleading_loopback(self) -> str:
        """The loopback address that the host resolves to, if it is a name that other machines may know too.

        Debian and Ubuntu give a machine's own name the address 127.0.1.1. For any other host, this is empty.
        """
        if _OPENLY_LOCAL.fullmatch(self.host):
            return ""
        try:
            resolved = self.resolve()
        except OSError:
            return ""
        return resolved.host if resolved.is_loopback else ""

    @property
    def is_wildcard(self) -> bool:
        return self.host in _WILDCARDS

    def beside(self, coordinator: "Address") -> "Address":
        """Resolve a server's address, in which a wildcard stands for the coordinator's host."""
        return self._replace(host=coordinator.host) if self.is_wildcard else self.resolve()

    def reachable(self) -> "Address":
        """The address to connect to, from the same host, for a socket that is bound to this one."""
        return Address(_WILDCARDS.get(self.host, self.host), self.port)


def host_id() -> str:
    """Equal for processes that share a kernel and a network namespace. Host names often are not unique."""
    try:
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        return f"{boot}/{os.stat('/proc/self/ns/net').st_ino}"
    except OSError:
        return socket.gethostname()


def process_label(pid: int | None = None) -> str:
    return f"pid {pid or os.getpid()} on {socket.gethostname()}"
