"""Clipping by the global norm of a model's mean gradients, tables included."""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Protocol, cast

import torch
from torch import Tensor, nn

from kvstore.store import KVStore, Rows, lowlevel
from kvstore.training.exchange.norms.arithmetic import clip_by, norms_of, total_norm
from kvstore.training.shards.tensors import is_sharded, local_gradient, whole
from kvstore.training.synchronizer import Synchronizer


class ServerTable(Protocol):
    """A module whose values are on the servers, and whose gradient is averaged when its optimizer steps."""

    name: str
    _store: KVStore

    @property
    def grad(self) -> Tensor | Rows | None: ...

    def mean_grad(self) -> Tensor | Rows | None: ...


def is_table(kind: type) -> bool:
    return hasattr(kind, "mean_grad")


def tables_among(modules: Mapping[type, list[nn.Module]]) -> list[ServerTable]:
    return [cast(ServerTable, one) for kind in modules if is_table(kind) for one in modules[kind]]


def clip_grad_norm_(
    synchronizer: Synchronizer,
    tables: Sequence[ServerTable],
    max_norm: float,
    norm_type: float,
    approximate: bool,
) -> Tensor:
    """Clip all parameters of a wrapped model, together with `tables`."""
    max_norm, norm_type, approximate = float(max_norm), float(norm_type), bool(approximate)
    if not max_norm >= 0:
        raise ValueError(f"max_norm must be 0 or more, got {max_norm!r}")
    if approximate and norm_type != 2:
        raise ValueError(f"approximate=True can estimate only the 2-norm, but norm_type is {norm_type!r}")
    exchange, (parameters, _) = synchronizer.exchange, synchronizer.members.current()
    # Below 1 it is no norm, and the mean of the workers' values does not bound it.
    if synchronizer.begin_scaling() and not tables and norm_type >= 1:
        untouched = exchange.is_untouched(parameters)
        if (norm := exchange.scaling.clip(max_norm, norm_type, approximate, untouched)) is not None:
            exchange.share_norm_on_arrival()
            return norm
    if exchange.scaling.enabled and not exchange.asynchronous and max_norm < math.inf:
        lowlevel.job(exchange.kv).note_clipping(waited=not exchange.arrived_in_time)
    with exchange.means_in_grad():
        return wait_and_clip(synchronizer, parameters, tables, max_norm, norm_type)


def is_surely_finite(synchronizer: Synchronizer) -> bool:
    """Whether the workers' own gradients show that the norm of their mean is finite. All workers call it."""
    exchange, (parameters, _) = synchronizer.exchange, synchronizer.members.current()
    return (
        synchronizer.begin_scaling()
        and exchange.scaling.overflowed(exchange.is_untouched(parameters)) is False
    )


def wait_and_clip(
    synchronizer: Synchronizer | None,
    parameters: Iterable[Tensor],
    tables: Sequence[ServerTable],
    max_norm: float,
    norm_type: float,
) -> Tensor:
    """Clip any parameters and tables together. All workers call it. `synchronizer` gives them one norm."""
    parameters = list(parameters)
    if synchronizer is None and any(map(is_sharded, parameters)):  # Under diloco, each replica clips alone.
        return whole(nn.utils.clip_grad_norm_(parameters, max_norm, norm_type))
    with torch.no_grad():
        pairs = [(one, gradient) for one in parameters if (gradient := one.grad) is not None]
        rows = _rows(table.mean_grad() for table in tables)
        if synchronizer is None or synchronizer.place.ranks is None:
            gradients = [gradient for _, gradient in pairs]
            norm = total_norm(norms_of(gradients + rows, norm_type), norm_type)
        else:
            gradients, exchange = [local_gradient(*pair) for pair in pairs], synchronizer.exchange
            repeated = {id(slot.parameter) for slot in exchange.slots if not exchange.scaling.counts(slot)}
            counted = [own for own, (one, _) in zip(gradients, pairs, strict=True) if id(one) not in repeated]
            own = total_norm(norms_of(counted + rows * (not exchange.place.number), norm_type), norm_type)
            norm = exchange.scaling.norm_of_all_shards(own, norm_type)
        if max_norm < math.inf:
            if synchronizer and not synchronizer.exchange.asynchronous and synchronizer.joining is None:
                norm = synchronizer.exchange.scaling.common_norm(norm)
            clip_by(gradients + _rows(table.grad for table in tables), max_norm, norm)
    return norm


def _rows(gradients: Iterable[Tensor | Rows | None]) -> list[Tensor]:
    return [gradient.values() for gradient in gradients if gradient is not None]
