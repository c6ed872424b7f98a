"""Values whose sums the tests can state exactly."""

import math

import torch

# Enough float32 values to be cut among three servers, and to end in a partial chunk.
LARGE = 100_003


def ramp(*shape, dtype=torch.float32):
    """All values differ, so one that lands in the wrong place shows."""
    return torch.arange(math.prod(shape)).reshape(shape).to(dtype)


def full(value, size=3):
    return torch.full((size,), float(value))


def triangle(kv):
    """The sum of rank + 1 over all workers."""
    return kv.num_workers * (kv.num_workers + 1) // 2


def same(actual, expected):
    """Equal in shape, dtype and every value. A number stands for a tensor that is full of it."""
    if isinstance(expected, list):
        for pair in zip(actual, expected, strict=True):
            same(*pair)
        return
    if isinstance(expected, int | float):
        expected = torch.full_like(actual, expected)
    # Not `torch.testing`, whose first use would cost each worker a second of imports.
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype), f"{actual} is not {expected}"
    assert ((actual == expected) | (actual.isnan() & expected.isnan())).all(), f"{actual} is not {expected}"
