"""The `Trainer` of transformers, with kvstore in place of DDP."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from datetime import timedelta
from typing import Any

from kvstore.integrations import adapting, patching
from kvstore.store import KVStore
from kvstore.training.exchange.replica_checks.drift import COMPARE_EVERY

with patching.needs_extra("transformers"):
    import transformers
    import transformers.trainer

    from kvstore.integrations.accelerate import Accelerator

__all__ = ["Trainer"]


class Trainer(transformers.Trainer):  # type: ignore[misc]
    """Use it in place of `transformers.Trainer`, with the same arguments.

    For another trainer, put this class first: `class MyTrainer(Trainer, Seq2SeqTrainer)`.

    Args:
        kv: the store to use; by default the process's own.
        approximate_clipping: passed to `model.clip_grad_norm_` as `approximate`.
        compare_every: passed to `kvstore.DistributedDataParallel`.
        per_parameter: passed to `kvstore.DistributedOptimizer`.
        diloco: arguments of `kvstore.distributed.diloco`, which then replaces the averaging of gradients.
    """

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
        self._new_accelerator = functools.partial(
            Accelerator,
            kv=kv,
            approximate_clipping=approximate_clipping,
            compare_every=compare_every,
            per_parameter=per_parameter,
            diloco=diloco,
        )
        super().__init__(*args, **kwargs)

    def create_accelerator_and_postprocess(self) -> None:
        _refuse_sharded(self.model)
        with patching.replaced(transformers.trainer, "Accelerator", self._new_accelerator):
            super().create_accelerator_and_postprocess()
        settings = self.accelerator._settings
        settings.after_a_change = "Change the model before you make the Trainer."
        if self.args.ddp_timeout != transformers.TrainingArguments.ddp_timeout:
            settings.timeout = timedelta(seconds=self.args.ddp_timeout)

    def _prepare_for_training(self, *args: Any, **kwargs: Any) -> Any:
        # Only now is the model final, since `model_init` makes a new one for each run.
        _refuse_sharded(self.model)
        if self.args.save_strategy != "no" and (tables := adapting.tables_in(self.model)):
            raise ValueError(
                f"Trainer's checkpoints would lack the table at {next(iter(tables))!r}, whose rows are on "
                'the servers. Pass save_strategy="no", and call kv.save_checkpoint(path) from a callback.'
            )
        return super()._prepare_for_training(*args, **kwargs)

    def _has_mixed_mesh_grads(self, model: Any) -> bool:
        # A replicated model has none. Trainer would read every gradient to find that out.
        return False


def _refuse_sharded(model: Any) -> None:
    if getattr(model, "is_distributed_loading_by_transformers", False):
        raise ValueError(
            "this model was sharded when it was loaded, and averages its own gradients, so kvstore would not "
            "be used. Load it without distributed_config, or use transformers.Trainer."
        )
