"""Data-parallel SGD: all workers apply the same mean gradient at every step."""

from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer, SparseAdam

from kvserver.errors import Mismatch
from kvstore.distributed.communicator import Communicator
from kvstore.distributed.learner import (
    DistributedLearner,
    LearnerArguments,
    LocalStep,
    StateDict,
    checked_flag,
    fill,
    values,
)
from kvstore.distributed.load_watch import LoadWatch
from kvstore.store import lowlevel
from kvstore.training import model_broadcast
from kvstore.training.averaging.models import SharedModel
from kvstore.training.exchange.gradients import GradientExchange
from kvstore.training.model_structure import with_sparse_gradients

_COMPRESSION: dict[int, dict[str, Any] | None] = {
    1: {"type": "1bit"},
    **{bits: {"type": "qbit", "bits": bits} for bits in (2, 4, 8)},
    16: {"type": "bf16"},  # It has the range of float32, so no gradient overflows or vanishes on the way.
    32: None,
}


def data_parallel_distributed_learner(
    learner: Optimizer,
    distributed_after: int = 0,
    num_quantization_bits: int = 32,
    async_parameter_update: bool = False,
    *,
    use_async_parameter_update: bool | None = None,
    communicator: Communicator | None = None,
    model: nn.Module | None = None,
) -> DistributedLearner:
    """Make `learner` apply Σnᵢgᵢ/Σnᵢ, the gradient of all workers' samples. All workers call it together.

    Args:
        distributed_after: train alone on this many samples first, and then take rank 0's model.
        num_quantization_bits: 1, 2, 4, 8, 16 or 32 for each value, both ways, with error feedback.
        async_parameter_update: apply each gradient one step late, so that it travels during the next pass.
        use_async_parameter_update: another name for that.
        communicator: by default `mpi_communicator()`.
        model: after each step, all workers have the buffers of the lowest rank that had samples, or in an
            elastic job those of rank 0.
    """
    bits = num_quantization_bits
    if isinstance(bits, bool) or bits not in list(_COMPRESSION):
        raise Mismatch(f"num_quantization_bits must be 1, 2, 4, 8, 16 or 32, not {bits!r}")
    late = checked_flag(
        "async_parameter_update",
        async_parameter_update,
        False,
        "use_async_parameter_update",
        use_async_parameter_update,
    )
    arguments = LearnerArguments(learner, distributed_after, communicator, model)
    return DataParallelLearner(arguments, int(bits), late)


class DataParallelLearner(DistributedLearner):
    def __init__(self, arguments: LearnerArguments, bits: int, late: bool) -> None:
        settings = {"num_quantization_bits": bits, "async_parameter_update": late}
        super().__init__(arguments, settings)
        self._late, model = late, arguments.model
        gradients = self._scratch.scope("gradients")
        if bits != 32:
            gradients.set_gradient_compression(_COMPRESSION[bits])
        # The exchange uses aliases with their own `.grad`, so the next pass cannot touch a gradient in
        # flight.
        self._aliases = {name: nn.Parameter(p.detach(), False) for name, p in self._parameters.items()}
        sparse = set() if model is None else with_sparse_gradients(model)
        self._exchange = GradientExchange(
            gradients,
            self._aliases,
            sparse=self._aliases if isinstance(self.optimizer, SparseAdam) else sparse,
        )
        self._buffer_copy = (
            None if model is None else model_broadcast.BufferCopy(self._scratch, model, self._buffers)
        )
        self._round_overflowed = False
        self._shared = SharedModel(self._scratch.scope("others"), {}, {}, self._others.tensors)
        # Only a residual or a late gradient could outlive the weights that it belongs to.
        self._watch = LoadWatch(self._parameters if late or bits != 32 else {}, model)
        self._open()

    def _distributed_step(self, step: LocalStep) -> bool:
        self._others.note_training()
        previous = self._take_means()
        if replaced := {name for name, load in self._watch.take().items() if not load.with_state}:
            lowlevel.residuals(self._exchange.kv).drop()
            pairs = zip(self._parameters, previous, strict=True)
            previous = [None if name in replaced else mean for name, mean in pairs]
        self._send(step)
        calls = self._gather((step.samples, step.overflowed))
        step.overflowed = self._round_overflowed = any(flag for _, flag in calls.values())
        with_data = [rank for rank, (samples, _) in calls.items() if samples]
        if with_data and self._buffer_copy is not None:
            self._buffer_copy.copy(0 if self._kv.elastic else with_data[0])
        means = previous if self._late else self._take_means()
        for parameter, mean in zip(self._parameters.values(), means, strict=True):
            parameter.grad = mean
        if any(mean is not None for mean in means):
            self._update(step)
        if with_data:
            self._average(self._others.exchanged, weight=step.samples)
        else:
            self._equalize()
            self._wait_for_means()  # The script may end now.
        self._samples_seen += sum(samples for samples, _ in calls.values())
        return bool(with_data)

    def _send(self, step: LocalStep) -> None:
        parameters = list(self._parameters.values())
        trained = [slot for slot in self._exchange.slots if parameters[slot.layout.position].requires_grad]
        # An overflowed gradient gets weight 0, so it is not sent and cannot corrupt a compression residual.
        self._exchange.begin(trained, weight=0 if step.overflowed else step.samples)
        for slot in trained:
            gradient = parameters[slot.layout.position].grad
            # The exchange writes into it, and the script may have kept it for its next pass.
            slot.parameter.grad = gradient.clone() if self._late and gradient is not None else gradient
        self._exchange.finish()

    def _wait_for_means(self) -> list[Tensor | None]:
        """Wait for the round in flight. Its means stay in the aliases' `.grad` until `_take_means`."""
        self._exchange.finish_pending()
        return [None if self._round_overflowed else alias.grad for alias in self._aliases.values()]

    def _take_means(self) -> list[Tensor | None]:
        means = self._wait_for_means()
        for alias in self._aliases.values():
            alias.grad = None
        return means

    def _take_main_model(self) -> None:
        for alias, parameter in zip(self._aliases.values(), self._parameters.values(), strict=True):
            alias.data = parameter.data
        model_broadcast.copy_parameters(self._exchange.kv, self._exchange.slots, 0)
        if self._buffer_copy is not None:
            self._buffer_copy.copy(0)

    def _own_state(self) -> StateDict:
        return {
            **self._unapplied(with_weights=False),
            "residuals": lowlevel.residuals(self._exchange.kv).state_dict(),
        }

    def _unapplied(self, *, with_weights: bool) -> StateDict:
        return {
            "late_gradients": [None if mean is None else mean.clone() for mean in self._wait_for_means()],
            "watch": self._watch.state_dict(with_weights=with_weights),
        }

    def _state_for_checkpoint(self, brief: bool) -> StateDict:
        return {
            **self.optimizer.state_dict(),
            "distributed": {**self._progress(), **self._unapplied(with_weights=True)},
            "weights": [values(tensors) for tensors in self._weights()],
            "others": self._others.values_for_checkpoint(),
        }

    def _load(self, state: StateDict) -> None:
        means = state["distributed"]["late_gradients"]
        if not self._late and any(mean is not None for mean in means):
            raise Mismatch(
                "the state has a gradient that is yet to be applied. Load it into a learner with "
                "async_parameter_update=True."
            )
        ours = {"distributed", "weights", "others"}
        self.optimizer.load_state_dict({key: state[key] for key in state.keys() - ours})
        self._take_means()
        self._round_overflowed = False
        for alias, mean in zip(self._aliases.values(), means, strict=True):
            alias.grad = None if mean is None else mean.to(alias, copy=True)
        for tensors, saved in zip(self._weights(), state.get("weights", ()), strict=False):
            fill(tensors, saved)
        self._others.load_values(state.get("others", [{}]))
        self._watch.load_state_dict(state["distributed"].get("watch", {}))
        if "weights" not in state:  # A checkpoint has the residuals elsewhere.
            saved = state["distributed"].get("residuals")
            lowlevel.residuals(self._exchange.kv).restore(saved, with_servers=self._kv.is_main)

    def _weights(self) -> tuple[Any, ...]:
        return self._parameters, self._buffers, self._others.frozen
