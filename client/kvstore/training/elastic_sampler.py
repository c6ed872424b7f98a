"""`ElasticSampler`: splits each epoch among the workers that are in the job at each step."""

from collections.abc import Callable, Iterator, Mapping, Sized
from typing import Any

import numpy as np

from kvserver.errors import Mismatch
from kvstore.checks import checked_count
from kvstore.store import KVStore, default_store, lowlevel
from kvstore.torch_internals import internals


class ElasticSampler:
    """Yields batches of indices, and skips no sample of an epoch when workers join or leave.

        sampler = kvstore.ElasticSampler(dataset, batch_size=32)
        kv.enter()
        while sampler.epoch < epochs:
            for images, labels in sampler.load(dataset, num_workers=4):
                ...

    Iteration resumes at the current position in the epoch, and moves to the next epoch at its end. All
    workers get the same number of batches, none empty, so the last may repeat a few samples. The batches of a
    lost worker's last two steps are handed out again, since their gradients may not have arrived. The sampler
    registers itself as the state `name`.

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
        self._assigned: list[tuple[int, dict[int, list[int]]]] = []
        """The recent steps, each with the batch of every worker."""
        self._ahead: tuple[Callable[[], int | None], int] | None = None
        """For a prefetching DataLoader: what counts its yielded batches, and the last count."""
        self._seek(0, 0, [])
        lowlevel.job(self._kv).steps.in_lockstep = True
        self._kv.register_state(name, self, per_rank=False)

    @property
    def epoch(self) -> int:
        self._catch_up()
        return self._epoch

    def set_epoch(self, epoch: int) -> None:
        """Go to the start of another epoch. Passing the current epoch changes nothing."""
        if (epoch := checked_count("epoch", epoch)) != self.epoch:
            self._seek(epoch, 0, self._requeued)

    def __len__(self) -> int:
        """The batches in a whole epoch, with the present workers."""
        return -(-self._size // (self._batch_size * self._kv.num_workers))

    def __iter__(self) -> Iterator[list[int]]:
        """In an elastic job, a DataLoader may have this as its `batch_sampler` only with `num_workers=0`."""
        self._catch_up()
        self._ahead = None
        return self._batches()

    def load(self, dataset: Any, **options: Any) -> Iterator[Any]:
        """Yield the rest of the epoch from a `DataLoader`, which restarts when workers join or leave.

        `options` go to the `DataLoader`.
        """
        from torch.utils.data import DataLoader

        generation, loader = None, iter(())
        while (batch := self._draw()) is not None:
            if generation != self._kv.generation:
                generation = self._kv.generation
                loader = iter(
                    DataLoader(dataset, batch_sampler=[batch, *self._remaining_batches()], **options)
                )
            yield next(loader)

    def state_dict(self) -> dict[str, Any]:
        self._catch_up()
        self._requeue_lost_batches()
        return {"size": self._size, "epoch": self._epoch, "position": self._position, "owed": self._requeued}

    def brief_state_dict(self) -> dict[str, Any]:
        """The state for a joining worker. Unlike a checkpoint, it also says which worker got which batch."""
        return {**self.state_dict(), "dealt": self._assigned}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if state["size"] != self._size:
            raise Mismatch(f"the state is for {state['size']:,} samples, and this sampler has {self._size:,}")
        self._seek(state["epoch"], state["position"], list(state["owed"]))
        self._assigned = list(state.get("dealt", ()))

    def _seek(self, epoch: int, position: int, requeued: list[int]) -> None:
        self._epoch, self._position, self._requeued = epoch, position, requeued
        self._ahead = None
        generator = np.random.default_rng([self._seed, epoch])
        self._order = generator.permutation(self._size) if self._shuffle else np.arange(self._size)

    def _batches(self) -> Iterator[list[int]]:
        if (yielded := internals.prefetching_loader()) is None:
            while (batch := self._draw()) is not None:
                yield batch
        elif self._kv.elastic or yielded() is None:
            raise Mismatch(
                "a DataLoader with num_workers > 0 draws batches ahead of their steps, and in an elastic job "
                "or with in_order=False some would be skipped. Use sampler.load(dataset, num_workers=...)."
            )
        else:
            self._ahead = yielded, 0
            yield from self._remaining_batches()

    def _catch_up(self) -> None:
        """Advance by the batches that the DataLoader has yielded, not by those that it has prefetched."""
        if self._ahead is not None:
            yielded, counted = self._ahead
            for _ in range(counted, now := yielded() or 0):
                _, self._position, self._requeued = self._split_step(self._position, self._requeued)
            self._ahead = yielded, now
            if self._position == self._size and not self._requeued:
                self._seek(self._epoch + 1, 0, [])

    def _draw(self) -> list[int] | None:
        self._catch_up()
        self._requeue_lost_batches()
        if self._position == self._size and not self._requeued:
            self._seek(self._epoch + 1, 0, [])
            return None
        steps = lowlevel.job(self._kv).steps
        steps.begin()
        batches, self._position, self._requeued = self._split_step(self._position, self._requeued)
        if self._kv.elastic:
            self._assigned.append((self._kv.step, dict(zip(steps.members, batches, strict=True))))
        return batches[self._kv.rank]

    def _split_step(self, position: int, requeued: list[int]) -> tuple[list[list[int]], int, list[int]]:
        """One step's batches by rank, the next position, and the samples still to be handed out again."""
        workers = self._kv.num_workers
        count = workers * self._batch_size
        fresh = self._order[position : position + max(0, count - len(requeued))].tolist()
        samples = requeued[:count] + fresh
        return (
            [samples[rank::workers] or [samples[rank % len(samples)]] for rank in range(workers)],
            position + len(fresh),
            requeued[count:],
        )

    def _remaining_batches(self) -> list[list[int]]:
        """This worker's batches up to the epoch's end, if nothing changes."""
        batches, position, requeued = [], self._position, self._requeued
        while position < self._size or requeued:
            by_rank, position, requeued = self._split_step(position, requeued)
            batches.append(by_rank[self._kv.rank])
        return batches

    def _requeue_lost_batches(self) -> None:
        members = set(lowlevel.job(self._kv).steps.members)
        for _, batches in self._assigned:
            for lost in sorted(batches.keys() - members):
                self._requeued = self._requeued + batches.pop(lost)
        # A worker sends a step's gradients only after those of the step before have come back.
        self._assigned = [(step, batches) for step, batches in self._assigned if step >= self._kv.step - 1]
