"""Converts the states of sharded models and their optimizers, for checkpoints of plain tensors."""

import copy
import sys
from collections.abc import Mapping
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from kvstore.training.shards.tensors import is_sharded, local, sharded_like, whole


def local_state(state: Mapping[Any, Any]) -> dict[Any, Any]:
    """A model's state, or an optimizer's for one parameter, with shards in place of DTensors."""
    return {name: local(one) for name, one in state.items()}


def sharded_state(parameter: Tensor, state: Mapping[Any, Any]) -> dict[Any, Any]:
    """The reverse of `local_state`, for an optimizer. What has a value for each weight is sharded."""
    shape = local(parameter).shape
    return {
        name: sharded_like(parameter, one.to(parameter.device))
        if shape and type(one) is Tensor and one.shape == shape
        else one
        for name, one in state.items()
    }


def local_optimizer_state(optimizer: Optimizer) -> dict[str, Any]:
    """Its `state_dict()`, with shards in place of DTensors."""
    state = optimizer.state_dict()
    if any(is_sharded(one) for group in optimizer.param_groups for one in group["params"]):
        state["state"] = {number: local_state(own) for number, own in state["state"].items()}
    return state


def shard_loaded_state(optimizer: Optimizer) -> None:
    """Call it after the optimizer has loaded a `local_optimizer_state`."""
    for group in optimizer.param_groups:
        for parameter in filter(is_sharded, group["params"]):
            if own := optimizer.state.get(parameter):
                own.update(sharded_state(parameter, own))


def with_layouts(state: Mapping[str, Any], own: Mapping[str, Any]) -> dict[str, Any]:
    """The reverse of `local_state`, for a model whose present state is `own`."""
    laid_out = dict(state)
    for name in filter(lambda name: is_sharded(own.get(name)), state):
        if state[name].shape != (shape := local(own[name]).shape):
            raise ValueError(
                f"this worker's shard of {name!r} has shape {tuple(shape)}, and the saved one "
                f"{tuple(state[name].shape)}. To shard a model anew, use torch.distributed.checkpoint."
            )
        laid_out[name] = sharded_like(own[name], state[name].to(own[name].device, own[name].dtype))
    return laid_out


def gathered(state: Any, *, keep: bool) -> Any:
    """Nested dicts, with whole tensors on the CPU in place of DTensors. All workers call it.

    One that does not `keep` the result gets None for those, and so needs no room for the whole model.
    """
    if is_sharded(state):
        values = whole(state)
        return values.cpu() if keep else None
    if not isinstance(state, dict):
        return state
    copied = copy.copy(state)  # This keeps the metadata of a module's state.
    copied.update({name: gathered(one, keep=keep) for name, one in state.items()})
    return copied


def cut_to_shard(parameter: Any, values: Any) -> Any:
    """If `values` are those of the whole of a sharded `parameter`, this worker's DTensor of them."""
    if not (is_sharded(parameter) and type(values) is Tensor and values.shape == parameter.shape):
        return values
    return sys.modules["torch.distributed.tensor"].distribute_tensor(
        values, parameter.device_mesh, parameter.placements, src_data_rank=None
    )


def cut_optimizer_state(optimizer: Optimizer, state: dict[str, Any]) -> dict[str, Any]:
    """A hook for `load_state_dict`, which lets an optimizer of sharded parameters load a `gathered` state."""
    saved, held = (
        [one for group in groups for one in group["params"]]
        for groups in (state["param_groups"], optimizer.param_groups)
    )
    parameters = dict(zip(saved, held, strict=False))
    cut = {
        number: {name: cut_to_shard(parameters.get(number), one) for name, one in own.items()}
        for number, own in state["state"].items()
    }
    return {**state, "state": cut}
