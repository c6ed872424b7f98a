"""Block momentum, local SGD and DiLoCo: workers train alone, and the servers merge their changes."""

import itertools
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from torch import nn
from torch.optim import Optimizer

from kvserver.errors import Mismatch
from kvstore.checks import checked_count, checked_weight
from kvstore.distributed.communicator import Communicator
from kvstore.distributed.learner import (
    DistributedLearner,
    LearnerArguments,
    LocalStep,
    StateDict,
    checked_flag,
)
from kvstore.distributed.load_watch import Load
from kvstore.distributed.local_learner import LocalLearner
from kvstore.distributed.outer_optimizer import OuterOptimizer, set_outer_optimizer
from kvstore.store import KVStore
from kvstore.training.averaging.models import block_momentum_settings


def block_momentum_distributed_learner(
    learner: Optimizer,
    block_size: int,
    block_momentum_as_time_constant: float | None = None,
    use_nestrov_momentum: bool = True,
    reset_sgd_momentum_after_aggregation: bool = True,
    block_learning_rate: float = 1.0,
    distributed_after: int = 0,
    *,
    use_nesterov_momentum: bool | None = None,
    outer_optimizer: OuterOptimizer | None = None,
    compression: Mapping[str, Any] | None = None,
    communicator: Communicator | None = None,
    model: nn.Module | None = None,
) -> DistributedLearner:
    """Make `learner` train alone, and merge the workers' models once a block. All workers call it together.

    Worker k goes from w to wₖ. The servers then take G = Σ(w − wₖ), v ← βv + (1 − β)ηG and w ← w − v.

    Args:
        block_size: B, the samples of a block over all n workers. Each trains alone on B/n.
        block_momentum_as_time_constant: τ, for β = exp(−b/τ) after a block of b samples. By default
            β = 1 − 1/n where b = B.
        use_nestrov_momentum: CNTK's Nesterov step, w ← w − (1 + β)v.
        reset_sgd_momentum_after_aggregation: zero the optimizer's `momentum_buffer` after each block.
        block_learning_rate: η.
        distributed_after: train alone on this many samples first, and then take rank 0's model.
        use_nesterov_momentum: the usual spelling of `use_nestrov_momentum`.
        outer_optimizer: a server optimizer to apply to the mean change instead: a name, a pair of a name and
            settings, or a torch optimizer, whose settings are read at each block. "sgd" is plain averaging.
        compression: for the changes, in both directions, as in `set_gradient_compression`.
        communicator: by default `mpi_communicator()`.
        model: its buffers are averaged at the end of each block.
    """
    size, time_constant = checked_count("block_size", block_size, least=1), block_momentum_as_time_constant
    if time_constant is not None:
        time_constant = checked_weight(time_constant, "block_momentum_as_time_constant")
    rate = checked_weight(block_learning_rate, "block_learning_rate")
    if outer_optimizer is not None and (time_constant is not None or rate != 1):
        raise Mismatch(
            "outer_optimizer replaces the block update, so block_momentum_as_time_constant and "
            "block_learning_rate would have no effect. Give it a momentum and a rate of its own."
        )
    nesterov = checked_flag(
        "use_nestrov_momentum", use_nestrov_momentum, True, "use_nesterov_momentum", use_nesterov_momentum
    )
    reset = checked_flag("reset_sgd_momentum_after_aggregation", reset_sgd_momentum_after_aggregation, True)
    rule = _BlockRule(size, time_constant, rate, nesterov, outer_optimizer)
    arguments = LearnerArguments(learner, distributed_after, communicator, model)
    return BlockMomentumLearner(arguments, rule, reset, compression)


@dataclass(frozen=True)
class _BlockRule:
    size: int
    time_constant: float | None
    rate: float
    nesterov: bool
    outer: OuterOptimizer | None

    def set_on(self, kv: KVStore, samples: int | None = None) -> None:
        """Set the servers' optimizer before each push. Schedulers and the worker count change it."""
        if self.outer is not None:
            set_outer_optimizer(kv, self.outer)
            return
        momentum, blocks = self._momentum(kv.num_workers), 1.0 if samples is None else samples / self.size
        kv.set_optimizer(
            "sgd", **block_momentum_settings(momentum, self.rate, nesterov=self.nesterov, blocks=blocks)
        )

    def _momentum(self, workers: int) -> float:
        if self.time_constant is None:
            return 1 - 1 / workers
        return math.exp(-self.size / self.time_constant) if self.time_constant else 0.0


class BlockMomentumLearner(LocalLearner):
    def __init__(
        self,
        arguments: LearnerArguments,
        rule: _BlockRule,
        reset_momentum: bool,
        compression: Mapping[str, Any] | None,
    ) -> None:
        settings = {"block_size": rule.size, "reset_sgd_momentum_after_aggregation": reset_momentum}
        op = "sum" if rule.outer is None else "mean"
        super().__init__(arguments, settings, compression, op)
        self._rule = rule
        self._reset_momentum = reset_momentum
        rule.set_on(self._shared.kv)
        self._block_samples = 0
        self._open()

    def _distributed_step(self, step: LocalStep) -> bool:
        self._notice_loads(any_write=self._is_idle)
        self._is_idle = False
        self._update_alone(step)
        self._block_samples += step.samples
        self._synchronized = not step.samples or self._block_samples * self._kv.num_workers >= self._rule.size
        return self._end_block(step) if self._synchronized else True

    def _end_block(self, step: LocalStep) -> bool:
        """Return whether any worker still has data."""
        calls = self._gather((step.samples, self._block_samples, bool(self._loads)))
        in_step, in_block, has_loads = zip(*calls.values(), strict=True)
        self._others.note_training()
        self._apply_loads(self._loads_of(list(itertools.compress(calls, has_loads))))
        if any(in_block):
            self._rule.set_on(self._shared.kv, sum(in_block))
            names = {*self._parameters, *self._buffers, *self._others.exchanged}
            self._average(names, weight=1 if self._block_samples else 0)
            self._samples_seen += sum(in_block)
            self._block_samples = 0
            if self._reset_momentum:
                self._zero_momentum()
        if not any(in_step):
            self._notice_loads(any_write=True)
            self._apply_loads(self._gather_loads())
            self._equalize()
            self._is_idle = True
        return any(in_step)

    def _worker_state(self) -> StateDict:
        return {"block_samples": self._block_samples}

    def _load_worker_state(self, own: StateDict) -> None:
        self._block_samples = own["block_samples"]
        if weights := own.get("loaded_weights"):  # Where older checkpoints have the loads of the first block.
            self._loaded = dict(zip(self._parameters, weights, strict=True))
            self._loads = dict.fromkeys(self._parameters, Load(0, with_state=False))
