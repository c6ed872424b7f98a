"""Unwraps DDP and `torch.compile`, so that saved state uses the model's own parameter names."""

import collections
import functools
import re
import sys
from collections.abc import Callable, Collection, Mapping
from typing import Any

from kvstore.torch_internals import COMPILED_CHILD, internals

_WRAPPED = re.compile(rf"(module|{COMPILED_CHILD})(\.|$)")


def is_module(obj: Any) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(obj, torch.nn.Module)


def unwrap(obj: Any) -> Any:
    """The model inside `DistributedDataParallel` and `torch.compile`. Anything else is returned as it is."""
    while is_module(obj):
        if _is_ddp(obj):
            obj = obj.module
        elif [name for name, _ in obj.named_children()] == [COMPILED_CHILD]:
            (obj,) = obj.children()
        else:
            break
    return obj


def unwrapped_state(obj: Any) -> Any:
    """`obj.state_dict()`. A model's names are those it would have without wrappers, around it or within."""
    model = unwrap(obj)
    state = model.state_dict()
    if not (is_module(model) and isinstance(state, Mapping)):
        return state
    bare = functools.partial(_bare, _ddp_paths(model))
    # A wrapper comes before the layer inside it, so the layer's metadata overwrites the wrapper's.
    layers = {bare(path): layer for path, layer in internals.layer_metadata(state).items()}
    return _renamed(state, bare, layers)


def renamed_for(state: Any, own: Mapping[Any, Any], model: Any = None) -> Any:
    """`state` under the names in `own`, where only wrappers set them apart. `own` may be `model`'s state."""
    bare = functools.partial(_bare, _ddp_paths(model) if is_module(model) else ())
    names = {alias: name for name in own for alias in (bare(name), _uncompiled(name))}
    while (
        state
        and names
        and names.keys().isdisjoint(map(_uncompiled, state))
        and all(_WRAPPED.match(str(name)) for name in state)
    ):
        outer = internals.layer_metadata(state)
        inner = {_unprefixed(path): layer for path, layer in outer.items() if _WRAPPED.match(path)}
        state = _renamed(state, _unprefixed, inner)
    layers = dict(internals.layer_metadata(state))
    plain = {_uncompiled(path): layer for path, layer in layers.items()}
    for path in internals.layer_metadata(own):
        if (layer := plain.get(_uncompiled(path), plain.get(bare(path)))) is not None:
            layers[path] = layer
    return _renamed(state, lambda name: name if name in own else names.get(_uncompiled(name), name), layers)


def parameters_of(obj: Any) -> list[Any]:
    """The dense parameters of a model. Other objects have none."""
    found = obj.parameters() if callable(getattr(obj, "parameters", None)) else ()
    return [one for one in found if getattr(one, "is_sparse", True) is False]


def _is_ddp(module: Any) -> bool:
    return isinstance(module, sys.modules["torch"].nn.parallel.DistributedDataParallel)


def _ddp_paths(model: Any) -> list[str]:
    """Where DDP holds a part of `model`, innermost first. Elsewhere "module" is a name like any other."""
    found = [_uncompiled(path) for path, one in model.named_modules(remove_duplicate=False) if _is_ddp(one)]
    return sorted(set(found), key=len, reverse=True)


def _bare(ddp_paths: Collection[str], name: Any) -> Any:
    name = _uncompiled(name)
    for path in ddp_paths:
        if f"{name}.".startswith(wrapped := f"{path}.module."):
            name = path + name[len(wrapped) - 1 :]
    return name


def _uncompiled(name: Any) -> Any:
    if not isinstance(name, str) or COMPILED_CHILD not in name:
        return name
    return ".".join(part for part in name.split(".") if part != COMPILED_CHILD)


def _unprefixed(name: str) -> str:
    return name.partition(".")[2]


def _renamed(state: Any, rename: Callable[[Any], Any], layers: Mapping[str, Any]) -> Any:
    if all(rename(name) == name for name in state) and layers == internals.layer_metadata(state):
        return state
    renamed: Any = collections.OrderedDict((rename(name), value) for name, value in state.items())
    internals.set_layer_metadata(renamed, collections.OrderedDict(layers))
    return renamed
