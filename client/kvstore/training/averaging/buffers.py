"""The arithmetic of averaging buffers of any dtype, also while training goes on changing them."""

import torch
from torch import Tensor

_HALF_BITS = 32
_COUNTERS = (torch.int32, torch.int64)


def widened(buffer: Tensor) -> Tensor:
    """A float64 or complex128 copy for averaging. The mean of equal values rounds back to that value."""
    if buffer.dtype is torch.int64:  # Too long for one float64.
        return torch.stack([buffer >> _HALF_BITS, buffer & (2**_HALF_BITS - 1)]).double()
    return buffer.to(torch.complex128 if buffer.is_complex() else torch.float64, copy=True)


def narrowed(mean: Tensor, dtype: torch.dtype) -> Tensor:
    """A `widened` mean, rounded for a copy into a buffer of `dtype`."""
    if dtype is torch.int64:
        high, low = mean
        whole: Tensor = high.floor().long() << _HALF_BITS
        return whole + torch.round(high % 1 * 2**_HALF_BITS + low).long()
    return mean if dtype.is_floating_point or dtype.is_complex else mean.round()


def moved_on(outcome: Tensor, sent: Tensor, present: Tensor) -> Tensor:
    """`outcome`, moved as far as `present` has from `sent`. An infinity that has stayed is no movement."""
    return torch.where(present == sent, outcome, outcome + (present - sent))


def moved_buffer(mean: Tensor, sent: Tensor, buffer: Tensor) -> Tensor:
    """The new values of a buffer, which was `sent` for this `mean` and may have changed since.

    A running statistic forgets what was sent, so the mean plus its change can be a value that it never takes,
    such as a negative variance. So the result stays between the mean and the present value. Only a counter
    may grow beyond both.
    """
    mean, sent = mean.to(buffer.device), sent.to(buffer.device)
    moved = narrowed(moved_on(mean, sent, widened(buffer)), buffer.dtype)
    if buffer.is_complex() or buffer.requires_grad:
        return moved
    mean, present = narrowed(mean, buffer.dtype), buffer.to(moved.dtype)
    # An observer of extremes begins at infinity.
    moved = torch.where(moved.isnan(), present, moved).clamp(min=torch.fmin(mean, present))
    return moved if buffer.dtype in _COUNTERS else moved.clamp(max=torch.fmax(mean, present))
