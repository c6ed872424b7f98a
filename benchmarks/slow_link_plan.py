"""The contenders of `benchmarks.slow_link`, and what its driver asks of its workers."""

from typing import Any, NamedTuple

WORKERS = 2

DDP, POWER_SGD, TORCHFT = "ddp", "ddp-powersgd", "torchft-diloco"
# What each contender's own setting may be. Every contender also has a choice of `RATES`.
SETTINGS: dict[str, list[dict[str, Any]]] = {
    DDP: [{}],
    POWER_SGD: [{"rank": 4}, {"rank": 16}],
    TORCHFT: [{"sync_every": 20, "momentum": 0.0}, {"sync_every": 20, "momentum": 0.6}],
    "diloco": [{"outer_optimizer": "sgd"}, {}],
    "diloco-4bit": [
        {"compression": {"type": "qbit", "bits": 4}, "outer_optimizer": "sgd"},
        {"compression": {"type": "qbit", "bits": 4}},
    ],
    "diloco-topk": [
        {"compression": {"type": "topk", "k": 128}, "sync_every": 3, "fragments": 1},
        {"compression": {"type": "topk", "k": 256}, "sync_every": 6, "fragments": 1},
    ],
}
RATES = (2e-3, 3e-3)
# Their numbers do not depend on the link, and all their steps take equally long.
IN_LOCKSTEP = (DDP, POWER_SGD)


class Run(NamedTuple):
    contender: str
    setting: dict[str, Any]
    rate: float
    seed: int
    steps: int
    evaluations: int


class Point(NamedTuple):
    step: float
    seconds: float
    loss: float


class Outcome(NamedTuple):
    curve: list[Point]
    computing: float
    """The share of the time outside the exchange's own work and its waits."""
    link_bytes: float
    """Sent and received by one host, for each step."""
