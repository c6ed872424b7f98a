"""What `kvstore check` makes of a survey: what is wrong and its cure, how many servers, and which method."""

import statistics
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from kvserver.network.links import Flow, HostLink, links_of, measure_flows
from kvserver.network.prober import HostSetup
from kvserver.network.survey import Node, Survey, names_text
from kvserver.transport.tcp_buffers import buffer_advice

_BYTES_PER_MBIT = 125_000
# A link is slow below this share of the typical one. Above the rate, it is the CPUs that we would measure.
_SLOW_SHARE, _FAST_BYTES_PER_S = 0.5, 1500 * _BYTES_PER_MBIT
# About so much of a full TCP buffer is in flight, at the least.
_IN_FLIGHT_SHARE = 0.4
_SLOW_CURE = (
    "Every step waits for the slowest link. Check its cable and its speed (ethtool), use another of its "
    "interfaces, or leave that host out."
)
_METHODS = (
    (1, "kvstore.DistributedDataParallel as it is, with exact numbers"),
    (4, 'kvstore.DistributedDataParallel, with compression={"type": "qbit", "bits": 8} if the wait matters'),
    (40, 'diloco with compression={"type": "qbit", "bits": 4}'),
    (float("inf"), 'diloco with sync_every=3, fragments=1 and compression={"type": "topk", "k": 128}'),
)


@dataclass
class CheckReport:
    problems: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    """What is unusual, but does this job no harm."""
    table: list[tuple[str, ...]] = field(default_factory=list)
    worker_hosts: int = 0
    dedicated_hosts: int = 0
    bytes_per_s: float = 0.0
    """The rate of the slowest link that works, or 0 if none was measured."""

    def add_survey(self, survey: Survey, servers: Sequence[Node], names: Sequence[str]) -> None:
        """`servers` are to run servers, and `names` are the host names that the job may use."""
        if len(survey.nodes) < 2:
            return
        survey.find_paths(survey.nodes)
        names = list(dict.fromkeys([*names, *(node.identity.hostname for node in survey.nodes)]))
        results = survey.ask({node.number: ["setup", names] for node in survey.nodes})
        setups = {node: HostSetup(*results[node.number]) for node in survey.nodes}
        flows = measure_flows(survey)
        links = links_of(flows)
        self.problems += _unlike_versions(setups)
        self._add_obstacles(survey, servers)
        self.problems += [*_loopback_names(setups), *slow_flows(flows, links, setups)]
        self.table = [("host", "address", "sends", "receives", "round trip", "torch")]
        self.table += [_row(node, links.get(node), setups[node]) for node in survey.nodes]
        self.bytes_per_s = min((flow.bytes_per_s for flow in flows if flow.bytes_per_s), default=0.0)

    def add_servers(self, rates: Mapping[str, float]) -> None:
        """For servers that were not surveyed: the bytes per second of a pull from each."""
        fastest = max(rates.values(), default=0.0)
        for server, rate in rates.items():
            # A pull also takes CPU time at both ends, so it takes a larger gap to blame the link.
            if _is_slow(rate, fastest / 2):
                self.problems.append(
                    f"The link of the server at {server} is slow: it sends {rate_text(rate)}, where another "
                    f"server reaches {rate_text(fastest)}. {_SLOW_CURE}"
                )
            else:
                self.notes.append(f"A pull from the server at {server} reaches {rate_text(rate)}.")
        self.bytes_per_s = min(filter(None, [self.bytes_per_s, *rates.values()]), default=0.0)

    def text(self, model_bytes: int, compute_s: float) -> str:
        widths = [max(map(len, column)) for column in zip(*self.table, strict=True)]
        table = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in self.table]
        findings = [f"PROBLEM: {text}" for text in self.problems] or ["Nothing is in the way."]
        if not (self.problems or self.bytes_per_s):
            findings.append(
                "All processes share one machine, so there is no link to measure. One server is enough."
            )
        findings += [f"Note: {text}" for text in self.notes]
        advice = [self._servers_advice(), self._method_advice(model_bytes, compute_s)]
        parts = table, findings, advice if self.bytes_per_s and self.worker_hosts else []
        return "\n\n".join("\n".join(lines) for lines in parts if lines)

    def _add_obstacles(self, survey: Survey, servers: Sequence[Node]) -> None:
        has_coordinator = False
        for node in servers:
            # The coordinator's port matters only until one host has it open.
            if not (node.can_coordinate or (has_coordinator and node.can_serve)):
                self.problems.append(survey.obstacle(node))
            has_coordinator |= node.can_coordinate
        for node in survey.nodes:
            if node not in servers and not node.can_serve:
                self.notes.append(
                    f"{node.name} runs only workers, so this does no harm. {survey.obstacle(node)}"
                )

    def _servers_advice(self) -> str:
        n, k = self.worker_hosts, self.dedicated_hosts
        if k >= n:
            return (
                f"Servers: run {n}, one for each host with workers, on other machines. More would not help."
            )
        if n <= 2:
            return f"Servers: run {n}, one on each worker's host. With so few hosts, more would not help."
        now = 2 * n * (n - 1) / (n * n + k * n - 2 * k)
        spare = f" and one on each of the {k} other machines" if k else ""
        return (
            f"Servers: run {n + k}, one on each worker's host{spare}. With {n} on machines of their own "
            f"(--server-hosts), an exchange would be {now:.2f} times as fast."
        )

    def _method_advice(self, model_bytes: int, compute_s: float) -> str:
        # Under autocast, gradients pack into half of their bytes.
        ratio = model_bytes / 2 / max(self.bytes_per_s, 1) / compute_s
        method = next(method for most, method in _METHODS if ratio <= most)
        return (
            f"Method: at {rate_text(self.bytes_per_s)}, {model_bytes / 2**20:,.0f} MiB of gradients under "
            f"autocast take {ratio:.2g} times as long as {compute_s:g} s of compute (--model-size, "
            f"--compute). Use {method}."
        )


def rate_text(bytes_per_s: float) -> str:
    mbit = bytes_per_s / _BYTES_PER_MBIT
    return f"{mbit:,.0f} Mbit/s" if mbit >= 10 else f"{mbit:.2g} Mbit/s"


def _is_slow(bytes_per_s: float, typical_bytes_per_s: float) -> bool:
    return bytes_per_s < min(_SLOW_SHARE * typical_bytes_per_s, _FAST_BYTES_PER_S)


def _row(node: Node, link: HostLink | None, setup: HostSetup) -> tuple[str, ...]:
    figures = (*map(rate_text, link[:2]), f"{link.round_trip_s * 1000:.1f} ms") if link else ("-",) * 3
    address = f"{node.address} on {node.interface}" if node.interface else node.address
    return node.name, address, *figures, setup.versions.get("torch", "-")


def _unlike_versions(setups: dict[Node, HostSetup]) -> Iterator[str]:
    for package in ("Python", "torch"):
        hosts: dict[str, list[str]] = {}
        for node, setup in setups.items():
            if package in setup.versions:
                hosts.setdefault(setup.versions[package], []).append(node.name)
        if len(hosts) > 1:
            listed = "; ".join(f"{version} on {names_text(names)}" for version, names in hosts.items())
            yield f"The versions of {package} differ: {listed}. Install the same version on every machine."


def _loopback_names(setups: dict[Node, HostSetup]) -> Iterator[str]:
    for node, setup in setups.items():
        for name, address in setup.loopback_names.items():
            yield (
                f"On {node.name}, the name {name} resolves to the loopback address {address}, which no other "
                f"machine can reach. Gloo and torchrun then wait at the wrong address. In /etc/hosts on "
                f"{node.name}, give that name its real address."
            )


def slow_flows(
    flows: list[Flow], links: dict[Node, HostLink], setups: dict[Node, HostSetup]
) -> Iterator[str]:
    """Blame a host if all of its flows are slow, and otherwise the path."""
    if not flows:
        return
    # Of the upper half, so that a slow majority does not pass for normal.
    rates = sorted(rate for link in links.values() for rate in link[:2])
    typical = statistics.median_low(rates[len(rates) // 2 :])
    slow_hosts = [
        node for node, link in links.items() if link.bytes_per_s and _is_slow(link.bytes_per_s, typical)
    ]
    for node in slow_hosts:
        sends, receives = map(rate_text, links[node][:2])
        yield (
            f"The link of {node.name} ({node.interface or node.address}) is slow: it sends {sends} and "
            f"receives {receives}, where others reach {rate_text(typical)}. {_SLOW_CURE}"
        )
    named: set[object] = set()
    for source, destination, rate, round_trip_s in flows:
        pair, buffer_bytes = frozenset((source, destination)), setups[source].buffer_bytes
        path = f"from {source.name} to {destination.name}"
        if (
            buffer_bytes
            and rate < _FAST_BYTES_PER_S
            and rate * round_trip_s > _IN_FLIGHT_SHARE * buffer_bytes
        ):
            if source not in named:
                advice = buffer_advice(buffer_bytes, round_trip_s)
                yield f"The path {path} carries {rate_text(rate)}. {advice}"
            named.add(source)
        elif not rate and pair not in named:
            named.add(pair)
            yield (
                f"A connection {path} opens, but its data stalls. Check that both hosts and the switches "
                "between them have the same MTU (ip link)."
            )
        elif _is_slow(rate, typical) and pair.isdisjoint(slow_hosts) and pair not in named:
            named.add(pair)
            yield (
                f"The path {path} is slow: it carries {rate_text(rate)}, where others reach "
                f"{rate_text(typical)}. Both hosts' own links are faster, so look at the switches or "
                "routers between them."
            )
