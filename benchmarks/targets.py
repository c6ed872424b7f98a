"""The figures that we hold ourselves to, as functions of records."""

import statistics
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from benchmarks import limits
from benchmarks.results import Record
from benchmarks.scenario import Scenario

MB = 1e6


@dataclass(frozen=True)
class Target:
    figure: str
    inputs: tuple[tuple[str, str], ...]  # The (point, contender) of each argument of `compute`.
    compute: Callable[..., float]
    relation: Literal["≥", "≤", ""] = ""  # Without one, the figure is only shown.
    bound: float = 0

    def at_least(self, bound: float) -> "Target":
        return Target(self.figure, self.inputs, self.compute, "≥", bound)

    def at_most(self, bound: float) -> "Target":
        return Target(self.figure, self.inputs, self.compute, "≤", bound)

    def is_met(self, value: float) -> bool:
        return value >= self.bound if self.relation == "≥" else value <= self.bound


def _ratio(first: Record, second: Record) -> float:
    return first.median_s / second.median_s


def _title(point: str, figure: str) -> str:
    return f"{point}: {figure}" if point else figure


def _own(figure: str, point: str, compute: Callable[[Record], float]) -> Target:
    return Target(_title(point, figure), ((point, "kvstore"),), compute)


def _against(peer: str, figure: str, point: str, compute: Callable[[Record, Record], float]) -> Target:
    return Target(_title(point, figure), ((point, "kvstore"), (point, peer)), compute)


def speedup(peer: str, point: str = "") -> Target:
    return _against(peer, f"speed, times that of {peer}", point, lambda ours, theirs: _ratio(theirs, ours))


def speedup_of(variant: str, peer: str, point: str = "") -> Target:
    figure = f"speed of {variant}, times that of {peer}"
    return Target(_title(point, figure), ((point, peer), (point, variant)), _ratio)


def speedup_over_ideal_hsdp(point: str, scenario: Scenario) -> Target:
    """On a CPU, HSDP's all-reduce holds up the backward pass. On a GPU it could at best hide behind it."""
    compute_s, wire_s = limits.compute_s(scenario), limits.wire_s(scenario, scenario.rate_mbit)
    ideal_s = compute_s / 3 + max(compute_s * 2 / 3, wire_s)
    figure = "speed, times that of an HSDP that hides its whole backward pass"
    return _own(figure, point, lambda ours: ideal_s / ours.median_s)


def savings(variant: str) -> tuple[Target, Target]:
    figure, inputs = f"the model's bytes, times those that a host {{}} with {variant}", (("", variant),)
    return (
        Target(figure.format("sends"), inputs, lambda ours: ours.model_bytes / ours.host_sent_bytes),
        Target(figure.format("receives"), inputs, lambda ours: ours.model_bytes / ours.host_received_bytes),
    )


def slowdown(peer: str, point: str = "") -> Target:
    return _against(peer, f"time, times that of {peer}", point, _ratio)


def cost_of(variant: str, point: str = "") -> Target:
    figure = f"step time of {variant}, times that of kvstore"
    return _against(variant, figure, point, lambda ours, theirs: _ratio(theirs, ours))


def growth(point: str, base: str) -> Target:
    return Target(f"time of {point}, times that of {base}", ((point, "kvstore"), (base, "kvstore")), _ratio)


def times_limit(point: str = "") -> Target:
    return _own("step time, times the limit", point, lambda ours: ours.times_limit)


def share_of_limit() -> Target:
    return _own("speed, as a share of the limit", "", lambda ours: 1 / ours.times_limit)


def urgent_share(point: str = "") -> Target:
    figure = "time of an urgent pushpull, as a share of the large one's"
    return _own(figure, point, lambda ours: statistics.median(ours.urgent_s) / ours.median_s)


def cpu_against(peer: str, point: str) -> Target:
    figure = f"CPU time of all processes, times that of {peer}"
    return _against(peer, figure, point, lambda ours, theirs: ours.cpu_s / theirs.cpu_s)


def rates_of_a_core(point: str) -> tuple[Target, Target]:
    """Each byte of a worker's model passes each way once, at that worker and at some server."""

    def gbit(ours: Record) -> float:
        return float(ours.scenario["hosts"] * ours.model_bytes * 8 / 1e9)

    figure = "Gbit/s each way that one core of a {} keeps up"
    return (
        _own(figure.format("worker"), point, lambda ours: gbit(ours) / ours.workers_cpu_s),
        _own(figure.format("server"), point, lambda ours: gbit(ours) / ours.servers_cpu_s),
    )


def gpu_memory(point: str) -> Target:
    figure = "peak of GPU memory, times that of ddp"
    return _against("ddp", figure, point, lambda ours, ddp: ours.gpu_peak_bytes / ddp.gpu_peak_bytes)


def models_sent(point: str = "") -> Target:
    figure = "bytes that a host sends in a step, times the model"
    return _own(figure, point, lambda ours: ours.host_sent_bytes / ours.model_bytes)


def busiest_threads(point: str) -> tuple[Target, Target]:
    figure = "CPU seconds of the busiest thread of a {}, for a GB of one worker's gradient"
    return (
        _own(figure.format("worker"), point, lambda ours: ours.thread_s / ours.model_bytes * 1e9),
        _own(figure.format("server"), point, lambda ours: ours.server_thread_s / ours.model_bytes * 1e9),
    )


def server_memory(point: str) -> Target:
    figure = "server's peak memory, as a share of 3× its shard + 100 MB"
    return _own(figure, point, lambda ours: ours.server_peak_bytes / (3 * ours.model_bytes + 100 * MB))


def memory_beyond_ddp(point: str) -> Target:
    def copies(ours: Record, ddp: Record) -> float:
        return (ours.worker_peak_bytes - ddp.worker_peak_bytes) / ours.model_bytes

    return _against("ddp", "worker's peak memory beyond DDP's, in copies of the gradients", point, copies)


def memory_growth(point: str) -> Target:
    figure = "growth of a worker's memory after the first tenth, in MB"
    return _own(figure, point, lambda ours: ours.worker_growth_bytes / MB)
