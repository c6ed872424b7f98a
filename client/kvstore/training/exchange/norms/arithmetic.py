"""Norms and clipping of lists of gradients, in a few kernels and with torch's own bits."""

from collections.abc import Sequence

import torch
from torch import Tensor

from kvstore.store import to_array
from kvstore.torch_internals import internals

EPSILON = 1e-6  # torch adds this to the norm.


def norms_of(gradients: list[Tensor], norm_type: float) -> Sequence[Tensor]:
    values = [one.coalesce().values() if one.is_sparse else one for one in gradients]
    values = [one if one.numel() else one.new_zeros(1) for one in values]
    return internals.norm_of_each(values, norm_type) if values else []


def total_norm(norms: Sequence[Tensor], norm_type: float) -> Tensor:
    """This and `clip_by` compute as torch does, so that the numbers are the same."""
    if not norms:
        return torch.tensor(0.0, device="cpu")
    if len({one.device for one in norms}) > 1:
        norms = [one.to(norms[0].device) for one in norms]
    norm: Tensor = torch.linalg.vector_norm(torch.stack(list(norms)), norm_type)
    return norm


def way_to_norms(device: torch.device) -> str:
    """What the last bits of a norm depend on, and some samples, in case there is more."""
    samples = [torch.arange(size, dtype=torch.float32, device=device).sqrt() for size in (7, 1000, 9999)]
    norms = [*norms_of(samples, 2), total_norm(norms_of(samples, 2), 2)]
    if device.type == "cuda":
        kind = torch.cuda.get_device_name(device)
    else:
        kind = f"{torch.backends.cpu.get_cpu_capability()}, {torch.get_num_threads()} threads"
    return f"{torch.__version__} on {kind}: {torch.stack(norms).tolist()}"


def clip_by(gradients: list[Tensor], max_norm: float, norm: Tensor) -> None:
    factor = (max_norm / (norm + EPSILON)).clamp(max=1.0)
    multiply_by(gradients, factor)


def multiply_by(gradients: list[Tensor], factor: Tensor) -> None:
    if factor.is_cpu and to_array(factor) == 1:
        return
    devices = [gradient.device for gradient in gradients]
    for device in set(devices):
        here = [gradient for gradient, own in zip(gradients, devices, strict=True) if own == device]
        internals.multiply_each_(here, factor.to(device))
