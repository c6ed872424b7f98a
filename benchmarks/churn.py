"""What it costs an elastic job to lose workers and take in others.

Four workers train the network of examples/digits.py through two servers on loopback. Besides its real work,
a step takes 100 ms of emulated compute (a sleep). Every 15 s one worker gets SIGKILL, the eldest and the
youngest by turns, and halfway to the next kill another is started. It fails if a worker skips or repeats a
step, or if the weights differ at the end.
"""

import argparse
import hashlib
import itertools
import os
import statistics
import tempfile
import time
from multiprocessing.process import BaseProcess
from pathlib import Path

import torch
from torch.nn.functional import cross_entropy

import kvstore
from benchmarks.__main__ import describe_run, positive
from benchmarks.slow_worker import FORK, WAIT_S, WORKERS, digits_task
from kvserver.launch.servers import LocalServers

COMPUTE_S = 0.1
KILL_EVERY_S = 15.0


def work(seconds: float, env: dict[str, str], path: Path) -> None:
    """Writes a line for each step, and at the end a digest of the weights and the accuracy."""
    os.environ.update(env)
    torch.manual_seed(0)
    digits = digits_task.Digits.load()
    with kvstore.create(timeout=WAIT_S) as kv, path.open("w", buffering=1) as log:
        model = kvstore.DistributedDataParallel(digits_task.network())
        adam = torch.optim.Adam(model.parameters(), digits_task.LEARNING_RATE)
        optimizer = kvstore.DistributedOptimizer(adam, model)
        scheduler = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0.01, int(seconds / COMPUTE_S / 2))
        kv.register_state("scheduler", scheduler)
        timer = kvstore.StopTimer(kv, hours=seconds / 3600)
        sampler = kvstore.ElasticSampler(len(digits.labels), digits_task.BATCH_SIZE // WORKERS)
        kv.enter()
        for indices in itertools.chain.from_iterable(itertools.repeat(sampler)):
            optimizer.zero_grad()
            loss = cross_entropy(model(digits.images[indices]), digits.labels[indices])
            time.sleep(COMPUTE_S)
            loss.backward()
            optimizer.step()
            scheduler.step()
            print(kv.step, kv.num_workers, time.monotonic(), file=log)
            if timer.should_stop():
                break
        weights = b"".join(weight.detach().numpy().tobytes() for weight in model.parameters())
        path.with_suffix(".end").write_text(f"{hashlib.sha256(weights).hexdigest()} {digits.accuracy(model)}")


def run(seconds: int, folder: Path) -> int:
    """Returns the number of kills."""
    numbers, kills = itertools.count(), int(seconds // KILL_EVERY_S)
    life_s = seconds + KILL_EVERY_S / 2  # The job must outlast the last replacement.
    with LocalServers(WORKERS, 2, workers_min=2) as servers:

        def start() -> BaseProcess:
            number = next(numbers)
            worker = FORK.Process(target=work, args=(life_s, servers.env(number), folder / f"{number}.log"))
            worker.start()
            return worker

        workers = [start() for _ in range(WORKERS)]
        try:
            for kill in range(kills):
                time.sleep(KILL_EVERY_S / 2)
                workers.pop(-(kill % 2)).kill()
                time.sleep(KILL_EVERY_S / 2)
                workers.append(start())
            for worker in workers:
                worker.join(seconds + WAIT_S)
        finally:
            for worker in workers:
                worker.kill()
    return kills


def report(folder: Path, kills: int) -> str:
    times: dict[str, list[float]] = {
        "an ordinary step": [],
        "a step with a kill": [],
        "one with an entry": [],
    }
    for path in folder.glob("*.log"):
        rows = [tuple(map(float, line.split())) for line in path.read_text().splitlines()]
        for before, last, this in zip(rows, rows[1:], rows[2:], strict=False):
            if (before[0] + 1, last[0] + 1) != (last[0], this[0]):
                raise RuntimeError(f"worker {path.stem} skipped or repeated step {last[0]:.0f}")
            # A kill is felt before the boundary that shows it, or just after. An entry is felt after.
            kind = 1 if this[1] < last[1] or last[1] < before[1] else 2 if last[1] > before[1] else 0
            list(times.values())[kind].append(this[2] - last[2])
    ends = [path.read_text() for path in folder.glob("*.end")]
    if len(ends) != WORKERS or len(set(ends)) != 1:
        raise RuntimeError(f"expected {WORKERS} workers to end with the same weights, got {ends}")
    lines = [f"| {name} | {statistics.median(own):.3f} | {max(own):.3f} |" for name, own in times.items()]
    accuracy = float(ends[0].split()[1])
    summary = f"{kills} kills; no step skipped; equal weights; held-out accuracy {accuracy:.1%}"
    return "\n".join([summary, "", "| seconds | median | longest |", "|---|---|---|", *lines])


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.churn", description=__doc__)
    parser.add_argument("--seconds", type=positive, default=300, help="of kills (default: %(default)s)")
    seconds = max(parser.parse_args().seconds, int(KILL_EVERY_S))
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory(prefix="kvstore-churn-") as folder:
        print(describe_run(), report(Path(folder), run(seconds, Path(folder))), sep="\n\n")


if __name__ == "__main__":
    main()
