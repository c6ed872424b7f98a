"""Makes a `KVStrategy` for each of Lightning's packages, whose strategies have no base class in common."""

from __future__ import annotations

import contextlib
import copy
import functools
import importlib
import pkgutil
import weakref
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from typing import Any

from torch import Tensor, nn
from torch.distributed import default_pg_timeout
from torch.optim import Optimizer

from kvstore.integrations import adapting, patching
from kvstore.store import KVStore, unwrap
from kvstore.training import clipping
from kvstore.training.clipping import ServerTable
from kvstore.training.exchange.replica_checks.drift import COMPARE_EVERY
from kvstore.training.lazy_step import LazyStep
from kvstore.training.parallel import DistributedDataParallel
from kvstore.training.shards.fsdp import FullySharded
from kvstore.training.shards.states import cut_optimizer_state, cut_to_shard, gathered
from kvstore.training.shards.tensors import is_sharded

NAME = "kvstore"
_Framework: Any = object
"""Stands for the `DDPStrategy` that follows these classes among the bases."""


class _Common(_Framework):  # type: ignore[misc]
    """Use it as `Trainer(strategy=KVStrategy())` or in `Fabric`. It takes `DDPStrategy`'s arguments.

    Args:
        kv: the store to use; by default the process's own.
        approximate_clipping: passed to `model.clip_grad_norm_` as `approximate`.
        compare_every: passed to `kvstore.DistributedDataParallel`.
        per_parameter: passed to `kvstore.DistributedOptimizer`.
        diloco: arguments of `kvstore.distributed.diloco`, which then replaces the averaging of gradients.
    """

    package: str

    def __init__(
        self,
        *args: Any,
        kv: KVStore | None = None,
        approximate_clipping: bool = False,
        compare_every: int | None = COMPARE_EVERY,
        per_parameter: bool = False,
        diloco: Mapping[str, Any] | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(*args, **kwargs)
        self._arguments = args, dict(kwargs)
        if getattr(self, "_ddp_comm_hook", None) is not None:
            raise ValueError(
                "KVStrategy has no buckets for a ddp_comm_hook. To send fewer bits, pass a store with "
                "set_gradient_compression as kv=."
            )
        self._settings = adapting.WrapOptions(
            kv,
            approximate_clipping,
            compare_every,
            per_parameter,
            diloco,
            timeout=None if self._timeout is default_pg_timeout else self._timeout,
            after_a_change=self._after_a_change,
        )

    def __reduce__(self) -> tuple[Any, ...]:
        """A spawned process gets the strategy by pickle, which would not find its class by name."""
        kind = self.package if type(self) is strategy_class(self.package) else type(self)
        return _new, (kind,), vars(self)

    def _whole(self, state: Any) -> Any:
        """Rank 0 alone writes a checkpoint, so it needs the other shards too."""
        return gathered(state, keep=self.is_global_zero)

    def _adopt(self, optimizer: Optimizer, wrappers: Iterable[DistributedDataParallel]) -> None:
        self._settings.adopt(optimizer, wrappers)
        if any(is_sharded(one) for group in optimizer.param_groups for one in group["params"]):
            optimizer.register_load_state_dict_pre_hook(cut_optimizer_state)

    def _wrap(self, model: nn.Module) -> DistributedDataParallel:
        device_ids = None if self.root_device.type == "cpu" else [self.root_device.index]
        return self._settings.wrap(model, device_ids=device_ids, **self._ddp_kwargs)


class _ForFabric(_Common):
    _after_a_change = "Change the model before fabric.setup()."

    def setup_module(self, module: nn.Module) -> DistributedDataParallel:
        wrapper = self._wrap(module)
        self._wrappers[id(module)] = wrapper
        self._adopt_optimizers()
        return wrapper

    def setup_optimizer(self, optimizer: Optimizer) -> Optimizer:
        self._optimizers[id(optimizer)] = optimizer
        self._adopt_optimizers()
        return optimizer

    def get_module_state_dict(self, module: nn.Module) -> Any:
        return self._whole(super().get_module_state_dict(module))

    def get_optimizer_state(self, optimizer: Optimizer) -> Any:
        return self._whole(super().get_optimizer_state(optimizer))

    def load_module_state_dict(self, module: nn.Module, state_dict: Any, strict: bool = True) -> None:
        super().load_module_state_dict(module, _cut_for(unwrap(module), state_dict), strict)

    def clip_gradients_norm(
        self,
        module: nn.Module,
        optimizer: Optimizer,
        max_norm: float,
        norm_type: float = 2.0,
        error_if_nonfinite: bool = True,
    ) -> Tensor:
        self.precision.unscale_gradients(optimizer)
        parameters = list(self.precision.main_params(optimizer))
        whole = adapting.whole_model(parameters, self._wrappers.values())
        if whole is None or (error_if_nonfinite and not clipping.is_surely_finite(whole)):
            return nn.utils.clip_grad_norm_(parameters, max_norm, norm_type, error_if_nonfinite)
        return clipping.clip_grad_norm_(whole, (), max_norm, norm_type, self._settings.approximate_clipping)

    @functools.cached_property
    def _wrappers(self) -> weakref.WeakValueDictionary[int, DistributedDataParallel]:
        return weakref.WeakValueDictionary()

    @functools.cached_property
    def _optimizers(self) -> weakref.WeakValueDictionary[int, Optimizer]:
        return weakref.WeakValueDictionary()

    def _adopt_optimizers(self) -> None:
        """A model and its optimizer may be set up in either order."""
        adapting.adopt_scaler(getattr(self.precision, "scaler", None))
        for optimizer in self._optimizers.values():
            self._adopt(optimizer, self._wrappers.values())


class _ForTrainer(_Common):
    model: Any
    _after_a_change = (
        "Change the model in its setup() or configure_model(), which run before Lightning wraps it, "
        "or between two calls of trainer.fit()."
    )

    def _setup_model(self, model: nn.Module) -> DistributedDataParallel:
        return self._wrap(model)

    def setup(self, trainer: Any) -> None:
        with contextlib.ExitStack() as stack:
            if any(map(is_sharded, self.model.parameters())):  # It would give all workers rank 0's shard.
                ddp = importlib.import_module(f"{self.package}.strategies.ddp")
                stack.enter_context(patching.replaced(ddp, "_sync_module_states", lambda _: None))
            super().setup(trainer)

    def lightning_module_state_dict(self) -> Any:
        return self._whole(super().lightning_module_state_dict())

    def optimizer_state(self, optimizer: Optimizer) -> Any:
        return self._whole(super().optimizer_state(optimizer))

    def load_model_state_dict(self, checkpoint: Mapping[str, Any], strict: bool = True) -> None:
        cut = _cut_for(self.lightning_module, checkpoint["state_dict"])
        super().load_model_state_dict({**checkpoint, "state_dict": cut}, strict)

    def setup_optimizers(self, trainer: Any) -> None:
        super().setup_optimizers(trainer)
        for optimizer in self.optimizers:
            self._adopt(optimizer, [self.model])
        adapting.adopt_scaler(getattr(self.precision_plugin, "scaler", None))
        self.precision_plugin.clip_grad_by_norm = self._clip_grad_by_norm
        self.precision_plugin.clip_grad_by_value = self._clip_grad_by_value

    def pre_backward(self, closure_loss: Tensor) -> None:
        # In manual optimization, backward passes run inside the wrapper's forward pass.
        if (
            isinstance(self.model, DistributedDataParallel)
            and not self.lightning_module.automatic_optimization
        ):
            self.model._synchronizer.hooks.use_present_setting()

    def post_backward(self, closure_loss: Tensor) -> None:
        """Lightning prepares DDP's reducer here, and kvstore has no reducer."""

    def teardown(self) -> None:
        if isinstance(self.model, DistributedDataParallel):
            self.model._synchronizer.release()
            for optimizer in self.optimizers:
                LazyStep.remove(optimizer)
            self.model = self.lightning_module
            for name in ("clip_grad_by_norm", "clip_grad_by_value"):
                self.precision_plugin.__dict__.pop(name, None)
        super().teardown()

    def _clip_grad_by_norm(self, optimizer: Optimizer, clip_val: float) -> None:
        plugin, tables = self.precision_plugin, _tables_of(optimizer)
        base = importlib.import_module(f"{self.package}.plugins").Precision
        if type(plugin).clip_grad_by_norm is base.clip_grad_by_norm or tables:
            self._settings.clip(list(plugin.main_params(optimizer)), tables, [self.model], clip_val)
        else:  # The user's plugin clips in its own way.
            type(plugin).clip_grad_by_norm(plugin, optimizer, clip_val)

    def _clip_grad_by_value(self, optimizer: Optimizer, clip_val: float) -> None:
        if _tables_of(optimizer):
            raise RuntimeError(
                "a worker has only its own part of a table's gradient, so it cannot clip that by value. Clip "
                "by norm, or give the TableOptimizer a clip_gradient=, which the servers apply to the mean."
            )
        type(self.precision_plugin).clip_grad_by_value(self.precision_plugin, optimizer, clip_val)


def _cut_for(module: nn.Module, state: Any) -> Any:
    """A whole model's state, with this worker's shard of each parameter that is sharded in `module`."""
    if not any(map(is_sharded, module.parameters())) and not FullySharded(module):
        return state
    own, cut = module.state_dict(), copy.copy(state)
    cut.update({name: cut_to_shard(own.get(name), one) for name, one in state.items()})
    return cut


def _tables_of(optimizer: Optimizer) -> list[ServerTable]:
    """Those that a `TableOptimizer` trains. Lightning clips for one optimizer at a time."""
    return list(getattr(optimizer, "_tables", {}).values())


@functools.cache
def strategy_class(package: str) -> Any:
    base = importlib.import_module(f"{package}.strategies").DDPStrategy
    members = {"package": package, "__module__": "kvstore.integrations.lightning", "__doc__": _Common.__doc__}
    return type(base)("KVStrategy", (_ForFabric if "fabric" in package else _ForTrainer, base), members)


@functools.cache
def register(package: str) -> None:
    """Make a package that has been imported accept `strategy="kvstore"`, and any other's `KVStrategy`."""
    own, strategies = strategy_class(package), importlib.import_module(f"{package}.strategies")
    if "fabric" in package:
        registry, connector = strategies.STRATEGY_REGISTRY, f"{package}.connector:_Connector"
    else:
        registry = strategies.StrategyRegistry
        connector = f"{package}.trainer.connectors.accelerator_connector:_AcceleratorConnector"
    registry.register(NAME, own, description="kvstore in place of DDP", override=True)

    def connect(construct: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        given = kwargs.get("strategy")
        if isinstance(given, _Common) and type(given) is strategy_class(given.package) is not own:
            converted = own(*given._arguments[0], **given._arguments[1])
            converted._settings = replace(given._settings, after_a_change=own._after_a_change)
            given.__class__, given.__dict__ = own, vars(converted)
        construct(*args, **kwargs)

    patching.replace_method(pkgutil.resolve_name(connector), "__init__", connect)


def _new(kind: Any) -> Any:
    return object.__new__(strategy_class(kind) if isinstance(kind, str) else kind)
