"""A drop-in replacement for torch's `DistributedDataParallel`."""

from __future__ import annotations

import contextlib
import copy
import inspect
import itertools
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.distributed.algorithms.join import Join, Joinable, JoinHook

from kvserver.features import Feature, require_compatible
from kvstore.store import KVStore, default_store, load_unwrapped, lowlevel, unwrap
from kvstore.torch_internals import ACTIVE_DDP, internals
from kvstore.training import checkpoint_registration, clipping, lazy, process_groups
from kvstore.training.comm_hook import ddp_comm_hook
from kvstore.training.exchange.replica_checks.drift import COMPARE_EVERY
from kvstore.training.shards.fsdp import has_fsdp1, is_fsdp_method
from kvstore.training.shards.place import ShardPlace
from kvstore.training.shards.states import local_state, with_layouts
from kvstore.training.shards.tensors import is_sharded, local
from kvstore.training.synchronizer import Synchronizer
from kvstore.training.uneven_inputs import UnevenInputs

_TorchDDP = nn.parallel.DistributedDataParallel
# torch.compile cuts a model's graph into about this many parts, each of which waits for its own updates.
_PARTS = 12
_PART_BYTES_MIN, _PART_BYTES_MAX = 2**20, 25 * 2**20


class DistributedDataParallel(_TorchDDP):
    """Keeps `module` equal on all workers, by averaging its gradients during each backward pass.

        model = kvstore.DistributedDataParallel(model)

    All workers construct it together, and start from rank 0's parameters and buffers. With a plain optimizer,
    `backward()` returns when the means are in `.grad`. With a `DistributedOptimizer` it returns at once.

    If `fully_shard` or tensor parallelism has sharded `module`, each shard is averaged among the workers that
    hold it.

    It subclasses torch's class so that `isinstance` checks pass, but uses none of its implementation.

    Args:
        kv: the store to use; by default the process's own. Its compression applies to the gradients.
        name: identifies this model in the store and in checkpoints. Models with the same name are matched
            in order of creation.
        prioritize: False sends gradients first in, first out, to measure what priority gains.
        compare_every: the rounds between checks that all workers have equal parameters. None: never.
        device_ids: one device, to which the inputs are moved.
        broadcast_buffers: False never syncs the buffers, not even at the start.
        forward_sync_buffers: False copies rank 0's buffers at the start, and never again.
        init_sync: False skips the check and the copy at the start.
        process_group: average among its workers alone. A `device_mesh` of one dimension does the same.
        ddp_options: torch's other keywords. `bucket_cap_mb` says where `torch.compile` splits a graph. The
            others tune torch's reducer, and have no effect here.
    """

    def __init__(
        self,
        module: nn.Module,
        kv: KVStore | None = None,
        name: str | None = None,
        *,
        prioritize: bool = True,
        compare_every: int | None = COMPARE_EVERY,
        device_ids: Sequence[int | str | torch.device] | None = None,
        broadcast_buffers: bool | None = None,
        forward_sync_buffers: bool | None = None,
        init_sync: bool = True,
        process_group: Any = None,
        device_mesh: Any = None,
        **ddp_options: Any,
    ) -> None:
        nn.Module.__init__(self)
        Joinable.__init__(self)
        if compare_every is not None and (type(compare_every) is not int or compare_every < 1):
            raise ValueError(f"compare_every must be None or a whole number from 1, got {compare_every!r}")
        check_arguments(module, kv, device_ids, ddp_options)
        self.module = module
        self.name = "model" if name is None else name
        self.device_ids: Any = list(device_ids) if device_ids else None
        self.output_device = self.device_ids[0] if self.device_ids else None
        self.static_graph = bool(ddp_options.get("static_graph"))
        self.find_unused_parameters = bool(ddp_options.get("find_unused_parameters"))
        self.gradient_as_bucket_view = bool(ddp_options.get("gradient_as_bucket_view"))
        self.dim = ddp_options.get("dim", 0)
        self.mixed_precision = None
        self.device_type = self.device.type
        self.is_multi_device_module = len({parameter.device for parameter in module.parameters()}) > 1
        self.bucket_bytes_cap = _part_bytes(module, ddp_options.get("bucket_cap_mb"))
        self._prioritize, self._compare_every = prioritize, compare_every
        sync_buffers = (
            broadcast_buffers is not False if forward_sync_buffers is None else forward_sync_buffers
        )
        self._place: ShardPlace | None = None
        self._group = process_groups.chosen(process_group, device_mesh)
        kv = default_store() if kv is None else kv
        ranks = process_groups.ranks_in_store(kv, self._group, self.device)
        if ranks is not None and not any(map(is_sharded, module.parameters())):
            kv, ranks = kv.scope("process group", ranks=ranks, inherit_compression=True), None
        self._attach(kv, sync_buffers)
        try:
            process_groups.check_counterparts(ranks, self._synchronizer.place)
            if init_sync:
                self._synchronizer.start(with_buffers=sync_buffers or forward_sync_buffers is not None)
        except BaseException:
            self._synchronizer.close()
            raise
        self._in_checkpoints = True
        checkpoint_registration.register(self._synchronizer.place.counterparts(self.kv), self._label, self)

    def _attach(self, kv: KVStore | None, sync_buffers: bool) -> None:
        self.kv = default_store() if kv is None else kv
        self._label = lowlevel.numbered(self.kv, self.name)
        self._in_checkpoints = False  # Copies are not saved: a resumed script may not have made them yet.
        self._optimizer_count = 0
        scope = self.kv.scope(self._label, checkpoint=False, inherit_compression=True)
        self._synchronizer: Synchronizer = Synchronizer(
            scope,
            self.module,
            prioritize=self._prioritize,
            sync_buffers=sync_buffers,
            compare_every=self._compare_every,
            place=self._place,
        )
        self._place = self._synchronizer.place
        weakref.finalize(self, self._synchronizer.close).atexit = False

    @torch.compiler.disable(recursive=False)  # type: ignore[untyped-decorator]
    def forward(self, *args: Any, **kwargs: Any) -> Any:
        outer = getattr(_TorchDDP, ACTIVE_DDP, None)
        args, kwargs = self._before_forward(outer, args, kwargs)
        # With this set, torch.compile splits its graph, so that both passes can overlap the exchange. FSDP
        # splits it by itself.
        setattr(_TorchDDP, ACTIVE_DDP, outer if self._synchronizer.fsdp else self)
        try:
            output = _call(self.module, args, kwargs)
        finally:
            setattr(_TorchDDP, ACTIVE_DDP, outer)
        self._after_forward(output)
        return output

    @lazy.uncompiled
    def _before_forward(self, outer: nn.Module | None, args: Any, kwargs: Any) -> Any:
        if outer is not None and not isinstance(outer, DistributedDataParallel) and self in outer.modules():
            raise RuntimeError(
                "this model has been wrapped again in torch's DistributedDataParallel, as Trainer, "
                "Accelerate and Lightning do. Give the plain model to their versions in "
                "kvstore.integrations."
            )
        if self.device_ids:
            ((args, kwargs),) = internals.move_inputs((args, kwargs), torch.device(self.device_ids[0]), False)
        self._synchronizer.before_forward(outermost=outer is None)
        return args, kwargs

    @lazy.uncompiled
    def _after_forward(self, output: Any) -> None:
        self._synchronizer.after_forward(output)

    @property
    def require_backward_grad_sync(self) -> bool:
        """If False during a forward pass, its gradients accumulate on this worker and are not sent."""
        return self._synchronizer.hooks.enabled

    @require_backward_grad_sync.setter
    def require_backward_grad_sync(self, value: bool) -> None:
        self._synchronizer.hooks.enabled = bool(value)

    @property
    def require_forward_param_sync(self) -> bool:
        """Whether the next forward pass starts from rank 0's buffers. Each forward pass sets it."""
        return self._synchronizer.buffers_due

    @require_forward_param_sync.setter
    def require_forward_param_sync(self, value: bool) -> None:
        self._synchronizer.buffers_due = bool(value)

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
        return self._joined(float(divide_by_initial_world_size), throw_on_early_termination)

    @contextlib.contextmanager
    def _joined(self, weight: float, throw: bool) -> Iterator[None]:
        synchronizer, asynchronous = self._synchronizer, self._synchronizer.exchange.asynchronous
        if synchronizer.joining is not None:
            raise RuntimeError("this model is already inside join()")
        if throw and asynchronous:
            require_compatible(Feature.ASYNC, Feature.EARLY_TERMINATION, error=ValueError)
        synchronizer.begin_join(UnevenInputs(synchronizer.exchange.kv, weight=weight, throw=throw))
        try:
            yield
            while not asynchronous and synchronizer.shadow_step():
                pass
            synchronizer.end_join()
        finally:
            synchronizer.joining = None

    def join_hook(self, **kwargs: Any) -> JoinHook:
        """For torch's `Join([model, ...])`, which needs a process group. `join()` does not."""
        if not torch.distributed.is_initialized() or self._synchronizer.exchange.asynchronous:
            raise RuntimeError("torch's Join needs a process group and dist_sync. Use `with model.join():`.")
        wrapper: Any = weakref.proxy(self)

        def notify() -> bool:
            if (work := Join.notify_join_context(wrapper)) is not None:
                work.wait()
            return internals.join_is_enabled(wrapper)

        weight = float(kwargs.get("divide_by_initial_world_size", True))
        self._synchronizer.begin_join(
            UnevenInputs(self._synchronizer.exchange.kv, weight=weight, throw=False, notify=notify)
        )
        return _ShadowHook(self._synchronizer)

    @property
    def join_device(self) -> torch.device:
        return self.device

    @property
    def device(self) -> torch.device:
        return cast(Tensor, next(self.module.parameters())).device

    @property
    def parameters_to_ignore(self) -> set[str]:  # type: ignore[override]
        return self._synchronizer.ignored

    @property
    def process_group(self) -> Any:  # type: ignore[override]
        """The one that was passed, or else the default one, if any. No gradient travels through it."""
        return self._group or torch.distributed.group.WORLD

    @property
    def broadcast_buffers(self) -> bool:
        return self._synchronizer.sync_buffers

    @broadcast_buffers.setter
    def broadcast_buffers(self, value: bool) -> None:
        self._synchronizer.sync_buffers = bool(value)

    forward_sync_buffers = broadcast_buffers

    def register_comm_hook(self, state: object, hook: Callable[..., Any]) -> None:
        """Accept only the hooks that just average, which this wrapper does anyway."""
        if hook not in (allreduce_hook, ddp_comm_hook):
            raise RuntimeError(
                f"{getattr(hook, '__name__', hook)} needs torch's buckets, which this wrapper does not "
                "use. To send fewer bits, call model.kv.set_gradient_compression. To change a gradient "
                "before it is sent, use the parameter's register_hook."
            )

    def _set_static_graph(self) -> None:
        """Only sets the flag: static graphs get no special handling."""
        self.static_graph = True

    @lazy.uncompiled
    def clip_grad_norm_(
        self, max_norm: float, norm_type: float = 2.0, *, approximate: bool = False
    ) -> Tensor:
        """Clip all of the model's gradients, including its tables', as torch does. All workers call it.

        It returns their norm, as a tensor that waits only when it is read. The next forward pass starts early
        if a small exchange shows that clipping cannot fire, and otherwise waits for all gradients. With
        `approximate`, it always starts early, and all workers clip by the same estimate, which is within 1%.
        """
        tables = clipping.tables_among(self._synchronizer.members.current()[1])
        return clipping.clip_grad_norm_(self._synchronizer, tables, max_norm, norm_type, approximate)

    def synchronize(self) -> None:
        """Wait for the gradients in flight, and apply every pending update. Workers may call it alone."""
        self._synchronizer.exchange.finish_pending()

    def _state_for_checkpoint(self, brief: bool) -> dict[str, Any]:
        if self._synchronizer.exchange.asynchronous:
            self._synchronizer.sync_async_weights()
        state: dict[str, Any] = unwrap(self).state_dict()
        state.update(local_state(state))
        return state

    def _load_from_checkpoint(self, state: dict[str, Any]) -> None:
        self._synchronizer.guard_codec()
        if self._synchronizer.place.ranks is not None:
            state = with_layouts(state, unwrap(self).state_dict())
        load_unwrapped(self, state)

    def _parameters_in_checkpoint(self) -> Iterator[Tensor]:
        return map(local, self.parameters())

    def __getattr__(self, name: str) -> Any:
        try:
            return nn.Module.__getattr__(self, name)
        except AttributeError as error:
            if is_fsdp_method(module := vars(self).get("_modules", {}).get("module"), name):
                return getattr(module, name)
            raise AttributeError(
                f"{error}. The model's own attributes are on `.module`. Unlike torch's wrapper, kvstore's "
                "has no reducer, with its buckets and logger: gradients go to the servers, and `.kv.stats()` "
                "measures that."
            ) from None

    def __getstate__(self) -> dict[str, Any]:
        state: dict[str, Any] = nn.Module.__getstate__(self)
        del state["kv"], state["_synchronizer"]
        return {
            **state,
            "name": f"{self.name} copy",
            "_group": None,
            "sync_buffers": self._synchronizer.sync_buffers,
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        # A copy does not communicate until it is trained, so a single rank may keep a moving average in it.
        kv, sync_buffers = state.pop("kv", None), state.pop("sync_buffers")
        nn.Module.__setstate__(self, {"_place": None, "_group": None, **state})
        self._attach(kv, sync_buffers)

    def __deepcopy__(self, memo: dict[int, Any]) -> DistributedDataParallel:
        memo[id(self)] = duplicate = type(self).__new__(type(self))
        duplicate.__setstate__({**copy.deepcopy(self.__getstate__(), memo), "kv": self.kv})
        return duplicate


class _ShadowHook(JoinHook):
    def __init__(self, synchronizer: Synchronizer) -> None:
        self._synchronizer = synchronizer

    def main_hook(self) -> None:
        self._synchronizer.shadow_step()

    def post_hook(self, is_last_joiner: bool) -> None:
        self._synchronizer.end_join()


def _call(module: nn.Module, args: Any, kwargs: Any) -> Any:
    """The frame that torch.compile traces in a compiled wrapper. Without it, built-in modules are skipped."""
    return module(*args, **kwargs)


def _part_bytes(module: nn.Module, bucket_cap_mb: float | None) -> int:
    if bucket_cap_mb:
        return int(bucket_cap_mb * 2**20)
    trained = sum(one.numel() * one.element_size() for one in module.parameters() if one.requires_grad)
    return min(max(trained // _PARTS, _PART_BYTES_MIN), _PART_BYTES_MAX)


def check_arguments(
    module: Any, kv: Any, device_ids: Sequence[Any] | None, ddp_options: dict[str, Any]
) -> None:
    if not isinstance(module, nn.Module):
        raise TypeError(f"expected a torch.nn.Module, got {type(module).__name__}")
    if isinstance(kv, (list, tuple)):
        raise TypeError(f"the second argument is the store; write device_ids={kv!r}")
    if device_ids is not None and len(device_ids) > 1:
        raise ValueError(f"device_ids may name one device, got {device_ids!r}. Start a worker for each.")
    known = inspect.signature(_TorchDDP).parameters
    for option, value in ddp_options.items():
        if option not in known:
            raise TypeError(f"DistributedDataParallel got an unexpected keyword argument {option!r}")
        if option == "mixed_precision" and value is not None:  # The others only tune torch's reducer.
            raise ValueError("mixed_precision is not supported: use torch.autocast")
    if has_fsdp1(module):
        require_compatible(Feature.FSDP1, Feature.DDP, error=ValueError)
    if next(module.parameters(), None) is None:
        raise ValueError(f"{type(module).__name__} has no parameters to train")
    for name, tensor in itertools.chain(module.named_parameters(), module.named_buffers()):
        if nn.parameter.is_lazy(tensor) or tensor.is_meta:
            raise ValueError(f"{name!r} has no values yet. Initialise the model before wrapping it.")
