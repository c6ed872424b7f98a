"""Compares tensors by their bits, so that NaN equals itself."""

import functools
import itertools
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from kvstore.training.shards.tensors import local

_CHUNK_VALUES = 2**18
# On a CPU a chunk fits in the cache. On a GPU many share a kernel.
_GPU_CHUNKS = 64
_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_ODD = 0x2545F4914F6CDD1D


def digests(tensors: Sequence[Tensor], bits: int) -> list[int]:
    """A hash of each tensor's values and their positions, equal on every device and processor."""
    return queue_digests(tensors, bits)()


def queue_digests(tensors: Sequence[Tensor], bits: int) -> Callable[[], list[int]]:
    """Queue the work of `digests` on the tensors' devices, and return a function that waits for them."""
    parts = [_chunk_sums(tensor) for tensor in tensors]

    def wait() -> list[int]:
        flat = [one for own in parts for one in own]
        sums = iter(torch.cat([one.to(flat[0].device) for one in flat]).tolist() if flat else ())
        found = []
        for own in parts:
            total = 0
            for number in itertools.islice(sums, sum(map(len, own))):
                total = (total + number) * _ODD % 2**64
            found.append(total >> (64 - bits))
        return found

    return wait


def differ(firsts: Sequence[Tensor], seconds: Sequence[Tensor]) -> list[bool]:
    pairs = [(_bits(first), _bits(second)) for first, second in zip(firsts, seconds, strict=True)]
    # On a GPU, `equal` would wait for the stream once for each pair.
    flags = [torch.tensor(not a.equal(b), device="cpu") if a.is_cpu else a.ne(b).any() for a, b in pairs]
    return list(map(bool, fetch_scalars(flags).tolist()))


def _bits(tensor: Tensor) -> Tensor:
    tensor = local(tensor)
    real = torch.view_as_real(tensor.data) if tensor.is_complex() else tensor.data
    return real.view(_INTEGERS[real.itemsize])


def _chunk_sums(tensor: Tensor) -> list[Tensor]:
    """Integers wrap around, so their sums come out the same in any order."""
    bits, factors = _bits(tensor).reshape(-1), _factors(tensor.device)
    bits = bits.view(torch.int32) if bits.itemsize == 8 and len(bits) else bits
    rest = len(bits) % _CHUNK_VALUES
    blocks = []
    if whole := len(bits) - rest:
        blocks += bits[:whole].view(-1, _CHUNK_VALUES).split(1 if bits.is_cpu else _GPU_CHUNKS)
    sums = [(block.long().mul_(factors) if bits.is_cpu else block * factors).sum(1) for block in blocks]
    return [*sums, (bits[whole:] * factors[:rest]).sum(0, keepdim=True)] if rest else sums


@functools.cache
def _factors(device: torch.device) -> Tensor:
    generator = torch.Generator().manual_seed(0)
    return (torch.randint(2**62, (_CHUNK_VALUES,), generator=generator, device="cpu") | 1).to(device)


def fetch_scalars(scalars: list[Tensor]) -> Tensor:
    """Stack them on the CPU, with one wait for the GPU instead of one for each."""
    if not scalars:
        return torch.zeros(0, device="cpu")
    if len({one.device for one in scalars}) > 1:
        scalars = [one.to(scalars[0].device) for one in scalars]
    return torch.stack(scalars).cpu()
