"""Whether memory is given back, and stays within its limit: `python -m benchmarks.leaks [WORD]`.

Each trial is a job of its own on this machine, with two workers and one server. Figures are resident MB. With
WORD, only the trials run that have it in their name.
"""

import multiprocessing
import os
import sys
import tempfile
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import nn

import kvstore
from benchmarks.memory import read_memory
from kvserver.launch.servers import LocalServers

Trial = Callable[[kvstore.KVStore, int, str], str]


def shapes(kv: kvstore.KVStore, server: int, _: str) -> str:
    sizes = np.random.default_rng(0).permutation(10_000) + 10_000
    return _growth(len(sizes), server, lambda number: kv.all_reduce(np.ones(sizes[number], np.float32)))


def models(kv: kvstore.KVStore, server: int, _: str) -> str:
    return _growth(100, server, lambda number: _train(*_build(kv, 2, on_servers=number % 2 == 1)))


def deleting(kv: kvstore.KVStore, server: int, _: str) -> str:
    def step(number: int) -> None:
        kv.pushpull(f"key {number}", np.ones(100_000 if number % 2 else 1000, np.float32))
        kv.delete(f"key {number}")

    return _growth(10_000, server, step)


def publishing(kv: kvstore.KVStore, server: int, _: str) -> str:
    """Rank 0 publishes, and fetches as a client too. Every hundredth version is new throughout."""
    generator, state = np.random.default_rng(0), {"weights": np.zeros(5_000_000, np.int16)}
    if kv.rank:
        return ""

    def step(number: int) -> None:
        state["weights"][generator.integers(5_000_000, size=50_000) if number % 100 else ...] += 1
        kv.publish("policy", state)
        client.fetch("policy", into=state)

    with kvstore.connect() as client:
        return _growth(1000, server, step)


def training(kv: kvstore.KVStore, server: int, folder: str) -> str:
    model, optimizer = _build(kv, 25, on_servers=True)
    _train(model, optimizer)
    text = _peaks(server)
    kv.save_checkpoint(folder)
    return f"{text}; with a save, {_peaks(server)}"


def resuming(kv: kvstore.KVStore, server: int, folder: str) -> str:
    model, optimizer = _build(kv, 25, on_servers=True)
    kv.load_checkpoint(folder)
    _train(model, optimizer)
    return _peaks(server)


TRIALS: dict[str, Trial] = {
    "10,000 shapes in all_reduce": shapes,
    "100 models of 8 MB, trained and dropped": models,
    "10,000 keys made and deleted": deleting,
    "1,000 versions of 10 MB": publishing,
    "100 MB with Adam on the server": training,
    "the same, resumed": resuming,
}


def _build(kv: kvstore.KVStore, layers: int, *, on_servers: bool) -> tuple[nn.Module, Any]:
    model = kvstore.DistributedDataParallel(
        nn.Sequential(*(nn.Linear(1000, 1000) for _ in range(layers))), kv
    )
    return model, kvstore.DistributedOptimizer(torch.optim.Adam(model.parameters()), model, on_servers)


def _train(model: nn.Module, optimizer: Any) -> None:
    for _ in range(3):
        optimizer.zero_grad()
        model(torch.ones(1000)).sum().backward()
        optimizer.step()


def _growth(count: int, server: int, step: Callable[[int], object]) -> str:
    """The most that was seen in each quarter."""
    seen = []
    for number in range(count):
        step(number)
        if number % (count // 100) == 0:
            seen.append([read_memory(pid).now_bytes / 1e6 for pid in (os.getpid(), server)])
    worker, on_server = np.reshape(seen, (4, -1, 2)).max(axis=1).T.round().astype(int).tolist()
    return f"by quarter, a worker has {worker} and the server {on_server}"


def _peaks(server: int) -> str:
    worker, on_server = (read_memory(pid).peak_bytes / 1e6 for pid in (os.getpid(), server))
    return f"rank 0 peaks at {worker:.0f} and the server at {on_server:.0f}"


def _work(name: str, env: dict[str, str], server: int, folder: str) -> None:
    os.environ.update(env)
    torch.set_num_threads(1)
    with kvstore.create() as kv:
        text = TRIALS[name](kv, server, folder)
        kv.barrier()
        if kv.is_main:
            print(f"{name}: {text}", flush=True)


def main() -> None:
    os.environ["KV_SHARDS"] = "1"
    spawn = multiprocessing.get_context("spawn")
    with tempfile.TemporaryDirectory() as folder:
        for name in [name for name in TRIALS if all(word in name for word in sys.argv[1:])]:
            with LocalServers(2, 1) as job:
                workers = [
                    spawn.Process(target=_work, args=(name, job.env(rank), job.processes[0].pid, folder))
                    for rank in range(2)
                ]
                for worker in workers:
                    worker.start()
                for worker in workers:
                    worker.join()
                if any(worker.exitcode for worker in workers):
                    sys.exit(f"{name}: a worker failed")


if __name__ == "__main__":
    main()
