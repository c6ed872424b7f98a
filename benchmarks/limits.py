"""The least time that the links allow for a step."""

import math

import numpy as np

from benchmarks.scenario import Scenario
from benchmarks.shapes import MODELS
from kvstore.cli.model_shapes import parameter_shapes

PAYLOAD_SHARE = 1448 / 1514  # Of an Ethernet frame that carries TCP with timestamps.


def tensor_sizes(scenario: Scenario) -> list[int]:
    """The number of values in each tensor."""
    if scenario.real_compute:
        return []
    if scenario.model in MODELS:
        return [math.prod(shape) for shape in parameter_shapes(MODELS[scenario.model]()).values()]
    count, values = map(int, scenario.model.split("x"))
    return [values] * count


def model_bytes(scenario: Scenario) -> int:
    return np.dtype(scenario.dtype).itemsize * sum(tensor_sizes(scenario))


def wire_s(scenario: Scenario, rate_mbit: float | None) -> float:
    """The time of one exchange on the busiest link, if each host sums its workers' values first."""
    if rate_mbit is None or scenario.workload == "publish":
        return 0.0
    n, k = scenario.hosts, scenario.dedicated
    if not scenario.colocated:
        copies = max(1, n / k)
    elif k >= n:
        copies = 1
    else:
        # With the best split between colocated and dedicated servers. For k = 0 it is a ring's 2(n−1)/n.
        copies = 2 * n * (n - 1) / (n * n + k * n - 2 * k)
    return copies * model_bytes(scenario) / (rate_mbit * 1e6 / 8 * PAYLOAD_SHARE)


def compute_s(scenario: Scenario) -> float:
    """The emulated compute of one step."""
    if scenario.workload != "training" or scenario.real_compute:
        return 0.0
    return wire_s(scenario, scenario.rate_mbit) if scenario.compute_s is None else scenario.compute_s


def limit_s(scenario: Scenario, step: int = 0) -> float:
    """A step in which compute and wire overlap wholly; 0 where neither is known."""
    return max(compute_s(scenario), wire_s(scenario, scenario.rate_of_step(step)))
