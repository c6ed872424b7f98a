"""Clipping by the global norm of a model's mean gradients, tables included."""

import math
from collections.abc import Iterable
from typing import Protocol, cast

import torch
from torch import Tensor

from kvstore.store import Rows
from kvstore.training.exchange.scaling import clip_by, norms_of, total_norm
from kvstore.training.synchronizer import Synchronizer


class ServerTable(Protocol):
    """A module whose gradient is averaged only when its optimizer steps."""

    @property
    def grad(self) -> Tensor | Rows | None: ...

    def mean_grad(self) -> Tensor | Rows | None: ...


def clip_grad_norm_(
    synchronizer: Synchronizer, max_norm: float, norm_type: float, approximate: bool
) -> Tensor:
    if not max_norm >= 0:
        raise ValueError(f"max_norm must be 0 or more, got {max_norm!r}")
    if approximate and norm_type != 2:
        raise ValueError(f"approximate=True can estimate only the 2-norm, but norm_type is {norm_type!r}")
    exchange = synchronizer.exchange
    parameters, modules = synchronizer.members.current()
    tables = [
        cast(ServerTable, one) for kind in modules if hasattr(kind, "mean_grad") for one in modules[kind]
    ]
    # Below 1 it is no norm, and the mean of the workers' values does not bound it.
    if synchronizer.begin_scaling() and not tables and norm_type >= 1:
        untouched = exchange.is_untouched(parameters)
        if (norm := exchange.scaling.clip(max_norm, norm_type, approximate, untouched)) is not None:
            return norm
    if exchange.scaling.enabled and not exchange.asynchronous and max_norm < math.inf:
        exchange.kv._session.note_clipping(waited=not exchange.kept_up)
    with exchange.means_in_grad(), torch.no_grad():
        gradients = [gradient for parameter in parameters if (gradient := parameter.grad) is not None]
        means = gradients + _rows(table.mean_grad() for table in tables)
        norm = total_norm(norms_of(means, norm_type), norm_type)
        if max_norm < math.inf:
            if not exchange.asynchronous and synchronizer.joining is None:
                norm = exchange.scaling.common_norm(norm)
            clip_by(gradients + _rows(table.grad for table in tables), max_norm, norm)
    return norm


def _rows(gradients: Iterable[Tensor | Rows | None]) -> list[Tensor]:
    return [gradient.values() for gradient in gradients if gradient is not None]
