"""Learn which impressions are clicked: a DLRM-like model with 26 hashed tables on the servers.

kvserver launch --workers 2 --servers 2 -- python examples/recommender.py

The data is synthetic, in the form of Criteo's: 13 numbers and 26 ids, which are 64-bit hashes with a Zipf
distribution. Each id has a hidden effect on the chance of a click. Adagrad trains the tables on the servers,
and AdamW the dense layers on the workers.
"""

import argparse
import copy
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np
import resuming
import torch
from torch import Tensor, nn
from torch.nn.functional import binary_cross_entropy_with_logits, embedding_bag

import kvstore

NUMBERS, FEATURES, WIDTH = 13, [f"c{number}" for number in range(26)], 16
BATCH_SIZE = 2048  # Over all workers, so that their number does not change what is learnt.
HELD_OUT = 10_000
LOG_EVERY = 50
DENSE_SETTINGS, TABLE_SETTINGS = {"lr": 3e-3, "eps": 1e-5}, {"lr": 0.05, "eps": 1e-4}

Features = dict[str, Tensor]


class Batch(NamedTuple):
    numbers: Tensor
    ids: Features
    clicked: Tensor


def draw(seed: int, number: int, size: int, share: slice = slice(None)) -> Batch:
    generator = np.random.default_rng([seed, number])
    numbers = generator.standard_normal((size, NUMBERS), np.float32)
    ranks = generator.zipf(1.3, (len(FEATURES), size)).astype(np.uint64)
    ids = (ranks * np.uint64(0x9E3779B97F4A7C15)).view(np.int64)
    effects = np.sin(ranks % 1_000_003 * np.arange(1, len(FEATURES) + 1)[:, None])
    clicked = generator.logistic(size=size) < 0.5 * effects.sum(0) + numbers[:, 0]
    features = {name: torch.tensor(own[share, None]) for name, own in zip(FEATURES, ids, strict=True)}
    return Batch(torch.tensor(numbers[share]), features, torch.tensor(clicked[share]).float())


class DLRM(nn.Module):
    """Each feature becomes a vector. The top layers see their sum, and the dot product of every pair."""

    def __init__(self, tables: Callable[[Features], Features]) -> None:
        super().__init__()
        self.tables = tables
        self.bottom = nn.Sequential(nn.Linear(NUMBERS, 32), nn.ReLU(), nn.Linear(32, WIDTH))
        self.pairs = tuple(torch.triu_indices(len(FEATURES) + 1, len(FEATURES) + 1, 1))
        self.top = nn.Sequential(nn.Linear(WIDTH + len(self.pairs[0]), 64), nn.SiLU(), nn.Linear(64, 1))

    def forward(self, batch: Batch) -> Tensor:
        vectors = torch.stack([self.bottom(batch.numbers), *self.tables(batch.ids).values()], 1)
        products = (vectors @ vectors.mT)[:, self.pairs[0], self.pairs[1]]
        return self.top(torch.cat([vectors.sum(1), products], 1)).squeeze(1)


class OneProcess:
    """For --check: the same model in plain torch, with a row for each id that the run will use."""

    def __init__(self, net: DLRM, tables: nn.ModuleDict, batches: list[Batch]) -> None:
        self.batches = batches
        self.ids = {name: torch.cat([batch.ids[name] for batch in batches]).unique() for name in FEATURES}
        self.rows = {name: tables[name].read_rows(ids).requires_grad_() for name, ids in self.ids.items()}
        self.net = DLRM(self.look_up)
        self.net.bottom, self.net.top = copy.deepcopy((net.bottom, net.top))

    def look_up(self, features: Features) -> Features:
        places = {name: torch.searchsorted(self.ids[name], ids) for name, ids in features.items()}
        return {name: embedding_bag(own, self.rows[name]) for name, own in places.items()}

    def difference_from(self, net: DLRM, tables: nn.ModuleDict) -> float:
        """Train on the whole batches, and return the largest difference in any weight."""
        dense = torch.optim.AdamW(self.net.parameters(), **DENSE_SETTINGS)
        adagrad = torch.optim.Adagrad(self.rows.values(), **TABLE_SETTINGS)
        for batch in self.batches:
            binary_cross_entropy_with_logits(self.net(batch), batch.clicked).backward()
            for optimizer in (dense, adagrad):
                optimizer.step()
                optimizer.zero_grad()
        ours = [*net.parameters(), *(tables[name].read_rows(ids) for name, ids in self.ids.items())]
        pairs = zip(ours, [*self.net.parameters(), *self.rows.values()], strict=True)
        return max((one - other).abs().max().item() for one, other in pairs)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--steps", type=int, default=200, help="updates in all (default: %(default)s)")
    parser.add_argument("--seed", type=int, default=0, help="for the data and the weights")
    parser.add_argument("--export", type=Path, metavar="DIR", help="write each table there at the end")
    parser.add_argument("--check", action="store_true", help="compare with one process of plain torch")
    resuming.add_arguments(parser)
    arguments = parser.parse_args()
    if arguments.steps < 1:
        parser.error(f"--steps must be at least 1, got {arguments.steps}")
    if arguments.check and (arguments.checkpoint or arguments.stop_time_hours):
        parser.error("--check needs a whole run, without --checkpoint or --stop-time-hours")
    return arguments


def main() -> None:
    arguments = parse_arguments()
    torch.manual_seed(seed := arguments.seed)
    tables = kvstore.EmbeddingBagCollection(
        {name: kvstore.EmbeddingBag(None, WIDTH, name=name, std=0.02) for name in FEATURES}
    )
    model = kvstore.DistributedDataParallel(net := DLRM(tables))
    # The tables are not among `model.parameters()`.
    dense = kvstore.DistributedOptimizer(torch.optim.AdamW(model.parameters(), **DENSE_SETTINGS), model)
    sparse = kvstore.TableOptimizer(model, "adagrad", **TABLE_SETTINGS)

    kv, held_out, reference = model.kv, draw(seed, 0, HELD_OUT), None
    run, started = resuming.Run(kv, arguments), time.monotonic()
    if arguments.check and kv.is_main:
        batches = [draw(seed, step + 1, BATCH_SIZE) for step in range(arguments.steps)]
        reference = OneProcess(net, tables, batches)
    for done in run.steps(arguments.steps):
        step, share = done + 1, slice(kv.rank, None, kv.num_workers)
        batch = draw(seed, step, BATCH_SIZE, share)
        dense.zero_grad()
        loss = binary_cross_entropy_with_logits(model(batch), batch.clicked)
        tables.prefetch(draw(seed, step + 1, BATCH_SIZE, share).ids)  # It travels during the backward pass.
        loss.backward()
        sparse.step()
        dense.step()
        if kv.is_main and (step % LOG_EVERY == 0 or step == arguments.steps):
            with torch.no_grad():
                loss = binary_cross_entropy_with_logits(model(held_out), held_out.clicked)
            rows = sum(table.num_rows() for table in tables.values())
            print(
                f"step {step:4}/{arguments.steps}  held-out loss {loss:.4f}  {rows:9,} rows"
                f"  {time.monotonic() - started:5.1f} s",
                flush=True,
            )
    if reference:
        print(f"largest difference from one process {reference.difference_from(net, tables):.7f}")
    if arguments.export and kv.is_main:
        arguments.export.mkdir(parents=True, exist_ok=True)
        for name, table in tables.items():
            table.export(arguments.export / f"{name}.safetensors")


if __name__ == "__main__":
    main()
