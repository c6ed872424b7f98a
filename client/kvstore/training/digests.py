"""Compares tensors by their bits, so that NaN equals itself."""

import functools
from collections.abc import Sequence

import torch
from torch import Tensor

_CHUNK_VALUES = 2**18
_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_ODD = 0x2545F4914F6CDD1D


def digests(tensors: Sequence[Tensor], bits: int) -> list[int]:
    """A hash of each tensor's values and their positions, equal on every device and processor."""
    mixed = fetch_scalars([_mix(tensor) for tensor in tensors]).tolist()
    return [(number * _ODD % 2**64) >> (64 - bits) for number in mixed]


def differ(firsts: Sequence[Tensor], seconds: Sequence[Tensor]) -> list[bool]:
    pairs = [(_bits(first), _bits(second)) for first, second in zip(firsts, seconds, strict=True)]
    # On a GPU, `equal` would wait for the stream once for each pair.
    flags = [torch.tensor(not a.equal(b), device="cpu") if a.is_cpu else a.ne(b).any() for a, b in pairs]
    return list(map(bool, fetch_scalars(flags).tolist()))


def _bits(tensor: Tensor) -> Tensor:
    real = torch.view_as_real(tensor.data) if tensor.is_complex() else tensor.data
    return real.view(_INTEGERS[real.itemsize])


def _mix(tensor: Tensor) -> Tensor:
    """Integers wrap around, so their sums come out the same in any order."""
    total = torch.zeros((), dtype=torch.int64, device=tensor.device)
    bits = _bits(tensor).reshape(-1)
    for chunk in (bits.view(torch.int32) if bits.itemsize == 8 else bits).split(_CHUNK_VALUES):
        total = total * _ODD + chunk.long().mul_(_factors(tensor.device)[: len(chunk)]).sum()
    return total


@functools.cache
def _factors(device: torch.device) -> Tensor:
    generator = torch.Generator().manual_seed(0)
    return (torch.randint(2**62, (_CHUNK_VALUES,), generator=generator, device="cpu") | 1).to(device)


def fetch_scalars(scalars: list[Tensor]) -> Tensor:
    """Stack them on the CPU, with one wait for the GPU instead of one for each."""
    if not scalars:
        return torch.zeros(0, device="cpu")
    return torch.stack([one.to(scalars[0].device) for one in scalars]).cpu()
