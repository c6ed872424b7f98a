"""Makes an optimizer's own `step()` return before the last gradient is back.

The script, its scheduler, its scaler and its framework all keep the one object that they know, and may have
taken or replaced its `step` already. Every such way leads through torch's step hooks. So our hook, which runs
last, gives torch's `step` an optimizer without parameters, and does the real work as its closure.
"""

from __future__ import annotations

import copy
import functools
import inspect
import itertools
import logging
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from kvstore.store import load_unwrapped, lowlevel
from kvstore.torch_internals import STEP_HELPER, callers
from kvstore.training import checkpoint_registration, lazy, per_parameter_check, step_checks
from kvstore.training.exchange.gradients import GradientExchange
from kvstore.training.exchange.parameters.read_guard import ReadGuard
from kvstore.training.exchange.parameters.transfer import server_update_error
from kvstore.training.lazy import aliases
from kvstore.training.parallel import DistributedDataParallel
from kvstore.training.shards.states import (
    local_optimizer_state,
    local_state,
    shard_loaded_state,
    sharded_state,
)
from kvstore.training.shards.tensors import local, local_gradient

logger = logging.getLogger("kvstore.training")

_KEY = "_kvstore_step"

# Each of these updates a parameter from its own gradient and state alone.
_INDEPENDENT = frozenset(
    getattr(torch.optim, name)
    for name in (
        *("SGD", "Adam", "AdamW", "Adamax", "NAdam", "RAdam", "SparseAdam"),
        *("Adadelta", "Adafactor", "Adagrad", "ASGD", "Muon", "RMSprop", "Rprop"),
    )
    if hasattr(torch.optim, name)
)

_RUNS_HOOKS = Optimizer.profile_hook_step(lambda: None).__code__

# A declaration of `per_parameter=True` is checked in a step that makes the state, and in one that uses it.
_CHECKED_STEPS = 2

# These also combine the values within a parameter, so for a sharded one they communicate.
_NEED_WHOLE_TENSORS = tuple(one for one in _INDEPENDENT if one.__name__ in ("Adafactor", "Muon"))

_ALIASED = (
    "a kept state_dict() or view aliases parameters or optimizer state, "
    "so step() waits for their gradients. Delete it, or keep a deepcopy."
)


class _GroupStep:
    """One call of `step()` for one parameter group, to be carried out on a few parameters at a time.

    It does not refer to the optimizer, which would keep a model that the script has dropped alive.
    """

    def __init__(self, optimizer: Optimizer, group: dict[str, Any], step: Callable[[Any], Any]) -> None:
        self._step = step
        self._has_shards = (own := LazyStep.of(optimizer)) is not None and own._has_shards
        self._empty = _emptied(optimizer)
        self._state = vars(optimizer)["state"]
        self._groups, self._older_states = optimizer.param_groups, len(self._state)
        # Copied, because schedulers change a tensor `lr` in place.
        self._settings = {
            key: value if isinstance(value, (float, int)) else copy.deepcopy(value)
            for key, value in group.items()
            if key not in ("params", "param_names")
        }

    def __call__(self, parameters: list[Tensor], gradients: list[Tensor]) -> None:
        # A temporary optimizer updates temporary tensors that share the parameters' memory. The user's
        # objects stay as they are, and the parameters stay guarded until their values are final.
        states = [self._state.get(parameter) for parameter in parameters]
        values, given = parameters, states
        if self._has_shards:  # Operators on DTensors would be planned anew for each set of parameters.
            values, gradients = list(map(local, parameters)), list(map(local_gradient, parameters, gradients))
            given = [own and local_state(own) for own in states]
        views = [one.data for one in values]
        view_state: defaultdict[Tensor, Any] = defaultdict(dict)
        for view, gradient, own in zip(views, gradients, given, strict=True):
            view.grad = gradient
            if own is not None:
                view_state[view] = own
        temporary = object.__new__(type(self._empty))
        vars(temporary).update(
            vars(self._empty), state=view_state, param_groups=[{**self._settings, "params": views}]
        )
        self._step(temporary)
        new = {}
        for parameter, view, own in zip(parameters, views, states, strict=True):
            if view in view_state and (own is None or self._has_shards):
                found = view_state[view]
                if self._has_shards:
                    made = {
                        name: one for name, one in found.items() if not own or one is not local(own.get(name))
                    }
                    found = sharded_state(parameter, made)
                if own is None:
                    new[parameter] = found
                else:
                    own.update(found)
        if new:
            self._add_states(new)

    def _add_states(self, new: dict[Tensor, Any]) -> None:
        """A plain step adds them in the order of the parameters, not in that in which gradients arrive."""
        self._state.update(new)
        of_this_step = set(map(id, itertools.islice(self._state, self._older_states, None)))
        for group in self._groups:
            for parameter in group["params"]:
                if id(parameter) in of_this_step:
                    self._state[parameter] = self._state.pop(parameter)


class LazyStep:
    """What ties an optimizer to wrapped models. The optimizer holds it, and it holds the models."""

    def __init__(
        self,
        optimizer: Optimizer,
        models: list[DistributedDataParallel],
        on_servers: bool = False,
        per_parameter: bool = False,
    ) -> None:
        """`models` are those that `optimizer` trains. It replaces the optimizer's earlier `LazyStep`."""
        LazyStep.remove(optimizer)
        if LazyStep.of(optimizer) is not None:
            raise ValueError("this optimizer's state is already on the servers. Wrap a new optimizer.")
        owner = models[0]
        name = f"optimizer#{owner._optimizer_count + 1}"
        # An optimizer that wraps another may never have set up its hooks.
        Optimizer.__setstate__(optimizer, {})
        self.servers = owner._synchronizer.assign(optimizer, name, on_servers=on_servers)
        owner._optimizer_count += 1
        self.models = models
        self._optimizer = weakref.ref(optimizer)
        self._exchanges = [model._synchronizer.exchange for model in models]
        self._warned: set[str] = set()
        self._steps = lowlevel.job(owner.kv).steps
        self._steps.attach(self)
        kind = optimizer.__class__
        hooked = inspect.unwrap(kind.step, stop=lambda step: getattr(step, "__code__", None) is _RUNS_HOOKS)
        self._bare_step = getattr(hooked, "__wrapped__", hooked)
        self._is_torchs = _has_torchs_step(kind, self._bare_step)
        self._independent = (
            (self._is_torchs or per_parameter)
            and "state" in vars(optimizer)  # One that wraps another has none of its own.
            and not optimizer.defaults["differentiable"]
        )
        self._has_shards = any(model._synchronizer.place.ranks for model in models)
        if self._has_shards:
            self._independent &= self._is_torchs and not isinstance(optimizer, _NEED_WHOLE_TENSORS)
        self._checks_left = 0 if self._is_torchs else _CHECKED_STEPS
        self._working = False
        if self._independent:
            for model in models:
                model._synchronizer.overlap_next_forward()
        if owner._in_checkpoints:
            checkpoint_registration.register(
                owner._synchronizer.place.counterparts(owner.kv),
                f"{owner._label} {name}",
                self,
                loads_lazily=on_servers,
            )
        install_hooks()
        self._hook = optimizer.register_step_pre_hook(_last_before_step)
        vars(optimizer)[_KEY] = self

    @staticmethod
    def of(optimizer: Optimizer) -> LazyStep | None:
        return vars(optimizer).get(_KEY)

    @staticmethod
    def remove(optimizer: Optimizer) -> None:
        """Finish the optimizer's updates, and let go of its models, unless it runs on the servers."""
        if (own := LazyStep.of(optimizer)) is not None and own.servers is None:
            _finish_updates(own._exchanges)
            lazy.unguard_state(optimizer)
            own._hook.remove()
            del vars(optimizer)[_KEY]

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()  # A copy of the optimizer has other parameters.

    def _state_for_checkpoint(self, brief: bool) -> dict[str, Any]:
        if (optimizer := self._optimizer()) is None:
            return {}
        if self.servers:
            return self.servers.state.state_dict(optimizer, brief)
        return local_optimizer_state(optimizer)

    def _load_from_checkpoint(self, state: dict[str, Any]) -> None:
        if (optimizer := self._optimizer()) is not None:
            load_unwrapped(optimizer, state)
            shard_loaded_state(optimizer)

    def _parameters_in_checkpoint(self) -> list[Tensor]:
        return []

    def _take_over(self, optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """The arguments with which torch's `step` leaves the work to us, or None for a full step."""
        if self._working:  # The optimizer's `step` has called that of its base class.
            return None
        closures = [*args[1:], *kwargs.values()]
        if not (
            self._independent
            and args[:1] == (optimizer,)
            and len(closures) <= 1
            and kwargs.keys() <= {"closure"}
            and all(one is None or callable(one) for one in closures)
        ):
            if self.servers is not None:
                raise server_update_error("arguments of step(), a patched class, and differentiable=True")
            advice = (
                " If it updates each parameter by itself, pass per_parameter=True, or --per-parameter to "
                "`kvstore run`."
            )
            self._warn_once(
                f"{type(optimizer).__name__} may need all gradients at once, so each step waits for them."
                + ("" if self._has_shards else advice)
            )
            return None
        closure = closures[0] if closures else None

        @lazy.uncompiled
        def work() -> Any:
            new_args[:] = args  # For the hooks that run after the step.
            new_kwargs.update(kwargs)
            loss = None if closure is None else closure()
            for exchange in self._exchanges:
                exchange.streams.note()
            if self.servers is None:
                self._step_lazily(optimizer)
            elif self.servers.step():
                self._warn_once(_ALIASED)
            return loss

        new_args: list[Any] = [_emptied(optimizer), work]
        new_kwargs: dict[str, Any] = {}
        if self._is_torchs:
            return new_args, new_kwargs
        # Another library's `step` may never call its closure, so it only gets to return the loss.
        empty, self._working = new_args[0], True
        try:
            with torch.enable_grad():
                loss = work()
        finally:
            self._working = False
        return [empty] if closure is None else [empty, lambda: loss], {}

    def _step_lazily(self, optimizer: Optimizer) -> None:
        if self._checks_left:
            self._checks_left -= 1
            for exchange in self._exchanges:
                exchange.complete_all()
            per_parameter_check.step_and_check(optimizer, self._bare_step, _emptied, _GroupStep)
            return
        for exchange in self._exchanges:
            exchange.complete()  # A gradient that is back needs no guard.
        if state_has_alias := aliases.whole_state_has_alias(optimizer):
            _finish_updates(self._exchanges)  # The updates of an earlier step may be all that keeps it.
            state_has_alias = aliases.whole_state_has_alias(optimizer)
        state = vars(optimizer)["state"]
        deferred: list[Tensor] = []
        deferrals: list[tuple[ReadGuard, _GroupStep]] = []
        at_once: list[tuple[_GroupStep, list[Tensor]]] = []
        with lazy.unguarded():
            for group in optimizer.param_groups:
                update = _GroupStep(optimizer, group, self._bare_step)
                at_once.append((update, []))
                for parameter in group["params"]:
                    guard = lazy.watcher_of(parameter)
                    if not (
                        isinstance(guard, ReadGuard)
                        and guard.transfer.can_defer
                        and guard.exchange in self._exchanges
                    ):
                        at_once[-1][1].append(parameter)
                    elif state_has_alias or guard.has_alias() or aliases.state_has_alias(state, parameter):
                        self._warn_once(_ALIASED)
                        at_once[-1][1].append(parameter)
                    else:
                        deferrals.append((guard, update))
                        deferred.append(parameter)
            # As after a plain step, a graph that saved the old values must refuse to run backward.
            torch.autograd.graph.increment_version(deferred)
            for guard, update in deferrals:
                guard.defer(update)
        if not deferred and any(exchange.gradient_was_read for exchange in self._exchanges):
            self._warn_once(
                "gradients were read before step(), as torch's clip_grad_norm_ and GradScaler do. The "
                "exchange then overlaps the backward pass, but not the next forward pass. Use "
                "model.clip_grad_norm_(max_norm) and kvstore.GradScaler, which keep that overlap. A "
                "framework's own clipping and scaling keep it too."
            )
        if deferred:
            lazy.guard_state(optimizer, functools.partial(_finish_updates, self._exchanges))
        elif all(exchange.is_idle for exchange in self._exchanges):
            lazy.unguard_state(optimizer)
            if not self._has_shards:
                self._bare_step(optimizer)
                return
        for update, parameters in at_once:
            pairs = [(p, gradient) for p in parameters if (gradient := p.grad) is not None]
            if pairs:
                torch.autograd.graph.increment_version([p for p, _ in pairs])
                update([p for p, _ in pairs], [gradient for _, gradient in pairs])
        for exchange in self._exchanges:
            exchange.complete()

    def _warn_once(self, message: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            logger.warning(message)


def trained_by(
    optimizer: Optimizer, models: Iterable[DistributedDataParallel]
) -> list[DistributedDataParallel]:
    held = step_checks.parameter_ids(optimizer)
    return [model for model in models if not held.isdisjoint(map(id, model.parameters()))]


def _has_torchs_step(kind: type, step: Any) -> bool:
    """Whether `kind` is an independent optimizer of torch's, or a subclass that leaves its `step` alone."""
    base = next((one for one in kind.__mro__ if one in _INDEPENDENT), None)
    return (
        base is not None
        and step.__module__.startswith("torch.optim.")
        and getattr(kind, STEP_HELPER, None) is getattr(base, STEP_HELPER, None)
    )


@functools.cache
def install_hooks() -> None:
    register_optimizer_step_pre_hook(_before_any_step)
    register_optimizer_step_post_hook(_after_any_step)


@lazy.uncompiled
def _before_any_step(optimizer: Optimizer, *_: Any) -> None:
    # The optimizer's own hooks run next. Ours goes behind them, whenever they were registered.
    if (own := LazyStep.of(optimizer)) is not None:
        own._hook.remove()
        own._hook = optimizer.register_step_pre_hook(_last_before_step)


@lazy.uncompiled
def _last_before_step(optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    own = LazyStep.of(optimizer)
    return None if own is None else own._take_over(optimizer, args, kwargs)


@lazy.uncompiled
def _after_any_step(optimizer: Optimizer, *_: Any) -> None:
    if (own := LazyStep.of(optimizer)) is not None and (own._is_torchs or _steps_running(optimizer) <= 1):
        own._steps.stepped(own)


def _steps_running(optimizer: Optimizer) -> int:
    """A subclass that calls `super().step()` runs the hooks twice."""
    return sum(frame.f_code is _RUNS_HOOKS and frame.f_locals.get("self") is optimizer for frame in callers())


def _emptied(optimizer: Optimizer) -> Optimizer:
    """A plain optimizer without parameters, with this one's attributes, such as a scaler's `found_inf`."""
    empty = object.__new__(optimizer.__class__)
    vars(empty).update(
        {
            name: {} if name.endswith("_hooks") else one.clone() if isinstance(one, Tensor) else one
            for name, one in vars(optimizer).items()
            if not (name in (_KEY, lazy.WATCHER) or (callable(one) and hasattr(type(empty), name)))
        },
        state={},
        param_groups=[],
    )
    return empty


def _finish_updates(exchanges: list[GradientExchange]) -> None:
    for exchange in exchanges:
        exchange.complete([slot for slot in exchange.slots if slot.transfer.update is not None])
