"""Makes whoever reads a parameter or its gradient wait until it is ready.

While something is outstanding, the object's `__class__` is swapped for a subclass that tells a watcher
about each read. The watcher finishes the work and swaps the class back, so the read itself, and all later
ones, run on the plain object at full speed. Module hooks could not do this: `MultiheadAttention` reads
`out_proj.weight` without calling that module, and `state_dict()` calls no module at all.

The subclass intercepts reads in two ways. Operators call its `__torch_function__`. Everything else that takes
a tensor, from `torch.tensor(p)` to a C++ extension, first checks `isinstance(p, Tensor)`. So `Tensor` is left
out of the subclass's MRO, which makes Python read the object's `__class__`, and that is our property.
"""

import enum
import functools
import inspect
import re
import sys
import weakref
from collections.abc import Callable, Iterable, Iterator
from types import FunctionType, MethodDescriptorType, WrapperDescriptorType
from typing import Any, Protocol

from torch import Tensor, nn
from torch.optim import Optimizer

from kvstore.torch_internals import DTENSOR_SHARD, internals
from kvstore.training.lazy.modes import is_unguarded, uncompiled, unguarded

WATCHER = "_kvstore_watcher"
_PLAIN = "_kvstore_plain_class"
_CLASSES = "_kvstore_classes"

# torch's own descriptor, which our property hides on a guarded parameter. Use it only while `unguarded`.
GRAD: Any = inspect.getattr_static(Tensor, "grad")

_NO_INTERCEPTION = inspect.getattr_static(nn.Parameter, "__torch_function__")
_ANY_TENSOR = Tensor.__bases__  # A guarded parameter is no `Tensor`, but still one of these.

# Both test `p.grad is not None` before they clear it, which looks like any other read.
_ZERO_GRAD_CODE = (inspect.unwrap(nn.Module.zero_grad).__code__, inspect.unwrap(Optimizer.zero_grad).__code__)

# Calls that neither see nor change a tensor's values, and so need not wait.
_METADATA = frozenset(
    [
        getattr(Tensor, name).__get__
        for name in (
            *("shape", "ndim", "dtype", "device", "layout", "itemsize", "nbytes", "requires_grad", "grad_fn"),
            *("is_leaf", "is_cpu", "is_cuda", "is_meta", "is_sparse", "is_nested", "retains_grad"),
        )
    ]
    + [
        getattr(Tensor, name)
        for name in (
            *("size", "dim", "numel", "nelement", "stride", "element_size", "get_device", "__len__"),
            *("is_floating_point", "is_complex", "is_contiguous", "requires_grad_"),
        )
    ]
    + [inspect.getattr_static(Tensor, "requires_grad").__set__]
)
_METHOD_TYPES = (FunctionType, MethodDescriptorType, WrapperDescriptorType)
_OPERATOR = re.compile(
    r"__([ri]?(add|sub|mul|truediv|floordiv|mod|pow|matmul)|neg|abs|[gs]etitem|[lg][te])__"
)


class Guard(enum.IntEnum):
    """Which reads of a parameter are reported to its watcher."""

    NOTHING = 0
    GRADIENT = 1
    VALUE_AND_GRADIENT = 2


class Watcher:
    """Finishes the outstanding work on one tensor. A subclass overrides the methods that it needs."""

    def before_value_read(self) -> None:
        """Bring the values up to date, and stop guarding them."""

    def before_gradient_read(self) -> None:
        """Bring `.grad` up to date."""

    def on_gradient_cleared(self, *, to_zeros: bool) -> None:
        """Note that `.grad` was replaced or zeroed. Must not wait."""

    def finish_pending(self) -> None:
        """Finish everything, and stop guarding the values."""


class Owner(Protocol):
    """Holds watchers, and can finish them all when we cannot tell which parameter is about to be read."""

    def finish_pending(self) -> None: ...

    def before_compile(self) -> None: ...


_owners: weakref.WeakSet[Owner] = weakref.WeakSet()


def register_owner(owner: Owner) -> None:
    """Call it each time before guarding, since `torch.compiler.reset()` drops our callback. It is cheap."""
    _owners.add(owner)
    internals.call_before_compiling(_before_compile)


def can_guard(parameter: Tensor) -> bool:
    """False for tensor types that intercept calls themselves."""
    return inspect.getattr_static(type(parameter), "__torch_function__") is _NO_INTERCEPTION


def set_guard(parameter: Tensor, guard: Guard, watcher: Watcher | None) -> None:
    kind = type(parameter)
    if (classes := getattr(kind, _CLASSES, None)) is None:
        if not guard:
            return
        classes = _guarded_classes(kind, parameter.ndim == 0)
    parameter.__class__ = classes[guard]
    if guard:
        parameter.__dict__[WATCHER] = watcher
    else:
        parameter.__dict__.pop(WATCHER, None)


def unguard(tensor: Tensor) -> None:
    set_guard(tensor, Guard.NOTHING, None)


def watcher_of(parameter: Tensor) -> Watcher | None:
    return parameter.__dict__.get(WATCHER)


def get_gradient(parameter: Tensor) -> Tensor | None:
    """What autograd holds in `.grad` now, without waiting."""
    with unguarded():
        gradient: Tensor | None = GRAD.__get__(parameter)
    return gradient


def set_gradient(parameter: Tensor, gradient: Tensor | None) -> None:
    with unguarded():
        GRAD.__set__(parameter, gradient)


def plain_class(guarded: object) -> Any:
    return getattr(type(guarded), _PLAIN, type(guarded))


@uncompiled  # Compiling this very callback would deadlock.
def _before_compile(*_: object) -> None:
    # The tracer must see plain parameters, or it would compile our guard into the user's graph.
    if not internals.in_backward():
        for owner in list(_owners):
            owner.before_compile()


def _watchers_in(arguments: Iterable[Any]) -> Iterator[Watcher]:
    for argument in arguments:
        if issubclass(type(argument), _ANY_TENSOR):
            if (watcher := watcher_of(argument)) is not None:
                yield watcher
        elif isinstance(argument, (list, tuple)):
            yield from _watchers_in(argument)


def _torch_function(
    cls: type, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
) -> Any:
    kwargs = kwargs or {}
    if func in _METADATA:
        with unguarded():
            return func(*args, **kwargs)
    watchers = list(_watchers_in((*args, *kwargs.values())))
    for watcher in watchers:
        watcher.before_value_read()
    if not watchers:  # The parameter sits in a container that we do not know.
        for owner in list(_owners):
            owner.finish_pending()
    return func(*args, **kwargs)


def _await_values(parameter: Tensor) -> None:
    if not is_unguarded() and (watcher := watcher_of(parameter)) is not None:
        watcher.before_value_read()


def _awaiting(method: Callable[..., Any]) -> Callable[..., Any]:
    """Make `method` wait. `self` gets no `isinstance` check, and some methods skip `__torch_function__`."""

    def call(parameter: Tensor, *args: Any, **kwargs: Any) -> Any:
        _await_values(parameter)
        return method(parameter, *args, **kwargs)

    return call


def _methods_that_read(plain: type) -> dict[str, Any]:
    found: dict[str, Any] = {
        name: _awaiting(member)
        for name in dir(Tensor)
        if (not name.startswith("_") or _OPERATOR.fullmatch(name))
        and type(member := inspect.getattr_static(plain, name)) in _METHOD_TYPES
        and member not in _METADATA
    }
    for name in ("data", "T", "mT", "H", "mH", "real", "imag"):
        member = inspect.getattr_static(plain, name)
        found[name] = property(_awaiting(member.__get__), _awaiting(member.__set__))
    if (member := inspect.getattr_static(plain, DTENSOR_SHARD, None)) is not None:
        found[DTENSOR_SHARD] = property(_awaiting(member.__get__), _awaiting(member.__set__))
    return found


def _read_class(parameter: Tensor) -> type:
    _await_values(parameter)
    # `isinstance` ignores an answer that is the object's real class.
    return _look_alike(plain_class(parameter))


def _read_gradient(parameter: Tensor) -> Tensor | None:
    if (watcher := watcher_of(parameter)) is not None:
        # Recognising `zero_grad` by its frame works for every module and optimizer without patching them. A
        # caller that we fail to recognise just waits.
        caller = sys._getframe(1)
        if caller.f_code in _ZERO_GRAD_CODE:
            watcher.on_gradient_cleared(to_zeros=not caller.f_locals["set_to_none"])
        else:
            watcher.before_gradient_read()
    return get_gradient(parameter)


def _write_gradient(parameter: Tensor, gradient: Tensor | None = None) -> None:
    set_gradient(parameter, gradient)
    if (watcher := watcher_of(parameter)) is not None:
        watcher.on_gradient_cleared(to_zeros=False)


def _detach(parameter: Tensor) -> Tensor:
    # `nn.Parameter(p)` treats our subclass as a custom tensor type, whose `detach` must keep the type.
    if sys._getframe(1).f_code is nn.Parameter.__new__.__code__ and plain_class(parameter) is nn.Parameter:
        return nn.Parameter(_as_plain_parameter("detach")(parameter))
    _await_values(parameter)
    return Tensor.detach(parameter)


def _as_plain_parameter(method: str) -> Callable[..., Any]:
    """Copying and pickling go by `type(self)`, and would hand our subclass on to the copy."""

    def call(parameter: Tensor, *args: Any) -> Any:
        if (watcher := watcher_of(parameter)) is not None:
            watcher.finish_pending()
        if watcher_of(parameter) is None:
            return getattr(parameter, method)(*args)
        # The guard stays until the script calls `step()`. Keep it out of the copy.
        guarded, attributes = type(parameter), parameter.__dict__
        parameter.__class__ = plain_class(parameter)
        parameter.__dict__ = {name: value for name, value in attributes.items() if name != WATCHER}
        try:
            return getattr(parameter, method)(*args)
        finally:
            parameter.__class__, parameter.__dict__ = guarded, attributes

    return call


def subclass(plain: type, namespace: dict[str, Any]) -> type:
    return type(plain)(plain.__name__, (plain,), {"__module__": __name__, _PLAIN: plain, **namespace})


@functools.cache
def _look_alike(plain: type) -> type:
    return subclass(plain, {})


_METHODS_OF_TENSOR = type(
    "Tensor",
    (),
    {name: one for name, one in vars(Tensor).items() if name not in ("__dict__", "__weakref__")}
    | {"__slots__": ("__dict__",)},
)


def _subclass_without_tensor(plain: type, namespace: dict[str, Any]) -> type:
    """A subclass with all methods of `plain`, for which `isinstance(p, Tensor)` has to read `__class__`."""
    hidden = False

    def mro(kind: type) -> list[type]:
        return [_METHODS_OF_TENSOR if hidden and base is Tensor else base for base in type.mro(kind)]

    kind: type = type("Guarding", (type(plain),), {"mro": mro})(
        plain.__name__, (plain,), {"__module__": __name__, _PLAIN: plain, **namespace}
    )
    # torch refuses to create such a class, so hide `Tensor` afterwards. Setting the bases recomputes the MRO.
    hidden, kind.__bases__ = True, kind.__bases__
    return kind


@functools.cache
def _guarded_classes(plain: type, scalar: bool) -> list[type]:
    """The class for each `Guard`. Each guarded one has this list too."""
    classes, gradient = [plain], property(_read_gradient, _write_gradient, _write_gradient)
    namespace: dict[str, Any] = {
        _CLASSES: classes,
        "grad": gradient,
        "_grad": gradient,
        "detach": _detach,
        "__deepcopy__": _as_plain_parameter("__deepcopy__"),
        "__reduce_ex__": _as_plain_parameter("__reduce_ex__"),
    }
    classes.append(subclass(plain, namespace))
    namespace["__torch_function__"] = classmethod(uncompiled(_torch_function))
    namespace["__class__"] = property(uncompiled(_read_class), vars(object)["__class__"].__set__)
    methods = _methods_that_read(plain)
    if scalar:
        del methods["__getitem__"]  # It makes the class a sequence, whose length `torch.tensor([p])` asks.
    classes.append(_subclass_without_tensor(plain, methods | namespace))
    return classes
