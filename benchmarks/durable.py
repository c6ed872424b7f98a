"""What a data directory costs: `python -m benchmarks.durable [publish] [training] [restart]`.

All processes run on this machine, and the directory is in its temporary folder. The stores take turns.
"""

import contextlib
import functools
import multiprocessing
import os
import secrets
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator

import torch
from torch import nn

import kvstore
from kvserver.launch.processes import SERVE, read_address

MODEL_VALUES, TRAINED_VALUES, SMALL_KEYS = 62_500_000, 4_000_000, 400_000
TURNS = 3


@contextlib.contextmanager
def store(*flags: str) -> Iterator[str]:
    server = subprocess.Popen([*SERVE, "--bind=127.0.0.1:0", *flags], stdout=subprocess.PIPE)
    try:
        yield str(read_address(server))
    finally:
        server.terminate()
        server.wait()


def publish_seconds(address: str) -> list[float]:
    weights, times_s = torch.randn(MODEL_VALUES), []
    with kvstore.connect(address) as kv:
        kv.publish("model", {"w": weights})
        for _ in range(8):
            weights[torch.randint(MODEL_VALUES, (MODEL_VALUES // 100,))] += 1
            began_s = time.perf_counter()
            kv.publish("model", {"w": weights})
            times_s.append(time.perf_counter() - began_s)
        assert torch.equal(kv.fetch("model")[1]["w"], weights)
    return times_s


def _train(address: str, rank: int) -> list[float]:
    """A wrapped model with an embedding table, and real compute."""
    torch.set_num_threads(1)
    times_s = []
    with kvstore.create(address=address, rank=rank, num_workers=2):
        table = kvstore.Embedding(200_000, 32, name="items")
        layers = (
            nn.Flatten(),
            nn.Linear(512, 1024),
            nn.ReLU(),
            nn.Linear(1024, 1024),
            nn.ReLU(),
            nn.Linear(1024, 1),
        )
        model = kvstore.DistributedDataParallel(nn.Sequential(table, *layers))
        dense = kvstore.DistributedOptimizer(torch.optim.Adam(model.parameters()), model)
        rows = kvstore.TableOptimizer(model, "adam")
        for _ in range(60):
            began_s = time.perf_counter()
            dense.zero_grad()
            model(torch.randint(200_000, (256, 16))).square().mean().backward()
            dense.step()
            rows.step()
            times_s.append(time.perf_counter() - began_s)
    return times_s[10:]


def _exchange(address: str, rank: int) -> list[float]:
    """The worst case: no compute, and Adam on the servers for a dense key that outlasts the job."""
    torch.set_num_threads(1)
    gradient, rows, times_s = torch.randn(TRAINED_VALUES), torch.randn(4096, 32), []
    out = torch.empty_like(gradient)
    with kvstore.create(address=address, rank=rank, num_workers=2) as kv:
        kv.init("w", torch.zeros(TRAINED_VALUES))
        kv.init_table("table", (200_000, 32))
        kv.set_optimizer("adam")
        for _ in range(40):
            began_s = time.perf_counter()
            kv.read_rows("table", ids := torch.randint(200_000, (4096,)))
            kv.push("table", kvstore.Rows(ids, rows))
            kv.pushpull("w", gradient, out=out)
            times_s.append(time.perf_counter() - began_s)
    return times_s[5:]


def step_seconds(worker: Callable[[str, int], list[float]], address: str) -> list[float]:
    with multiprocessing.get_context("fork").Pool(2) as pool:
        return pool.starmap(worker, [(address, 0), (address, 1)])[0]


def compare(what: str, measure: Callable[[str], list[float]], plain_flag: str) -> None:
    times_s: dict[str, list[float]] = {plain_flag: [], "--data-dir": []}
    for _ in range(TURNS):
        with store(plain_flag) as address:
            times_s[plain_flag] += measure(address)
        with tempfile.TemporaryDirectory() as path, store("--persistent", f"--data-dir={path}") as address:
            times_s["--data-dir"] += measure(address)
    plain_s, durable_s = map(statistics.median, times_s.values())
    print(f"{what}: {plain_s:.4f} s with {plain_flag}, {durable_s:.4f} s durable: {durable_s / plain_s:.2f}x")


def restart() -> None:
    names = [f"key {number}" for number in range(SMALL_KEYS)]
    with tempfile.TemporaryDirectory() as path:
        flags = "--persistent", f"--data-dir={path}"
        with store(*flags) as address:
            with kvstore.create(address=address, num_workers=1) as kv:
                kv.init(names, list(torch.ones(SMALL_KEYS, 8)))
                began_s = time.perf_counter()
            print(f"{SMALL_KEYS:,} keys: close() takes {time.perf_counter() - began_s:.1f} s")
            began_s = time.perf_counter()
        print(f"the store stops in {time.perf_counter() - began_s:.1f} s")
        began_s = time.perf_counter()
        with store(*flags) as address:
            with kvstore.connect(address) as client:
                assert client.pull(names[-1]).tolist() == [1] * 8
                print(f"it starts in {time.perf_counter() - began_s:.1f} s")
                client.delete(names[0])
            began_s = time.perf_counter()
        print(f"with a last snapshot to write, it stops in {time.perf_counter() - began_s:.1f} s")


def main() -> None:
    os.environ["KV_TOKEN"], wanted = secrets.token_hex(), sys.argv[1:] or ["training", "publish", "restart"]
    if "training" in wanted:  # First, since a process cannot fork safely once torch has started its threads.
        compare("a training step", functools.partial(step_seconds, _train), "--workers=2")
        compare("an exchange alone", functools.partial(step_seconds, _exchange), "--workers=2")
    if "publish" in wanted:
        compare("a publish of 1%", publish_seconds, "--persistent")
    if "restart" in wanted:
        restart()


if __name__ == "__main__":
    main()
