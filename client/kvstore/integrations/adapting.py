"""What all integrations need: a framework's optimizer, scaler and clipping, matched to our wrappers."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from kvstore.store import KVStore, default_store, lowlevel
from kvstore.training import clipping, lazy
from kvstore.training.clipping import ServerTable
from kvstore.training.grad_scaler import GradScaler
from kvstore.training.lazy_step import LazyStep, trained_by
from kvstore.training.parallel import DistributedDataParallel


@dataclass
class WrapOptions:
    """What the user has told a framework, as far as it concerns us."""

    kv: KVStore | None
    approximate_clipping: bool
    compare_every: int | None
    timeout: timedelta | None
    """None if the framework has its default, which then leaves the store's alone."""
    after_a_change: str
    """What this framework's user can do about a parameter that is newer than the wrapper."""

    def wrap(self, module: nn.Module, **ddp_options: Any) -> DistributedDataParallel:
        kv = self.kv
        if self.timeout is not None:
            kv = default_store(self.timeout.total_seconds()) if kv is None else kv
            lowlevel.job(kv).set_timeout(self.timeout.total_seconds())
        wrapper = DistributedDataParallel(module, kv, compare_every=self.compare_every, **ddp_options)
        wrapper._synchronizer.after_a_change = self.after_a_change
        return wrapper

    def clip(
        self,
        parameters: list[Tensor],
        tables: Sequence[ServerTable],
        wrappers: Sequence[DistributedDataParallel],
        max_norm: float,
        norm_type: float = 2.0,
    ) -> Tensor:
        """Clip just these. If they are all that one of the models trains, this keeps the overlap."""
        given = _with_gradients(parameters)
        for wrapper in wrappers:
            if _with_gradients(wrapper.parameters()) == given:
                return clipping.clip_grad_norm_(
                    wrapper._synchronizer, tables, max_norm, norm_type, self.approximate_clipping
                )
        # Parameters outside all models are this worker's own, and so is their norm.
        owners = (one._synchronizer for one in wrappers if one._synchronizer.averages(given))
        return clipping.wait_and_clip(
            next(owners, None), parameters, tables, float(max_norm), float(norm_type)
        )


@contextlib.contextmanager
def needs_extra(extra: str) -> Iterator[None]:
    """Around the import of a framework."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f"{error}. kvstore.integrations.{extra} needs `pip install 'kvserver[{extra}]'`.", name=error.name
        ) from error


@contextlib.contextmanager
def replaced(owner: object, name: str, value: object) -> Iterator[None]:
    """For a framework that builds an object by name in the middle of a long method, with no way to choose."""
    original = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, original)


def adopt_scaler(scaler: Any) -> None:
    """Make a framework's own `GradScaler` ours. It keeps its settings, and whoever refers to it."""
    if type(scaler) in (torch.amp.GradScaler, torch.cuda.amp.GradScaler):
        scaler.__class__ = GradScaler


def make_lazy(optimizer: Optimizer, wrappers: Iterable[DistributedDataParallel]) -> None:
    """Tie `optimizer` to those of these models that it trains, unless that has been done."""
    trained, earlier = trained_by(optimizer, wrappers), LazyStep.of(optimizer)
    if trained and (earlier is None or earlier.models != trained):
        LazyStep(optimizer, trained, on_servers=False)


def tables_in(module: nn.Module) -> dict[str, ServerTable]:
    """By their paths."""
    return {
        path: cast(ServerTable, one) for path, one in module.named_modules() if clipping.is_table(type(one))
    }


def _with_gradients(parameters: Iterable[Tensor]) -> set[int]:
    with lazy.unguarded():
        return {id(one) for one in parameters if one.requires_grad or lazy.GRAD.__get__(one) is not None}
