"""A strategy for Lightning's `Trainer`, with kvstore in place of DDP."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from kvstore.integrations import adapting
from kvstore.store import KVStore
from kvstore.training.parallel import DistributedDataParallel

with adapting.needs_extra("lightning"):
    from lightning.pytorch.strategies import DDPStrategy

__all__ = ["KVStrategy"]


class KVStrategy(DDPStrategy):  # type: ignore[misc]
    """Use it as `Trainer(strategy=KVStrategy())`, in place of "ddp". It takes `DDPStrategy`'s arguments.

    Args:
        kv: the store to use; by default the process's own.
        approximate_clipping: passed to `model.clip_grad_norm_` as `approximate`.
    """

    model: Any

    def __init__(
        self, *args: Any, kv: KVStore | None = None, approximate_clipping: bool = False, **kwargs: Any
    ) -> None:
        super().__init__(*args, **kwargs)
        if self._ddp_comm_hook is not None:
            raise ValueError(
                "KVStrategy has no buckets for a ddp_comm_hook. To send fewer bits, pass a store with "
                "set_gradient_compression as kv=."
            )
        self._kv = kv
        self._approximate_clipping = approximate_clipping
        # Only `optimizer_step` uses the wrappers. Schedulers, callbacks and checkpoints keep the user's own.
        self._distributed: dict[Optimizer, Optimizer] = {}

    def _setup_model(self, model: nn.Module) -> DistributedDataParallel:
        return DistributedDataParallel(
            model, self._kv, device_ids=self.determine_ddp_device_ids(), **self._ddp_kwargs
        )

    def setup_optimizers(self, trainer: Any) -> None:
        super().setup_optimizers(trainer)
        self._distributed = {one: adapting.distributed(one, [self.model]) for one in self.optimizers}
        adapting.adopt_scaler(getattr(self.precision_plugin, "scaler", None))
        self.precision_plugin.clip_grad_by_norm = self._clip_grad_by_norm

    def optimizer_step(
        self, optimizer: Optimizer, closure: Callable[[], Any], *args: Any, **kwargs: Any
    ) -> Any:
        return super().optimizer_step(self._distributed.get(optimizer, optimizer), closure, *args, **kwargs)

    def pre_backward(self, closure_loss: Tensor) -> None:
        # In manual optimization, backward passes run inside the wrapper's forward pass.
        if (
            isinstance(self.model, DistributedDataParallel)
            and not self.lightning_module.automatic_optimization
        ):
            self.model._synchronizer.hooks.use_present_setting()

    def post_backward(self, closure_loss: Tensor) -> None:
        """DDP's reducer needs a nudge here, and we have none."""

    def teardown(self) -> None:
        if isinstance(self.model, DistributedDataParallel):
            self.model.synchronize()
            self.model, self._distributed = self.lightning_module, {}
            self.precision_plugin.__dict__.pop("clip_grad_by_norm", None)
        super().teardown()

    def _clip_grad_by_norm(self, optimizer: Optimizer, clip_val: float) -> None:
        plugin = self.precision_plugin
        if adapting.wrapper_of(list(plugin.main_params(optimizer)), [self.model]) is None:
            type(plugin).clip_grad_by_norm(plugin, optimizer, clip_val)
        else:
            self.model.clip_grad_norm_(clip_val, approximate=self._approximate_clipping)
