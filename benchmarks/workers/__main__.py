"""One worker: `python -m benchmarks.workers FOLDER RANK`."""

import importlib
import sys
from pathlib import Path

from benchmarks.workers.task import Task

task = Task.load(Path(sys.argv[1]), rank=int(sys.argv[2]))
importlib.import_module(f"benchmarks.workers.{task.scenario.workload}").run(task)
