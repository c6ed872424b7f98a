"""The base class of the learners: the optimizer interface, warm start, sample counts, saving and resuming."""

from __future__ import annotations

import abc
import math
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from kvserver.errors import Mismatch
from kvserver.features import Feature, require_compatible
from kvstore.checks import checked_count, checked_weight
from kvstore.distributed import inner_steps
from kvstore.distributed.communicator import Communicator, mpi_communicator
from kvstore.distributed.loss_scaling import LossScaling
from kvstore.distributed.other_parameters import OtherParameters, gather
from kvstore.store import lowlevel
from kvstore.torch_internals import internals
from kvstore.training import checkpoint_registration, model_structure
from kvstore.training.averaging.models import Merge, ModuleBuffers, SharedModel, is_trainable
from kvstore.training.optimizer import DistributedOptimizer
from kvstore.training.parallel import DistributedDataParallel
from kvstore.training.shards.fsdp import FullySharded
from kvstore.training.shards.place import find_place
from kvstore.training.shards.tensors import Shards, is_sharded, local

if TYPE_CHECKING:
    from torch.amp.grad_scaler import GradScaler

StateDict = dict[str, Any]

_FIXED_PARAMETERS = "a learner's parameters are fixed. Add the group to the optimizer, and wrap that again."


@dataclass
class LocalStep:
    """One worker's call of `step()`. Its gradients are unscaled by now."""

    samples: int
    overflowed: bool
    """Whether this worker's GradScaler should lower its scale. A learner may add the others' overflows."""
    max_grad_norm: float | None
    update: Callable[[], object] | None = None
    """Steps the wrapped optimizer. None stands for a plain `step()`."""


class LearnerArguments(NamedTuple):
    """The user's arguments that all learners have."""

    optimizer: Optimizer
    distributed_after: int
    communicator: Communicator | None
    model: nn.Module | None


def _of_wrapped_optimizer(name: str) -> Any:
    """A property that is looked up at each use, since `load_state_dict` rebinds these attributes."""
    return property(
        lambda self: getattr(self.optimizer, name), lambda self, value: setattr(self.optimizer, name, value)
    )


class DistributedLearner(Optimizer, abc.ABC):
    """A torch optimizer that trains together with those of the other workers.

        for batch in loader:
            learner.zero_grad()
            loss(model, batch).backward()
            learner.step(len(batch))
        while learner.step(0):
            pass

    It shares `param_groups` and `state` with the optimizer that it wraps, and a scheduler may be built on
    either. `diloco` and the two `..._distributed_learner` functions make one.
    """

    # So that `scaler.step(learner)` always reaches us, and is refused on all workers alike.
    _step_supports_amp_scaling = True
    _holds_integers = True
    """Whether a quantized weight in the optimizer counts among the parameters, or else as a frozen one."""
    _takes_shards = False
    _shared: SharedModel
    param_groups = _of_wrapped_optimizer("param_groups")
    state = _of_wrapped_optimizer("state")
    defaults = _of_wrapped_optimizer("defaults")

    def __init__(self, arguments: LearnerArguments, settings: Mapping[str, Any]) -> None:
        """Workers must agree on `settings`. A subclass ends its own constructor with `_open()`."""
        learner, distributed_after, communicator, model = arguments
        _check_arguments(learner, communicator, model)
        self._distributed_after = checked_count("distributed_after", distributed_after)
        self._communicator = communicator or mpi_communicator()
        kv = self._communicator.kv
        self._job = lowlevel.job(kv)
        self._fsdp = FullySharded(model)
        require_compatible(Feature.LEARNERS, *self._job.features)
        self.optimizer = learner
        # `Optimizer.__init__` would make groups and state of our own. This sets up only its hooks.
        super().__setstate__({})
        self._parameters, others = _named_parameters(learner, model, self._holds_integers)
        every = {**self._parameters, **others}
        if any(map(is_sharded, every.values())):
            require_compatible(Feature.SHARDED, None if self._takes_shards else Feature.CNTK_LEARNERS)
            self._kv = kv = find_place(kv, every, self._fsdp).counterparts(kv)
        else:
            self._kv = kv
        self._held_count = self._count_held()
        self._buffers: Mapping[str, Tensor] = {} if model is None else ModuleBuffers(model)
        self._scaling = LossScaling(next(iter(self._parameters.values())).device)
        self._samples_seen = 0
        self._warming = self._distributed_after > 0
        self._synchronized = True

        self._label = lowlevel.numbered(kv, "learner")
        self._scratch = kv.scope(f"{self._label} scratch", checkpoint=False)
        self._check_agreement({"distributed_after": self._distributed_after, **settings})
        model_structure.check_same_model(self._scratch, every, self._buffers)
        self._others = OtherParameters(self._scratch, self._parameters.values(), others)

    def communicator(self) -> Communicator:
        return self._communicator

    @property
    def total_number_of_samples_seen(self) -> int:
        """The total over all workers, equal on each. Block momentum counts a block's samples when it ends.

        During the warm start, in which all read the same data, it is this worker's own count.
        """
        return self._samples_seen

    @property
    def synchronized(self) -> bool:
        """Whether all workers have the same model after the last step: any step, or the last of a block.

        Workers with uneven sample counts take different numbers of steps in a block or in the warm start. So
        make collective calls, such as `save_checkpoint` or `all_reduce`, only when this is True.
        """
        return self._synchronized

    def step(  # type: ignore[override]
        self, sample_count: int | Tensor, scaler: GradScaler | None = None, max_grad_norm: float | None = None
    ) -> bool:
        """Learn from the gradients of a mean loss over `sample_count` samples.

        A worker that is out of data passes 0 and keeps calling. Returns False once all workers pass 0, and
        their models are then equal.

        Args:
            scaler: the one that scaled the loss. Call its `update()` afterwards, and not its `step()`.
            max_grad_norm: clip the unscaled gradient that is applied to this norm.
        """
        return self._step_with(sample_count, scaler, max_grad_norm)

    def _step_with(
        self,
        sample_count: int | Tensor,
        scaler: GradScaler | None,
        max_grad_norm: float | None,
        update: Callable[[], object] | None = None,
    ) -> bool:
        overflowed = hasattr(self, "found_inf") and self._found_inf()
        count = sample_count.tolist() if isinstance(sample_count, Tensor) else sample_count
        samples = checked_count("sample_count", count)
        if max_grad_norm is not None and max_grad_norm != math.inf:
            max_grad_norm = checked_weight(max_grad_norm, "max_grad_norm")
        self._begin_step()
        if not samples:
            self.zero_grad()
        scaler = scaler if scaler is not None and scaler.is_enabled() else None
        overflowed |= scaler is not None and self._scaling.unscale(scaler, self.optimizer, self)
        step = LocalStep(samples, overflowed, max_grad_norm, update)
        internals.mark_stepped(self.optimizer)
        goes_on = self._warm_step(step) if self._warming else self._distributed_step(step)
        if scaler is not None:
            self._scaling.report(scaler, overflowed=step.overflowed)
        if goes_on:
            self._end_step()
        return goes_on

    def state_dict(self) -> StateDict:
        """The wrapped optimizer's state, with the learner's under "distributed". It has no model weights.

        One worker may call it alone, and the call does not affect training.
        """
        return {**self.optimizer.state_dict(), "distributed": {**self._progress(), **self._own_state()}}

    def load_state_dict(self, state_dict: StateDict) -> None:
        """All workers call it, each with its own state or all with one worker's."""
        if "distributed" not in state_dict:  # The state of a plain optimizer.
            self.optimizer.load_state_dict(state_dict)
            return
        ours = state_dict["distributed"]
        self._check_fit(ours["method"], ours["shapes"])
        self._load(state_dict)
        self._samples_seen, self._warming = ours["samples_seen"], ours["warming"]
        self._synchronized = ours["synchronized"]
        if "others" in ours:
            self._others.load_state_dict(ours["others"])

    def zero_grad(self, set_to_none: bool = True) -> None:
        self.optimizer.zero_grad(set_to_none)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        raise Mismatch(_FIXED_PARAMETERS)

    def __reduce__(self) -> tuple[Any, ...]:
        raise TypeError("a distributed learner cannot be copied or pickled. Use its state_dict().")

    @abc.abstractmethod
    def _distributed_step(self, step: LocalStep) -> bool:
        """Return whether training goes on."""

    @abc.abstractmethod
    def _take_main_model(self) -> None:
        """Give all workers rank 0's parameters and buffers."""

    @abc.abstractmethod
    def _own_state(self) -> StateDict:
        """The subclass's part of `state_dict()`."""

    @abc.abstractmethod
    def _state_for_checkpoint(self, brief: bool) -> StateDict:
        """Includes the weights. Leaves out the servers' state, which is saved and shared separately."""

    @abc.abstractmethod
    def _load(self, state: StateDict) -> None:
        """Load the subclass's and the wrapped optimizer's state, from a `state_dict()` or a checkpoint."""

    def _load_from_checkpoint(self, state: StateDict) -> None:
        self.load_state_dict(state)

    def _parameters_in_checkpoint(self) -> list[Tensor]:
        return list(Shards({**self._parameters, **self._others.frozen, **self._others.trainable}).values())

    def _found_inf(self) -> bool:
        """For `scaler.step(learner)`: unscale the gradients, and return whether any overflowed."""
        del self.found_inf, self.grad_scale  # type: ignore[attr-defined]
        raise Mismatch("write learner.step(sample_count, scaler=scaler), and not scaler.step(learner)")

    def _before_inner_step(self) -> None:
        """The script steps the wrapped optimizer itself."""
        raise Mismatch(
            "this optimizer belongs to a distributed learner, and its own step() would train each worker "
            "alone. Write learner.step(sample_count), with scaler=scaler if there is one. To train alone, "
            "make a new optimizer."
        )

    def _after_inner_step(self) -> None:
        """Only a learner that allows such a step gets here."""

    def _count_held(self) -> int:
        return sum(len(group["params"]) for group in self.param_groups)

    def _begin_step(self) -> None:
        if self._count_held() != self._held_count:
            raise Mismatch(_FIXED_PARAMETERS)
        self._job.steps.begin()

    def _merges_in_flight(self) -> list[Merge]:
        return []

    def _average(self, names: Collection[str], weight: float = 1) -> None:
        if names:
            self._install(self._shared.begin(weight, names))

    def _install(self, merge: Merge, sent: Mapping[str, Tensor] | None = None, own_share: float = 0) -> None:
        """Put a merge's result into the model. Other learners' pending merges then skip its buffers."""
        self._shared.install(merge, sent, own_share)
        self._fsdp.reshard()  # Or a layer that an evaluation has left whole would keep its old weights.
        merged = {id(self._shared.averaged[name]) for name in merge.buffers}
        for other in inner_steps.learners.values() if merged else ():
            for pending in () if other is self else other._merges_in_flight():
                other._shared.withdraw(pending, merged)

    def _equalize(self) -> None:
        """Average whatever still differs among the tensors that the optimizer lacks. All workers call it."""
        names = self._others.differing(self._shared.buffers)
        self._others.note_trained(names)
        self._average(names)

    def _end_step(self) -> None:
        if self._synchronized:
            self._job.steps.stepped(self)

    def _zero_momentum(self) -> None:
        for state in self.optimizer.state.values():
            if (momentum := state.get("momentum_buffer")) is not None:
                momentum.zero_()

    def _open(self) -> None:
        for scope in (self._scratch, self._kv.scope(self._label)):
            lowlevel.free_with(scope, self)
        self._take_main_model()
        self._others.broadcast()
        for other in inner_steps.learners.values():
            other._others.hand_over(self._parameters.values())
        inner_steps.watch(self)
        # Load last: a model that the script also registered has rank 0's weights, and we may have each
        # rank's.
        checkpoint_registration.register(self._kv, self._label, self, loads_last=True)
        self._job.steps.attach(self)

    def _warm_step(self, step: LocalStep) -> bool:
        self._update_alone(step)
        self._samples_seen += step.samples
        self._synchronized = not step.samples or self._samples_seen >= self._distributed_after
        if not self._synchronized:
            return True
        counts = self._gather((step.samples, self._samples_seen)).values()
        goes_on = any(samples for samples, _ in counts)
        self._samples_seen, self._warming = max(seen for _, seen in counts), not goes_on
        self._take_main_model()
        # Take rank 0's optimizer state too, or equal gradients would give different updates.
        own = self.optimizer.state_dict()
        self.optimizer.load_state_dict(
            {**own, "state": lowlevel.broadcast_state(self._scratch, own["state"])}
        )
        return goes_on

    def _update_alone(self, step: LocalStep) -> None:
        if step.samples and not step.overflowed:
            self._update(step)

    def _update(self, step: LocalStep) -> None:
        if step.max_grad_norm is not None:
            nn.utils.clip_grad_norm_(self._parameters.values(), step.max_grad_norm)
        with inner_steps.own_step(self):
            (step.update or self.optimizer.step)()

    def _gather(self, obj: Any) -> dict[int, Any]:
        return gather(self._scratch, obj)

    def _check_agreement(self, settings: Mapping[str, Any]) -> None:
        (first, expected), *others = self._gather({"the method": type(self).__name__, **settings}).items()
        for rank, found in others:
            for name, value in expected.items():
                if found.get(name) != value:
                    raise Mismatch(
                        f"the learners differ: {name} is {value!r} on rank {first} and {found.get(name)!r} "
                        f"on rank {rank}. Pass the same arguments on every rank."
                    )

    def _progress(self) -> StateDict:
        return {
            "method": type(self).__name__,
            "shapes": self._shapes(),
            "samples_seen": self._samples_seen,
            "warming": self._warming,
            "synchronized": self._synchronized,
            "others": self._others.state_dict(),
        }

    def _shapes(self) -> list[list[int]]:
        return [list(parameter.shape) for parameter in self._parameters.values()]

    def _check_fit(self, method: str, shapes: list[list[int]]) -> None:
        if method != type(self).__name__:
            raise Mismatch(f"the state is that of a {method}, and this is a {type(self).__name__}")
        for name, own, saved in zip(self._parameters, self._shapes(), shapes, strict=False):
            if own != saved:
                raise Mismatch(f"parameter {name!r} has shape {own}, but {saved} in the state")
        if len(shapes) != len(self._parameters):
            raise Mismatch(f"the learner has {len(self._parameters)} parameters, and the state {len(shapes)}")


def values(tensors: Mapping[str, Tensor]) -> list[Tensor]:
    return [local(tensor).detach() for tensor in tensors.values()]


def fill(tensors: Mapping[str, Tensor], sources: list[Tensor]) -> None:
    tensors = Shards(tensors)
    if [tensor.shape for tensor in tensors.values()] != [source.shape for source in sources]:
        raise Mismatch("the saved buffers or frozen parameters are not those of this learner's model=")
    with torch.no_grad():
        for tensor, source in zip(tensors.values(), sources, strict=True):
            tensor.copy_(source)


def checked_flag(name: str, value: Any, default: bool, alias: str = "", alias_value: Any = None) -> bool:
    """Check a boolean argument that may also be passed under the name `alias`."""
    for spelling, given in ((name, value), (alias, default if alias_value is None else alias_value)):
        if given not in (True, False):
            raise Mismatch(f"{spelling} must be True or False, not {given!r}")
    if alias_value is not None and value != default and alias_value != value:
        raise Mismatch(f"{name}={value} and {alias}={alias_value} are one setting. Pass only one of them.")
    return bool(value if alias_value is None else alias_value)


def _named_parameters(
    optimizer: Optimizer, model: nn.Module | None, with_integers: bool
) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
    """The parameters that the learner trains, and all others."""
    held = [parameter for group in optimizer.param_groups for parameter in group["params"]]
    names = {} if model is None else {parameter: name for name, parameter in model.named_parameters()}
    for place, parameter in enumerate(held):
        names.setdefault(parameter, f"#{place}")
    trained = {names.pop(one): one for one in dict.fromkeys(held) if with_integers or is_trainable(one)}
    if not trained:
        raise Mismatch("the optimizer has only parameters of integers, which cannot be trained")
    return trained, {name: one for one, name in names.items() if not nn.parameter.is_lazy(one)}


def _check_arguments(learner: Any, communicator: Any, model: Any) -> None:
    if not isinstance(learner, Optimizer) or isinstance(learner, DistributedLearner | DistributedOptimizer):
        raise TypeError(f"expected a plain torch.optim.Optimizer, got {type(learner).__name__}")
    if not isinstance(communicator, Communicator | None):
        raise TypeError(f"expected a Communicator(kv), got {type(communicator).__name__}")
    if not isinstance(model, nn.Module | None):
        raise TypeError(f"expected a torch.nn.Module as the model, got {type(model).__name__}")
    if isinstance(model, DistributedDataParallel | nn.parallel.DistributedDataParallel):
        require_compatible(Feature.LEARNERS, Feature.DDP, error=TypeError)
