"""Seeded random scripts with tables in a model give the numbers of plain torch. `make scripts` runs more.

Each worker also trains a reference by itself, on the batches of both.
"""

import copy
import os
import random
from typing import NamedTuple

import pytest
import torch
from safetensors.torch import load_file
from torch import nn
from torch.nn import functional

import kvstore
from tests.jobs import run_job

SEEDS = int(os.environ.get("SCRIPT_SEEDS", "10"))
SEEDS_PER_TEST = 20
WORKERS, STEPS, ROWS, WIDTH = 2, 8, 10, 4
# Long enough to be cut between the servers.
LONG = 50_000
# Large epsilons, or the rounding of a gradient near zero would grow to a whole step.
OPTIMIZERS = {
    "SGD": {"lr": 0.1, "momentum": 0.9, "weight_decay": 0.01},
    "AdamW": {"lr": 0.05, "eps": 0.01, "amsgrad": True},
    "Adagrad": {"lr": 0.1, "eps": 0.01, "lr_decay": 0.1},
    "RMSprop": {"lr": 0.02, "eps": 0.01, "momentum": 0.5},
}


class Design(NamedTuple):
    """One table. Scripts use only its `ids`, and the reference has a row for each of those."""

    length: int | None
    ids: torch.Tensor
    mode: str | None
    padded: bool
    pretrained: bool
    expiry: int | None
    optimizer: int

    @classmethod
    def drawn(cls, choose, optimizer):
        length = choose.choice([None, None, ROWS, LONG])
        ids = torch.tensor(choose.sample(range(length) if length else range(-(2**61), 2**61), ROWS))
        mode, padded = choose.choice([None, None, "sum", "mean", "max"]), choose.random() < 0.3
        expiry = None if length else choose.choice([None, 2, 3])
        return cls(length, ids, mode, padded, bool(length) and choose.random() < 0.5, expiry, optimizer)

    def table(self, kv):
        kind, options = (kvstore.EmbeddingBag, {"mode": self.mode}) if self.mode else (kvstore.Embedding, {})
        options |= {"kv": kv, "padding_idx": self.ids[0].item() if self.padded else None}
        if self.pretrained:
            return kind.from_pretrained(torch.randn(WIDTH, self.length).T, freeze=False, **options)
        return kind(self.length, WIDTH, expire_after_steps=self.expiry, **options)


class PlainTable(nn.Module):
    """Torch's lookup and optimizer, with a step that is undone for the rows that no worker has used."""

    def __init__(self, design, first, optimizer):
        super().__init__()
        self.design, self.first, self.weight = design, first, nn.Parameter(first.clone())
        self.optimizer = getattr(torch.optim, optimizer)([self.weight], **OPTIMIZERS[optimizer])
        self.register_buffer("age", torch.zeros(ROWS))
        self.used = torch.zeros(ROWS, dtype=torch.bool)

    def forward(self, ids):
        places = (ids[..., None] == self.design.ids).int().argmax(-1)
        padding = 0 if self.design.padded else None
        if self.weight.requires_grad and torch.is_grad_enabled():
            self.used[places[places != (-1 if padding is None else padding)]] = True
        if self.design.mode:
            return functional.embedding_bag(places, self.weight, mode=self.design.mode, padding_idx=padding)
        return functional.embedding(places, self.weight, padding)

    def forget_gradient(self):
        self.weight.grad = None
        self.used.zero_()

    @torch.no_grad()
    def step(self):
        weight, before = self.weight.clone(), copy.deepcopy(self.optimizer.state[self.weight])
        self.optimizer.step()
        self.age.add_(1)[self.used] = 0
        unused, expired = ~self.used, self.age >= (self.design.expiry or torch.inf)
        self.weight[unused], self.weight[expired] = weight[unused], self.first[expired]
        for name, state in self.optimizer.state[self.weight].items():
            if name != "step":
                state[unused], state[expired] = before[name][unused] if before else 0, 0
        self.forget_gradient()


class Net(nn.Module):
    def __init__(self, tables, head):
        super().__init__()
        self.tables, self.head = nn.ModuleList(tables), head

    def forward(self, features):
        """A feature may be None. The gradients of the lookups are expanded or transposed."""
        total = torch.ones(3, WIDTH)
        for number, (table, ids) in enumerate(zip(self.tables, features, strict=True)):
            if ids is not None:
                rows = table(ids)
                total = total + (rows.sum(1) if rows.dim() == 3 else (rows.T * (number + 1)).T)
        return self.head(total.sin()).square().mean()


def dense_optimizer(head, fused):
    return torch.optim.AdamW(head.parameters(), 0.02, eps=0.01, fused=fused)


class Run:
    """Our side of a script, from its start or from a restart."""

    def __init__(self, kv, designs, names, choose):
        self.kv, self.tables, head = kv, [design.table(kv) for design in designs], nn.Linear(WIDTH, 3)
        if choose.random() < 0.5:
            head.weight.data = head.weight.data.T.contiguous().T
        self.head, self.model = head, kvstore.DistributedDataParallel(Net(self.tables, head), kv)
        self.dense = dense_optimizer(head, fused=choose.random() < 0.7)
        self.optimizers = [
            kvstore.TableOptimizer(
                [table for table, one in zip(self.tables, designs, strict=True) if one.optimizer == number],
                name,
                **OPTIMIZERS[name],
            )
            for number, name in enumerate(names)
        ]


class Script:
    """Each verb acts on both sides. All workers draw the same verbs."""

    def __init__(self, kv, seed, directory):
        self.kv, self.seed, self.directory, self.log = kv, seed, directory, []
        self.choose = choose = random.Random(seed)
        self.designs = [Design.drawn(choose, number % 2) for number in range(choose.choice([2, 3]))]
        self.names, self.wrapped = choose.choices(sorted(OPTIMIZERS), k=2), choose.random() < 0.7
        self.starts = self.batches = 0
        self.saved = None
        self.start()
        tables = [
            PlainTable(design, table.read_rows(design.ids), self.names[design.optimizer])
            for design, table in zip(self.designs, self.run.tables, strict=True)
        ]
        self.plain = Net(tables, nn.Linear(WIDTH, 3))
        self.plain.head.load_state_dict(self.run.head.state_dict())
        self.dense = dense_optimizer(self.plain.head, fused=False)
        self.stateful = [self.plain, self.dense, *(table.optimizer for table in tables)]

    def start(self):
        self.starts += 1
        torch.manual_seed(WORKERS * (100 * self.seed + self.starts) + self.kv.rank)
        self.run = run = Run(
            self.kv.scope(f"{self.seed} {self.starts}"), self.designs, self.names, self.choose
        )
        if self.wrapped:
            run.dense = kvstore.DistributedOptimizer(run.dense, run.model)
        else:
            run.kv.register_state("dense", run.dense)
        self.exports = {}

    def play(self):
        between = [
            "save",
            "roll_back",
            "restart",
            "prefetch",
            "evaluate",
            "read",
            "export",
            "freeze",
            "decay",
        ]
        for _ in range(STEPS):
            self.perhaps(0.3, ["accumulate"])
            self.perhaps(0.3, ["zero_grad", "save", "roll_back", "evaluate", "prefetch"])
            self.perhaps(1, ["backward"])
            self.perhaps(0.3, ["clip"])
            self.perhaps(0.2, ["save", "roll_back", "prefetch", "read"])
            self.perhaps(1, ["step"])
            for _ in range(3):
                self.perhaps(0.5, between)
        for number in range(len(self.designs)):
            self.compare_rows(number)
        self.agree(self.run.head.state_dict(), self.plain.head.state_dict())

    def perhaps(self, chance, verbs):
        verb, happens = self.choose.choice(verbs), self.choose.random() < chance
        if happens:
            self.log.append(verb)
            getattr(self, verb)()

    def backward(self):
        self.batches += 1
        loss = self.run.model(self.batch(self.batches, self.kv.rank))
        expected = [self.plain(self.batch(self.batches, rank)) for rank in range(WORKERS)]
        loss.backward()
        (sum(expected) / WORKERS).backward()
        self.agree(loss, expected[self.kv.rank])

    def accumulate(self):
        with self.run.model.no_sync():
            self.backward()

    def zero_grad(self):
        self.run.model.zero_grad()
        self.forget_gradients()

    def clip(self):
        limit = self.choose.choice([0.05, 100])
        expected = nn.utils.clip_grad_norm_(self.plain.parameters(), limit)
        self.agree(self.run.model.clip_grad_norm_(limit), expected)

    def step(self):
        """In any order. Sometimes the first `TableOptimizer` steps twice, and the second not at all."""
        for number in self.choose.sample([0, 1, None] if self.choose.random() < 0.8 else [0, 0, None], 3):
            if number is None:
                for optimizer in (self.run.dense, self.dense):
                    optimizer.step()
                    optimizer.zero_grad()
                continue
            self.run.optimizers[number].step()
            for table in self.plain.tables[number::2]:
                table.step()

    def save(self):
        self.run.kv.save_checkpoint(self.directory / "run")
        self.saved = copy.deepcopy([one.state_dict() for one in self.stateful])

    def roll_back(self):
        if self.saved:
            self.run.kv.load_checkpoint(self.directory / "run")
            for one, state in zip(self.stateful, copy.deepcopy(self.saved), strict=True):
                one.load_state_dict(state)
            self.exports = {}

    def restart(self):
        """With other first values, and perhaps another layout."""
        if self.saved:
            self.start()
            self.plain.requires_grad_()
            self.forget_gradients()
            self.roll_back()

    def prefetch(self):
        ahead = self.choose.choice([1, 1, 2])
        for table, ids in zip(self.run.tables, self.batch(self.batches + ahead, self.kv.rank), strict=True):
            if ids is not None:
                table.prefetch(ids)

    def evaluate(self):
        if self.alone():
            with torch.no_grad():
                self.agree(self.run.model.module(batch := self.batch(self.batches + 1, 0)), self.plain(batch))

    def read(self):
        number = self.any_table()
        if self.alone():
            self.compare_rows(number)

    def export(self):
        """Rank 0 keeps a reader's copy of the table, from a whole export and then from changes."""
        number = self.any_table()
        design, path = self.designs[number], self.directory / "rows.safetensors"
        if self.kv.rank == 0:
            self.directory.mkdir(exist_ok=True)
            since, rows = self.exports.get(number, (None, self.plain.tables[number].first.clone()))
            self.exports[number] = self.run.tables[number].export(path, since), rows
            found = load_file(path)
            dropped = torch.isin(design.ids, found["dropped"])
            rows[dropped] = self.plain.tables[number].first[dropped]
            places, listed = (design.ids[:, None] == found["ids"]).nonzero().T
            rows[places] = found["rows"][listed]
            self.agree(rows, self.plain.tables[number].weight)

    def freeze(self):
        """Or thaw. Only a table without a gradient, which torch would still apply."""
        number = self.any_table()
        if (plain := self.plain.tables[number]).weight.grad is None:
            self.run.tables[number].requires_grad_(not plain.weight.requires_grad)
            plain.requires_grad_(not plain.weight.requires_grad)

    def decay(self):
        number = self.choose.randrange(2)
        for optimizer in (
            self.run.optimizers[number],
            *(one.optimizer for one in self.plain.tables[number::2]),
        ):
            optimizer.param_groups[0]["lr"] *= 0.5

    def batch(self, number, rank):
        choose, features = random.Random(f"{self.seed} {number} {rank}"), []
        for design in self.designs:
            ids = design.ids[torch.tensor(choose.choices(range(ROWS), k=6))]
            ids = ids.int() if design.length and choose.random() < 0.3 else ids
            features.append(
                choose.choice([None, ids.view(3, 2), ids.view(2, 3).T, ids[::2, None].expand(3, 2)])
            )
        return features

    def forget_gradients(self):
        self.plain.head.zero_grad()
        for table in self.plain.tables:
            table.forget_gradient()

    def any_table(self):
        return self.choose.randrange(len(self.designs))

    def alone(self):
        return self.choose.randrange(WORKERS) == self.kv.rank

    def compare_rows(self, number):
        self.agree(
            self.run.tables[number].read_rows(self.designs[number].ids), self.plain.tables[number].weight
        )

    @staticmethod
    def agree(found, expected):
        torch.testing.assert_close(found, expected, rtol=1e-3, atol=2e-5)


@pytest.mark.parametrize("first", range(0, SEEDS, SEEDS_PER_TEST))
def test_a_random_script_gives_the_numbers_of_plain_torch(tmp_path, first):
    def body(kv):
        for seed in range(first, min(first + SEEDS_PER_TEST, SEEDS)):
            script = Script(kv, seed, tmp_path / str(seed))
            try:
                script.play()
            except Exception as error:
                raise AssertionError(
                    f"seed {seed}, {script.names}, {script.designs}: {script.log}"
                ) from error

    run_job(body, WORKERS, servers=2)
