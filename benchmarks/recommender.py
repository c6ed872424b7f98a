"""A recommender's step with 26 tables, beside DDP and, if it is installed, TorchRec.

Two workers each look up batches of 2,048 ids a table, with a Zipf distribution over 100,000. A step is the
lookups, backward and Adagrad, with no dense layers. kvstore has two servers. All talk over loopback's
sockets. Each run checks that the rows which it trained have moved, and no others.
"""

import argparse
import functools
import importlib.util
import itertools
import multiprocessing
import os
import statistics
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn

import kvstore
from benchmarks.__main__ import describe_run, positive
from benchmarks.slow_worker import spread
from kvserver.launch.servers import LocalServers

WORKERS, TABLES, BATCH_SIZE, ROWS, EXPONENT = 2, 26, 2048, 100_000, 1.1
WARM_UP = 5
NAMES = [f"t{number}" for number in range(TABLES)]
HASH = 0x1E3779B97F4A7C15

Step = Callable[[Tensor, Tensor], Tensor]
"""Trains on the first batch, and returns what it looked up. The second is the next batch."""


def draw(step: int, rank: int) -> Tensor:
    chances = np.arange(1, ROWS + 1) ** -EXPONENT
    generator = np.random.default_rng([step, rank])
    return torch.tensor(generator.choice(ROWS, (TABLES, BATCH_SIZE, 1), p=chances / chances.sum()))


def stepping(
    look_up: Callable[[Tensor], Tensor], optimizer: Any, prefetch: Callable[[Tensor], None] | None = None
) -> Step:
    def step(batch: Tensor, following: Tensor) -> Tensor:
        pooled = look_up(batch)
        if prefetch:
            prefetch(following)
        pooled.sum().backward()
        if optimizer:
            optimizer.step()
            optimizer.zero_grad()
        return pooled.detach()

    return step


def one_table(width: int) -> Step:
    table, offsets = kvstore.EmbeddingBag(None, width, std=0), ROWS * torch.arange(TABLES)[:, None, None]
    optimizer = kvstore.TableOptimizer(table, "adagrad")
    return stepping(
        lambda batch: table((batch + offsets).flatten(0, 1) * HASH).view(TABLES, -1, width), optimizer
    )


def collection(prefetches: bool, width: int) -> Step:
    tables = kvstore.EmbeddingBagCollection(
        {name: kvstore.EmbeddingBag(None, width, std=0) for name in NAMES}
    )

    def features(batch: Tensor) -> dict[str, Tensor]:
        return dict(zip(NAMES, batch * HASH, strict=True))

    return stepping(
        lambda batch: torch.stack(list(tables(features(batch)).values())),
        kvstore.TableOptimizer(tables, "adagrad"),
        (lambda batch: tables.prefetch(features(batch))) if prefetches else None,
    )


class Apart(nn.ModuleList):
    def forward(self, batch: Tensor) -> Tensor:
        return torch.stack([table(ids) for table, ids in zip(self, batch, strict=True)])


def apart(width: int) -> Step:
    tables = Apart(kvstore.EmbeddingBag(ROWS, width, std=0) for _ in NAMES)
    return stepping(tables, kvstore.TableOptimizer(tables, "adagrad"))


def ddp(width: int) -> Step:
    tables = Apart(nn.EmbeddingBag(ROWS, width, sparse=True, _weight=torch.zeros(ROWS, width)) for _ in NAMES)
    return stepping(nn.parallel.DistributedDataParallel(tables), torch.optim.Adagrad(tables.parameters()))


def torchrec(width: int) -> Step:
    """Its planner shards the tables over the workers, and its optimizer is fused into backward."""
    import torchrec as rec
    from torch.distributed.optim.apply_optimizer_in_backward import _apply_optimizer_in_backward

    configs = [
        rec.EmbeddingBagConfig(
            ROWS, width, name, feature_names=[name], weight_init_min=0.0, weight_init_max=1e-12
        )
        for name in NAMES
    ]
    tables = rec.EmbeddingBagCollection(configs, device=torch.device("meta"))
    _apply_optimizer_in_backward(torch.optim.Adagrad, tables.parameters(), {"lr": 0.01})
    model, lengths = (
        rec.distributed.DistributedModelParallel(tables, device=torch.device("cpu")),
        torch.ones(TABLES * BATCH_SIZE, dtype=torch.int32),
    )

    def look_up(batch: Tensor) -> Tensor:
        pooled = model(rec.KeyedJaggedTensor(NAMES, batch.flatten(), lengths=lengths)).to_dict()
        return torch.stack([pooled[name] for name in NAMES])

    return stepping(look_up, None)


CONTENDERS: dict[str, Callable[[int], Step]] = {
    "one-table": one_table,
    "collection": functools.partial(collection, False),
    "prefetch": functools.partial(collection, True),
    "apart": apart,
    "ddp": ddp,
    "torchrec": torchrec,
}


def work(name: str, width: int, steps: int, folder: str, env: dict[str, str]) -> float:
    """Return the median seconds of a step."""
    os.environ.update(env | {"KV_SHM": "0", "GLOO_SOCKET_IFNAME": "lo"})
    with kvstore.create() as kv:
        dist.init_process_group("gloo", f"file://{folder}/gloo", rank=kv.rank, world_size=WORKERS)
        step, times = CONTENDERS[name](width), []
        batches = [draw(number, kv.rank) for number in range(WARM_UP + steps + 1)]
        for batch, following in itertools.pairwise(batches):
            began = time.perf_counter()
            pooled = step(batch, following)
            times.append(time.perf_counter() - began)
        earlier = torch.cat(
            [draw(number, rank) for number in range(len(times) - 1) for rank in range(WORKERS)], 1
        )
        trained = torch.stack([torch.isin(own, before) for own, before in zip(batch, earlier, strict=True)])
        if not torch.equal(pooled < -1e-6, trained.expand_as(pooled)):
            raise RuntimeError(f"{name} has looked up wrong rows")
        dist.destroy_process_group()
    return statistics.median(times[WARM_UP:])


def measure(name: str, width: int, steps: int) -> float:
    pool = ProcessPoolExecutor(WORKERS, multiprocessing.get_context("fork"))
    with LocalServers(WORKERS, 2) as servers, tempfile.TemporaryDirectory() as folder, pool:
        return max(
            pool.map(functools.partial(work, name, width, steps, folder), map(servers.env, range(WORKERS)))
        )


def main() -> None:
    installed = [name for name in CONTENDERS if name != "torchrec" or importlib.util.find_spec(name)]
    parser = argparse.ArgumentParser(prog="python -m benchmarks.recommender", description=__doc__)
    add = parser.add_argument
    add("--contenders", nargs="+", choices=installed, default=installed, metavar="NAME", help="%(choices)s")
    add("--width", type=positive, default=64, help="floats in a row (default: %(default)s)")
    add("--steps", type=positive, default=25, help="timed in each run (default: %(default)s)")
    add("--turns", type=positive, default=3, help="runs of each contender (default: %(default)s)")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    times: dict[str, list[float]] = {name: [] for name in arguments.contenders}
    for _, name in itertools.product(range(arguments.turns), times):
        times[name].append(1000 * measure(name, arguments.width, arguments.steps))
    rows = sum(len(ids.unique()) for ids in draw(0, 0))
    print(describe_run(), f"\nA worker's batch has {rows:,} distinct rows.\n\n| | ms a step |\n|---|---|")
    for name, own in times.items():
        print(f"| {name} | {spread(own, 0)} |")


if __name__ == "__main__":
    main()
