"""What dist_async gains with one slow worker, and what it costs in accuracy on the digits.

Four workers train the network of examples/digits.py through one server on loopback, which runs Adam. Besides
its real work, a batch takes 10 ms of emulated compute (a sleep), and on the slow worker 40 ms. Every run uses
the same number of batches. Without rounds a worker takes the next batch when it is free, and each batch is an
update, at a quarter of the rate. Every run checks that the server counted all updates.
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
from kvserver.launch.servers import LocalServers

sys.path.append(str(ROOT / "examples"))
digits_task = importlib.import_module("digits_task")

WORKERS = 4
COMPUTE_S, SLOW_COMPUTE_S = 0.010, 0.040
WAIT_S = 60

FORK = multiprocessing.get_context("fork")
batches_taken, batches_done = FORK.Value("i"), FORK.Value("i")


class Setting(NamedTuple):
    type: str
    max_staleness: int | None = None
    slow: bool = True


class Result(NamedTuple):
    seconds: float
    accuracy: float


SETTINGS = {
    "dist_sync, nobody slow": Setting("dist_sync", slow=False),
    "dist_sync": Setting("dist_sync"),
    "dist_async": Setting("dist_async"),
    "dist_async, max_staleness=8": Setting("dist_async", 8),
}


def count(counter: Any) -> int:
    with counter.get_lock():
        counter.value += 1
        return int(counter.value)


def work(setting: Setting, epochs: int, seed: int, env: dict[str, str]) -> Result | None:
    """The worker that finishes the last batch returns the result."""
    os.environ.update(env)
    torch.manual_seed(seed)
    digits, model = digits_task.Digits.load(), digits_task.network()
    keys, weights = map(list, zip(*model.named_parameters(), strict=True))
    steps = epochs * digits.steps_per_epoch
    updates_per_step = WORKERS if setting.type == "dist_async" else 1
    with kvstore.create(setting.type, max_staleness=setting.max_staleness, timeout=WAIT_S) as kv:
        # The server loads torch at its first update, which is not to be timed.
        kv.set_optimizer("adam")
        kv.init(["warm-up", *keys], [torch.zeros(1), *weights])
        kv.pushpull("warm-up", torch.zeros(1))
        kv.barrier()
        started = time.perf_counter()
        for own in itertools.count(kv.rank, WORKERS):
            step, share = divmod(own if updates_per_step == 1 else count(batches_taken) - 1, WORKERS)
            if step >= steps:
                return None
            images, labels = digits.batch(seed, step, share, WORKERS)
            gradients = torch.autograd.grad(cross_entropy(model(images), labels), weights)
            time.sleep(SLOW_COMPUTE_S if setting.slow and kv.rank == WORKERS - 1 else COMPUTE_S)
            kv.set_hyperparameters(lr=digits_task.LEARNING_RATE * (1 - step / steps) / updates_per_step)
            kv.pushpull(keys, gradients, weights, op="mean")
            if count(batches_done) == steps * WORKERS:
                break
        seconds = time.perf_counter() - started
        if (counted := {int(kv.get_optimizer_state(key)["step"]) for key in keys}) != {
            steps * updates_per_step
        }:
            raise RuntimeError(f"expected {steps * updates_per_step} updates of each key, got {counted}")
        kv.pull(keys, weights)
        return Result(seconds, digits.accuracy(model))


def measure(setting: Setting, epochs: int, seed: int) -> Result:
    batches_taken.value = batches_done.value = 0
    with LocalServers(WORKERS, 1) as servers, ProcessPoolExecutor(WORKERS, FORK) as pool:
        results = pool.map(functools.partial(work, setting, epochs, seed), map(servers.env, range(WORKERS)))
        (result,) = filter(None, results)
    return result


def spread(values: list[float], digits: int) -> str:
    return f"{statistics.median(values):.{digits}f} ({min(values):.{digits}f} to {max(values):.{digits}f})"


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.slow_worker", description=__doc__)
    parser.add_argument("--epochs", type=positive, default=5, help="default: %(default)s")
    parser.add_argument("--turns", type=positive, default=3, help="each with its own seed (default: 3)")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    results: dict[str, list[Result]] = {name: [] for name in SETTINGS}
    for seed, (name, setting) in itertools.product(range(arguments.turns), SETTINGS.items()):
        results[name].append(measure(setting, arguments.epochs, seed))
        print(name, results[name][-1], file=sys.stderr)
    print(describe_run(), "\n\n| store | seconds | held-out accuracy, % |\n|---|---|---|")
    for name, runs in results.items():
        seconds, accuracies = [run.seconds for run in runs], [100 * run.accuracy for run in runs]
        print(f"| {name} | {spread(seconds, 2)} | {spread(accuracies, 1)} |")


if __name__ == "__main__":
    main()
