"""The module wrapper that stands where torch's `DistributedDataParallel` stood."""

from __future__ import annotations

import contextlib
import copy
import inspect
import itertools
import weakref
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from kvstore.store import default_store, numbered
from kvstore.training import lazy, registration
from kvstore.training.synchronizer import Synchronizer

if TYPE_CHECKING:
    from kvstore import KVStore

# These would change the numbers or the set of workers. torch's other keywords only tune its own reducer.
_UNSUPPORTED = {
    "process_group": "pass the store of those workers as kv=",
    "device_mesh": "pass the store of those workers as kv=",
    "mixed_precision": "use torch.autocast",
}


class DistributedDataParallel(nn.Module):
    """Keeps `module` equal on all workers, by averaging its gradients during each backward pass.

        model = kvstore.DistributedDataParallel(model)

    All workers construct it together, and start from rank 0's parameters and buffers. With a plain optimizer,
    `backward()` returns when the means are in `.grad`. With a `DistributedOptimizer` it returns at once.

    Args:
        kv: the store to use; by default the process's own. Its compression applies to the gradients.
        name: tells this model from others, in the store and in checkpoints. Models of one name are matched
            in order of creation.
        prioritize: False sends gradients first in, first out, to measure what priority gains.
        device_ids: one device, to which the inputs are moved.
        broadcast_buffers: False leaves each worker its own buffers, from the start.
        forward_sync_buffers: False does so after a first copy from rank 0.
        init_sync: False skips the check and the copy at the start.
        ddp_options: torch's other keywords. Those that tune its buckets or its search for unused parameters
            are not needed here, and have no effect.
    """

    def __init__(
        self,
        module: nn.Module,
        kv: KVStore | None = None,
        name: str | None = None,
        *,
        prioritize: bool = True,
        device_ids: Sequence[int | str | torch.device] | None = None,
        broadcast_buffers: bool | None = None,
        forward_sync_buffers: bool | None = None,
        init_sync: bool = True,
        **ddp_options: Any,
    ) -> None:
        super().__init__()
        _check_arguments(module, kv, device_ids, ddp_options)
        self.module = module
        self.name = "model" if name is None else name
        self.device_ids = list(device_ids) if device_ids else None
        self._prioritize = prioritize
        sync_buffers = (
            broadcast_buffers is not False if forward_sync_buffers is None else forward_sync_buffers
        )
        self._attach(kv, sync_buffers)
        if init_sync:
            try:
                self._synchronizer.start(with_buffers=sync_buffers or forward_sync_buffers is not None)
            except BaseException:
                self._synchronizer.hooks.remove()
                raise
        self._in_checkpoints = True
        registration.register(self.kv, self._label, self)

    def _attach(self, kv: KVStore | None, sync_buffers: bool) -> None:
        self.kv = default_store() if kv is None else kv
        self._label = numbered(self.kv, self.name)
        self._in_checkpoints = False  # A copy stays out: a resumed script may not have made it yet.
        self._optimizer_count = 0
        scope = self.kv.scope(self._label, checkpoint=False, inherit_compression=True)
        self._synchronizer: Synchronizer = Synchronizer(
            scope, self.module, prioritize=self._prioritize, sync_buffers=sync_buffers
        )
        weakref.finalize(self, self._synchronizer.hooks.remove)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        args, kwargs = self._before_forward(args, kwargs)
        output = self.module(*args, **kwargs)
        self._after_forward(output)
        return output

    @lazy.uncompiled
    def _before_forward(self, args: Any, kwargs: Any) -> Any:
        if self.device_ids:
            device = torch.device(self.device_ids[0])
            args, kwargs = tree_map_only(Tensor, lambda tensor: tensor.to(device), (args, kwargs))
        self._synchronizer.before_forward()
        return args, kwargs

    @lazy.uncompiled
    def _after_forward(self, output: Any) -> None:
        self._synchronizer.hooks.after_forward(output)

    @property
    def require_backward_grad_sync(self) -> bool:
        """While False, forward passes lead to gradients that accumulate on this worker and are not sent."""
        return self._synchronizer.hooks.enabled

    @require_backward_grad_sync.setter
    def require_backward_grad_sync(self, value: bool) -> None:
        self._synchronizer.hooks.enabled = bool(value)

    @contextlib.contextmanager
    def no_sync(self) -> Iterator[None]:
        """Accumulate gradients without sending them. The next pass outside this context sends their sum."""
        before = self.require_backward_grad_sync
        self.require_backward_grad_sync = False
        try:
            yield
        finally:
            self.require_backward_grad_sync = before

    def join(
        self,
        divide_by_initial_world_size: bool = True,
        enable: bool = True,
        throw_on_early_termination: bool = False,
    ) -> contextlib.AbstractContextManager[None]:
        """A context for a loop in which workers have different numbers of batches.

        A worker that has finished counts as zeros, or with `divide_by_initial_world_size=False` not at all.
        All leave with the model of the worker that finished last. With `throw_on_early_termination`, all
        raise a `RuntimeError` instead, as soon as one has finished.
        """
        if not enable:
            return contextlib.nullcontext()
        return self._synchronizer.join(
            divide_by_initial_world_size=divide_by_initial_world_size,
            throw_on_early_termination=throw_on_early_termination,
        )

    def synchronize(self) -> None:
        """Wait for the gradients in flight, and apply every pending update. Workers may call it alone."""
        self._synchronizer.settle()

    def _state_for_checkpoint(self, brief: bool) -> dict[str, Any]:
        if self._synchronizer.exchange.asynchronous:
            self._synchronizer.reunite()
        return self.state_dict()

    def __getstate__(self) -> dict[str, Any]:
        state: dict[str, Any] = super().__getstate__()  # type: ignore[no-untyped-call]
        del state["kv"], state["_synchronizer"]
        return {**state, "name": f"{self.name} copy", "sync_buffers": self._synchronizer.sync_buffers}

    def __setstate__(self, state: dict[str, Any]) -> None:
        # A copy says nothing until it is trained, so one rank alone may keep a moving average in it.
        kv, sync_buffers = state.pop("kv", None), state.pop("sync_buffers")
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        self._attach(kv, sync_buffers)

    def __deepcopy__(self, memo: dict[int, Any]) -> DistributedDataParallel:
        memo[id(self)] = twin = type(self).__new__(type(self))
        twin.__setstate__({**copy.deepcopy(self.__getstate__(), memo), "kv": self.kv})
        return twin


def _check_arguments(
    module: Any, kv: Any, device_ids: Sequence[Any] | None, ddp_options: dict[str, Any]
) -> None:
    if not isinstance(module, nn.Module):
        raise TypeError(f"expected a torch.nn.Module, got {type(module).__name__}")
    if isinstance(kv, (list, tuple)):
        raise TypeError(f"the second argument is the store; write device_ids={kv!r}")
    if device_ids is not None and len(device_ids) > 1:
        raise ValueError(f"device_ids may name one device, got {device_ids!r}. Start a worker for each.")
    known = inspect.signature(nn.parallel.DistributedDataParallel).parameters
    for option, value in ddp_options.items():
        if option not in known:
            raise TypeError(f"DistributedDataParallel got an unexpected keyword argument {option!r}")
        is_everyone = option == "process_group" and value is torch.distributed.group.WORLD
        if option in _UNSUPPORTED and value is not None and not is_everyone:
            raise ValueError(f"{option} is not supported: {_UNSUPPORTED[option]}")
    if next(module.parameters(), None) is None:
        raise ValueError(f"{type(module).__name__} has no parameters to train")
    for name, tensor in itertools.chain(module.named_parameters(), module.named_buffers()):
        if nn.parameter.is_lazy(tensor) or tensor.is_meta:
            raise ValueError(f"{name!r} has no values yet. Initialise the model before wrapping it.")
