"""A strategy for Lightning's `Trainer`, with kvstore in place of DDP."""

from __future__ import annotations

from typing import Any

from torch import Tensor, nn
from torch.distributed import default_pg_timeout
from torch.optim import Optimizer

from kvstore.integrations import adapting
from kvstore.store import KVStore
from kvstore.training.clipping import ServerTable
from kvstore.training.exchange.replica_checks.drift import COMPARE_EVERY
from kvstore.training.lazy_step import LazyStep
from kvstore.training.parallel import DistributedDataParallel

with adapting.needs_extra("lightning"):
    from lightning.pytorch.plugins import Precision
    from lightning.pytorch.strategies import DDPStrategy

__all__ = ["KVStrategy"]


class KVStrategy(DDPStrategy):  # type: ignore[misc]
    """Use it as `Trainer(strategy=KVStrategy())`, in place of "ddp". It takes `DDPStrategy`'s arguments.

    Args:
        kv: the store to use; by default the process's own.
        approximate_clipping: passed to `model.clip_grad_norm_` as `approximate`.
        compare_every: passed to `kvstore.DistributedDataParallel`.
    """

    model: Any

    def __init__(
        self,
        *args: Any,
        kv: KVStore | None = None,
        approximate_clipping: bool = False,
        compare_every: int | None = COMPARE_EVERY,
        **kwargs: Any,
    ) -> None:
        super().__init__(*args, **kwargs)
        if self._ddp_comm_hook is not None:
            raise ValueError(
                "KVStrategy has no buckets for a ddp_comm_hook. To send fewer bits, pass a store with "
                "set_gradient_compression as kv=."
            )
        self._settings = adapting.WrapOptions(
            kv,
            approximate_clipping,
            compare_every,
            timeout=None if self._timeout is default_pg_timeout else self._timeout,
            after_a_change=(
                "Change the model in its setup() or configure_model(), which run before Lightning wraps it, "
                "or between two calls of trainer.fit()."
            ),
        )

    def _setup_model(self, model: nn.Module) -> DistributedDataParallel:
        return self._settings.wrap(model, device_ids=self.determine_ddp_device_ids(), **self._ddp_kwargs)

    def setup_optimizers(self, trainer: Any) -> None:
        super().setup_optimizers(trainer)
        for optimizer in self.optimizers:
            adapting.make_lazy(optimizer, [self.model])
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
        if type(plugin).clip_grad_by_norm is Precision.clip_grad_by_norm or tables:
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


def _tables_of(optimizer: Optimizer) -> list[ServerTable]:
    """Those that a `TableOptimizer` trains. Lightning clips for one optimizer at a time."""
    return list(getattr(optimizer, "_tables", {}).values())
