"""Learn which items users click, with the embedding tables on the servers.

kvserver launch --workers 2 --servers 2 -- python examples/recommender.py

The data is synthetic, made from the seed: users and items have hidden tastes, and a user tends to click where
they agree. Adagrad trains the tables on the servers, and AdamW the dense layers on the workers.
"""

import argparse
import time

import resuming
import torch
from torch import Tensor, nn
from torch.nn.functional import binary_cross_entropy_with_logits

import kvstore

USERS, ITEMS, TAGS = 2000, 1000, 50
TAGS_PER_ITEM = 3
TASTES = 4
WIDTH = 16
BATCH_SIZE = 2048  # Over all workers, so that their number does not change what is learnt.
HELD_OUT_PAIRS = 10_000
LOG_EVERY = 50


class Clicks:
    """An item's taste is partly its own, and partly that of its tags."""

    def __init__(self, seed: int) -> None:
        self._seed = seed
        generator = torch.Generator().manual_seed(seed)
        self._tags = torch.randint(TAGS, (ITEMS, TAGS_PER_ITEM), generator=generator)
        self._users, items, tags = (torch.randn(n, TASTES, generator=generator) for n in (USERS, ITEMS, TAGS))
        self._items = items + tags[self._tags].sum(1)

    def draw(self, number: int, pairs: int) -> list[Tensor]:
        """Batch `number`: users, items, the items' tags, and whether there was a click."""
        generator = torch.Generator().manual_seed(hash((self._seed, number)))
        users, items = (torch.randint(n, (pairs,), generator=generator) for n in (USERS, ITEMS))
        chance = (self._users[users] * self._items[items]).sum(1).sigmoid()
        return [users, items, self._tags[items], torch.bernoulli(chance, generator=generator)]


class Recommender(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.users = kvstore.Embedding(USERS, WIDTH, name="users", std=0.1)
        self.items = kvstore.Embedding(ITEMS, WIDTH, name="items", std=0.1)
        self.tags = kvstore.EmbeddingBag(TAGS, WIDTH, name="tags", std=0.1)
        self.head = nn.Sequential(nn.Linear(WIDTH, 32), nn.ReLU(), nn.Linear(32, 1))

    def forward(self, users: Tensor, items: Tensor, tags: Tensor) -> Tensor:
        return self.head(self.users(users) * (self.items(items) + self.tags(tags))).squeeze(1)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--steps", type=int, default=300, help="updates in all (default: %(default)s)")
    parser.add_argument("--seed", type=int, default=0, help="for the data and the weights")
    resuming.add_arguments(parser)
    arguments = parser.parse_args()
    if arguments.steps < 1:
        parser.error(f"--steps must be at least 1, got {arguments.steps}")
    return arguments


def main() -> None:
    arguments = parse_arguments()
    torch.manual_seed(arguments.seed)
    clicks = Clicks(arguments.seed)
    *held_out, held_out_clicks = clicks.draw(0, HELD_OUT_PAIRS)

    model = kvstore.DistributedDataParallel(Recommender())
    # The tables are not among `model.parameters()`.
    dense = kvstore.DistributedOptimizer(torch.optim.AdamW(model.parameters(), lr=1e-2), model)
    tables = kvstore.TableOptimizer(model, "adagrad", lr=0.1)

    kv = model.kv
    started = time.monotonic()
    for done in resuming.Run(kv, arguments).steps(arguments.steps):
        step = done + 1
        *inputs, clicked = (column[kv.rank :: kv.num_workers] for column in clicks.draw(step, BATCH_SIZE))
        dense.zero_grad()
        tables.zero_grad()
        binary_cross_entropy_with_logits(model(*inputs), clicked).backward()
        tables.step()
        dense.step()
        if kv.is_main and (step % LOG_EVERY == 0 or step == arguments.steps):
            with torch.no_grad():
                logits = model(*held_out)
            loss = binary_cross_entropy_with_logits(logits, held_out_clicks)
            accuracy = ((logits > 0) == held_out_clicks).float().mean()
            print(
                f"step {step:4}/{arguments.steps}  held-out loss {loss:.4f}  accuracy {accuracy:6.1%}"
                f"  {time.monotonic() - started:5.1f} s",
                flush=True,
            )


if __name__ == "__main__":
    main()
