"""Finds the address at which all of a job's hosts reach each one, or says what is in the way."""

import logging
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from kvserver.errors import ServerLost
from kvserver.network.prober import Ask, Attempt, Identity, Listening, ProbeTarget
from kvserver.transport.address import DEFAULT_PORT, LOOPBACK, Address

logger = logging.getLogger("kvserver")

_NAMES_SHOWN_MAX = 4


class Ports(NamedTuple):
    """The ports that the user has fixed. With 0, the job takes any that are free."""

    control: int
    setting: str
    """How this user fixes them, with `{}` for the number."""

    @property
    def data(self) -> int:
        return self.control and self.control + 1


@dataclass(eq=False)
class Node:
    """One host of a survey."""

    number: int
    """By which `Ask` knows it."""
    name: str
    identity: Identity
    public_name: Callable[[], str] = str
    """A name or address that may lead to it from outside, as a cloud's public address does, or empty."""
    address: str = ""
    """Where the others reach it. If they do not, its likeliest address."""
    listening: Listening = field(default_factory=lambda: Listening("", {}, []))
    attempts: list[dict["Node", Attempt]] = field(default_factory=list)
    """For the data port and, if it is fixed, the coordinator's port: how each host fared at `address`."""

    @property
    def interface(self) -> str:
        return self.listening.interfaces.get(self.address, "")

    @property
    def can_serve(self) -> bool:
        return self.address == LOOPBACK or self._is_open(0)

    @property
    def can_coordinate(self) -> bool:
        return self.can_serve and all(map(self._is_open, range(len(self.attempts))))

    @property
    def listen_host(self) -> str:
        """What its server binds."""
        return self.address if self.address in (LOOPBACK, *self.listening.interfaces) else "0.0.0.0"

    def is_reached_from(self, source: "Node") -> bool:
        return bool(self.attempts) and source in self.attempts[0] and not self.attempts[0][source].error

    def target(self, address: str, place: int = 0) -> ProbeTarget | None:
        port = self.listening.ports[place]
        return ProbeTarget(address, port, self.listening.key) if isinstance(port, int) else None

    def _is_open(self, place: int) -> bool:
        attempts = self.attempts[place].values() if self.attempts else ()
        return bool(attempts) and not any(attempt.error for attempt in attempts)


class Survey:
    """Use it in a `with` statement, during which the hosts answer probes."""

    def __init__(self, ask: Ask, nodes: Sequence[Node], ports: Ports) -> None:
        """The nodes must be on different machines."""
        self.ask = ask
        self.nodes = nodes
        self.ports = ports

    def __enter__(self) -> "Survey":
        return self

    def __exit__(self, failure: object, *_: object) -> None:
        if failure is None and len(self.nodes) > 1:
            self.ask({node.number: ["close"] for node in self.nodes})

    def find_paths(self, servers: Sequence[Node]) -> None:
        """Try every path from all nodes to `servers`, and fill in all nodes' addresses."""
        if len(self.nodes) == 1:
            self.nodes[0].address = LOOPBACK
            return
        self._listen(servers)
        self._try({node: [node.address] for node in servers if node.address})
        unreached = [node for node in servers if not node.can_coordinate]
        self._try({node: _other_addresses(node) for node in unreached})
        for node in set(self.nodes) - set(servers):
            own = (one.attempts[0][node].sent_from for one in servers if one.is_reached_from(node))
            node.address = next(own, node.address)

    def choose_servers(self, candidates: Sequence[Node], all_needed: bool = False) -> list[Node]:
        """Those that can run a server, beginning with one that can run the coordinator too."""
        usable = [node for node in candidates if node.can_serve]
        blocked = [node for node in candidates if not node.can_serve]
        if blocked and all_needed:
            names = names_text(node.name for node in blocked)
            raise ServerLost(f"no server can run on {names}. {self.obstacle(blocked[0])}")
        if (first := next((node for node in usable if node.can_coordinate), None)) is None:
            raise ServerLost(f"no host can run the coordinator. {self.obstacle(candidates[0])}")
        for node in blocked:
            logger.warning("%s will train, but run no server. %s", node.name, self.obstacle(node))
        return sorted(usable, key=lambda node: node is not first)

    def obstacle(self, node: Node) -> str:
        """Why the node cannot serve, or else why it cannot coordinate, and the cure."""
        if not node.address:
            return f"{node.name} has no network address other than loopback."
        place = int(node.can_serve)
        fixed_port = self.ports.control if place else self.ports.data
        if isinstance(reason := node.listening.ports[place], str):
            return (
                f"{node.name} cannot listen on port {fixed_port}: {reason}. Stop what uses that port, or "
                f"choose another with {self.ports.setting.format('PORT')}."
            )
        failed = {source: one.error for source, one in node.attempts[place].items() if one.error}
        where = str(Address(node.address, fixed_port)) if fixed_port else node.address
        fact = (
            f"{names_text(source.name for source in failed)} cannot connect to {node.name} at {where}"
            f"{f' on {node.interface}' if node.interface else ''} ({next(iter(failed.values()))})."
        )
        return f"{fact} {self._cure(node, fixed_port, list(failed))}"

    def _cure(self, node: Node, fixed_port: int, failed: list[Node]) -> str:
        outgoing = [
            one.attempts[0][node] for one in self.nodes if one is not node and one.is_reached_from(node)
        ]
        if seen_from := next((one.seen_from for one in outgoing if one.seen_from != one.sent_from), ""):
            return (
                f"It is behind NAT: its own connections arrive from {seen_from}. To let it serve, put the "
                "hosts on one network, as a VPN does."
            )
        if any(source is not node and source not in failed for source in self.nodes):
            return (
                "Other hosts can, so check that its firewall admits all of them, and the routes and outgoing "
                f"firewall rules of {names_text(source.name for source in failed)}."
            )
        network = "If the hosts share another network, name its interface in KV_INTERFACE."
        if fixed_port:
            return f"Open TCP port {fixed_port} in its firewall. {network}"
        return (
            f"The job takes any free ports. If a firewall is in the way, open TCP ports {DEFAULT_PORT} and "
            f"{DEFAULT_PORT + 1}, and use {self.ports.setting.format(DEFAULT_PORT)}. {network}"
        )

    def _listen(self, servers: Sequence[Node]) -> None:
        ports = [self.ports.data, self.ports.control] if self.ports.control else [0]
        neighbour = next((node.identity.address for node in self.nodes if node.identity.address), "")
        results = self.ask(
            {one.number: ["listen", ports * (one in servers), neighbour] for one in self.nodes}
        )
        for node in self.nodes:
            node.listening = Listening(*results[node.number])
            node.address = next(iter(node.listening.interfaces), "")

    def _try(self, candidates: dict[Node, list[str]]) -> None:
        """Have every node dial these addresses, and keep for each candidate the one that fares best."""
        targets = [
            target
            for node, addresses in candidates.items()
            for address in addresses
            for place in range(len(node.listening.ports))
            if (target := node.target(address, place))
        ]
        results = self.ask({node.number: ["dial", targets] for node in self.nodes}) if targets else {}
        by_target: dict[ProbeTarget | None, dict[Node, Attempt]] = {
            target: {source: Attempt(*results[source.number][index]) for source in self.nodes}
            for index, target in enumerate(targets)
        }
        for node, addresses in candidates.items():
            for address in addresses:
                places = range(len(node.listening.ports))
                attempts = [by_target.get(node.target(address, place), {}) for place in places]
                if not node.attempts or _failures(attempts) < _failures(node.attempts):
                    node.address, node.attempts = address, attempts


def names_text(names: Iterable[str]) -> str:
    *others, last = listed = list(names)
    if len(listed) > _NAMES_SHOWN_MAX:
        others, last = listed[: _NAMES_SHOWN_MAX - 1], f"{len(listed) - _NAMES_SHOWN_MAX + 1} more"
    return f"{', '.join(others)} and {last}" if others else last


def _other_addresses(node: Node) -> list[str]:
    addresses = dict.fromkeys([*node.listening.interfaces, node.public_name()])
    return [address for address in addresses if address and address != node.address]


def _failures(attempts: list[dict[Node, Attempt]]) -> list[int]:
    return [sum(bool(attempt.error) for attempt in by_source.values()) for by_source in attempts]
