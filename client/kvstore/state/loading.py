"""Loads a state into a model or an optimizer, and refuses what torch would skip or garble in silence."""

import contextlib
import sys
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from kvserver.errors import Mismatch
from kvserver.wire.dtypes import DTYPE_NAMES, dtype_named
from kvstore.ops.tensors.conversion import is_torch, to_array
from kvstore.state.serialization import dtype_name
from kvstore.state.unwrapping import is_module, renamed_for, unwrap


def load_unwrapped(obj: Any, state: Any) -> None:
    """Load `state` into the unwrapped object. A model takes it with or without the names of wrappers."""
    model = unwrap(obj)
    if not (
        is_module(model) and isinstance(state, Mapping) and isinstance(own := model.state_dict(), Mapping)
    ):
        model.load_state_dict(state)
        match_layouts(model)
        return
    state = renamed_for(state, own, model)
    for name in own:
        if name in state and (problem := unfillable(own[name], state[name])):
            raise Mismatch(f"the model's {name!r} {problem}")
    with writing_to(own.values()):
        model.load_state_dict(state)


def match_layouts(optimizer: Any) -> None:
    """Lay the state of an optimizer, or of a wrapper's `optimizer`, out in memory as its parameters are.

    A fused step walks a parameter and its state as flat memory. Yet torch keeps the layout of the state that
    it loads, which may come from a model with another memory format.
    """
    torch: Any = sys.modules.get("torch")
    if torch is None:
        return
    inner = getattr(optimizer, "__dict__", {}).get("optimizer")
    if isinstance(inner, torch.optim.Optimizer) and inner is not optimizer:
        match_layouts(inner)
    if not isinstance(optimizer, torch.optim.Optimizer):
        return
    # Not the attribute, which would fetch the state of an optimizer that runs on the servers.
    states = vars(optimizer).get("state", {})
    for group in optimizer.param_groups:
        # An optimizer without these settings is not torch's, and may want its state as it made it.
        for parameter in group["params"] if "fused" in group or "foreach" in group else ():
            for name, one in (state := states.get(parameter, {})).items():
                if (
                    type(one) is torch.Tensor
                    and (one.shape, one.layout) == (parameter.shape, torch.strided)
                    and one.stride() != parameter.stride()
                ):
                    state[name] = torch.empty_like(parameter, dtype=one.dtype, device=one.device).copy_(one)


def holds_values(value: Any) -> bool:
    """Whether it is an array or a tensor. A lazy module's has no shape until it is loaded."""
    if is_torch(value):
        return not sys.modules["torch"].nn.parameter.is_lazy(value)
    return isinstance(value, np.ndarray)


def unfillable(target: Any, source: Any) -> str:
    """Why copying `source` into `target` would fail or lose values, or "". Floats may be rounded."""
    if not (holds_values(target) and holds_values(source)) or getattr(source, "is_meta", False):
        return ""
    if getattr(target, "is_meta", False):
        return "is on the meta device, and has no memory to fill. Call to_empty(device=...) first"
    layouts = [str(getattr(one, "layout", "torch.strided")) for one in (target, source)]
    if layouts[0] != layouts[1]:
        return f"has layout {layouts[0]}, and cannot take a tensor of {layouts[1]}. Convert it first"
    if isinstance(target, np.ndarray) and not target.flags.writeable:
        return "is a read-only array. Use a copy of it"
    if layouts[0] == "torch.strided" and 0 not in target.shape:
        strides = target.stride() if is_torch(target) else target.strides
        if any(not stride and length > 1 for stride, length in zip(strides, target.shape, strict=True)):
            return "is an expanded tensor, whose elements share memory. Make it contiguous first"
    if not _can_hold(target, source):
        wanted = dtype_name(source)
        return f"is of {dtype_name(target)}, which cannot hold these values of {wanted}. Make it {wanted}"
    return ""


def writing_to(tensors: Iterable[Any]) -> contextlib.AbstractContextManager[Any]:
    """A context in which all of them can be filled. One that was made in inference mode needs that mode."""
    if any(is_torch(one) and holds_values(one) and one.is_inference() for one in tensors):
        context: contextlib.AbstractContextManager[Any] = sys.modules["torch"].inference_mode()
        return context
    return contextlib.nullcontext()


def _can_hold(target: Any, source: Any) -> bool:
    own, given = dtype_name(target), dtype_name(source)
    if own == given:
        return True
    if "complex" in given or "float" in given:
        return "complex" in own or ("float" in own and "float" in given)
    with contextlib.suppress(TypeError, ValueError), np.errstate(all="ignore"):
        values = to_array(source)
        return bool(np.array_equal(values.astype(dtype_named(own) if own in DTYPE_NAMES else own), values))
    return False
