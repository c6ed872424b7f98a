"""Clipping by the global norm of a model's mean gradients, tables included."""

from collections.abc import Iterable
from typing import Protocol, runtime_checkable

import torch
from torch import Tensor, nn


@runtime_checkable
class ServerTable(Protocol):
    """A module whose gradient is averaged only when its optimizer steps."""

    @property
    def grad(self) -> Tensor | None: ...

    def mean_grad(self) -> Tensor | None: ...


def clip_grad_norm_(module: nn.Module, max_norm: float, norm_type: float) -> Tensor:
    tables = [child for child in module.modules() if isinstance(child, ServerTable)]
    gradients = _present(parameter.grad for parameter in module.parameters())
    means = gradients + _present(table.mean_grad() for table in tables)
    with torch.no_grad():
        values = [mean.coalesce().values() if mean.is_sparse else mean for mean in means]
        norm = nn.utils.get_total_norm([one for one in values if one.numel()], norm_type)
        # As in torch, so that the numbers are the same.
        factor = (max_norm / (norm + 1e-6)).clamp(max=1.0)
        for gradient in gradients + _present(table.grad for table in tables):
            gradient.mul_(factor.to(gradient.device))
    return norm


def _present(gradients: Iterable[Tensor | None]) -> list[Tensor]:
    return [gradient for gradient in gradients if gradient is not None]
