"""Tells an object when the script calls `load_state_dict` on the modules that hold its tensors."""

import contextlib
import gc
import itertools
import weakref
from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor, nn

Listener = Callable[[list[str]], None]


def alive(kinds: tuple[type, ...]) -> list[Any]:
    """All of this process's objects of these classes. torch keeps no link from a tensor to what holds it."""
    objects = gc.get_objects()
    types = list(map(type, objects))
    # Not `issubclass`, which would ask abstract classes, or `isinstance`, which would ask each object.
    chosen = {one for one in set(types) if any(type.__subclasscheck__(kind, one) for kind in kinds)}
    return list(itertools.compress(objects, map(chosen.__contains__, types)))


def call_around_loads(
    tensors: Mapping[str, Tensor], model: nn.Module | None, after: Listener, before: Listener | None = None
) -> None:
    """Call these methods, as long as their object lives, with the names of the tensors that a module loads.

    The modules are looked for in the whole process if `model` does not have all the tensors.
    """
    names = {id(tensor): name for name, tensor in tensors.items()}
    owners = _owners([] if model is None else list(model.modules()), names)
    if len({name for own in owners.values() for name in own}) < len(names):
        owners = _owners(alive((nn.Module,)), names)
    with contextlib.ExitStack() as handles:
        for module, own in owners.items():
            # A TorchScript module refuses both methods, but does run the hooks that follow a load.
            handles.enter_context(nn.Module.register_load_state_dict_post_hook(module, _Hook(after, own)))
            if before is not None:
                with contextlib.suppress(RuntimeError):
                    handles.enter_context(module.register_load_state_dict_pre_hook(_Hook(before, own)))
        weakref.finalize(after.__self__, handles.pop_all().close).atexit = False  # type: ignore[attr-defined]


def _owners(modules: list[nn.Module], names: Mapping[int, str]) -> dict[nn.Module, list[str]]:
    owners = {}
    for module in modules:
        with contextlib.suppress(AttributeError):  # Its constructor has not finished.
            held = itertools.chain(module.parameters(recurse=False), module.buffers(recurse=False))
            if own := [names[id(tensor)] for tensor in held if id(tensor) in names]:
                owners[module] = own
    return owners


class _Hook:
    def __init__(self, listener: Listener, names: list[str]) -> None:
        self._listener = weakref.WeakMethod(listener)
        self._names = names

    def __call__(self, *_: Any) -> None:
        if (listener := self._listener()) is not None:
            listener(self._names)

    def __reduce__(self) -> tuple[Any, ...]:
        # A copy of the model, or a file of it, gets a built-in that does nothing, and so needs no kvstore.
        return getattr, ((), "__init__")
