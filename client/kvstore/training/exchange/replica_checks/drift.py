"""Detects replicas that have drifted apart, by comparing digests of the parameters every few rounds."""

import logging
from collections.abc import Callable, Collection

from torch import Tensor

from kvserver.errors import Mismatch
from kvstore.store import KVStore
from kvstore.training import lazy
from kvstore.training.digests import queue_digests
from kvstore.training.exchange.parameters.slot import Slot

logger = logging.getLogger("kvstore.training")

COMPARE_EVERY = 64
DIGEST_BITS = 18  # So that the replica check can add up their squares in int64.
# Compare once early, since most causes of drift are there from the start.
_FIRST_ROUND = 8


class DriftCheck:
    def __init__(self, kv: KVStore, every: int | None) -> None:
        self.after_uneven_join = False
        """After an uneven `join()` the optimizer states differ, as under DDP, so drift is expected."""
        self.only_warns = False
        self.has_raised = False
        self._kv = kv
        self._every = every
        self._rounds = 0

    def next_round(self, trained: Collection[Slot]) -> Callable[[], dict[int, int]] | None:
        """If digests are due, a function that waits for them, by position. All updates must be complete."""
        self._rounds += 1
        # A worker that joined late has seen fewer rounds, but knows the job's step.
        number = self._kv.step + 1 if self._kv.elastic else self._rounds
        if not self._every or self._kv.num_workers == 1 or (number % self._every and number != _FIRST_ROUND):
            return None
        with lazy.in_default_modes():
            values = {slot.layout.position: slot.values for slot in trained}
            values = {position: one for position, one in values.items() if type(one) is Tensor}
            wait = queue_digests(list(values.values()), DIGEST_BITS)
        positions = list(values)
        return lambda: dict(zip(positions, wait(), strict=True))

    def report_drift(self, differing: list[str]) -> None:
        if not differing:
            return
        which = f"parameter {differing[0]!r}" + f" and {len(differing) - 1} more" * (len(differing) > 1)
        if self.after_uneven_join:
            cause = (
                ", as they do under DDP: join() leaves each worker its own optimizer state. Give all the "
                "same number of batches, or load one worker's state into all."
            )
        else:
            cause = (
                ". Something has changed them on some workers only: a write, a skipped step, a step on local "
                "gradients, or another learning rate or optimizer state."
            )
        message = f"the workers' copies of {which} have drifted apart{cause}"
        if not (self.after_uneven_join or self.only_warns):
            self.has_raised = True
            raise Mismatch(
                f"{message} If that is meant, pass compare_every=None to kvstore's DistributedDataParallel, "
                "Trainer, Accelerator or KVStrategy."
            )
        self._every = None
        logger.warning(message)
