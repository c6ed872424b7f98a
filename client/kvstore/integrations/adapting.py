"""What all integrations need: a framework's optimizer, scaler and clipping, matched to our wrappers."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from kvserver.features import Feature, require_compatible
from kvstore.integrations import local_training, options, report
from kvstore.store import KVStore, default_store, lowlevel
from kvstore.training import clipping, lazy
from kvstore.training.clipping import ServerTable
from kvstore.training.grad_scaler import GradScaler
from kvstore.training.lazy_step import LazyStep
from kvstore.training.parallel import DistributedDataParallel
from kvstore.training.shards.fsdp import has_tensor_parallelism
from kvstore.training.step_checks import parameter_ids
from kvstore.training.synchronizer import Synchronizer


@dataclass
class WrapOptions:
    """What the user has told a framework, as far as it concerns us."""

    kv: KVStore | None
    approximate_clipping: bool
    compare_every: int | None
    per_parameter: bool
    diloco: Mapping[str, Any] | None
    timeout: timedelta | None
    """None if the framework has its default, which then leaves the store's alone."""
    after_a_change: str
    """What this framework's user can do about a parameter that is newer than the wrapper."""
    loader_knows_mesh: bool = False
    """Whether the framework gives the same batch to the workers that tensor parallelism spans."""

    def __post_init__(self) -> None:
        """Add what the flags of `kvstore run`, or their variables, ask for."""
        asked = options.read()
        self.approximate_clipping |= asked["approximate_clipping"]
        self.per_parameter |= asked["per_parameter"]
        self._compression = asked["compression"]
        if (diloco := asked["diloco"] if self.diloco is None else self.diloco) is not None:
            local_training.check_options(diloco)
            self.diloco = {"compression": self._compression, **diloco}

    def wrap(self, module: nn.Module, **ddp_options: Any) -> DistributedDataParallel:
        self.construct(wrapper := object.__new__(DistributedDataParallel), module, **ddp_options)
        return wrapper

    def follow(self, module: nn.Module) -> DistributedDataParallel:
        """Wrap a model that the framework goes on calling directly. Keep the wrapper while it trains."""
        wrapper, hooks = self.wrap(module), contextlib.ExitStack()
        synchronizer = wrapper._synchronizer
        before = lazy.uncompiled(lambda *_: synchronizer.before_forward(outermost=True))
        after = lazy.uncompiled(lambda _, __, output: synchronizer.after_forward(output))
        hooks.enter_context(module.register_forward_pre_hook(before, prepend=True))
        hooks.enter_context(module.register_forward_hook(after))
        weakref.finalize(wrapper, hooks.close).atexit = False
        return wrapper

    def construct(self, wrapper: DistributedDataParallel, module: nn.Module, **ddp_options: Any) -> None:
        if has_tensor_parallelism(module) and not self.loader_knows_mesh:
            require_compatible(Feature.TENSOR_PARALLEL, Feature.FRAMEWORK_LOADER, error=ValueError)
        kv = self.kv
        if self.timeout is not None:
            kv = default_store(self.timeout.total_seconds()) if kv is None else kv
            lowlevel.job(kv).set_timeout(self.timeout.total_seconds())
        DistributedDataParallel.__init__(wrapper, module, kv, compare_every=self.compare_every, **ddp_options)
        wrapper._synchronizer.after_a_change = self.after_a_change
        if self._compression and self.diloco is None and not wrapper.kv.gradient_compression:
            wrapper.kv.set_gradient_compression(self._compression)
        report.begin(wrapper, self.approximate_clipping, self.diloco)
        if self.diloco is not None:
            local_training.take(wrapper, self.diloco)

    def adopt(self, optimizer: Optimizer, wrappers: Iterable[DistributedDataParallel]) -> None:
        """Tie `optimizer` to those of these models that it trains, unless that has been done."""
        if self.diloco is not None:
            local_training.watch(optimizer)
            return
        held, earlier = parameter_ids(optimizer), LazyStep.of(optimizer)
        trained = [one for one in wrappers if one._synchronizer.averages(held)]
        if trained and (earlier is None or earlier.models != trained):
            LazyStep(optimizer, trained, per_parameter=self.per_parameter)
            report.count_steps(optimizer)

    def clip(
        self,
        parameters: list[Tensor],
        tables: Sequence[ServerTable],
        wrappers: Sequence[DistributedDataParallel],
        max_norm: float,
        norm_type: float = 2.0,
    ) -> Tensor:
        """Clip just these. If they are all that one of the models trains, this keeps the overlap."""
        if (whole := whole_model(parameters, wrappers)) is not None:
            return clipping.clip_grad_norm_(whole, tables, max_norm, norm_type, self.approximate_clipping)
        given = _with_gradients(parameters)
        # Parameters outside all models are this worker's own, and so is their norm.
        owners = (one._synchronizer for one in wrappers if one._synchronizer.averages(given))
        return clipping.wait_and_clip(
            next(owners, None), parameters, tables, float(max_norm), float(norm_type)
        )


def adopt_scaler(scaler: Any) -> None:
    """Make a framework's own `GradScaler` ours. It keeps its settings, and whoever refers to it."""
    if type(scaler) in (torch.amp.GradScaler, torch.cuda.amp.GradScaler):
        scaler.__class__ = GradScaler


def whole_model(parameters: list[Tensor], wrappers: Iterable[DistributedDataParallel]) -> Synchronizer | None:
    """What averages the model that trains just these parameters, if there is one."""
    given = _with_gradients(parameters)
    for synchronizer in (one._synchronizer for one in wrappers):
        if synchronizer.averages(given) and _with_gradients(synchronizer.members.current()[0]) == given:
            return synchronizer
    return None


def tables_in(module: nn.Module) -> dict[str, ServerTable]:
    """By their paths."""
    return {
        path: cast(ServerTable, one) for path, one in module.named_modules() if clipping.is_table(type(one))
    }


def _with_gradients(parameters: Iterable[Tensor]) -> set[int]:
    with lazy.unguarded():
        return {id(one) for one in parameters if one.requires_grad or lazy.GRAD.__get__(one) is not None}
