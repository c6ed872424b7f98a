"""How the driver and a worker talk: a task file in, and a line of JSON out for each step."""

import json
import os
from dataclasses import asdict, dataclass
from pathlib import Path

from benchmarks.memory import read_memory
from benchmarks.network import read_counters
from benchmarks.scenario import Contender, Scenario

Sample = dict[str, float]


@dataclass(frozen=True)
class Task:
    folder: Path
    scenario: Scenario
    contender: Contender
    sizes: list[int]
    compute_s: float
    wire_s: float
    bucket_mb: float | None
    rank: int = 0

    @property
    def steps(self) -> range:
        return range(self.scenario.warmup + self.scenario.steps)

    def save(self) -> None:
        (self.folder / "task.json").write_text(json.dumps(asdict(self), default=str))

    @classmethod
    def load(cls, folder: Path, rank: int) -> "Task":
        fields = json.loads((folder / "task.json").read_text())
        scenario, contender = Scenario(**fields["scenario"]), Contender(**fields["contender"])
        return cls(**fields | {"folder": folder, "scenario": scenario, "contender": contender, "rank": rank})

    def report(self, step_s: float, **figures: float) -> None:
        """Record a step, with this worker's memory and its host's traffic so far."""
        memory = read_memory(os.getpid())
        sample = {"step_s": step_s, **read_counters(os.getpid())._asdict()}
        with self._samples_path(self.rank).open("a") as file:
            print(json.dumps(sample | memory._asdict() | figures), file=file)

    def samples(self, rank: int) -> list[Sample]:
        """What a worker has reported so far."""
        path = self._samples_path(rank)
        whole_lines = path.read_text().split("\n")[:-1] if path.exists() else []
        return [json.loads(line) for line in whole_lines]

    def _samples_path(self, rank: int) -> Path:
        return self.folder / f"samples{rank}.jsonl"
