"""Block momentum, local SGD and DiLoCo: workers train alone, and the servers merge their changes."""

from __future__ import annotations

import math
import zlib
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from kvserver.errors import Mismatch
from kvstore.checks import checked_count, checked_weight
from kvstore.distributed.communicator import Communicator
from kvstore.distributed.learner import (
    DistributedLearner,
    LocalStep,
    StateDict,
    StepResult,
    checked_flag,
    fill,
    values,
)
from kvstore.distributed.outer_optimizer import OuterOptimizer, set_outer_optimizer
from kvstore.store import KVStore, raw_bytes
from kvstore.training.model_averaging import SharedModel, block_momentum_settings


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
    return BlockMomentumLearner(learner, distributed_after, communicator, model, rule, reset, compression)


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


class BlockMomentumLearner(DistributedLearner):
    def __init__(
        self,
        learner: Optimizer,
        distributed_after: int,
        communicator: Communicator | None,
        model: nn.Module | None,
        rule: _BlockRule,
        reset_momentum: bool,
        compression: Mapping[str, Any] | None,
    ) -> None:
        settings = {"block_size": rule.size, "reset_sgd_momentum_after_aggregation": reset_momentum}
        super().__init__(learner, distributed_after, communicator, model, settings)
        self._rule = rule
        self._reset_momentum = reset_momentum
        op = "sum" if rule.outer is None else "mean"
        self._shared = SharedModel(self._kv.scope(self._label), self._parameters, self._buffers, op=op)
        self._shared.kv.set_gradient_compression(compression)
        self._shared.compress_replies()
        rule.set_on(self._shared.kv)
        self._block_samples = 0
        self._loaded_weights: list[Tensor] | None = None
        """The first block's starting weights, if the script changed them after creating the learner."""
        self._open()

    def _distributed_step(self, step: LocalStep) -> StepResult:
        self._notice_changed_weights()
        self._update_alone(step)
        self._block_samples += step.samples
        self._synchronized = not step.samples or self._block_samples * self._kv.num_workers >= self._rule.size
        return StepResult(self._end_block(step) if self._synchronized else True, step.overflowed)

    def _end_block(self, step: LocalStep) -> bool:
        """Return whether any worker still has data."""
        loaded, self._loaded_weights = self._loaded_weights, None
        calls = self._gather((step.samples, self._block_samples, loaded and _checksum(loaded)))
        in_step, in_block, checksums = zip(*calls.values(), strict=True)
        if loaded and len(set(checksums)) == 1:  # All loaded the same model: keep that out of the momentum.
            self._shared.set_start(loaded)
        if any(in_block):
            self._rule.set_on(self._shared.kv, sum(in_block))
            self._shared.pushpull(weight=1 if self._block_samples else 0)
            self._samples_seen += sum(in_block)
            self._block_samples = 0
            if self._reset_momentum:
                self._zero_momentum()
        return any(in_step)

    def _notice_changed_weights(self) -> None:
        if not (self._samples_seen or self._block_samples or self._shared.is_at_start()):
            self._loaded_weights = [value.clone() for value in values(self._parameters)]

    def _take_main_model(self) -> None:
        self._shared.broadcast()

    def _own_state(self) -> StateDict:
        return {
            "block_samples": self._block_samples,
            "loaded_weights": self._loaded_weights,
            **self._shared.state_dict(),
        }

    def _state_for_checkpoint(self, brief: bool) -> StateDict:
        own = {
            "optimizer": self.optimizer.state_dict(),
            "block_samples": self._block_samples,
            "parameters": None if self._shared.is_at_start() else values(self._parameters),
            "loaded_weights": self._loaded_weights,
            "buffers": values(self._buffers),
        }
        return self._with_all_workers(own, values(self._shared.start))

    def _load(self, state: StateDict) -> None:
        own = self._load_checkpoint(state) if "workers" in state else self._load_own(state)
        self._block_samples, self._loaded_weights = own["block_samples"], own["loaded_weights"]

    def _load_own(self, state: StateDict) -> StateDict:
        own: StateDict = state["distributed"]
        self.optimizer.load_state_dict({key: state[key] for key in state.keys() - {"distributed"}})
        self._rule.set_on(self._shared.kv)
        self._shared.load_state_dict(own)
        return own

    def _load_checkpoint(self, state: StateDict) -> StateDict:
        own: StateDict = state["workers"][self._kv.rank % len(state["workers"])]
        fill(self._shared.start, state["distributed"]["start"])
        self._load_worker(state, own)
        return own


def _checksum(tensors: list[Tensor]) -> int:
    checksum = 0
    for tensor in tensors:
        checksum = zlib.crc32(raw_bytes(tensor).data, checksum)
    return checksum
