"""The optimizer wrapper that lets the next forward pass start before the last gradient is back."""

from __future__ import annotations

import copy
import functools
import logging
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from kvstore.training import checkpoint_registration, lazy
from kvstore.training.exchange.gradient_transfer import server_update_error
from kvstore.training.exchange.gradients import GradientExchange
from kvstore.training.exchange.read_guard import ReadGuard
from kvstore.training.lazy import aliases
from kvstore.training.optimizer_wrapper import WrappingOptimizer
from kvstore.training.parallel import DistributedDataParallel

logger = logging.getLogger("kvstore.training")

# Each of these updates a parameter from its own gradient and state alone. A subclass might not.
_INDEPENDENT = frozenset(
    getattr(torch.optim, name)
    for name in (
        *("SGD", "Adam", "AdamW", "Adamax", "NAdam", "RAdam", "SparseAdam"),
        *("Adadelta", "Adafactor", "Adagrad", "ASGD", "Muon", "RMSprop", "Rprop"),
    )
    if hasattr(torch.optim, name)
)

_ALIASED = (
    "a kept state_dict() or view aliases parameters or optimizer state, "
    "so step() waits for their gradients. Delete it, or keep a deepcopy."
)


class _GroupStep:
    """One call of `step()` for one parameter group, to be carried out on a few parameters at a time."""

    def __init__(self, optimizer: Optimizer, group: dict[str, Any]) -> None:
        self._class = lazy.plain_class(optimizer)
        self._optimizer = optimizer
        self._attributes = {name: one for name, one in vars(optimizer).items() if name != "state"}
        # Copied, because schedulers change a tensor `lr` in place.
        self._settings = {
            key: value if isinstance(value, (float, int)) else copy.deepcopy(value)
            for key, value in group.items()
            if key not in ("params", "param_names")
        }

    def __call__(self, parameters: list[Tensor], gradients: list[Tensor]) -> None:
        # A temporary optimizer updates temporary tensors that share the parameters' memory. The user's
        # objects stay as they are, and the parameters stay guarded until their values are final.
        state = vars(self._optimizer)["state"]
        views = [parameter.data for parameter in parameters]
        view_state: defaultdict[Tensor, Any] = defaultdict(dict)
        stateless = []
        for parameter, view, gradient in zip(parameters, views, gradients, strict=True):
            view.grad = gradient
            if (own := state.get(parameter)) is None:
                stateless.append((parameter, view))
            else:
                view_state[view] = own
        temporary = object.__new__(self._class)
        temporary.__dict__.update(
            self._attributes, state=view_state, param_groups=[{**self._settings, "params": views}]
        )
        self._class.step.__wrapped__(temporary)  # Without the step hooks: they ran once, in `step()`.
        for parameter, view in stateless if view_state else ():
            if view in view_state:
                state[parameter] = view_state[view]


class DistributedOptimizer(WrappingOptimizer):
    """Makes `optimizer` update each parameter of `model` when its gradient has arrived.

        optimizer = kvstore.DistributedOptimizer(optimizer, model)

    `step()` records the hyperparameters and returns. Whatever reads a parameter, a gradient or optimizer
    state first waits for the update that it depends on, so the numbers are those of DDP. Both optimizers
    share their `param_groups` and `state`, and a scheduler may be built on either.

    With `update_on_kvstore=True`, which all workers pass together, the servers run the optimizer and hold its
    state. They update during `backward()`, so `step()` must follow each `backward()`, and gradients
    cannot be read. `model.clip_grad_norm_` and `kvstore.GradScaler` work.
    """

    def __init__(self, optimizer: Optimizer, model: nn.Module, update_on_kvstore: bool = False) -> None:
        if not isinstance(optimizer, Optimizer) or isinstance(optimizer, DistributedOptimizer):
            raise TypeError(f"expected a plain torch.optim.Optimizer, got {type(optimizer).__name__}")
        modules = model.modules() if isinstance(model, nn.Module) else ()
        wrappers = [module for module in modules if isinstance(module, DistributedDataParallel)]
        if not wrappers:
            raise TypeError(
                f"expected a model wrapped in kvstore.DistributedDataParallel, got {type(model).__module__}."
                f"{type(model).__name__}"
            )
        held = {id(parameter) for group in optimizer.param_groups for parameter in group["params"]}
        owner = next((one for one in wrappers if not held.isdisjoint(map(id, one.parameters()))), None)
        if owner is None:
            raise ValueError("the optimizer holds none of this model's parameters")
        name = f"optimizer#{owner._optimizer_count + 1}"
        self._servers = owner._synchronizer.assign(optimizer, name, on_servers=update_on_kvstore)
        owner._optimizer_count += 1
        self._steps = owner.kv._session.steps
        self._steps.attach(self)
        self.optimizer = optimizer
        self._model = model
        self._synchronizers = [wrapper._synchronizer for wrapper in wrappers]
        self._exchanges = [synchronizer.exchange for synchronizer in self._synchronizers]
        self._warned: set[str] = set()
        # `Optimizer.__init__` would make groups and state of our own. This sets up only its hooks.
        super().__setstate__({key: value for key, value in vars(optimizer).items() if "state_dict_p" in key})
        self._independent = (
            lazy.plain_class(optimizer) in _INDEPENDENT and not self.defaults["differentiable"]
        )
        if self._independent:
            for synchronizer in self._synchronizers:
                synchronizer.overlap_next_forward()
        if owner._in_checkpoints:
            checkpoint_registration.register(
                owner.kv, f"{owner._label} {name}", self, loads_lazily=update_on_kvstore
            )

    def __getattr__(self, name: str) -> Any:
        # Private names are not forwarded. A GradScaler that saw `_step_supports_amp_scaling` would leave the
        # unscaling to us, and a fused optimizer would apply gradients that are still scaled.
        if name.startswith("_") or name == "optimizer":
            raise AttributeError(name)
        return getattr(self.optimizer, name)

    def __reduce__(self) -> tuple[Any, ...]:
        if self._servers is not None:
            raise TypeError("an optimizer on the servers cannot be copied or pickled. Use its state_dict().")
        return type(self), (self.optimizer, self._model)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        self.optimizer.add_param_group(param_group)

    def state_dict(self) -> dict[str, Any]:
        return self.optimizer.state_dict()

    def _state_for_checkpoint(self, brief: bool) -> dict[str, Any]:
        return self.state_dict() if self._servers is None else self._servers.state.state_dict(brief)

    def _load_from_checkpoint(self, state: dict[str, Any]) -> None:
        self.load_state_dict(state)

    def _parameters_in_checkpoint(self) -> list[Tensor]:
        return []

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        _finish_updates(self._exchanges)
        self.optimizer.load_state_dict(state_dict)

    @lazy.uncompiled
    def step(self, closure: Callable[[], Any] | None = None, **options: Any) -> Any:
        """Update the parameters with the present hyperparameters, without waiting for gradients in flight."""
        for exchange in self._exchanges:
            exchange.streams.note()
        loss = self._step(closure, options)
        self._steps.stepped(self)
        return loss

    def _step(self, closure: Callable[[], Any] | None, options: dict[str, Any]) -> Any:
        inner = self.optimizer
        if (
            options
            or not self._independent
            or inner._optimizer_step_pre_hooks
            or inner._optimizer_step_post_hooks
        ):
            if self._servers is not None:
                raise server_update_error(
                    "step hooks on the inner optimizer, arguments of step(), and differentiable=True"
                )
            self._warn_once(
                f"{type(inner).__name__} may need all gradients at once, so each step waits for them"
            )
            return inner.step(**options) if closure is None else inner.step(closure, **options)
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        inner._opt_called = True  # type: ignore[attr-defined]  # Or a scheduler built on it warns.
        if self._servers is None:
            self._step_lazily()
        elif self._servers.step():
            self._warn_once(_ALIASED)
        return loss

    def _step_lazily(self) -> None:
        inner = self.optimizer
        for exchange in self._exchanges:
            exchange.complete()  # A gradient that is back needs no guard.
        state_is_kept = aliases.all_state_is_kept(inner)
        state = vars(inner)["state"]
        deferred: list[Tensor] = []
        deferrals: list[tuple[ReadGuard, _GroupStep]] = []
        at_once: list[tuple[_GroupStep, list[Tensor]]] = []
        with lazy.unguarded():
            for group in inner.param_groups:
                update = _GroupStep(inner, group)
                at_once.append((update, []))
                for parameter in group["params"]:
                    guard = lazy.watcher_of(parameter)
                    if not (
                        isinstance(guard, ReadGuard)
                        and guard.transfer.can_defer
                        and guard.exchange in self._exchanges
                    ):
                        at_once[-1][1].append(parameter)
                    elif state_is_kept or guard.has_alias() or aliases.state_is_kept(state, parameter):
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
                "model.clip_grad_norm_(max_norm) and kvstore.GradScaler, which keep that overlap."
            )
        if deferred:
            lazy.guard_state(inner, functools.partial(_finish_updates, self._exchanges))
        elif all(exchange.is_idle for exchange in self._exchanges):
            lazy.unguard_state(inner)
            type(inner).step.__wrapped__(inner)  # type: ignore[attr-defined]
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


def _finish_updates(exchanges: list[GradientExchange]) -> None:
    for exchange in exchanges:
        exchange.complete([slot for slot in exchange.slots if slot.transfer.update is not None])
