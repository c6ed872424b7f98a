"""Makes each compiled block of a model wait for its own parameters when it is called.

Compiled code checks the class of each parameter, and would compile again on meeting a guarded one. So a hook
finishes the block's updates first, which removes their guards.
"""

from typing import Any

import torch
from torch import nn
from torch.utils.hooks import RemovableHandle

from kvstore.torch_internals import callers, internals
from kvstore.training import lazy


class CompiledBlocks:
    def __init__(self, model: nn.Module) -> None:
        self.model = model
        self._hooks: dict[nn.Module, RemovableHandle] = {}

    def find(self) -> None:
        """Hook the blocks that were given to `torch.compile`, as modules or by their `forward`."""
        for module in self._parts():
            if internals.is_compiled(module):
                self._hook(module)

    def is_compiling_one(self) -> bool:
        """Whether the compilation that is starting lies within a block, and so is not of the whole model.

        A layer that calls a compiled function is only found here. All layers of its class are then hooked.
        """
        self.find()
        parts = self._parts()
        running = [module for module in _running_modules() if module in parts]
        if running and self._hooks.keys().isdisjoint(running):
            for module in parts:
                if type(module) is type(running[0]):
                    self._hook(module)
        return bool(running)

    def remove(self) -> None:
        while self._hooks:
            self._hooks.popitem()[1].remove()

    def _parts(self) -> set[nn.Module]:
        whole = {self.model, internals.uncompiled(self.model)}
        return set(self.model.modules()) - whole

    def _hook(self, module: nn.Module) -> None:
        if module not in self._hooks and not isinstance(module, torch.jit.ScriptModule):
            self._hooks[module] = module.register_forward_pre_hook(_before_block, prepend=True)


def _running_modules() -> list[nn.Module]:
    """The modules that this thread is calling, the innermost first."""
    return [frame.f_locals["self"] for frame in callers() if frame.f_code is internals.module_call]


def _before_block(block: nn.Module, _: Any) -> None:
    # It has no state, so the block can be copied. Within a larger compiled region it does nothing.
    if not torch.compiler.is_compiling():
        _await_parameters(block)


internals.never_compile(_before_block.__code__)


@lazy.uncompiled
def _await_parameters(block: nn.Module) -> None:
    # Activation checkpointing calls the block again during the backward pass, which must not wait.
    if not internals.in_backward():
        for parameter in block.parameters():
            if (watcher := lazy.watcher_of(parameter)) is not None:
                watcher.before_value_read()
                watcher.finish_pending()
