"""Measurements, and the folder of JSON files, one for each case, in which separate runs merge."""

import json
import math
import statistics
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any


@dataclass(frozen=True)
class Record:
    """One contender at one point of a case. Lists hold every step of every turn, without the warm-up."""

    point: str
    contender: str
    run: str  # When, at which commit, and on what machine.
    scenario: dict[str, Any]
    model_bytes: int
    bucket_mb: float | None  # The best one.
    median_s_by_bucket: dict[str, float]
    step_s: list[float]
    limit_s: list[float]  # 0 where links and emulated compute set none.
    urgent_s: list[float]
    host_sent_bytes: float  # In a step, by the worker host that sent most.
    worker_peak_bytes: float
    worker_growth_bytes: float  # From a tenth of the way through to the end.
    server_peak_bytes: float
    host_received_bytes: float = math.nan  # As `host_sent_bytes`. Older files lack it.
    workers_cpu_s: float = math.nan  # Of all workers together, in the median exchange.
    servers_cpu_s: float = math.nan
    gpu_peak_bytes: float = math.nan
    thread_s: float = math.nan  # The CPU time of the busiest thread of any worker, in the median exchange.
    server_thread_s: float = math.nan

    @property
    def median_s(self) -> float:
        return statistics.median(self.step_s)

    @property
    def cpu_s(self) -> float:
        return self.workers_cpu_s + self.servers_cpu_s

    @property
    def times_limit(self) -> float:
        """The median step over its limit; where the rate changes, at the rate where that is worst."""
        pairs = list(zip(self.step_s, self.limit_s, strict=True))
        return max(statistics.median(s / at for s, at in pairs if at == limit) for limit in set(self.limit_s))


def load(folder: Path, case: str) -> list[Record]:
    path = folder / f"{case}.json"
    return [Record(**fields) for fields in json.loads(path.read_text())] if path.exists() else []


def merge(folder: Path, case: str, records: Sequence[Record]) -> None:
    """Save `records`, each in place of any earlier one of the same point and contender."""
    merged = {(record.point, record.contender): asdict(record) for record in [*load(folder, case), *records]}
    folder.mkdir(parents=True, exist_ok=True)
    (folder / f"{case}.json").write_text(json.dumps(list(merged.values()), indent=1) + "\n")
