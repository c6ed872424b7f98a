"""Converts torch tensors and NumPy arrays to the flat arrays that the core sends and fills.

A contiguous tensor is used in place, on the CPU or on a CUDA device. Others are copied. Torch is imported
only once the user has passed, or asked for, a tensor.
"""

import functools
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from kvserver.core.names import key_text, mismatch_text, rank_text
from kvserver.core.worker.operations import FlatArray
from kvserver.errors import Mismatch
from kvserver.limits import KEY_DIMENSIONS_MAX
from kvserver.wire.dtypes import DTYPE_NAMES, Array, accumulator, dtype_named
from kvserver.wire.keys import Name, Scope, Spec
from kvstore.ops.cuda import copies
from kvstore.ops.tensors.rows import Rows

Tensor = Any
"""A `torch.Tensor` or a `numpy.ndarray`."""
Tensors = Any
"""A tensor, or a list with one for each device."""
Fill = Callable[[], None]

NUMPY = "numpy"
"""The "device" of a NumPy array."""
# NumPy 1 has a lower limit of its own.
DIMENSIONS_MAX = min(KEY_DIMENSIONS_MAX, getattr(np, "MAXDIMS", KEY_DIMENSIONS_MAX))


def place_of(tensor: Tensor) -> Any:
    return tensor.device if is_torch(tensor) else NUMPY


def new_tensor(spec: Spec, place: Any) -> Tensor:
    if place is NUMPY:
        return np.empty(spec.shape, dtype_named(spec.dtype))
    import torch

    return torch.empty(spec.shape, dtype=getattr(torch, spec.dtype), device=place or "cpu")


def is_sparse(value: Tensor) -> bool:
    return getattr(value, "is_sparse", False) is True


def to_array(tensor: Tensor) -> Array:
    """A dense tensor on any device as a NumPy array, copied at once if needed. It may share its memory."""
    if is_torch(tensor):
        return _numpy(tensor.detach().cpu().resolve_conj().resolve_neg())
    array = np.asarray(tensor)
    return array if array.dtype.isnative else array.astype(array.dtype.newbyteorder("="))


def to_tensor(array: Array) -> Tensor:
    """A torch tensor that shares a writable array's memory."""
    import torch

    if array.dtype.name == "bfloat16":
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)


def is_torch(value: object) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.Tensor)


class CallTensors:
    """Checks one call's tensors and makes its buffers. The user sees no change before `commit`."""

    def __init__(self, scope: Scope, rank: int) -> None:
        self._scope = scope
        self._rank = rank
        self._written: list[Tensor] = []
        self._gpus: set[Any] = set()

    def describe(self, name: Name, value: Tensors) -> Spec:
        tensor: Tensor = value[0] if type(value) is list else value
        if isinstance(tensor, Rows):
            raise self.refusal(
                name, "`Rows` go only with a table that this worker has made with init or init_table"
            )
        if isinstance(tensor, np.ndarray | np.generic):
            dtype = tensor.dtype.name
        elif not is_torch(tensor):
            raise self.refusal(name, f"expected a torch tensor or a NumPy array, got {type(tensor).__name__}")
        elif (
            not (tensor.is_sparse or tensor.layout is sys.modules["torch"].strided)
            or tensor.is_meta
            or tensor.is_nested
        ):
            raise self.refusal(
                name, f"expected a dense or COO tensor with data, got {tensor.layout} on {tensor.device}"
            )
        else:
            dtype = str(tensor.dtype).removeprefix("torch.")
        if dtype not in DTYPE_NAMES:
            raise self.refusal(name, f"dtype {dtype} is not supported. Use one of {', '.join(DTYPE_NAMES)}.")
        if len(shape := tuple(tensor.shape)) > DIMENSIONS_MAX:
            raise self.too_many_dimensions(name, shape)
        return Spec(name, dtype, shape, is_sparse(tensor))

    def check(self, spec: Spec, value: Tensors, sparse: bool = False) -> None:
        for tensor in value if type(value) is list else [value]:
            if (got := self.describe(spec.name, tensor))[:3] != spec[:3] or got.sparse > sparse:
                raise Mismatch(mismatch_text(self._scope, self._rank, spec._replace(sparse=False), got))
            if getattr(tensor, "is_cuda", False):
                self._gpus.add(tensor.device)

    def source(self, spec: Spec, value: Tensors, snapshot: bool = False) -> FlatArray:
        """The buffer to send for `value`. A `snapshot` is a host copy, unaffected by changes to `value`."""
        if type(value) is list:
            return self._sum(spec, value, snapshot)
        array = self._view(spec, value)
        if array is None:
            return _staged(spec, value, snapshot)
        if not array.dtype.isnative:
            array = to_array(array)
        if not array.size:
            return np.zeros(1, array.dtype)
        return array.flatten() if snapshot else array.ravel()

    def target(self, spec: Spec, out: Tensors) -> tuple[FlatArray, Fill | None]:
        """The buffer to receive into for `out`, and a function that then copies it to `out` if needed."""
        if type(out) is list or not getattr(out, "is_cuda", False) or not out.numel():
            return self.host_target(spec, out)
        self._writable_view(spec, out)
        if copies.is_flat(out):
            return copies.GpuArray(out, dtype_named(spec.dtype)), None
        flat = out.new_empty(out.shape)
        return copies.GpuArray(flat, dtype_named(spec.dtype)), functools.partial(copies.write, flat, out)

    def host_target(self, spec: Spec, out: Tensors) -> tuple[Array, Fill | None]:
        """Like `target`, but the buffer is always on the host."""
        outs: list[Tensor] = out if type(out) is list else [out]
        views = [self._writable_view(spec, one) for one in outs]
        direct = next((view for view in views if view is not None and _is_flat(view)), None)
        if direct is not None and not direct.size:
            return np.empty(1, direct.dtype), None
        if direct is not None and len(outs) == 1:
            return direct.ravel(), None
        array = np.empty(spec.shape, dtype_named(spec.dtype)) if direct is None else direct
        copies = [(one, view) for one, view in zip(outs, views, strict=True) if view is not array]
        return array.ravel(), functools.partial(_copy_out, array, copies)

    def in_place(self, spec: Spec, value: Tensors) -> tuple[FlatArray, FlatArray, Fill | None]:
        """Both `source` and `target`. One buffer can do, since a reply arrives after its push is sent."""
        if type(value) is not list:
            array = self._writable_view(spec, value)
            if array is not None and array.size and _is_flat(array):
                flat = array.ravel()
                return flat, flat, None
            if array is None and value.is_cuda and copies.is_flat(value):
                on_gpu = copies.GpuArray(value, dtype_named(spec.dtype))
                return on_gpu, on_gpu, None
        return (self.source(spec, value), *self.target(spec, value))

    def commit(self) -> Callable[[], None] | None:
        """Mark the outs as modified. If a GPU may still use the buffers, return a function that waits."""
        if self._written:
            # Writing through NumPy would hide from autograd that a saved tensor has changed.
            sys.modules["torch"].autograd.graph.increment_version(self._written)
        return copies.fence(self._gpus) if self._gpus else None

    def _view(self, spec: Spec, tensor: Tensor) -> Array | None:
        """Check a tensor against its key, and return its own memory as an array if the host can use that."""
        array: Array | None
        try:
            array = tensor if type(tensor) is np.ndarray else _numpy(tensor)
            if array.shape == spec.shape and array.dtype == dtype_named(spec.dtype):
                return array
        except (AttributeError, RuntimeError, TypeError, ValueError):
            pass
        self.check(spec, tensor)
        if not is_torch(tensor):
            return np.asarray(tensor)
        if not tensor.numel():
            return np.empty(spec.shape, dtype_named(spec.dtype))
        return None

    def _writable_view(self, spec: Spec, out: Tensor) -> Array | None:
        array = self._view(spec, out)
        if isinstance(out, np.ndarray | np.generic):
            if not out.flags.writeable or isinstance(out, np.generic):
                raise self.refusal(spec.name, "cannot write into a read-only array. Pass another `out`.")
        else:
            self._written.append(out)
        if array is None or not array.flags.c_contiguous:
            strides = out.stride() if array is None else array.strides
            if any(stride == 0 and length > 1 for stride, length in zip(strides, spec.shape, strict=True)):
                text = (
                    "cannot write into an expanded tensor, whose elements share memory. Pass another `out`."
                )
                raise self.refusal(spec.name, text)
        return array

    def _sum(self, spec: Spec, values: list[Tensor], snapshot: bool) -> FlatArray:
        views = [self._view(spec, value) for value in values]
        dtype = dtype_named(spec.dtype)
        if any(view is None for view in views):
            if not all(map(is_torch, values)):
                raise self.refusal(spec.name, "cannot add NumPy arrays to tensors on an accelerator")
            first = next(value for value, view in zip(values, views, strict=True) if view is None)
            wide = getattr(sys.modules["torch"], accumulator(dtype).name)
            terms = [value.detach().to(first.device, wide) for value in values]
            return _staged(spec, sum(terms[1:], terms[0]).to(first.dtype), snapshot)
        total = np.array(views[0], accumulator(dtype), order="C")
        with np.errstate(all="ignore"):
            for view in views[1:]:
                total += view
            return total.astype(dtype, copy=False).ravel() if total.size else np.zeros(1, dtype)

    def too_many_dimensions(self, name: Name, shape: tuple[int, ...]) -> Mismatch:
        return self.refusal(name, f"it has {len(shape)} dimensions, and a key may have {DIMENSIONS_MAX}")

    def refusal(self, name: Name, text: str) -> Mismatch:
        return Mismatch(f"{key_text(self._scope, name)}, {rank_text(self._rank)}: {text}")


def _is_flat(array: Array) -> bool:
    """Whether its bytes can be sent as they are."""
    return array.flags.c_contiguous and array.dtype.isnative


def _numpy(tensor: Tensor) -> Array:
    """A NumPy view of a tensor. Raises if it is not on the host, or is a conjugate or negative view."""
    if tensor.requires_grad:
        tensor = tensor.detach()
    torch = sys.modules["torch"]
    bfloat16 = tensor.dtype is torch.bfloat16
    array: Array = (
        tensor.view(torch.int16).numpy().view(dtype_named("bfloat16")) if bfloat16 else tensor.numpy()
    )
    return array


def _staged(spec: Spec, tensor: Tensor, snapshot: bool) -> FlatArray:
    """The source for a tensor that NumPy cannot view. Only CUDA tensors are copied in the background."""
    if snapshot or not tensor.is_cuda:
        return to_array(tensor).ravel()
    flat = tensor.detach().resolve_conj().resolve_neg().contiguous()
    return copies.GpuArray(flat, dtype_named(spec.dtype))


def _copy_out(array: Array, outs: list[tuple[Tensor, Array | None]]) -> None:
    for out, view in outs:
        if view is None:
            copies.write(to_tensor(array), out)
        else:
            view[...] = array
