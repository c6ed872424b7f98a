"""Finds second references to a tensor's memory. A read through one would go unseen by `lazy`.

The counts are torch's own. Where one is higher than expected, the caller waits or copies, so a count that
changes in a later torch costs speed first; `tests/training/test_aliases.py` pins each in both directions.
"""

from __future__ import annotations

import sys
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor


def tensors_sharing(tensor: Tensor) -> int:
    """How many tensors use this one's memory, itself included."""
    storage = tensor.untyped_storage()
    return torch._C._storage_Use_Count(storage._cdata) - 1  # `storage` is a user too.


def parameter_has_alias(parameter: Tensor) -> bool:
    """Whether a view, a kept `state_dict()` or a TorchScript module can read `parameter`.

    The caller keeps the parameter's gradient accumulator alive: that and Python are the two rightful holders.
    """
    return tensors_sharing(parameter) > 1 or _holders(parameter) > 2


def backward_still_needs(gradient: Tensor, incoming: Tensor) -> bool:
    """Whether the rest of the backward pass may read `gradient`, which autograd took over from `incoming`.

    With a batch of one, the gradient of `p` in `x + p.unsqueeze(0)` is a view of the gradient of `x`. A
    linear layer's is a view too, but of a temporary that only `incoming` and our own variable refer to.
    """
    base = incoming._base
    if base is None:
        return tensors_sharing(gradient) > 2
    return tensors_sharing(gradient) > 3 or _holders(base) > 2


def gradient_is_kept(gradient: Tensor) -> bool:
    """Whether the script holds on to this `.grad` from before the backward pass, or to a view of it."""
    return tensors_sharing(gradient) > 1 or sys.getrefcount(gradient) > _REFERENCES_TO_A_LONE_GRADIENT


def state_is_kept(state: Mapping[Tensor, object], parameter: Tensor) -> bool:
    """Whether the script holds on to an optimizer's `state[parameter]`, as a kept `state_dict()` does."""
    return sys.getrefcount(state.get(parameter, [])) > 2  # The mapping's, and the argument.


def _holders(tensor: Any) -> int:
    """References to the tensor from C++. All those from Python count as one."""
    return int(tensor._use_count())


def _count_references_to_a_lone_gradient() -> int:
    # Measured, because it depends on the versions of both Python and torch.
    def count(gradient: Tensor | None) -> int:
        return sys.getrefcount(gradient)

    parameter = torch.zeros(1, device="cpu")
    parameter.grad = torch.zeros_like(parameter)
    gradient = parameter.grad
    return count(gradient)


_REFERENCES_TO_A_LONE_GRADIENT = _count_references_to_a_lone_gradient()
