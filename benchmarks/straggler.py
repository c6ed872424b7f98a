"""What one slow worker costs the others under `diloco`, in an elastic job.

Four workers train the network of examples/digits.py through two servers on loopback. A step is padded with
emulated compute (a sleep) to 60 ms, and on the slow worker to 180 ms. All train for the same time.
"""

import argparse
import functools
import importlib
import itertools
import multiprocessing
import os
import statistics
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from typing import Any, NamedTuple

import torch
from torch.nn.functional import cross_entropy

import kvstore
from benchmarks.__main__ import describe_run, positive
from benchmarks.job import ROOT
from benchmarks.slow_worker import spread
from kvserver.launch.servers import LocalServers
from kvstore.distributed import diloco

sys.path.append(str(ROOT / "examples"))
digits_task = importlib.import_module("digits_task")

WORKERS = 4
STEP_S = 0.06
# How much longer the last worker's steps are, and the arguments of `diloco`.
SETTINGS: dict[str, tuple[int, dict[str, Any]]] = {
    "nobody slow": (1, {}),
    "one slow": (3, {}),
    'one slow, `quorum="all"`': (3, {"quorum": "all"}),
}


class Result(NamedTuple):
    steps_per_s: float
    accuracy: float


def work(setting: str, seconds: float, seed: int, env: dict[str, str]) -> Result:
    os.environ.update(env)
    torch.manual_seed(seed)
    (slowness, options), digits, model = SETTINGS[setting], digits_task.Digits.load(), digits_task.network()
    with kvstore.create() as kv:
        optimizer = diloco(torch.optim.Adam(model.parameters(), 3e-3), model, **options)
        # A server loads torch at its first update, which is not to be timed.
        optimizer.step()
        optimizer.synchronize()
        step_s, started = STEP_S * (slowness if kv.rank == WORKERS - 1 else 1), time.perf_counter()
        for step in itertools.count():
            if (began := time.perf_counter()) - started > seconds:
                break
            images, labels = digits.batch(seed, step, kv.rank, WORKERS)
            optimizer.zero_grad()
            cross_entropy(model(images), labels).backward()
            time.sleep(max(0.0, began + step_s - time.perf_counter()))
            optimizer.step(len(images))
        optimizer.synchronize()
        if len(set(kv.all_gather_object(sum(float(one.detach().sum()) for one in model.parameters())))) > 1:
            raise RuntimeError("the workers have ended with different models")
        return Result(step / (began - started), digits.accuracy(model))


def measure(setting: str, seconds: float, seed: int) -> Result:
    fork = multiprocessing.get_context("fork")
    with (
        LocalServers(WORKERS, 2, workers_min=WORKERS - 1) as servers,
        ProcessPoolExecutor(WORKERS, fork) as pool,
    ):
        *others, _ = pool.map(
            functools.partial(work, setting, seconds, seed), map(servers.env, range(WORKERS))
        )
    return Result(statistics.mean(one.steps_per_s for one in others), others[0].accuracy)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.straggler", description=__doc__)
    parser.add_argument("--seconds", type=positive, default=12, help="default: %(default)s")
    parser.add_argument("--turns", type=positive, default=3, help="each with its own seed (default: 3)")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    results: dict[str, list[Result]] = {name: [] for name in SETTINGS}
    for seed, name in itertools.product(range(arguments.turns), SETTINGS):
        results[name].append(measure(name, arguments.seconds, seed))
    print(describe_run(), "\n\n| | the other three's steps a second | held-out accuracy, % |\n|---|---|---|")
    for name, runs in results.items():
        rates, accuracies = [run.steps_per_s for run in runs], [100 * run.accuracy for run in runs]
        print(f"| {name} | {spread(rates, 1)} | {spread(accuracies, 1)} |")


if __name__ == "__main__":
    main()
