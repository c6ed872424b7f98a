"""The `Trainer` of transformers, with kvstore in place of DDP."""

from __future__ import annotations

import functools
from typing import Any

from kvstore.integrations import adapting
from kvstore.store import KVStore

with adapting.needs_extra("transformers"):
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
    """

    def __init__(
        self, *args: Any, kv: KVStore | None = None, approximate_clipping: bool = False, **kwargs: Any
    ) -> None:
        self._new_accelerator = functools.partial(
            Accelerator, kv=kv, approximate_clipping=approximate_clipping
        )
        super().__init__(*args, **kwargs)

    def create_accelerator_and_postprocess(self) -> None:
        with adapting.replaced(transformers.trainer, "Accelerator", self._new_accelerator):
            super().create_accelerator_and_postprocess()

    def _has_mixed_mesh_grads(self, model: Any) -> bool:
        # A replicated model has none. Trainer would read every gradient to find that out.
        return False
