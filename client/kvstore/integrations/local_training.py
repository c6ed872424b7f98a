"""Runs `diloco` under a script or framework that believes it has DDP and its own optimizer.

The wrapper stays, and averages nothing. The script keeps its optimizer, whose steps a learner follows. That
learner's state travels in the optimizer's `state_dict()`, so it is in every framework's own checkpoints.
"""

from __future__ import annotations

import contextlib
import gc
import inspect
import itertools
import logging
import weakref
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from kvserver.errors import KVStoreError
from kvstore.distributed import Communicator, DiLoCo, diloco
from kvstore.integrations import patching, report
from kvstore.integrations.merge_points import MergePoints, hook_frameworks
from kvstore.store import lowlevel
from kvstore.torch_internals import internals
from kvstore.training import grad_scaler, lazy
from kvstore.training.parallel import DistributedDataParallel
from kvstore.training.shards.tensors import is_sharded
from kvstore.training.step_checks import parameter_ids

logger = logging.getLogger("kvstore.training")

StateDict = dict[str, Any]

_KEY = "_kvstore_local"
_SAVED = "diloco"
"""The entry of an optimizer's `state_dict()` that has each worker's state. Plain torch ignores it."""
_ON_SERVERS = ("start", "servers")
"""The parts of a learner's state that are the same on all workers."""

_PASSES_WITHOUT_LEARNER_MAX = 200  # A script may make its optimizer after some passes.

_points: MergePoints
_optimizers: weakref.WeakValueDictionary[int, Optimizer] = weakref.WeakValueDictionary()
"""In order of creation, which is the same on all workers."""
_numbers = itertools.count()


def check_options(options: Any) -> None:
    if not isinstance(options, Mapping):
        raise TypeError(f'diloco must be a dict such as {{"sync_every": 20}}, or None, not {options!r}')
    try:
        inspect.signature(diloco).bind(None, None, **options)
    except TypeError as error:
        raise TypeError(f"diloco {error}") from None


def take(wrapper: DistributedDataParallel, options: Mapping[str, Any]) -> None:
    """Have the optimizers of this new wrapper's model train it by `diloco`. All workers call it."""
    global _points
    if "_points" not in globals() or lowlevel.job(_points.kv) is not lowlevel.job(wrapper.kv):
        _points = MergePoints(wrapper.kv)
        report.at_clean_exit(_merge_at_exit)
    hook_frameworks(lambda: _points, _share_states)
    model = _ModelHooks(wrapper.module, {"communicator": Communicator(wrapper.kv), **options})
    # The wrapper tells of its passes even if it is compiled, and the hook of those that go around it.
    wrapper._synchronizer.stop_averaging(model.before_forward)
    hooks = contextlib.ExitStack()
    hooks.enter_context(
        wrapper.module.register_forward_pre_hook(_ModuleHook(model.before_forward), prepend=True)
    )
    hooks.enter_context(wrapper.module.register_state_dict_pre_hook(_ModuleHook(model.before_state_dict)))
    weakref.finalize(wrapper, hooks.close).atexit = False


def watch(optimizer: Optimizer) -> None:
    """Give this optimizer a learner, when a model that it trains is next called."""
    if _KEY not in vars(optimizer) and "state" in vars(optimizer):
        vars(optimizer)[_KEY] = _OptimizerHooks(optimizer)
        _optimizers[next(_numbers)] = optimizer


class _ModelHooks:
    def __init__(self, module: nn.Module, options: Mapping[str, Any]) -> None:
        self._module, self._options = module, options
        self._ids = set(map(id, module.parameters()))
        self._has_warned = False
        self._passes = 0

    @lazy.uncompiled
    def before_forward(self) -> None:
        if internals.in_backward():
            return
        if not torch.is_grad_enabled():
            if not (self._module.training and _points.in_mid_step):
                self._merge("evaluating")
            return
        _points.in_mid_step = True
        if any(vars(one)[_KEY].is_due(one, self._ids) for one in _optimizers.values()):
            gc.collect()  # All workers must find the same optimizers.
            for optimizer in list(_optimizers.values()):
                if (hooks := vars(optimizer)[_KEY]).is_due(optimizer, self._ids):
                    hooks.begin(optimizer, internals.uncompiled(self._module), self._options)
        self._passes += 1
        if self._passes == _PASSES_WITHOUT_LEARNER_MAX and self._trains_without_learner():
            raise RuntimeError(
                "diloco has found no torch optimizer for this model, so each worker would train it alone for "
                "good. Give the framework the model's optimizer, or train without diloco."
            )

    def _trains_without_learner(self) -> bool:
        known = set().union(*map(parameter_ids, _optimizers.values()))
        return self._ids.isdisjoint(known) and any(one.requires_grad for one in self._module.parameters())

    def before_state_dict(self) -> None:
        self._merge("saving")

    def _merge(self, occasion: str) -> None:
        if not (_points.merge_unless_routine(occasion) or self._has_warned):
            self._has_warned = True
            logger.warning(
                "rank %d is %s without the other workers, so it uses its own model, which diloco has not "
                "merged with theirs. To merge first, call a barrier on all workers.",
                _points.kv.rank,
                occasion,
            )


class _OptimizerHooks:
    """What one of the script's optimizers has of ours. The optimizer holds it."""

    def __init__(self, optimizer: Optimizer) -> None:
        self.learner: DiLoCo | None = None
        self.shared: list[StateDict] | None = None
        """On rank 0, all workers' states, from when they were shared until the next step."""
        self._loaded: StateDict | None = None
        """The learner's part of a loaded state. All workers give it to their learners together."""
        self._inside_learner = self._inside_step = self._has_shards = self._was_loaded = False
        optimizer.register_step_pre_hook(self._before_step)
        optimizer.register_step_post_hook(self._after_step)
        optimizer.register_state_dict_post_hook(self._add_states)
        optimizer.register_load_state_dict_pre_hook(self._take_own_state)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()

    @property
    def has_state(self) -> bool:
        """False for a sharded model, since torch's distributed checkpoints have no place for that state."""
        return (self.learner is not None or self._loaded is not None) and not self._has_shards

    def is_due(self, optimizer: Optimizer, model_ids: set[int]) -> bool:
        is_ready = self.learner is not None and self._loaded is None
        return not (is_ready or model_ids.isdisjoint(parameter_ids(optimizer)))

    def begin(self, optimizer: Optimizer, module: nn.Module, options: Mapping[str, Any]) -> None:
        if self.learner is None:
            _points.merge(all_call=True)  # An earlier training of this model may not have ended.
            self.learner = diloco(optimizer, module, **options)
            self._has_shards = any(map(is_sharded, module.parameters()))
            grad_scaler.skip_together.add(optimizer)
            report.count_steps(optimizer)
        if self._loaded is not None:
            with patching.replaced(self, "_inside_learner", True):
                self.learner.load_state_dict({**optimizer.state_dict(), "distributed": self._loaded})
            self._loaded = None
        if self._inside_step:  # The forward pass is in a closure, as under Lightning.
            self.learner._before_inner_step()

    def own_state(self, optimizer: Optimizer) -> StateDict:
        with patching.replaced(self, "_inside_learner", True):
            if self._loaded is None and self.learner is not None:
                state = self.learner.state_dict()
            else:
                state = {**optimizer.state_dict(), "distributed": self._loaded}
        return {"state": state["state"], "distributed": state["distributed"]}

    @lazy.uncompiled
    def _before_step(self, *_: object) -> None:
        self._inside_step = True

    @lazy.uncompiled
    def _after_step(self, *_: object) -> None:
        self.shared, self._inside_step = None, False
        if self.learner is not None:
            _points.note_step(self.learner)
        if self._was_loaded and self._has_shards and _points.kv.rank == 0:
            logger.warning(
                "this checkpoint of a sharded model has no place for diloco's state, so the outer momentum "
                "begins anew, and all replicas go on with the optimizer state of one"
            )
        self._was_loaded = False

    def _add_states(self, optimizer: Optimizer, state: StateDict) -> None:
        if self.has_state and not self._inside_learner:
            first, *others = self.shared or [self.own_state(optimizer)]
            state[_SAVED] = [{"distributed": first["distributed"]}, *others]

    def _take_own_state(self, _: Optimizer, state: StateDict) -> StateDict | None:
        self.shared, self._was_loaded = None, True
        if not (workers := state.get(_SAVED)):
            return None
        own = workers[
            torch.distributed.get_rank() % len(workers) if torch.distributed.is_initialized() else 0
        ]
        self._loaded = {**workers[0]["distributed"], **own["distributed"]}
        return {"state": own.get("state", state["state"]), "param_groups": state["param_groups"]}


class _ModuleHook:
    def __init__(self, action: Callable[[], None]) -> None:
        self._action = action

    def __call__(self, *_: Any) -> None:
        if not torch.compiler.is_compiling():
            self._action()

    def __reduce__(self) -> tuple[Any, ...]:
        # A copy of the model, or a file of it, gets a built-in that does nothing, and so needs no kvstore.
        return getattr, ((), "__init__")


internals.never_compile(_ModuleHook.__call__.__code__)


def _share_states(*, all_call: bool) -> None:
    """Merge, and give rank 0 each worker's own optimizer state, for the checkpoint that it will write."""
    if not (lowlevel.job(_points.kv).is_open and _points.merge(all_call=all_call)):
        return
    watched = {
        number: (vars(one)[_KEY], one)
        for number, one in _optimizers.items()
        if vars(one)[_KEY].learner and vars(one)[_KEY].has_state
    }
    if not (watched and _points.all_are_here(f"share {_points.shares}", all_call=all_call)):
        return
    _points.shares += 1
    own = {number: hooks.own_state(one) for number, (hooks, one) in watched.items()}
    for state in own.values() if _points.kv.rank else ():
        state["distributed"] = {k: one for k, one in state["distributed"].items() if k not in _ON_SERVERS}
    everyone = lowlevel.gather_states(_points.kv, own)
    for number, (hooks, _) in watched.items() if _points.kv.rank == 0 else ():
        if all(number in states for states in everyone):
            hooks.shared = [states[number] for states in everyone]


def _merge_at_exit() -> None:
    """Rank 0 may be waiting to save the merged model."""
    with contextlib.suppress(KVStoreError):
        _points.merge()
