"""Accelerate's `Accelerator`, with kvstore in place of DDP."""

from __future__ import annotations

import contextlib
import inspect
import logging
import os
import weakref
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from kvstore.integrations import adapting, patching
from kvstore.store import KVStore, unwrap
from kvstore.torch_internals import COMPILED_CHILD, internals
from kvstore.training.clipping import ServerTable
from kvstore.training.exchange.replica_checks.drift import COMPARE_EVERY
from kvstore.training.parallel import DistributedDataParallel

with patching.needs_extra("accelerate"):
    import accelerate

__all__ = ["Accelerator"]

logger = logging.getLogger("kvstore.training")


class Accelerator(accelerate.Accelerator):  # type: ignore[misc]
    """Use it in place of `accelerate.Accelerator`, with the same arguments.

    `prepare` wraps models in `kvstore.DistributedDataParallel`, and makes their optimizers step as a
    `kvstore.DistributedOptimizer` does. In a single process it does neither. Under FSDP2 it returns the
    sharded model itself, and averages between the `dp_replicate_size` replicas.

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
        super().__init__(*args, **kwargs)
        kind, config = self.distributed_type.value, self.parallelism_config
        replaces_ddp = (kind == "NO" or kind.startswith("MULTI_")) and not (
            config and config.non_data_parallel_size > 1
        )
        if not (replaces_ddp or self.is_fsdp2):
            raise ValueError(
                f"kvstore works with DDP and FSDP2, but this job uses {kind if config is None else config}. "
                "Use accelerate.Accelerator for it."
            )
        self._settings = adapting.WrapOptions(
            kv,
            approximate_clipping,
            compare_every,
            per_parameter,
            diloco,
            timeout=None if self.init_handler is None else self.init_handler.timeout,
            after_a_change=(
                "Change the model before accelerator.prepare(). Or prepare accelerator.unwrap_model(model) "
                "again, with a new optimizer."
            ),
            loader_knows_mesh=bool(config and config.tp_enabled),
        )
        self._wrappers: weakref.WeakValueDictionary[int, DistributedDataParallel]
        self._wrappers = weakref.WeakValueDictionary()
        """Each model's newest, by the model's `id`. The order is the same on all workers."""
        self._followed: list[DistributedDataParallel] = []
        """The wrappers of sharded models, which the script does not get."""
        self.register_save_state_pre_hook(_save_tables)
        self.register_load_state_pre_hook(_load_tables)

    def prepare_model(self, model: nn.Module, *args: Any, **kwargs: Any) -> Any:
        if isinstance(model, nn.parallel.DistributedDataParallel) and not (
            isinstance(model, DistributedDataParallel) and getattr(model, "_is_accelerate_prepared", False)
        ):
            raise TypeError("pass the plain model to prepare(), which wraps it")
        with patching.replaced(torch.nn.parallel, "DistributedDataParallel", self._settings.wrap):
            prepared = super().prepare_model(model, *args, **kwargs)
        if isinstance(wrapper := internals.uncompiled(prepared), DistributedDataParallel):
            self._wrappers[id(wrapper.module)] = wrapper
        self._adopt_optimizers()
        return prepared

    def _prepare_fsdp2(self, *args: Any) -> Any:
        """Shard within each replica alone. kvstore then averages along `dp_replicate`, in place of HSDP."""
        with contextlib.ExitStack() as stack:
            if (config := self.parallelism_config) is not None:
                names = [name for name in config.fsdp_dim_names if name != "dp_replicate"]
                stack.enter_context(patching.replaced(type(config), "fsdp_dim_names", names))
            prepared = super()._prepare_fsdp2(*args)
        for model in prepared:
            if isinstance(model, nn.Module) and id(model) not in self._wrappers:
                self._followed.append(self._settings.follow(model))
                self._wrappers[id(model)] = self._followed[-1]
        self._adopt_optimizers()
        return prepared

    def free_memory(self, *objects: Any) -> Any:
        self._followed = []
        return super().free_memory(*objects)

    def prepare_optimizer(self, *args: Any, **kwargs: Any) -> Any:
        prepared = super().prepare_optimizer(*args, **kwargs)
        self._adopt_optimizers()
        return prepared

    def clip_grad_norm_(
        self, parameters: Tensor | Iterable[Tensor], max_norm: float, norm_type: float = 2
    ) -> Any:
        """For all parameters of one model this keeps the overlap. Otherwise it waits for them.

        A module's `parameters()` stands for its tables too. A list of parameters does not.
        """
        tables = _tables_behind(parameters)
        parameters = [parameters] if isinstance(parameters, Tensor) else list(parameters)
        if not (self._wrappers or tables):
            return super().clip_grad_norm_(parameters, max_norm, norm_type)
        self.unscale_gradients()
        return self._settings.clip(parameters, tables, list(self._wrappers.values()), max_norm, norm_type)

    def get_state_dict(self, model: nn.Module, unwrap: bool = True) -> Any:
        if unwrap:
            return super().get_state_dict(model, unwrap)
        # Only `save_state` asks in this way, and `_save_tables` adds the rows.
        with contextlib.ExitStack() as stack:
            for table in adapting.tables_in(model).values():
                stack.enter_context(patching.replaced(table, "_is_saved_apart", True))
            return super().get_state_dict(model, unwrap)

    @staticmethod
    @contextlib.contextmanager
    def trigger_sync_in_backward(model: nn.Module) -> Iterator[None]:
        """Make the next backward pass send its gradients, though its forward pass ran in `no_sync`."""
        if not isinstance(model, DistributedDataParallel):
            yield
            return
        with patching.replaced(model, "require_backward_grad_sync", True):
            model._synchronizer.hooks.use_present_setting()
            yield

    def _adopt_optimizers(self) -> None:
        """A model and its optimizer may be prepared in either order, and again."""
        for prepared in self._optimizers:
            adapting.adopt_scaler(prepared.scaler)
            self._settings.adopt(prepared.optimizer, self._wrappers.values())


def _tables_behind(parameters: Any) -> list[ServerTable]:
    """The tables of the module whose `parameters()` this is."""
    if getattr(parameters, "gi_code", None) is not nn.Module.parameters.__code__:
        return []
    call = inspect.getgeneratorlocals(parameters)
    return list(adapting.tables_in(call["self"]).values()) if call.get("recurse") else []


def _table_folders(models: list[nn.Module], folder: str) -> Iterator[tuple[ServerTable, str]]:
    for number, model in enumerate(models):
        for path, table in adapting.tables_in(unwrap(model)).items():
            plain = path.replace(f"{COMPILED_CHILD}.", "")
            yield table, os.path.join(folder, "tables", f"{number}.{plain}")


def _save_tables(models: list[nn.Module], _: Any, folder: str) -> None:
    # This comes before Accelerate's own files, so a save that has those is never without its rows.
    for table, own in _table_folders(models, folder):
        table._store.save_checkpoint(own)


def _load_tables(models: list[nn.Module], folder: str) -> None:
    for table, own in _table_folders(models, folder):
        if os.path.isdir(os.path.dirname(own)):
            table._store.load_checkpoint(own)
        else:
            logger.warning("%s has no rows for the table %r, which stays as it is", folder, table.name)
