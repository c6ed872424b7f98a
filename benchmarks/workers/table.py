"""Train one table with Adagrad, save it and load it, while torch's Adagrad follows some of its rows."""

import itertools
import time

import torch
from torch import Tensor

import kvstore
from benchmarks.workers.task import Task

WIDTH = 64
LOOKUPS = (500, 5_000, 50_000)
FOLLOWED_ROWS = 2_000


def draw(rows: int, lookups: int, step: int, rank: int) -> Tensor:
    """Distinct ids from all over the table."""
    stride, generator = rows // lookups, torch.Generator().manual_seed(hash((step, rank)))
    return torch.arange(lookups) * stride + torch.randint(stride, (lookups,), generator=generator)


def run(task: Task) -> None:
    rows = task.sizes[0] // WIDTH
    with kvstore.create() as kv:
        mark = time.perf_counter()
        table = kvstore.Embedding(rows, WIDTH, seed=0)
        seconds = {"init_s": time.perf_counter() - mark}
        optimizer = kvstore.TableOptimizer(table, "adagrad", lr=0.1)
        followed = draw(rows, LOOKUPS[-1], 0, 0)[:: LOOKUPS[-1] // FOLLOWED_ROWS]
        expected = table.read_rows(followed)
        reference = torch.optim.Adagrad([expected], lr=0.1)

        def train(ids: Tensor) -> None:
            # Each row's gradient is the row itself.
            (table(ids).square().sum() / 2).backward()
            optimizer.step()
            kv.wait()

        def follow(lookups: int, step: int) -> None:
            everyones = (draw(rows, lookups, step, rank) for rank in range(kv.num_workers))
            share = torch.stack([torch.isin(followed, ids) for ids in everyones]).float().mean(0)
            expected.grad = expected * share[:, None]
            reference.step()

        # The largest come first: they make the servers' state for Adagrad take up its memory.
        plan = list(itertools.product(reversed(LOOKUPS), task.steps))
        for lookups, step in plan:
            ids = draw(rows, lookups, step, kv.rank)
            kv.barrier()
            mark = time.perf_counter()
            train(ids)
            table.read_rows([0, rows - 1])  # Returns once both servers have applied the round.
            task.report(time.perf_counter() - mark, lookups=lookups, step=step)
        for lookups, step in plan:
            follow(lookups, step)

        # The step after the save must be undone by the load, in the rows and in Adagrad's state.
        for name, call in (("save_s", kv.save_checkpoint), ("load_s", kv.load_checkpoint)):
            mark = time.perf_counter()
            call(task.folder / "checkpoint")
            seconds[name] = time.perf_counter() - mark
            train(draw(rows, LOOKUPS[-1], 0, kv.rank))
        follow(LOOKUPS[-1], 0)
        torch.testing.assert_close(table.read_rows(followed), expected)
        task.report(0, **seconds)
