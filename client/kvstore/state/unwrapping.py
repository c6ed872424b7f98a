"""Unwraps DDP and `torch.compile`, so that saved state uses the model's own parameter names."""

import collections
import re
import sys
from collections.abc import KeysView, Mapping
from typing import Any

_WRAPPED = re.compile(r"(module|_orig_mod)(\.|$)")


def unwrap(obj: Any) -> Any:
    """The model inside `DistributedDataParallel` and `torch.compile`. Anything else is returned as it is."""
    torch = sys.modules.get("torch")
    while torch is not None and isinstance(obj, torch.nn.Module):
        if isinstance(obj, torch.nn.parallel.DistributedDataParallel):
            obj = obj.module
        elif list(obj._modules) == ["_orig_mod"]:
            obj = obj._orig_mod
        else:
            break
    return obj


def load_unwrapped(obj: Any, state: Any) -> None:
    """Load `state` into the unwrapped model. Wrapper prefixes, as in version 1 checkpoints, are stripped."""
    model, torch = unwrap(obj), sys.modules.get("torch")
    if torch is not None and isinstance(model, torch.nn.Module) and isinstance(state, Mapping):
        state = unprefixed(state, model.state_dict().keys())
    model.load_state_dict(state)


def unprefixed(state: Any, own: KeysView[Any]) -> Any:
    """`state` without the prefixes of wrappers, unless its names already are among `own`."""
    while state and own and own.isdisjoint(state) and all(_WRAPPED.match(str(name)) for name in state):
        versions = getattr(state, "_metadata", {})
        state = _unprefixed(state)
        state._metadata = _unprefixed(versions)
    return state


def _unprefixed(named: Mapping[str, Any]) -> Any:
    return collections.OrderedDict(
        (name[found.end() :], value) for name, value in named.items() if (found := _WRAPPED.match(name))
    )


def parameters_of(obj: Any) -> list[Any]:
    """The dense parameters of a model. Other objects have none."""
    found = obj.parameters() if callable(getattr(obj, "parameters", None)) else ()
    return [one for one in found if getattr(one, "is_sparse", True) is False]
