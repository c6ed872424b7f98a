"""`ElasticSampler`: shares out an epoch among whoever is in the job at each step."""

import inspect
from collections.abc import Iterator, Mapping, Sized
from typing import Any

import numpy as np

from kvserver.errors import Mismatch
from kvstore.checks import checked_count
from kvstore.store import KVStore, default_store


class ElasticSampler:
    """Batches of indices, such that no sample of an epoch is skipped, whoever comes or goes.

        sampler = kvstore.ElasticSampler(dataset, batch_size=32)
        kv.enter()
        while sampler.epoch < epochs:
            for images, labels in sampler.load(dataset, num_workers=4):
                ...

    Iterating goes on where the epoch stands, and at its end turns to the next. All workers get equally many
    batches, none empty, so the last may repeat a few samples. The batches of a lost worker's last two steps,
    whose gradients may not have arrived, are dealt again. It registers itself as the state `name`.

    Args:
        dataset: the samples, or their number.
        batch_size: for each worker.
    """

    def __init__(
        self,
        dataset: Sized | int,
        batch_size: int = 1,
        kv: KVStore | None = None,
        *,
        shuffle: bool = True,
        seed: int = 0,
        name: str = "sampler",
    ) -> None:
        self._size = len(dataset) if isinstance(dataset, Sized) else checked_count("dataset", dataset)
        self._batch_size = checked_count("batch_size", batch_size)
        if not self._size or not self._batch_size:
            raise Mismatch(f"cannot make batches of {batch_size} from {self._size} samples")
        self._shuffle, self._seed = bool(shuffle), checked_count("seed", seed)
        self._kv = default_store() if kv is None else kv
        self._dealt: list[tuple[int, dict[int, list[int]]]] = []
        """The recent steps, each with the batch of every worker."""
        self._ahead: tuple[dict[str, Any], int] | None = None
        """The attributes of a DataLoader's iterator that draws ahead, and how many batches we counted."""
        self._turn_to(0, 0, [])
        self._kv.register_state(name, self, per_rank=False)

    @property
    def epoch(self) -> int:
        self._catch_up()
        return self._epoch

    def set_epoch(self, epoch: int) -> None:
        """Turn to the start of another epoch. Naming the present one changes nothing."""
        if checked_count("epoch", epoch) != self.epoch:
            self._turn_to(epoch, 0, self._owed)

    def __len__(self) -> int:
        """The batches in a whole epoch, with the present workers."""
        return -(-self._size // (self._batch_size * self._kv.num_workers))

    def __iter__(self) -> Iterator[list[int]]:
        """In an elastic job, a DataLoader may have this as its `batch_sampler` only with `num_workers=0`."""
        self._catch_up()
        self._ahead = None
        return self._batches()

    def load(self, dataset: Any, **options: Any) -> Iterator[Any]:
        """The rest of the epoch, through a `DataLoader` with these options, which restarts at each change."""
        from torch.utils.data import DataLoader

        generation, loader = None, iter(())
        while (batch := self._draw()) is not None:
            if generation != self._kv.generation:
                generation = self._kv.generation
                loader = iter(DataLoader(dataset, batch_sampler=[batch, *self._foresee()], **options))
            yield next(loader)

    def state_dict(self) -> dict[str, Any]:
        self._catch_up()
        self._reclaim()
        return {"size": self._size, "epoch": self._epoch, "position": self._position, "owed": self._owed}

    def brief_state_dict(self) -> dict[str, Any]:
        """A newcomer must also know who got what. In a checkpoint, that would be about another job."""
        return {**self.state_dict(), "dealt": self._dealt}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if state["size"] != self._size:
            raise Mismatch(f"the state is for {state['size']:,} samples, and this sampler has {self._size:,}")
        self._turn_to(state["epoch"], state["position"], list(state["owed"]))
        self._dealt = list(state.get("dealt", ()))

    def _turn_to(self, epoch: int, position: int, owed: list[int]) -> None:
        self._epoch, self._position, self._owed = epoch, position, owed
        self._ahead = None
        generator = np.random.default_rng([self._seed, epoch])
        self._order = generator.permutation(self._size) if self._shuffle else np.arange(self._size)

    def _batches(self) -> Iterator[list[int]]:
        if (loader := _drawing_ahead()) is None:
            while (batch := self._draw()) is not None:
                yield batch
        elif self._kv.elastic or not loader.get("_in_order", True):
            raise Mismatch(
                "a DataLoader with num_workers > 0 draws batches ahead of their steps, and in an elastic job "
                "or with in_order=False some would be skipped. Use sampler.load(dataset, num_workers=...)."
            )
        else:
            self._ahead = loader, 0
            yield from self._foresee()

    def _catch_up(self) -> None:
        """Count the batches that the script has had from a DataLoader, and not those that were drawn."""
        if self._ahead is not None:
            loader, counted = self._ahead
            for _ in range(counted, loader["_num_yielded"]):
                _, self._position, self._owed = self._deal(self._position, self._owed)
            self._ahead = loader, loader["_num_yielded"]
            if self._position == self._size and not self._owed:
                self._turn_to(self._epoch + 1, 0, [])

    def _draw(self) -> list[int] | None:
        self._catch_up()
        self._reclaim()
        if self._position == self._size and not self._owed:
            self._turn_to(self._epoch + 1, 0, [])
            return None
        steps = self._kv._session.steps
        steps.begin()
        batches, self._position, self._owed = self._deal(self._position, self._owed)
        if self._kv.elastic:
            self._dealt.append((self._kv.step, dict(zip(steps.members, batches, strict=True))))
        return batches[self._kv.rank]

    def _deal(self, position: int, owed: list[int]) -> tuple[list[list[int]], int, list[int]]:
        """One step's batches by rank, and the position and the debt after it."""
        workers = self._kv.num_workers
        count = workers * self._batch_size
        fresh = self._order[position : position + max(0, count - len(owed))].tolist()
        samples = owed[:count] + fresh
        return (
            [samples[rank::workers] or [samples[rank % len(samples)]] for rank in range(workers)],
            position + len(fresh),
            owed[count:],
        )

    def _foresee(self) -> list[list[int]]:
        """This worker's batches up to the epoch's end, if nothing changes."""
        batches, position, owed = [], self._position, self._owed
        while position < self._size or owed:
            dealt, position, owed = self._deal(position, owed)
            batches.append(dealt[self._kv.rank])
        return batches

    def _reclaim(self) -> None:
        members = set(self._kv._session.steps.members)
        for _, batches in self._dealt:
            for lost in sorted(batches.keys() - members):
                self._owed = self._owed + batches.pop(lost)
        # A worker sends a step's gradients only after those of the step before have come back.
        self._dealt = [(step, batches) for step, batches in self._dealt if step >= self._kv.step - 1]


def _drawing_ahead() -> dict[str, Any] | None:
    """Only the attributes of the iterator, whose processes would live as long as we held it."""
    frame = inspect.currentframe()
    while frame is not None and frame.f_code.co_name != "_try_put_index":
        frame = frame.f_back
    return None if frame is None else vars(frame.f_locals["self"])
