"""Finds aliases of a tensor's memory, since `lazy` cannot see a read through an alias.

The reference counts are torch's own, and `self_check.py` tries each with and without an alias.
"""

import itertools
import sys
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor

from kvstore.torch_internals import MANY, internals
from kvstore.training.shards.tensors import is_sharded

_trusted = True


def trust_counts(trusted: bool) -> None:
    """If the counts are not trusted, every tensor seems to have an alias, so callers wait or copy."""
    global _trusted
    _trusted = trusted


def tensors_sharing(tensor: Tensor) -> int:
    """How many tensors use this one's memory, itself included."""
    storage = tensor.untyped_storage()
    if _trusted and (storage_id := internals.storage_id(storage)):
        return int(internals.storage_users(storage_id)) - 1  # `storage` is a user too.
    return MANY


def parameter_has_alias(parameter: Tensor, neighbours: int = 0) -> bool:
    """Whether a view, a live `state_dict()` or a TorchScript module can read `parameter`.

    Two references are expected: Python's, and that of the gradient accumulator, which the caller keeps alive.
    `neighbours` other parameters lie in the same buffer.
    """
    return tensors_sharing(parameter) > 1 + neighbours or internals.tensor_users(parameter) > 2


def shard_has_alias(parameter: Tensor, flat: Tensor | None) -> bool:
    """The same for a DTensor. FSDP gathers from a `flat` view of its shard."""
    if sys.getrefcount(internals.shard_of(parameter)) > 2:  # The DTensor's, and the argument.
        return True
    known = [one for one in (internals.shard_of(parameter), flat) if one is not None]
    known += [base for one in known if (base := internals.base_of(one)) is not None]
    return tensors_sharing(known[0]) > len(set(map(id, known))) or internals.tensor_users(parameter) > 2


def backward_still_needs(gradient: Tensor, incoming: Tensor) -> bool:
    """Whether the rest of the backward pass may read `gradient`, which autograd took over from `incoming`.

    With a batch of one, the gradient of `p` in `x + p.unsqueeze(0)` is a view of the gradient of `x`. A
    linear layer's is a view too, but of a temporary that only `incoming` and our own variable refer to.
    """
    base = internals.base_of(incoming)
    if base is None:
        return tensors_sharing(gradient) > 2
    return tensors_sharing(gradient) > 3 or internals.tensor_users(base) > 2


def is_borrowed(gradient: Tensor) -> bool:
    """Whether its memory may be used again while the tensor lives, as a CUDA graph's is by its next run."""
    return not gradient.untyped_storage().resizable() or (
        gradient.is_cuda and internals.compiler_uses_cuda_graphs(gradient.get_device())
    )


def gradient_has_alias(gradient: Tensor) -> bool:
    """Whether the script holds on to this `.grad` from before the backward pass, or to a view of it."""
    return tensors_sharing(gradient) > 1 or sys.getrefcount(gradient) > _REFERENCES_TO_A_LONE_GRADIENT


def state_has_alias(state: Mapping[Tensor, Any], parameter: Tensor) -> bool:
    """Whether the script holds on to an optimizer's `state[parameter]`, or to a tensor in it."""
    own = state.get(parameter, {})
    if sys.getrefcount(own) > 3:  # The mapping's, `own`, and the argument.
        return True
    for name in own:
        if type(own[name]) is Tensor and (
            sys.getrefcount(own[name]) > 2 or (not own[name].is_sparse and tensors_sharing(own[name]) > 1)
        ):
            return True
        if (
            type(own[name]) is not Tensor
            and is_sharded(own[name])
            and (sys.getrefcount(own[name]) > 2 or tensors_sharing(internals.shard_of(own[name])) > 1)
        ):
            return True
    return False


def whole_state_has_alias(optimizer: torch.optim.Optimizer) -> bool:
    """Whether the script holds on to `optimizer.state` itself."""
    return sys.getrefcount(vars(optimizer)["state"]) > 2


def neighbours(parameters: Iterable[Tensor]) -> list[list[int]]:
    """For each parameter, the indices of the others that share its buffer, as a cuDNN RNN's weights do."""
    buffers: dict[int, list[tuple[int, Tensor]]] = {}
    found: list[list[int]] = []
    for place, parameter in enumerate(parameters):
        found.append([])
        if type(parameter.data) is Tensor and parameter.layout is torch.strided and parameter.is_contiguous():
            buffers.setdefault(parameter.untyped_storage().data_ptr(), []).append((place, parameter))
    for members in buffers.values():
        spans = sorted((one.data_ptr(), one.data_ptr() + one.nbytes) for _, one in members)
        # Leave out overlapping parameters: their updates would have to run in order.
        if all(first[1] <= second[0] for first, second in itertools.pairwise(spans)):
            for place, _ in members:
                found[place] = [other for other, _ in members if other != place]
    return found


def _count_references_to_a_lone_gradient() -> int:
    # Measured, because it depends on the versions of both Python and torch.
    def count(gradient: Tensor | None) -> int:
        return sys.getrefcount(gradient)

    parameter = torch.zeros(1, device="cpu")
    parameter.grad = torch.zeros_like(parameter)
    gradient = parameter.grad
    return count(gradient)


_REFERENCES_TO_A_LONE_GRADIENT = _count_references_to_a_lone_gradient()
