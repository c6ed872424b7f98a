"""Turns an object of torch's DDP class into our wrapper while it is constructed, or says why it cannot."""

from __future__ import annotations

import functools
import inspect
import re
import sys
import types
from collections.abc import Callable, Iterator
from datetime import timedelta
from typing import Any

import torch.distributed as dist
from torch import nn

from kvserver.limits import TIMEOUT_S
from kvstore.integrations import adapting
from kvstore.startup.sitecustomize import note_use, say
from kvstore.store import KVStore, default_store
from kvstore.takeover import training_calls
from kvstore.torch_internals import DDP_HOOK_METHODS, DDP_REDUCER_STATE, internals
from kvstore.training.exchange.replica_checks.drift import COMPARE_EVERY
from kvstore.training.parallel import DistributedDataParallel, check_arguments
from kvstore.training.shards.tensors import is_sharded

_TorchDDP = nn.parallel.DistributedDataParallel


def take_over(model: Any, torchs: Callable[..., None], args: Any, kwargs: Any) -> bool:
    """Construct `model` from DDP's arguments. False if that is left to `torchs`, its own constructor."""
    try:
        _, module, *_ = (given := inspect.signature(torchs).bind(model, *args, **kwargs).arguments).values()
    except TypeError:
        return False  # torch raises the error that the script would have got.
    if not (dist.is_initialized() and isinstance(module, nn.Module)):
        return False
    ddp_options = dict(list(given.items())[2:])
    if reason := _obstacle(type(model), module, ddp_options):
        _say_why(module, reason)
        return False
    timeout = internals.group_timeout(dist.group.WORLD, next(module.parameters()).device)
    timeout = timeout if timeout and timeout > timedelta(seconds=TIMEOUT_S) else None
    kv = default_store(timeout.total_seconds() if timeout else TIMEOUT_S)
    if kv.num_workers != dist.get_world_size() or kv.elastic or kv.type != "dist_sync":
        _say_why(module, "the store's job is not a synchronous one of just the process group's workers")
        return False
    note_use()
    settings = adapting.WrapOptions(
        kv,
        approximate_clipping=False,
        compare_every=COMPARE_EVERY,
        per_parameter=False,
        diloco=None,
        timeout=timeout,
        after_a_change="Change the model before it is wrapped in DistributedDataParallel.",
    )
    training_calls.use(settings)
    if ddp_options.get("process_group") is dist.group.WORLD:
        del ddp_options["process_group"]  # It is the default, and could not be copied with the wrapper.
    model.__class__ = _class_for(model.__class__)
    settings.construct(model, module, **ddp_options)
    model._kvstore_options = ddp_options
    return True


class _TakenOver(DistributedDataParallel):
    """Our wrapper, with what libraries expect of torch's beyond its documented members."""

    logger = None
    use_side_stream_for_tensor_copies = False
    _kvstore_class: Any
    """The class that the script asked for."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        """Only `type(model)(...)` gets here."""
        self.__class__ = self._kvstore_class
        _TorchDDP.__init__(self, *args, **kwargs)

    def _attach(self, kv: KVStore | None, sync_buffers: bool) -> None:
        super()._attach(kv, sync_buffers)
        self._synchronizer.allow_what_ddp_allows()
        # Not at the optimizer's first step, which a worker without data would never take.
        self._synchronizer.overlap_next_forward()
        training_calls.add(self)

    @functools.cached_property
    def device(self) -> Any:
        """A subclass may set it."""
        return super().device

    @property
    def reducer(self) -> _Reducer:  # type: ignore[override]
        return _Reducer(self._synchronizer.hooks.use_present_setting)

    def _get_ddp_logging_data(self) -> dict[str, Any]:
        return {}

    def register_comm_hook(self, state: object, hook: Callable[..., Any]) -> None:
        try:
            super().register_comm_hook(state, hook)
        except RuntimeError:
            self._hand_back("register_comm_hook", state, hook)

    def _hand_back(self, method: str, *args: Any, **kwargs: Any) -> None:
        """Become torch's wrapper after all, and call a method that needs its reducer."""
        _say_why(self.module, f"{method} needs torch's buckets")
        training_calls.remove(self)
        self._synchronizer.release()
        own, module = vars(self), self.module
        ddp_options = {**own.pop("_kvstore_options"), "init_sync": False, "static_graph": self.static_graph}
        # torch's constructor would reset the hooks and the other members that any module has.
        kept = {name: own[name] for name in vars(nn.Module())}
        for name in ("kv", "name", "_synchronizer"):
            del own[name]
        self.__class__ = self._kvstore_class
        inspect.unwrap(_TorchDDP.__init__)(self, module, **ddp_options)
        own.update(kept)
        getattr(_TorchDDP, method)(self, *args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        return nn.Module.__getattr__(self, name)

    def __reduce__(self) -> tuple[Any, ...]:
        return _new, (self._kvstore_class,), self.__getstate__()


for _method in DDP_HOOK_METHODS:
    setattr(_TakenOver, _method, functools.partialmethod(_TakenOver._hand_back, _method))


class _Reducer:
    """What Lightning and Accelerate call to make the next backward pass send its gradients."""

    def __init__(self, prepare: Callable[[], None]) -> None:
        self._prepare = prepare

    def prepare_for_backward(self, _: object) -> None:
        self._prepare()

    def _rebuild_buckets(self) -> bool:
        return False

    def _delay_all_reduce(self) -> None:
        """Gradients are never delayed."""


@functools.cache
def _class_for(kind: Any) -> Any:
    """`kind`, with our methods in place of torch's. It equals `kind`, as scripts compare `type(model)`."""

    def equals(one: type, other: object) -> bool:
        # torch's compiler finds `super()` by searching the MRO for an equal class, and must not stop at ours.
        return other is one or (other is kind and not internals.is_compiler(sys._getframe(1)))

    metaclass = type("Posing", (type(kind),), {"__eq__": equals, "__hash__": type.__hash__})
    bases = (_TakenOver,) if kind is _TorchDDP else (kind, _TakenOver)
    return metaclass(kind.__name__, bases, {"_kvstore_class": kind, "__module__": __name__})


def _new(kind: type) -> Any:
    return object.__new__(_class_for(kind))


def _say_why(module: nn.Module, reason: str) -> None:
    if dist.get_rank() == 0:
        name = type(internals.uncompiled(module)).__name__
        say(f"{name} stays with torch's DistributedDataParallel, because {reason}.")


def _obstacle(kind: type, module: nn.Module, ddp_options: dict[str, Any]) -> str | None:
    """Why this wrapper must stay torch's. All workers come to the same answer."""
    if dist.get_world_size() == 1:
        return "the job has only one worker"
    try:
        check_arguments(module, None, ddp_options.get("device_ids"), ddp_options)
    except ValueError as error:
        return re.split("[:.] ", str(error))[0]
    if ddp_options.get("process_group") not in (None, dist.group.WORLD) or ddp_options.get("device_mesh"):
        return "it has a process_group or device_mesh of its own"
    if any(map(is_sharded, module.parameters())):
        return "it is sharded"
    devices = {parameter.device.type for parameter in module.parameters()}
    if devices not in ({"cpu"}, {"cuda"}) or (devices == {"cpu"} and ddp_options.get("device_ids")):
        return f"its parameters are on {' and '.join(sorted(devices))}, which kvstore cannot use in this way"
    if not any(parameter.requires_grad for parameter in module.parameters()):
        return "it has no parameters to train"
    if any(map(internals.steps_in_backward, module.parameters())):
        return "its optimizer steps during the backward pass"
    if used := sorted(_internals_used_by(kind)):
        return f"{kind.__name__} relies on {used[0]}, which only torch's implementation has"
    return None


def _internals_used_by(kind: type) -> set[str]:
    """The parts of torch's implementation that a subclass overrides or refers to."""
    torchs = {name for name in vars(_TorchDDP) if re.match("_[a-z]", name)}
    missing = (torchs - {*vars(DistributedDataParallel), *vars(_TakenOver)}) | set(DDP_REDUCER_STATE)
    used = set()
    for subclass in set(kind.__mro__) - set(_TorchDDP.__mro__):
        for name, member in vars(subclass).items():
            function = inspect.unwrap(getattr(member, "fget", member))
            names = set(_names_in(function.__code__)) if inspect.isfunction(function) else set()
            used |= missing & {name, *names}
            # Unlike `super().forward`, `DistributedDataParallel.forward(self)` would not reach our method.
            names_torchs = _TorchDDP.__name__ in names or any(
                function.__globals__.get(one) is _TorchDDP for one in names
            )
            if names_torchs and name != "__init__" and name in names:
                used.add(f"{_TorchDDP.__name__}.{name}")
    return used


def _names_in(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for inner in code.co_consts:
        if isinstance(inner, types.CodeType):
            yield from _names_in(inner)
