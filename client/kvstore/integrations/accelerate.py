"""Accelerate's `Accelerator`, with kvstore in place of DDP."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from kvstore.integrations import adapting
from kvstore.store import KVStore
from kvstore.training.parallel import DistributedDataParallel

with adapting.needs_extra("accelerate"):
    import accelerate
    from accelerate.optimizer import AcceleratedOptimizer

__all__ = ["Accelerator"]


class Accelerator(accelerate.Accelerator):  # type: ignore[misc]
    """Use it in place of `accelerate.Accelerator`, with the same arguments.

    `prepare` wraps models in `kvstore.DistributedDataParallel`, and their optimizers in
    `kvstore.DistributedOptimizer`. In a single process it wraps nothing.

    Args:
        kv: the store to use; by default the process's own.
        approximate_clipping: passed to `model.clip_grad_norm_` as `approximate`.
    """

    def __init__(
        self, *args: Any, kv: KVStore | None = None, approximate_clipping: bool = False, **kwargs: Any
    ) -> None:
        super().__init__(*args, **kwargs)
        kind, config = self.distributed_type.value, self.parallelism_config
        if (kind != "NO" and not kind.startswith("MULTI_")) or (config and config.non_data_parallel_size > 1):
            raise ValueError(
                f"kvstore replaces DDP, which keeps the whole model on each worker, but this job uses "
                f"{kind if config is None else config}. Use accelerate.Accelerator for it."
            )
        self._kv = kv
        self._approximate_clipping = approximate_clipping
        self._wrappers: weakref.WeakKeyDictionary[DistributedDataParallel, None] = weakref.WeakKeyDictionary()
        """A dict, for its order, which must be the same on all workers."""
        adapting.adopt_scaler(self.scaler)

    def prepare_model(self, model: nn.Module, *args: Any, **kwargs: Any) -> Any:
        if isinstance(model, DistributedDataParallel):
            raise TypeError("pass the plain model to prepare(), which wraps it")
        with adapting.replaced(torch.nn.parallel, "DistributedDataParallel", self._wrap_model):
            prepared = super().prepare_model(model, *args, **kwargs)
        if isinstance(prepared, DistributedDataParallel):
            # Regional compilation returns a copy of the wrapper, with copies of the modules.
            prepared._synchronizer.blocks.model = prepared.module
        self._wrap_optimizers()
        return prepared

    def prepare_optimizer(self, *args: Any, **kwargs: Any) -> Any:
        prepared = super().prepare_optimizer(*args, **kwargs)
        self._wrap_optimizers()
        return prepared

    def prepare_scheduler(self, scheduler: Any) -> Any:
        prepared = super().prepare_scheduler(scheduler)
        # Accelerate looks for the scheduler's optimizer one level deep, and ours is now in between.
        own = getattr(scheduler, "optimizer", None)
        for optimizer in self._optimizers:
            if own is not None and getattr(optimizer.optimizer, "optimizer", None) is own:
                prepared.optimizers = [optimizer]
        return prepared

    def clip_grad_norm_(
        self, parameters: Tensor | Iterable[Tensor], max_norm: float, norm_type: float = 2
    ) -> Any:
        """For all parameters of one model this is `model.clip_grad_norm_`. Otherwise it waits for them."""
        parameters = [parameters] if isinstance(parameters, Tensor) else list(parameters)
        if (wrapper := adapting.wrapper_of(parameters, self._wrappers)) is None:
            return super().clip_grad_norm_(parameters, max_norm, norm_type)
        self.unscale_gradients()
        return wrapper.clip_grad_norm_(max_norm, norm_type, approximate=self._approximate_clipping)

    @staticmethod
    @contextlib.contextmanager
    def trigger_sync_in_backward(model: nn.Module) -> Iterator[None]:
        """Make the next backward pass send its gradients, though its forward pass ran in `no_sync`."""
        if not isinstance(model, DistributedDataParallel):
            yield
            return
        with adapting.replaced(model, "require_backward_grad_sync", True):
            model._synchronizer.hooks.use_present_setting()
            yield

    def _wrap_model(self, module: nn.Module, **ddp_options: Any) -> DistributedDataParallel:
        wrapper = DistributedDataParallel(module, self._kv, **ddp_options)
        self._wrappers[wrapper] = None
        return wrapper

    def _wrap_optimizers(self) -> None:
        """A model and its optimizer may be prepared in either order."""
        for prepared in self._optimizers:
            if (
                wrapped := adapting.distributed(prepared.optimizer, self._wrappers)
            ) is not prepared.optimizer:
                AcceleratedOptimizer.__init__(prepared, wrapped, device_placement=False, scaler=self.scaler)
