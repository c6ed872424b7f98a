"""All of torch's private names that we use, each with what stands in for it if a torch lacks it.

A name is looked up at its first use, so importing this module does not import torch. If one that the lazy
step needs is gone, `training/lazy/self_check.py` turns that step off.
"""

from __future__ import annotations

import contextlib
import functools
import pkgutil
import sys
from collections.abc import Callable, Iterable, Iterator
from types import FrameType
from typing import TYPE_CHECKING, Any

from kvserver.errors import KVStoreError
from kvstore.backward_passes import BackwardPasses, watch_backward_passes

if TYPE_CHECKING:
    from torch import Tensor, nn

MANY = 2**20
"""Replaces a reference count that torch does not give, so that everything seems to have an alias."""

ACTIVE_DDP = "_active_ddp_module"
"""Where DDP's class notes the running wrapper. If torch does not look there, it only compiles one graph."""

DDP_HOOK_METHODS = ("_register_builtin_comm_hook", "_register_buffer_comm_hook", "_register_fused_optim")
"""The methods beside `register_comm_hook` that change what DDP's reducer does."""

DDP_REDUCER_STATE = ("reducer", "modules_buffers", "will_sync_module_buffers", "_module_parameters")
"""Members of a DDP object that belong to its reducer."""

STEP_HELPER = "_init_group"
"""The method with which the `step` of torch's optimizers collects its tensors."""

_BACKWARD_PATHS = (
    "torch._C:_current_graph_task_id",
    "torch._C:_current_autograd_node",
    "torch.autograd:_is_checkpoint_valid",
    "torch.autograd:Variable._execution_engine.queue_callback",
)

DTENSOR_SHARD = "_local_tensor"
"""Where a DTensor keeps its shard."""

COMPILED_CHILD = "_orig_mod"
"""A compiled module's name for the model in it. If torch renames that, saved names keep the new prefix."""


def _find(path: str) -> Any:
    try:
        return pkgutil.resolve_name(path)
    except (ImportError, AttributeError):
        return None


class _Name:
    def __init__(self, path: str, fallback: Any, *, for_lazy_step: bool = True) -> None:
        self.path, self._fallback, self.for_lazy_step = path, fallback, for_lazy_step

    def __set_name__(self, _: type, attribute: str) -> None:
        self._attribute = attribute

    def __get__(self, owner: object, _: type) -> Any:
        found = vars(owner)[self._attribute] = _find(self.path) or self._fallback
        return found


def _other(path: str, fallback: Any) -> _Name:
    return _Name(path, fallback, for_lazy_step=False)


def _attribute(owner: object, name: str, fallback: Any) -> Any:
    return getattr(owner, name, fallback)


class _MemberDict:
    """Stands in for a module's dictionary of one kind of member."""

    def __init__(self, named: Callable[[], Iterable[tuple[str, Any]]]) -> None:
        self._named = named

    def __getitem__(self, name: str) -> Any:
        return dict(self._named()).get(name)

    def values(self) -> Iterable[Any]:
        return dict(self._named()).values()


def _nothing(*_: object) -> None:
    pass


def _copy_each(targets: list[Tensor], sources: list[Tensor], non_blocking: bool = False) -> None:
    for target, source in zip(targets, sources, strict=True):
        target.copy_(source, non_blocking)


def _no_version(_: Tensor) -> int:
    raise KVStoreError(
        "this torch does not tell when a parameter was changed, which update_on_kvstore=True needs. "
        "Use the default mode, update_on_kvstore=False."
    )


class _Internals:
    # Who else can read a tensor:
    storage_users = _Name("torch._C:_storage_Use_Count", lambda _: MANY)
    tensor_users = _Name("torch:Tensor._use_count", lambda _: MANY)
    base_of = _Name("torch:Tensor._base.__get__", _nothing)
    # Contexts in which a read or an update goes unnoticed:
    no_subclass_functions = _Name("torch._C:DisableTorchFunctionSubclass", contextlib.nullcontext)
    no_function_modes = _Name("torch._C:DisableTorchFunction", contextlib.nullcontext)
    no_dispatch_modes = _Name("torch._C:_DisableTorchDispatch", contextlib.nullcontext)
    no_autocast = _Name("torch._C:_DisableAutocast", contextlib.nullcontext)
    no_functorch = _Name("torch._C:_DisableFuncTorch", contextlib.nullcontext)
    get_trace = _Name("torch._C:_get_tracing_state", _nothing)
    set_trace = _Name("torch._C:_set_tracing_state", _nothing)
    # The compiler:
    _compile_callbacks = _Name("torch._dynamo.callback:callback_handler", None)
    _compiler_settings = _Name("torch._dynamo:config", None)
    _compiled_autograd = _Name("torch._dynamo:compiled_autograd", None)
    _compiled_module = _other("torch._dynamo.eval_frame:OptimizedModule", ())
    never_compile = _other("torch._dynamo.eval_frame:skip_code", _nothing)
    _compiler_checks = _other("torch._dynamo.guards:GuardBuilder", None)
    # One kernel for a list of tensors:
    copy_each_ = _other("torch:_foreach_copy_", _copy_each)
    multiply_each_ = _other("torch:_foreach_mul_", lambda tensors, by: [one.mul_(by) for one in tensors])
    norm_of_each = _other("torch:_foreach_norm", lambda tensors, kind: [one.norm(kind) for one in tensors])
    # Other things that torch has no public name for:
    _sparse_indices = _other("torch:Tensor._indices", None)
    _sparse_values = _other("torch:Tensor._values", None)
    version_of = _other("torch:Tensor._version.__get__", _no_version)
    move_inputs = _other("torch.distributed.utils:_recursive_to", lambda inputs, *_: [inputs])
    group_store = _other("torch.distributed.distributed_c10d:_get_default_store", _nothing)
    _prefetch = _other("torch.utils.data.dataloader:_MultiProcessingDataLoaderIter._try_put_index", None)

    @functools.cached_property
    def backward(self) -> BackwardPasses:
        found = [_find(path) for path in _BACKWARD_PATHS]
        return BackwardPasses(*found) if all(found) else watch_backward_passes()

    def missing_for_lazy_step(self) -> list[str]:
        """Look the names up anew, and return those that are gone."""
        vars(self).clear()
        paths = [one.path for one in vars(_Internals).values() if type(one) is _Name and one.for_lazy_step]
        self.backward.task()  # The fallback has to be in place before a backward pass begins.
        return [path.replace(":", ".") for path in (*paths, *_BACKWARD_PATHS) if not _find(path)]

    def in_backward(self) -> bool:
        return self.backward.task() != -1

    def in_compiled_autograd(self) -> bool:
        return bool(getattr(self._compiled_autograd, "in_compiled_autograd_region", False))

    def call_before_compiling(self, callback: Callable[..., None]) -> None:
        """`torch.compiler.reset()` drops the callback, so call this again and again. It is cheap."""
        if self._compiler_settings and sys.modules["torch"].__version__ < (2, 11):
            # Otherwise compiled code would not check its parameters again, and so would not wait for them.
            self._compiler_settings.skip_tensor_guards_with_matching_dict_tags = False
        if self._compile_callbacks and callback not in self._compile_callbacks.start_callbacks:
            self._compile_callbacks.register_start_callback(callback)

    def replace_compiler_checks(self, check_for: Callable[[Any], Callable[[Any], bool] | None]) -> None:
        """Have compiled code test a tensor with `check_for(the one that it was compiled for)`, if any.

        A torch that does not allow that goes on testing each tensor's exact class.
        """
        builder: Any = self._compiler_checks
        if not all(hasattr(builder, name) for name in ("TENSOR_MATCH", "get", "get_guard_manager")):
            return
        torchs = builder.TENSOR_MATCH

        @functools.wraps(torchs)
        def add_check(self: Any, guard: Any, value: Any = None) -> None:
            with contextlib.suppress(AttributeError, TypeError):
                try:
                    check = check_for(self.get(guard))
                except TypeError:  # Here and below, an older torch takes other arguments.
                    check = check_for(self.get(guard.name))
                if check is not None and not self.check_fn_manager.output_graph.export:
                    add = self.get_guard_manager(guard).add_lambda_guard
                    text = [f"{guard.name} has its class, dtype, device, shape and strides, and is trained"]
                    try:
                        add(check, text, guard.user_stack)
                    except TypeError:
                        add(check, text)
                    return
            torchs(self, guard, value)

        builder.TENSOR_MATCH = add_check

    def replace_clipping(self, replace: Callable[[Any], Any]) -> None:
        """Make torch's `clip_grad_norm_` call `replace(its code)`, under whatever name it was imported."""
        utils = sys.modules["torch.nn.utils"]
        function = utils.clip_grad_norm_
        for cell in function.__closure__ or ():
            if cell.cell_contents is getattr(function, "__wrapped__", None):
                cell.cell_contents = replace(cell.cell_contents)
                return
        vars(utils)["clip_grad_norm_"] = replace(function)

    def is_compiler(self, frame: FrameType) -> bool:
        return str(frame.f_globals.get("__name__")).startswith("torch._dynamo.")

    def uncompiled(self, module: Any) -> Any:
        """The module inside what `torch.compile` returned, or else `module` itself."""
        return module._orig_mod if isinstance(module, self._compiled_module) else module

    def compiler_uses_cuda_graphs(self, device: int) -> bool:
        if (trees := sys.modules.get("torch._inductor.cudagraph_trees")) is None:
            return False
        # A manager belongs to the thread that made it, which autograd's threads inherit.
        manager = getattr(trees, "get_manager", None)
        return manager is None or manager(device, create_if_none_exists=False) is not None

    def shard_of(self, tensor: Any) -> Tensor:
        """A DTensor's own shard, past any guard. `to_local()` would record a graph."""
        kind = sys.modules["torch.distributed.tensor"].DTensor
        if (slot := vars(kind).get(DTENSOR_SHARD)) is None:
            raise KVStoreError(
                "this torch keeps a DTensor's shard elsewhere. A newer kvserver may support it."
            )
        shard: Tensor = slot.__get__(tensor)
        return shard

    def with_layout_of(self, tensor: Any, shard: Tensor) -> Any:
        """A DTensor of `shard` itself, laid out as `tensor` is."""
        kind = sys.modules["torch.distributed.tensor"].DTensor
        try:
            return kind(shard, tensor._spec, requires_grad=False)
        except (AttributeError, TypeError):
            mesh, placements = tensor.device_mesh, tensor.placements
            return kind.from_local(shard, mesh, placements, shape=tensor.shape, stride=tensor.stride())

    def fsdp_groups(self, module: Any) -> list[Any]:
        """What manages the parameters that `fully_shard` took in its call for this module."""
        try:
            state = module._get_fsdp_state()
            groups = getattr(state, "_fsdp_param_groups", None) or [state._fsdp_param_group]
            return [
                group
                for group in groups
                if group and all(one.sharded_param is not None for one in group.fsdp_params)
            ]
        except AttributeError:
            raise KVStoreError("this torch's FSDP has changed. A newer kvserver may support it.") from None

    def fsdp_buffer(self, record: Any) -> Tensor | None:
        """The flat view of a parameter's shard from which FSDP gathers it."""
        return getattr(record, "_sharded_param_data", None)

    def fsdp_asks_for_shard(self, record: Any) -> bool:
        """Whether FSDP reads the parameter's `DTENSOR_SHARD` before it gathers, which lets a guard wait."""
        code = getattr(
            getattr(getattr(type(record), "all_gather_inputs", None), "fget", None), "__code__", None
        )
        return code is not None and "_sharded_local_tensor" in code.co_names

    def fsdp_is_offloading(self, record: Any) -> bool:
        """Whether the parameter's gradient is still on its way to the CPU, until the backward pass ends."""
        return getattr(record, "grad_offload_event", None) is not None

    def later_hooks(self, parameter: Tensor) -> int:
        """How many hooks run once this parameter has its gradient, or may."""
        return len(getattr(parameter, "_post_accumulate_grad_hooks", range(MANY)) or ())

    def changes_of(self, tensor: Tensor | None) -> int:
        """How often it was written to, or 0 if torch does not count that."""
        try:
            return int(getattr(tensor, "_version", 0))
        except RuntimeError:  # An inference tensor.
            return 0

    def storage_id(self, storage: Any) -> int:
        return getattr(storage, "_cdata", 0)

    def has_hooks(self, parameter: Tensor) -> bool:
        """Whether the script has a hook on this parameter's gradient, or may have."""
        return any(
            getattr(parameter, name, True) for name in ("_backward_hooks", "_post_accumulate_grad_hooks")
        )

    def sparse_parts(self, tensor: Tensor) -> tuple[Tensor, Tensor]:
        """A sparse tensor's indices and values, which need not be coalesced."""
        if self._sparse_indices and self._sparse_values:
            return self._sparse_indices(tensor), self._sparse_values(tensor)
        tensor = tensor.detach().coalesce()
        return tensor.indices(), tensor.values()

    def layer_metadata(self, state: object) -> Any:
        """What a module's `state_dict()` keeps beside the tensors, by each layer's path."""
        return getattr(state, "_metadata", {})

    def set_layer_metadata(self, state: Any, notes: object) -> None:
        state._metadata = notes

    def own_members(self, module: nn.Module) -> list[Any]:
        """Its own parameters and its children, each as a dictionary that stays current."""
        parameters = _MemberDict(functools.partial(module.named_parameters, recurse=False))
        children = _MemberDict(module.named_children)
        return [_attribute(module, "_parameters", parameters), _attribute(module, "_modules", children)]

    def own_buffers(self, module: nn.Module) -> Any:
        """Its own buffers, as a dictionary that stays current."""
        listed = _MemberDict(functools.partial(module.named_buffers, recurse=False, remove_duplicate=False))
        return _attribute(module, "_buffers", listed)

    def ignored_by_ddp(self, module: nn.Module) -> set[str]:
        """The parameters and buffers that the script has told DDP to leave alone."""
        return set(_attribute(module, "_ddp_params_and_buffers_to_ignore", ()))

    def steps_in_backward(self, parameter: Tensor) -> bool:
        """Whether the script has asked DDP to run this parameter's optimizer during the backward pass."""
        return hasattr(parameter, "_in_backward_optimizers")

    def group_timeout(self, group: Any, device: Any) -> Any:
        """The `timedelta` that a process group was made with, or None if this torch does not tell."""
        with contextlib.suppress(AttributeError, RuntimeError):
            return group._get_backend(device).options._timeout
        return None

    def join_is_enabled(self, joinable: object) -> bool:
        return bool(getattr(_attribute(joinable, "_join_config", None), "enable", True))

    def has_yet_to_unscale(self, scaler: object, optimizer: object) -> bool:
        """False if this torch does not tell."""
        states = _attribute(scaler, "_per_optimizer_states", None)
        return states is not None and states[id(optimizer)]["stage"].name == "READY"

    def overflow_found(self, scaler: Any, optimizer: object) -> bool | None:
        """What `scaler` found when it unscaled this optimizer in this step. None if it has not."""
        if (records := _attribute(scaler, "_per_optimizer_states", None)) is None:
            raise KVStoreError(
                "this torch's GradScaler does not tell what it has unscaled, which a distributed learner "
                "needs. Train in bfloat16, which needs no scaler, or use an older torch."
            )
        if (record := records.get(id(optimizer))) is None or record["stage"].name != "UNSCALED":
            return None
        return any(record["found_inf_per_device"].values())

    def mark_stepped(self, optimizer: Any) -> None:
        """Keep a scheduler from warning that it steps before this optimizer has."""
        optimizer._opt_called = True

    def is_profiling(self) -> bool:
        return bool(getattr(sys.modules.get("torch.autograd.profiler"), "_is_profiler_enabled", False))

    def gloo_options(self, gloo: Any, host: str, timeout: object) -> Any:
        options = gloo._Options()
        options._devices, options._timeout = [gloo.create_device(hostname=host)], timeout
        return options

    def prefetching_loader(self) -> Callable[[], int | None] | None:
        """If a prefetching `DataLoader` is calling: what tells how many batches it has yielded, in order.

        That gives None if they are out of order, or if this torch does not tell.
        """
        for frame in callers():
            if self._prefetch is None and frame.f_globals.get("__name__") == "torch.utils.data.dataloader":
                return lambda: None
            if self._prefetch and frame.f_code is self._prefetch.__code__:
                loader = vars(frame.f_locals["self"])  # The iterator itself would keep its processes alive.
                return lambda: loader.get("_num_yielded") if loader.get("_in_order") else None
        return None


def callers(frame: FrameType | None = None) -> Iterator[FrameType]:
    """The frames of this thread, or those from `frame` outwards."""
    frame = frame or sys._getframe(1)
    while frame is not None:
        yield frame
        frame = frame.f_back


def calling_scaler() -> Any:
    """The enabled `GradScaler` within whose `step` this is called, or None."""
    kind = sys.modules["torch"].amp.GradScaler
    for frame in callers():
        if frame.f_code.co_name == "step" and isinstance(scaler := frame.f_locals.get("self"), kind):
            return scaler if scaler.is_enabled() else None
    return None


internals = _Internals()
