"""Finds aliases of a tensor's memory, since `lazy` cannot see a read through an alias.

The reference counts are torch's own. If one is higher than expected, the caller waits or copies, so a count
that rises in a later torch only costs speed. `tests/training/test_aliases.py` checks each count with and
without an alias.
"""

from __future__ import annotations

import itertools
import sys
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor


def tensors_sharing(tensor: Tensor) -> int:
    """How many tensors use this one's memory, itself included."""
    storage = tensor.untyped_storage()
    return torch._C._storage_Use_Count(storage._cdata) - 1  # `storage` is a user too.


def parameter_has_alias(parameter: Tensor, neighbours: int = 0) -> bool:
    """Whether a view, a kept `state_dict()` or a TorchScript module can read `parameter`.

    Two references are expected: Python's, and that of the gradient accumulator, which the caller keeps alive.
    `neighbours` other parameters lie in the same buffer.
    """
    return tensors_sharing(parameter) > 1 + neighbours or _holders(parameter) > 2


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


def state_is_kept(state: Mapping[Tensor, Any], parameter: Tensor) -> bool:
    """Whether the script holds on to an optimizer's `state[parameter]`, or to a tensor in it."""
    own = state.get(parameter, {})
    if sys.getrefcount(own) > 3:  # The mapping's, `own`, and the argument.
        return True
    for name in own:
        if type(own[name]) is Tensor and (
            sys.getrefcount(own[name]) > 2 or (not own[name].is_sparse and tensors_sharing(own[name]) > 1)
        ):
            return True
    return False


def all_state_is_kept(optimizer: torch.optim.Optimizer) -> bool:
    """Whether the script holds on to `optimizer.state` itself."""
    return sys.getrefcount(vars(optimizer)["state"]) > 2


def neighbours(parameters: Iterable[Tensor]) -> list[list[int]]:
    """For each parameter, the indices of the others that share its buffer, as a cuDNN RNN's weights do."""
    buffers: dict[int, list[tuple[int, Tensor]]] = {}
    found: list[list[int]] = []
    for place, parameter in enumerate(parameters):
        found.append([])
        if type(parameter.data) is Tensor and parameter.layout is torch.strided and parameter.is_contiguous():
            buffers.setdefault(parameter.untyped_storage()._cdata, []).append((place, parameter))
    for members in buffers.values():
        spans = sorted((one.data_ptr(), one.data_ptr() + one.nbytes) for _, one in members)
        # Leave out overlapping parameters: their updates would have to run in order.
        if all(first[1] <= second[0] for first, second in itertools.pairwise(spans)):
            for place, _ in members:
                found[place] = [other for other, _ in members if other != place]
    return found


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
